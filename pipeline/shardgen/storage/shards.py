"""A shard: one input file, known by its footer and read as a stream."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.errors import BadJobError, is_passing, one_line

BATCH_ROWS = 256
BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Shard:
    source: str
    path: Path
    rows: int
    schema: pa.Schema
    signature: str  # of the file's size and footer: cheap, and changed by nearly every edit


def inspect_shard(path: Path, source: str) -> Shard:
    with _opened(path) as file:
        schema = file.schema_arrow.remove_metadata()
        if len(set(schema.names)) < len(schema.names):
            raise BadJobError(f"input {path} has two columns of one name: {', '.join(schema.names)}")
        with path.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - file.metadata.serialized_size - 8))
            signature = f"{size}:{hashlib.sha256(stream.read()).hexdigest()[:32]}"
        return Shard(source, path, file.metadata.num_rows, schema, signature)


def read_batches(
    path: Path, start: int, stop: int, columns: list[str] | None = None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Rows `start` to `stop` in small batches, each with the number of its first row."""
    with _opened(path) as file:
        first = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if not group.num_rows or first + group.num_rows <= start:
                first += group.num_rows
                continue
            size = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(size, [index], columns, use_threads=False):
                low, high = max(start, first), min(stop, first + batch.num_rows)
                if low < high:
                    yield low, batch.slice(low - first, high - low)
                first += batch.num_rows
                if first >= stop:
                    return
        if first < stop:
            raise BadJobError(f"cannot read {path}: it ends after {first} rows, and {stop} were expected")


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer size, pyarrow reads each column of a row group whole, however large.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        if is_passing(error):
            raise
        raise BadJobError(f"cannot read {path} as Parquet: {one_line(str(error))}") from error
