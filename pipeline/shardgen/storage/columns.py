"""Which input columns make a request, and the requests in a batch of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.records import Request
from shardgen.settings import JobSpec, flag
from shardgen.storage.inputs import InputFile

MEDIA_FIELDS = ("image", "images", "video")


@dataclass(frozen=True)
class Columns:
    id: str
    fields: dict[str, str]  # a Request's field -> the column that fills it

    @classmethod
    def of(cls, spec: JobSpec) -> "Columns":
        """A column named for one field loses its usual one, as does the column that it stands in for."""
        named = {"prompt": spec.prompt_column, "image": spec.image_column, "video": spec.video_column}
        taken = set(named.values())
        taken |= {"messages" if spec.prompt_column else None, "images" if spec.image_column else None}
        usual = ("prompt", "messages", "system", "max_new_tokens", *MEDIA_FIELDS)
        fields = {field: field for field in usual if field not in taken}
        return cls(spec.id_column or "id", fields | {field: name for field, name in named.items() if name})

    def present(self, schema: pa.Schema, *fields: str) -> list[str]:
        return [self.fields[field] for field in fields if self.fields.get(field) in schema.names]


def named_columns(spec: JobSpec) -> dict[str, str]:
    """By setting, the columns that the user asked for."""
    settings = ("id_column", "prompt_column", "image_column", "video_column")
    return {setting: name for setting in settings if (name := getattr(spec, setting))}


def check_columns(spec: JobSpec, columns: Columns, files: Sequence[InputFile], all_files: bool) -> None:
    existing = list(dict.fromkeys(name for file in files for name in file.schema.names))
    for setting, name in named_columns(spec).items():
        if all_files and name not in existing:
            raise BadJobError(f"the input has no column {name} ({flag(setting)}); it has {', '.join(existing)}")
    for file in files:
        if file.rows and not spec.prompt and not columns.present(file.schema, "prompt", "messages"):
            raise BadJobError(
                f"{file.place} has no column {spec.prompt_column or 'prompt or messages'}; "
                f"it has {', '.join(file.schema.names)}. Name one with --prompt-column, or give --prompt"
            )


def requests_in(
    batch: pa.RecordBatch, indices: Sequence[int], file: InputFile, columns: Columns
) -> Iterator[Request | InvalidRowError]:
    present = {field: batch.column(name) for field, name in columns.fields.items() if name in batch.schema.names}
    media_columns = columns.present(batch.schema, *MEDIA_FIELDS)
    folder = str(file.place.parent)
    for index in indices:
        try:
            cells = {field: column[index].as_py() for field, column in present.items()}
        except (ValueError, OverflowError) as error:
            cause = "text that is not valid UTF-8" if isinstance(error, UnicodeError) else "a value of an unfit type"
            yield InvalidRowError(
                f"the row has {cause} in one of {', '.join(map(columns.fields.__getitem__, present))}"
            )
            continue
        if media_columns and not any(_has_value(cells.get(field)) for field in ("prompt", "messages", *MEDIA_FIELDS)):
            # Under --prompt the model would confidently describe a picture that is not there.
            yield InvalidRowError(f"the row has no prompt of its own, and its {media_columns[0]} is missing or empty")
        else:
            yield Request(**cells, folder=folder)


def _has_value(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)
