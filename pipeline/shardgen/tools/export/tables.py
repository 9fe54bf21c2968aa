"""A job's published results as JSONL or CSV."""

import base64
import csv
import io
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TextIO

import pyarrow as pa

from shardgen.errors import BadJobError, JobError, counted
from shardgen.inputs.readers.base import slices
from shardgen.inputs.readers.compression import CODECS
from shardgen.tools.export.base import ExportOptions
from shardgen.tools.export.parts import each_part, part_columns
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import STATUSES

# Spreadsheets skip leading blanks, and East Asian ones also act on the full-width signs.
FORMULA = re.compile(r"[\t\r\n]|[\s\0-\x1f\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?%?")  # which starts like one, and is none


def export_jsonl(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    return to_file(published, options, partial(write_lines, _exported(published, options)))


def export_csv(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    names = part_columns(published.schema.names) if options.each_part else published.schema.names
    write = partial(_write_csv, names, _exported(published, options))
    # Without the mark, Excel reads a CSV file in the machine's own code page.
    return to_file(published, options, write, "utf-8-sig")


def to_file(
    published: PublishedResults, options: ExportOptions, write: Callable[[TextIO], int], encoding: str = "utf-8"
) -> Iterator[str]:
    """Or to standard output. `write` returns the number of rows."""
    if (target := options.to) is None:
        stream = io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="")
        try:
            write(stream)
        finally:
            stream.detach()
        return
    if target.name.lower().endswith(tuple(CODECS)):
        raise BadJobError("-o takes a plain .jsonl or .csv file, and does not compress")
    if target.resolved().below(published.output.location.resolved()):
        raise BadJobError(f"{target} lies in the output folder, whose readers would take it for a result")
    if target.stat() and not options.overwrite:
        raise BadJobError(f"{target} exists; add --overwrite to replace it")
    try:
        with tempfile.TemporaryFile() as file:
            rows = write(stream := io.TextIOWrapper(file, encoding, newline=""))
            target.put(stream.detach(), None, replace=options.overwrite)
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
    yield f"{counted(rows, 'row')} written to {target}"


def write_lines(objects: Iterable[dict[str, Any]], stream: TextIO) -> int:
    """Returns the number of rows."""
    rows = 0
    for values in objects:
        line = json.dumps(values, ensure_ascii=False)
        # Some readers end a line at these too.
        stream.write(re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")
        rows += 1
    return rows


def json_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    return (dict(zip(names, values, strict=True)) for values in _rows(slices(batch)))


def _exported(published: PublishedResults, options: ExportOptions) -> Iterator[dict[str, Any]]:
    batches = published.batches(STATUSES if options.each_part else options.statuses)
    rows = (row for batch in batches for row in json_rows(batch))
    if not options.each_part:
        return rows
    return (part for row in rows for part in each_part(row) if part["status"] in options.statuses)


def _write_csv(names: Iterable[str], objects: Iterable[dict[str, Any]], stream: TextIO) -> int:
    writer, rows = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC), 0
    writer.writerow(map(_cell, names))
    for values in objects:
        writer.writerow(map(_cell, values.values()))
        rows += 1
    return rows


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value) else value


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        # Python has neither nanoseconds nor every year that Parquet can hold.
        columns = (
            column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in batch.columns
        )
        yield from zip(*(map(_as_json, column.to_pylist()) for column in columns), strict=True)


def _as_json(value: Any) -> Any:
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):  # text, from writers that do not mark it as such
        try:
            return value.decode()
        except UnicodeError:
            return base64.b64encode(value).decode()
    return str(value)
