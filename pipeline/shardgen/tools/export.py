"""A job's published results as JSONL or CSV."""

import base64
import csv
import json
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.discovery import input_roots
from shardgen.inputs.files import parse_schema
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.state import OutputState
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.prepare.reach import Reach

WRITTEN, UNCHANGED = "written", "were there already, with the same text"
BY_STATUS = "were left out because of their status; --status chooses which to take"
PARTIAL = "tars end early, as the job has not answered all of their samples"
# Spreadsheets skip leading blanks, and East Asian ones also act on the full-width signs.
FORMULA = re.compile(r"[\t\r\n]|[\s\0-\x1f\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?%?")  # which starts like one, and is none


@dataclass
class Outcomes:
    """What became of an export's files or rows, each in words that follow a number. Any thread may add to it."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def undone(self) -> list[str]:
        """The outcomes of what the export was asked to do, and has not done."""
        return [outcome for outcome in self.counts if outcome not in (WRITTEN, UNCHANGED, BY_STATUS, PARTIAL)]

    def add(self, outcome: str, example: str, count: int = 1) -> None:
        with self._lock:
            self.counts[outcome] += count
            self.examples.setdefault(outcome, example)


class PublishedResults:
    """The results that an output folder has at this moment, in the job's order."""

    def __init__(self, output: OutputFolder) -> None:
        self.cache = VerificationCache(output, read_only=True)
        output_state = OutputState.read(output, self.cache)
        if (job := output_state.manifest.job) is None:
            raise BadJobError(f"{output.location} holds no job; give the --output of a run")
        self.output, self.manifest, self.job, self.schema = output, output_state.manifest, job, parse_schema(job.schema)
        saved = (state.published for state in output_state.states.values())
        self.saved = [file for file in saved if file and job.made(file.metadata)]
        self.rows = sum(file.metadata.rows for file in self.saved)
        self.rows_missing = sum(state.rows for state in output_state.states.values()) - self.rows

    @cached_property
    def columns(self) -> Columns:
        roots = input_roots(self.manifest.inputs, self.manifest.roots, self.output.location.stores)
        return replace(Columns.of(self.job.settings, self.job.is_early), roots=roots)

    def reach(self, folder: str | os.PathLike[str]) -> Reach:
        """What the job's runs allowed a row."""
        stores = self.output.location.stores
        return Reach.of(folder, stores, list(map(stores.at, self.manifest.media_roots)))

    def batches(self, statuses: Collection[str]) -> Iterator[pa.RecordBatch]:
        for saved in self.saved:
            for _, batch in read_batches(*saved.file):
                # Slices, as `filter` does not take every type.
                wanted = pc.is_in(batch["status"], pa.array(statuses)).to_pylist()
                yield from [batch] if all(wanted) else (batch.slice(n, 1) for n, is_in in enumerate(wanted) if is_in)


def write_jsonl(schema: pa.Schema, batches: Iterable[pa.RecordBatch], stream: TextIO) -> int:
    return write_lines((row for batch in batches for row in json_rows(batch)), stream)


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
    return (dict(zip(names, values, strict=True)) for values in _rows([batch]))


def write_csv(schema: pa.Schema, batches: Iterable[pa.RecordBatch], stream: TextIO) -> int:
    writer, rows = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC), 0
    writer.writerow(map(_cell, schema.names))
    for values in _rows(batches):
        writer.writerow(map(_cell, values))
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
