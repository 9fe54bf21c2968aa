"""Making requests from rows."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from shardgen.errors import InvalidRowError, row_guard
from shardgen.inputs.columns import Columns
from shardgen.inputs.conversations import as_question
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers.base import BODY, ENDPOINT, FOLDER, OPTIONS, PROBLEM, is_reserved
from shardgen.inputs.readers.openai import TEMPERATURE, as_the_endpoint_takes_it, options_asked
from shardgen.inputs.segments import segment_times
from shardgen.inputs.template import Template
from shardgen.records import MEDIA_FIELDS, AskedRequest, Failure, InputFolder, Request, is_missing


class RequestMaker:
    """For the rows of one file, or of one table in memory."""

    def __init__(self, columns: Columns, schema: pa.Schema, folder: str) -> None:
        self._columns, self._schema, self._folder = columns, schema, folder
        self._fields = {field: name for field, name in columns.fields.items() if columns.present(schema, field)}
        self._media_columns = columns.present(schema, *MEDIA_FIELDS)

    def __call__(self, read_row: Callable[[], Mapping[str, Any]]) -> Request | InvalidRowError:
        try:
            with row_guard("bad_value", "the row cannot be read"):
                return self._request(read_row())
        except InvalidRowError as error:
            return InvalidRowError(error.cause, str(error))  # with no traceback, which would keep the batch alive

    def _request(self, row: Mapping[str, Any]) -> Request:
        columns = self._columns
        if problem := row.get(PROBLEM):
            raise InvalidRowError("media_not_found" if problem.startswith("media file") else "bad_line", problem)
        cells = {field: row[name] for field, name in self._fields.items() if name in row}
        if isinstance(count := cells.get("videos"), str) and count.isdecimal():  # a count, from a CSV
            del cells["videos"]
        if not row.get(ENDPOINT):
            cells = as_question(cells)
        elif (name := columns.fields.get("prompt", "prompt")) in ("prompt", "messages"):
            cells |= {"prompt": None, "messages": row.get(name)} if name == "messages" else {}
            cells = as_the_endpoint_takes_it(cells, row[ENDPOINT])
        if "segment" in cells:
            cells |= _stretch(cells.pop("segment"))
        options = self._options(row) if row.get(OPTIONS) else {}
        if self._media_columns and not any(
            _has_value(cells.get(field)) for field in ("prompt", "messages", *MEDIA_FIELDS)
        ):
            # Under --prompt the model would confidently describe a picture that is not there.
            name = "picture or clip" if is_reserved(self._media_columns[0]) else self._media_columns[0]
            raise InvalidRowError(
                "missing_value", f"the row has no prompt of its own, and its {name} is missing or empty"
            )
        folder: str | os.PathLike[str] = row.get(FOLDER) or self._folder
        if columns.roots is not None:
            folder = InputFolder(os.fspath(folder), columns.roots)
        if columns.asks:
            prompts = {name: self._prompt_or_failure(template, row) for name, template in columns.asks.items()}
            return AskedRequest(**cells, folder=folder, prompts=prompts)
        if columns.template:
            cells["prompt"] = self._prompt(columns.template, row)
            options.pop("continue_final_message", None)
        return Request(**cells, **options, folder=folder)

    def _options(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Of an OpenAI request."""
        columns = self._columns
        options = options_asked(json.loads(row[OPTIONS]), json.loads(row[BODY]), columns.ignored_options)
        if not columns.is_early:
            options.setdefault("temperature", TEMPERATURE)
        unused = {*columns.overridden_options, *(columns.options_without_column if columns.is_early else ())}
        options = {name: value for name, value in options.items() if name not in unused}
        for name in filter(options.__contains__, columns.options_without_column):
            raise InvalidRowError(
                "option_unsupported",
                f"the results of this job have no column for the request's {name}; choose another --output, or add "
                f"--ignore-option {name}",
            )
        return options

    def _prompt(self, template: Template, row: Mapping[str, Any]) -> str:
        try:
            return template.fill(row, self._schema)
        except UnicodeError:
            raise InvalidRowError("bad_value", "a value for the template is not valid UTF-8") from None

    def _prompt_or_failure(self, template: Template, row: Mapping[str, Any]) -> str | Failure:
        try:
            return self._prompt(template, row)
        except InvalidRowError as error:
            return Failure(error.cause, str(error))


def requests_in(
    batch: pa.RecordBatch, indices: Sequence[int], file: InputFile, columns: Columns
) -> Iterator[Request | InvalidRowError]:
    columns, schema = columns.for_file(file), file.schema
    if not file.is_counted:  # a tar's later samples may have media of a kind that its first ones lack
        schema = pa.schema(
            {
                field.name: field.type
                for field in (*schema, *batch.schema)
                if field.name in schema.names or _is_filled(batch, field.name)
            }
        )
    names = [*columns.used(schema), PROBLEM, FOLDER, ENDPOINT, OPTIONS, BODY]
    arrays = {name: batch.column(name) for name in names if name in batch.schema.names}
    make = RequestMaker(columns, schema, str(file.location.parent))
    return (make(partial(_row, arrays, index)) for index in indices)


def _stretch(cell: Any) -> dict[str, Any]:
    times = segment_times(cell)
    if len(times) not in (0, 2) or any(isinstance(time, list) for time in times):
        raise InvalidRowError("bad_value", f"the segment must be one [start, end], not {cell!r:.60}")
    return dict(zip(("video_start", "video_end"), times, strict=False))


def _is_filled(batch: pa.RecordBatch, name: str) -> bool:
    return not pa.types.is_list(batch[name].type) or len(batch[name].flatten()) > 0


def _row(arrays: Mapping[str, pa.Array], index: int) -> dict[str, Any]:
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


def _has_value(cell: Any) -> bool:
    return bool(cell.strip() not in ("", "[]", "{}") if isinstance(cell, str) else not is_missing(cell) and cell)
