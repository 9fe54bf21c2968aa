"""A row as a program gets it, from a file, a table in memory or a `Request`."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any

import pyarrow as pa

from shardgen.errors import InvalidRowError, row_guard
from shardgen.inputs.columns import Columns
from shardgen.inputs.content import Content, parse_content
from shardgen.inputs.conversations import as_question
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers.base import BODY, CAUSE, ENDPOINT, FOLDER, OPTIONS, PROBLEM, is_reserved
from shardgen.inputs.readers.openai import as_the_endpoint_takes_it, options_asked
from shardgen.inputs.segments import segment_times
from shardgen.media.modalities import MEDIA_FIELDS
from shardgen.types.answer import Answers, Failure
from shardgen.types.cells import has_value, is_missing
from shardgen.types.media import InputFolder, MediaRef
from shardgen.types.params import MAX_TOKENS, REQUEST_OPTIONS
from shardgen.types.parts import Part

OPTION_FIELDS = {*REQUEST_OPTIONS, "continue_final_message", "is_completion"}
NO_COLUMNS = pa.schema([])


@dataclass(slots=True)
class Row:
    key: int  # comes back with its answers
    content: Content | Failure
    options: Mapping[str, Any] = field(default_factory=dict)  # its own generation settings, as `resolve` takes them
    values: Mapping[str, Any] = field(default_factory=dict)  # the cells that templates and expressions name
    schema: pa.Schema = NO_COLUMNS  # of those
    id: Any = None  # fixes its random draws
    earlier: Answers = field(default_factory=dict)  # in a retry
    held_bytes: int = 0  # what the caller keeps until the row has its answers
    part: Mapping[str, Any] = field(default_factory=dict)  # if it stands for a part of a row: what `part` then names
    parts: Sequence[Part] = ()  # as an earlier run has left them
    # By a part's index, after a crash: how many suspects it may run among, or why it is given up.
    suspects: Mapping[int, int | Failure] = field(default_factory=dict)

    @property
    def media(self) -> list[MediaRef]:
        return self.content.media if isinstance(self.content, Content) else []


def row_of(key: int, cells: Mapping[str, Any], ignored: Collection[str] = (), only_media: bool = False) -> Row:
    """`cells` are by the field names of a `Request`. `ignored` is --ignore-option."""
    try:
        with row_guard("bad_value", "the row cannot be read as a request"):
            given = ((name, cells[name]) for name in cells if name in OPTION_FIELDS)
            options = {name: value for name, value in given if not is_missing(value)}
            if not options.get("continue_final_message"):
                options.pop("continue_final_message", None)
            if not is_missing(limit := cells.get("max_new_tokens")):
                options["max_new_tokens"] = _token_limit(limit)
            return Row(key, parse_content(cells, ignored, only_media), options, id=cells.get("id"))
    except InvalidRowError as error:
        return Row(key, Failure.of(error))


class RowMaker:
    """For the rows of one file, or of one table in memory."""

    def __init__(self, columns: Columns, schema: pa.Schema, folder: str) -> None:
        self._columns, self._schema, self._folder = columns, schema, folder
        self._fields = {field: name for field, name in columns.fields.items() if columns.present(schema, field)}
        self._media_columns = columns.present(schema, *MEDIA_FIELDS)

    def __call__(self, key: int, read_values: Callable[[], Mapping[str, Any]]) -> Row:
        columns, named = self._columns, dict[str, Any]()
        try:
            with row_guard("bad_value", "the row cannot be read"):
                values = read_values()
                if not values.get(PROBLEM):  # --where may skip a row that could not be asked
                    named = {name: values.get(name) for name in columns.graph.named}
                row = row_of(key, self._cells(values), columns.ignored_options, columns.has_templates)
        except InvalidRowError as error:
            row = Row(key, Failure.of(error))
        row.values, row.schema = named, self._schema
        return row

    def _cells(self, values: Mapping[str, Any]) -> dict[str, Any]:
        columns = self._columns
        if problem := values.get(PROBLEM):
            raise InvalidRowError(values.get(CAUSE) or "bad_line", problem)
        cells = {field: values[name] for field, name in self._fields.items() if name in values}
        if isinstance(count := cells.get("videos"), str) and count.isdecimal():  # a count, from a CSV
            del cells["videos"]
        if not values.get(ENDPOINT):
            cells = as_question(cells)
        elif (name := columns.fields.get("prompt", "prompt")) in ("prompt", "messages"):
            cells |= {"prompt": None, "messages": values.get(name)} if name == "messages" else {}
            cells = as_the_endpoint_takes_it(cells, values[ENDPOINT])
        if "segment" in cells:
            cells |= _stretch(cells.pop("segment"))
        if self._media_columns and not any(
            has_value(cells.get(name)) for name in ("prompt", "messages", *MEDIA_FIELDS)
        ):
            # Under --prompt the model would confidently describe a picture that is not there.
            name = "picture or clip" if is_reserved(self._media_columns[0]) else self._media_columns[0]
            problem = f"the row has no prompt of its own, and its {name} is missing or empty"
            raise InvalidRowError("missing_value", problem)
        if values.get(OPTIONS):
            cells |= self._line_options(values)
        if columns.has_templates:  # they replace the text that these would go on from
            cells |= {"continue_final_message": None, "is_completion": None}
        folder = values.get(FOLDER) or self._folder
        cells["folder"] = folder if columns.roots is None else InputFolder(folder, columns.roots)
        return cells

    def _line_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        columns = self._columns
        options = options_asked(json.loads(values[OPTIONS]) | json.loads(values[BODY]), columns.ignored_options)
        options.setdefault("temperature", columns.rules.line_temperature)
        for name in filter(options.__contains__, columns.options_without_column):
            if columns.rules.refuses_options:
                raise InvalidRowError(
                    "option_unsupported",
                    f"the results of this job have no column for the request's {name}; choose another --output, or add "
                    f"--ignore-option {name}",
                )
            del options[name]
        return options


def rows_in(
    batch: pa.RecordBatch, indices: Iterable[int], file: InputFile, columns: Columns, first_key: int = 0
) -> Iterator[Row]:
    """A row's key is `first_key` plus its index in the batch."""
    columns, schema = columns.for_file(file), file.schema
    if file.layout.schema_may_grow:  # later samples may have media of a kind that the first ones lack
        schema = pa.schema(
            {
                field.name: field.type
                for field in (*schema, *batch.schema)
                if field.name in schema.names or _is_filled(batch, field.name)
            }
        )
    names = [*columns.used(schema), PROBLEM, CAUSE, FOLDER, ENDPOINT, OPTIONS, BODY]
    arrays = {name: batch.column(name) for name in names if name in batch.schema.names}
    make = RowMaker(columns, schema, str(file.location.parent))
    return (make(first_key + index, partial(_values, arrays, index)) for index in indices)


