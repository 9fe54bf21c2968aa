"""A result row as one row for each of its parts."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.outputs.answers import PART_TYPES, PARTS

PLACE = ("id", "source", "row")


def require_parts(schema: pa.Schema) -> None:
    if PARTS not in schema.names:
        raise BadJobError("--each-part cannot apply: this job has no documents or sound, and no --split")


def part_columns(names: list[str]) -> list[str]:
    return list(dict.fromkeys([*PLACE, *PART_TYPES, *(name for name in names if name != PARTS)]))


def each_part(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each has its own answers, and the row's other columns. A row without parts stays one row."""
    names = part_columns(list(row))
    for part in row.get(PARTS) or [{}]:
        values = {**row, **part, **({"generated_text": part["text"]} if part else {})}
        yield {name: values.get(name) for name in names}
