"""Parquet: known by its footer, and read as a stream."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow.parquet as pq

from shardgen.inputs.readers.base import (
    BATCH_BYTES,
    BATCH_ROWS,
    Batches,
    Cursor,
    Layout,
    ScanOptions,
    buffer_bytes,
    read_as,
)
from shardgen.stores.base import Entry
from shardgen.stores.location import Location


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    with opened(location, entry) as file:
        footer = location.read(max(0, entry.size - file.metadata.serialized_size - 8), entry.size)
        signature = f"{entry.size}:{hashlib.sha256(footer).hexdigest()[:32]}"
        group_rows = file.metadata.row_group(0).num_rows if file.num_row_groups else 0
        return Layout(file.metadata.num_rows, file.schema_arrow, signature, {"group_rows": max(1, group_rows)})


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    return read_batches(location, entry, columns, cursor)


def read_batches(location: Location, entry: Entry, columns: list[str] | None = None, cursor: Cursor = int) -> Batches:
    """Small batches. A row group can only be read from its start."""
    with opened(location, entry) as file:
        end = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            first, end = end, end + group.num_rows
            if end > max(first, cursor()):
                # A dictionary stores a value in a few bits, and it takes about eight bytes once it is read.
                values = sum(group.column(number).num_values for number in range(group.num_columns))
                size = max(
                    1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size, 8 * values))
                )
                for batch in file.iter_batches(size, [index], columns, use_threads=False):
                    yield first, batch
                    first += batch.num_rows
                    if cursor() >= end:
                        break


@contextmanager
def opened(location: Location, entry: Entry) -> Iterator[pq.ParquetFile]:
    with read_as("Parquet", location, entry), location.open(entry.size) as stream:
        # Without a buffer size, pyarrow reads each column of a row group whole, however large.
        yield pq.ParquetFile(stream, buffer_size=buffer_bytes(location), pre_buffer=False)
