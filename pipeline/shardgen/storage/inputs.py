"""An input file: known by its footer, and read as a stream."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.errors import BadJobError, is_passing, one_line
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

BATCH_ROWS = 256
BATCH_BYTES = 16 << 20
# Without a buffer size, pyarrow reads each column of a row group whole, however large. A request costs more.
DISK_BUFFER_BYTES, STORE_BUFFER_BYTES = 1 << 20, 8 << 20

Batches = Generator[tuple[int, pa.RecordBatch], None, None]  # each with the number of its first row


@dataclass(frozen=True)
class InputFile:
    source: str
    place: Location
    entry: Entry
    rows: int
    schema: pa.Schema
    signature: str  # of its size and footer: cheap, and different for nearly any two files


def inspect_file(place: Location, entry: Entry, source: str) -> InputFile:
    with opened(place, entry) as file:
        schema = _shared(file.schema_arrow.remove_metadata().serialize().to_pybytes())
        if len(set(schema.names)) < len(schema.names):
            raise BadJobError(f"input {place} has two columns of one name: {', '.join(schema.names)}")
        footer = place.read(max(0, entry.size - file.metadata.serialized_size - 8), entry.size)
        signature = f"{entry.size}:{hashlib.sha256(footer).hexdigest()[:32]}"
        return InputFile(source, place, entry, file.metadata.num_rows, schema, signature)


def read_batches(place: Location, entry: Entry, start: int = 0, columns: list[str] | None = None) -> Batches:
    """Small batches, from the start of the row group that holds row `start` to the file's end."""
    with opened(place, entry) as file:
        first = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if not group.num_rows or first + group.num_rows <= start:
                first += group.num_rows
                continue
            size = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(size, [index], columns, use_threads=False):
                yield first, batch
                first += batch.num_rows


class RowReader:
    """Reads ranges of rows. A row group can only be read from its start, so the next range goes on from the last."""

    def __init__(self) -> None:
        self._file: InputFile | None = None
        self._batches: Iterator[tuple[int, pa.RecordBatch]] = iter(())
        self._position, self._rest = 0, None  # the next row, and what is left of its batch

    def read(self, file: InputFile, start: int, stop: int) -> Batches:
        if file != self._file or start != self._position:
            self._file, self._batches, self._rest = file, read_batches(file.place, file.entry, start), None
        self._position = start
        while self._position < stop:
            first, batch = (self._position, self._rest) if self._rest else next(self._batches, (0, None))
            if batch is None:
                raise BadJobError(f"cannot read {file.place}: it ends after {self._position} of {stop} rows")
            batch = batch.slice(min(self._position - first, batch.num_rows))
            first, taken = self._position, min(batch.num_rows, stop - self._position)
            self._position, self._rest = first + taken, batch.slice(taken) if taken < batch.num_rows else None
            if taken:
                yield first, batch.slice(0, taken)


@contextmanager
def opened(place: Location, entry: Entry) -> Iterator[pq.ParquetFile]:
    buffer_size = STORE_BUFFER_BYTES if place.origin else DISK_BUFFER_BYTES
    try:
        if not entry.size:
            raise pa.ArrowInvalid("it is empty, or not a plain file")
        with place.open(entry.size) as stream:
            yield pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if is_passing(error):
            raise
        raise BadJobError(f"cannot read {place} as Parquet: {one_line(str(error))}") from error


@lru_cache(maxsize=256)
def _shared(schema: bytes) -> pa.Schema:
    """One object for the thousands of files that have the same."""
    return pa.ipc.read_schema(pa.py_buffer(schema))
