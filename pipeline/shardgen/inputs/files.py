"""An input file of any form: what it holds, and reading ranges of its rows."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import unquote

import pyarrow as pa

from shardgen.errors import BadJobError, escaped
from shardgen.inputs.layouts import KnownLayout, known_layout
from shardgen.inputs.media_cells import are_documents
from shardgen.inputs.readers import arrow, delimited, jsonl, lines, parquet, webdataset
from shardgen.inputs.readers.base import LABELS, Batches, Cursor, Layout, Reader, ScanOptions, python_values
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.tar import DamagedTarError
from shardgen.media.document import DOCUMENT
from shardgen.stores.base import Entry
from shardgen.stores.location import Location
from shardgen.types.cells import has_value

if TYPE_CHECKING:
    from shardgen.inputs.columns import Columns
    from shardgen.inputs.sources import FoundFile

# Looked for in folders, in this order.
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
# For a file that is named. Any other is taken for Parquet.
READERS: dict[str, Reader] = {
    **dict.fromkeys(ARROW_SUFFIXES, arrow),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".xlsx", ".xls"), delimited),
    ".txt": lines,
    ".tar": webdataset,
}


class LayoutCache(Protocol):
    def get(self, fact: str) -> Any: ...

    def add(self, fact: str, value: Any) -> None: ...


class JobInputs(Protocol):
    """The inputs that are other jobs' output folders. Each method gives None for any other input."""

    def files_in(self, folder: Location, output: Location) -> "list[FoundFile] | None": ...

    def open(self, location: Location, entry: Entry, source: str) -> "InputFile | None": ...


class ReadOptions(NamedTuple):
    """How a job reads its files."""

    scan: ScanOptions
    for_template: Sequence[str] = ()  # these may also be in a folder's name, as in day=1
    cache: LayoutCache | None = None  # keeps what was learnt by reading a whole file
    finds_media: bool = False  # whether a table's known layout may say where its media is
    earlier_jobs: JobInputs | None = None


@dataclass(frozen=True)
class InputFile:
    """An inspected input file of any format. `RowReader` reads its rows."""

    source: str
    location: Location
    entry: Entry
    layout: Layout
    reader: Reader | None = field(compare=False)  # None in a subclass that makes its own batches
    partition: Mapping[str, str | None] = field(default_factory=dict, kw_only=True)  # columns in its path
    known: KnownLayout | None = field(default=None, kw_only=True)
    read_options: ReadOptions = field(default=ReadOptions(ScanOptions()), compare=False, kw_only=True)

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def schema(self) -> pa.Schema:
        added = dict.fromkeys(self.partition, pa.string()) | (self.known.added if self.known else {})
        return pa.schema([*self.layout.schema, *added.items()]) if added else self.layout.schema

    @property
    def is_counted(self) -> bool:
        return self.layout.is_counted

    @property
    def exact_rows(self) -> int | None:
        return self.rows if self.is_counted else None

    @property
    def media_columns(self) -> list[str]:
        """The columns or members in which its layout has the media."""
        return [self.known.column] if self.known else list(self.layout.dialect.get("media", ()))

    @property
    def members_met(self) -> list[str]:
        """Those, and a tar's members that are neither media nor text."""
        return [*self.media_columns, *self.layout.dialect.get("unused", ())]

    @property
    def has_parts(self) -> bool | None:
        """None if only its rows can tell."""
        return self.layout.dialect.get("has_parts")

    @property
    def remote_group_rows(self) -> int:
        """How many rows have to be downloaded together. A row group can only be read from its start."""
        return int(self.layout.dialect.get("group_rows", 1)) if self.location.origin else 1

    @property
    def request_options(self) -> list[str]:
        """The names of those that its OpenAI requests have."""
        return list(self.layout.dialect.get("options", ()))

    @property
    def signature(self) -> str:
        return self.layout.signature

    @cached_property
    def has_documents(self) -> bool:
        """Whether its column of that name holds PDFs, by its first values."""
        names = [name for name in DOCUMENT.columns if name in self.layout.schema.names]
        if self.entry.is_folder or any("binary" in str(self.schema.field(name).type) for name in names):
            return True
        with suppress(BadJobError), closing(self.batches(names)) as batches:
            for _, batch in batches:
                if cells := [cell for name in names for cell in python_values(batch[name]) if has_value(cell)]:
                    return are_documents(cells)
        return False

    def own_columns(self, columns: "Columns") -> "Columns | None":
        """For a subclass that knows which of its columns make a request."""
        return None

    def batches(self, columns: list[str] | None = None, cursor: Cursor = int) -> Batches:
        assert self.reader
        for first, batch in self.reader.read(
            self.location, self.entry, self.layout, cursor, None if self.known else columns
        ):
            for name, values in self.known.columns(batch).items() if self.known else ():
                batch = batch.append_column(name, values)
            for name, value in self.partition.items():
                if name in batch.schema.names:  # a later sample of a tar has it too
                    continue
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), batch.num_rows))
            yield first, batch

    def count_up_to(self, limit: int) -> int:
        """Reads only a tar's headers, and no more of them than it must."""
        count = 0
        with suppress(DamagedTarError), closing(self.batches([])) as batches:
            while count < limit and (found := next(batches, None)):
                count = found[0] + found[1].num_rows
        return min(count, limit)

    def entry_now(self) -> Entry | None:
        return self.location.stat()


