"""Which input columns make a request, and the requests in a batch of rows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError, one_line, row_guard, suggestion
from shardgen.inputs.files import InputFile, LayoutCache, ReadOptions
from shardgen.inputs.readers.base import ENDPOINT, FOLDER, PROBLEM
from shardgen.inputs.readers.openai import as_the_endpoint_takes_it
from shardgen.inputs.template import BRACES_HINT, Template
from shardgen.records import MEDIA_FIELDS, Request, is_missing
from shardgen.settings import flag

COLUMN_SETTINGS = ("id_column", "prompt_column", "image_column", "video_column")


@dataclass(frozen=True)
class Columns:
    """Which columns of the input make a request. Jobs, plans and reports all read rows through this."""

    id: str
    fields: dict[str, str]  # a Request's field -> the column that fills it
    named: dict[str, str]  # a column that the user asked for -> the setting that did
    template: Template | None
    has_default_prompt: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Columns":
        """A flag such as --prompt-column replaces the default column, and frees its own from any other use."""
        renamed = {field: name for field in ("prompt", "image", "video") if (name := settings[f"{field}_column"])}
        template = Template(text) if (text := settings.get("prompt_template")) else None
        others = {"prompt": "messages", "image": "images", "video": "videos"}
        taken = {*renamed.values(), *map(others.get, renamed)}
        taken |= {"prompt", "messages"} if template else set()
        usual = ("prompt", "messages", "system", "max_new_tokens", *MEDIA_FIELDS)
        named = dict.fromkeys(template.columns if template else (), "prompt_template")
        named |= {settings[setting]: setting for setting in COLUMN_SETTINGS if settings[setting]}
        fields = {field: field for field in usual if field not in taken} | renamed
        return cls(settings["id_column"] or "id", fields, named, template, bool(settings["prompt"]))

    def read_options(self, cache: LayoutCache | None) -> ReadOptions:
        # The names that the user has spelt come last, and so win.
        names = [*sorted({self.id, *self.fields.values()} - self.named.keys()), *self.named]
        return ReadOptions(names, self.template.columns if self.template else (), cache)

    def present(self, schema: pa.Schema, *fields: str) -> list[str]:
        names = [self.fields[field] for field in fields if self.fields.get(field) in schema.names]
        # Statistics on channels and users have a count of that name.
        return [name for name in names if name != "videos" or not pa.types.is_primitive(schema.field(name).type)]

    def used(self, schema: pa.Schema) -> list[str]:
        """The columns that go into a request."""
        in_template = [name for name in (self.template.columns if self.template else ()) if name in schema.names]
        return list(dict.fromkeys([*self.present(schema, *self.fields), *in_template]))


def check_columns(columns: Columns, files: Sequence[InputFile], all_files: bool) -> None:
    existing = list(dict.fromkeys(name for file in files for name in file.schema.names))
    for name, setting in columns.named.items():
        if all_files and name not in existing:
            hint = suggestion(name, existing) or (f"; {BRACES_HINT}" if setting == "prompt_template" else "")
            raise BadJobError(f"the input has no column {name:.80} ({flag(setting)}); it has {_listed(existing)}{hint}")
    for file in files if columns.has_default_prompt else ():
        if file.layout.dialect.get("is_list"):
            raise BadJobError(
                f"each line of {file.location} is a prompt, so --prompt would have no effect. If they are pictures' "
                "paths or URLs, add a first line that says image; to put each in a prompt, use --prompt-template "
                "'... {prompt}'"
            )
    for file in files if not columns.has_default_prompt and not columns.template else ():
        if file.rows and not columns.present(file.schema, "prompt", "messages"):
            if file.entry.is_folder:
                raise BadJobError(f"the media files in {file.location} need a prompt; give --prompt")
            missing = "prompt or messages" if "messages" in columns.fields else columns.fields.get("prompt", "prompt")
            raise BadJobError(
                f"{file.location} has no column {missing}; it has {_listed(file.schema.names)}. "
                "Name one with --prompt-column, or give --prompt"
            )


def requests_in(
    batch: pa.RecordBatch, indices: Sequence[int], file: InputFile, columns: Columns
) -> Iterator[Request | InvalidRowError]:
    used = [*columns.used(batch.schema), PROBLEM, FOLDER, ENDPOINT]
    fields = {field: name for field, name in columns.fields.items() if columns.present(batch.schema, field)}
    arrays = {name: batch.column(name) for name in used if name in batch.schema.names}
    media_columns, folder = columns.present(batch.schema, *MEDIA_FIELDS), str(file.location.parent)

    def request_at(index: int) -> Request:
        row = {name: _cell(array, index, name) for name, array in arrays.items()}
        if row.get(PROBLEM):
            raise InvalidRowError("media_not_found" if file.entry.is_folder else "bad_line", row[PROBLEM])
        cells = {field: row[name] for field, name in fields.items()}
        if row.get(ENDPOINT) and "messages" in columns.fields:
            cells = as_the_endpoint_takes_it(cells, row[ENDPOINT])
        if media_columns and not any(_has_value(cells.get(field)) for field in ("prompt", "messages", *MEDIA_FIELDS)):
            # Under --prompt the model would confidently describe a picture that is not there.
            raise InvalidRowError(
                "missing_value", f"the row has no prompt of its own, and its {media_columns[0]} is missing or empty"
            )
        if columns.template:
            try:
                cells["prompt"] = columns.template.fill(row, file.schema)
            except UnicodeError:
                raise InvalidRowError("bad_value", "a value for the template is not valid UTF-8") from None
        return Request(**cells, folder=row.get(FOLDER) or folder)

    for index in indices:
        try:
            with row_guard("bad_value", "the row cannot be read"):
                request: Request | InvalidRowError = request_at(index)
        except InvalidRowError as error:
            request = InvalidRowError(error.cause, str(error))  # with no traceback, which would keep the batch alive
        yield request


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


def _listed(names: Sequence[str]) -> str:
    return one_line(", ".join(names))
