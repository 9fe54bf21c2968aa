"""Arrow IPC files and streams, in which `datasets` saves and caches its rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from shardgen.inputs.readers.base import (
    BATCH_BYTES,
    BATCH_ROWS,
    Batches,
    Cursor,
    Layout,
    ScanOptions,
    buffer_bytes,
    read_as,
    signature_of_ends,
)
from shardgen.stores.base import Entry
from shardgen.stores.location import Location


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    # Mapped, so that counting the rows does not read their values.
    with _opened(location, entry, mapped=not location.origin) as (schema, batches):
        return Layout(sum(batch.num_rows for batch in batches), schema, signature_of_ends(location, entry))


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    # Not mapped: the process would die if the file were cut meanwhile.
    with _opened(location, entry, mapped=False) as (_, batches):
        first = 0
        for batch in batches:
            size = max(1, min(BATCH_ROWS, BATCH_BYTES * batch.num_rows // max(1, batch.nbytes)))
            for offset in range(max(0, cursor() - first), batch.num_rows, size):
                # Copied, or a few ids that wait for their results would keep all of the batch's pictures alive.
                yield first + offset, pa.concat_batches([batch.slice(offset, size)])
            first += batch.num_rows


@contextmanager
def _opened(location: Location, entry: Entry, mapped: bool) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with (
        read_as("Arrow", location, entry),
        pa.memory_map(os.fsencode(location.path))
        if mapped
        else location.in_pieces(entry.size, buffer_bytes(location)) as stream,
    ):
        if location.read(0, 6) == b"ARROW1":
            file = pa.ipc.open_file(stream)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
            yield batches.schema, batches