def inspect_file(location: Location, entry: Entry, source: str, read_options: ReadOptions) -> InputFile:
    if read_options.earlier_jobs and (joined := read_options.earlier_jobs.open(location, entry, source)):
        return joined
    layout, reader = _scan(location, entry, read_options)
    partition = {
        name: value
        for name, value in partitions_in(location.path).items()
        if name in read_options.for_template and name not in layout.schema.names
    }
    is_table = read_options.finds_media and layout.is_table
    known = known_layout(location.name, source, layout.schema, read_options.for_template) if is_table else None
    return InputFile(
        source, location, entry, layout, reader, partition=partition, known=known, read_options=read_options
    )


def partitions_in(path: str) -> dict[str, str | None]:
    """The columns in a file's folders' names, as in lang=en/."""
    pairs = (folder.partition("=") for folder in escaped(path).split("/")[:-1] if "=" in folder[1:])
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, _, value in pairs}


def _scan(location: Location, entry: Entry, read_options: ReadOptions) -> tuple[Layout, Reader]:
    reader = READERS.get(suffix_of(location.name), parquet)
    options = read_options.scan
    # The number rises when a reader learns more of a file than an earlier release stored.
    fact = f"layout 3 {location} {entry.stamp} {list(options.names)} {options.encoding}"
    if read_options.cache and (known := read_options.cache.get(fact)):
        return Layout(**known | {"schema": parse_schema(known["schema"])}), reader
    if reader not in (parquet, webdataset) and entry.size > 4 and location.read(0, 4) == b"PAR1":
        reader = parquet
    layout = reader.scan(location, entry, options)
    if not layout.is_counted:  # it was not read whole, so there is nothing to keep
        return layout, reader
    if len(set(layout.schema.names)) < len(layout.schema.names):
        raise BadJobError(f"input {location} has two columns of one name: {', '.join(layout.schema.names)}")
    text = schema_text(with_labels(layout.schema).remove_metadata())
    if read_options.cache and (reader is not parquet or location.origin):  # a footer costs a store two requests
        read_options.cache.add(fact, vars(layout) | {"schema": text})
    return replace(layout, schema=parse_schema(text)), reader


def with_labels(schema: pa.Schema) -> pa.Schema:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names:
                labelled = schema.field(name).with_metadata({LABELS: json.dumps(feature["names"])})
                schema = schema.set(schema.get_field_index(name), labelled)
    return schema


class RowReader:
    """Reads ranges of rows. Most forms cannot be entered midway, so a later range goes on from the last.

    A range may reach past the end of a tar.
    """

    def __init__(self) -> None:
        self._file: InputFile | None = None
        self._batches: Iterator[tuple[int, pa.RecordBatch]] = iter(())
        self._position = 0  # the next row
        self._held: tuple[int, pa.RecordBatch] | None = None  # the batch in which the last range ended

    def read(self, file: InputFile, start: int, stop: int) -> Batches:
        if file != self._file or start < self._position:
            self._file, self._batches, self._held = file, file.batches(cursor=lambda: self._position), None
        self._position = start
        while self._position < stop:
            if not (held := self._held or next(self._batches, None)):
                if not file.is_counted:
                    return
                raise BadJobError(f"cannot read {file.location}: it ends after {self._position} of {stop} rows")
            (first, batch), start = held, self._position
            end = min(stop, first + batch.num_rows)
            self._position, self._held = max(start, end), held if end < first + batch.num_rows else None
            if end > start:
                yield start, batch.slice(start - first, end - start)


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)  # one object for the thousands of files that have the same
def parse_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