def _stretch(cell: Any) -> dict[str, Any]:
    times = segment_times(cell)
    if len(times) not in (0, 2) or any(isinstance(time, list) for time in times):
        raise InvalidRowError("bad_value", f"the segment must be one [start, end], not {cell!r:.60}")
    return dict(zip(("video_start", "video_end"), times, strict=False))


def _is_filled(batch: pa.RecordBatch, name: str) -> bool:
    return not pa.types.is_list(batch[name].type) or len(batch[name].flatten()) > 0


def _values(arrays: Mapping[str, pa.Array], index: int) -> dict[str, Any]:
    return {name: _cell(array, index, name) for name, array in arrays.items()}


def _cell(array: pa.Array, index: int, name: str) -> Any:
    try:
        value = array[index].as_py()
        return _without_json(value, array.type) if "arrow.json" in str(array.type) else value
    except (ValueError, OverflowError) as error:
        cause = "text that is not valid UTF-8" if isinstance(error, UnicodeError) else "a value of an unfit type"
    raise InvalidRowError("bad_value", f"the row has {cause} in {name}")


def _without_json(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores values of uneven shape as JSON, at any depth."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _without_json(value[field.name], field.type) for field in kind}
    return (
        [_without_json(item, kind.value_type) for item in value]
        if hasattr(kind, "value_type") and isinstance(value, list)
        else value
    )


def _token_limit(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}(\.0)?\s*", value):  # from a CSV, where 1.000 is unclear
        value = float(value)
    is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
    if not (is_number and 1 <= float(value) <= MAX_TOKENS and float(value).is_integer()):
        problem = f"max_new_tokens must be a whole number from 1 to {MAX_TOKENS}, not {value!r:.40}"
        raise InvalidRowError("bad_value", problem)
    return int(float(value))
