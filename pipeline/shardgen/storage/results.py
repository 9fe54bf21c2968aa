"""Result files and checkpoints: built whole out of sight, sealed, and able to say what they hold."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.errors import BadJobError, is_passing
from shardgen.records import Result
from shardgen.storage.output import Listed, OutputFolder
from shardgen.storage.readers.parquet import read_batches
from shardgen.storage.schema import ANSWER_FIELDS
from shardgen.stores.location import Location

RECEIPT_KEY = b"shardgen"
# The SHA-256 of the whole file, taken with zeros in the seal's own place.
SEAL_KEY, BLANK_SEAL = b"shardgen.sha256", b"0" * 64
CHECKPOINT_SCHEMA = pa.schema([("row", pa.int64()), *ANSWER_FIELDS])
ROW_GROUP_ROWS = 16384
ROW_GROUP_BYTES = 16 << 20
BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Receipt:
    """Kept in a file's own footer, so that the rows and their bookkeeping appear together."""

    source: str
    start: int
    rows: int  # the shard's first so many were read. A result file answers them all, and a checkpoint some
    input_digest: str  # of those rows
    input_stamp: str  # of the file that they were read from
    input_rows: int  # of that whole file
    fingerprint: str
    uses: Sequence[str]  # the settings that are in the fingerprint for these rows
    round: int  # of --retry-failed
    retry_limit: int  # the max_new_tokens of that retry; 0 from an ordinary run
    counts: Mapping[str, int]  # by status


class Saved(NamedTuple):
    """A result file or a checkpoint that is whole."""

    file: Listed
    receipt: Receipt

    @property
    def is_checkpoint(self) -> bool:
        return self.file.entry.name.endswith(".checkpoint")


def read_receipt(file: Listed) -> Receipt | None:
    """Reads every byte. None for a file that is gone, damaged or not ours."""
    size = file.entry.size
    try:
        with file.place.open(size) as stream:
            footer = pq.read_metadata(stream)
            seal, receipt = ((footer.metadata or {})[key] for key in (SEAL_KEY, RECEIPT_KEY))
            is_whole = _seal(stream, size - footer.serialized_size - 8, seal)[1] == seal
            return Receipt(**json.loads(receipt)) if is_whole else None
    except (FileNotFoundError, KeyError, TypeError, ValueError, pa.ArrowException) as error:
        if is_passing(error):
            raise
        return None
    except OSError as error:
        if error.errno is None:  # pyarrow gives none for a garbled footer
            return None
        if is_passing(error):
            raise
        raise BadJobError(f"cannot read {file.place}: {error.strerror}") from error


def read_results(saved: Saved) -> Iterator[tuple[int, Result]]:
    """Each with its row of the shard's source, in row order."""
    for first, batch in read_batches(*saved.file, CHECKPOINT_SCHEMA.names):
        for position, fields in enumerate(batch.to_pylist(), saved.receipt.start + first):
            row = fields.pop("row")  # in an album's result file, that of the row's own file
            yield row if saved.is_checkpoint else position, Result(**fields)


class ResultWriter:
    """Takes results in row order. Nothing is visible, or left behind, until `publish`."""

    def __init__(self, output: OutputFolder, schema: pa.Schema) -> None:
        self.counts: Counter[str] = Counter()
        self._output, self._schema = output, schema
        self._pending: list[pa.RecordBatch] = []
        self._pending_rows = self._pending_bytes = 0
        with output.writing():
            self._file = output.temporary_file()
            self._writer = pq.ParquetWriter(self._file, schema, compression="zstd")

    def append(self, side: Mapping[str, pa.Array], results: Sequence[Result]) -> None:
        """`side` has the columns that do not come from the results."""
        self.counts.update(result.status for result in results)
        answers = {
            field.name: pa.array([getattr(result, field.name) for result in results], field.type)
            for field in ANSWER_FIELDS
        }
        self._pending.append(batch := pa.RecordBatch.from_pydict({**side, **answers}, self._schema))
        self._pending_rows += batch.num_rows
        self._pending_bytes += batch.nbytes
        if self._pending_rows >= ROW_GROUP_ROWS or self._pending_bytes >= ROW_GROUP_BYTES:
            self._flush()

    def publish(self, place: Location, receipt: Receipt) -> int:
        """Returns the file's size."""
        self._flush()
        with self._output.writing():
            footer_start = self._file.tell()
            self._writer.add_key_value_metadata({RECEIPT_KEY: json.dumps(asdict(receipt)), SEAL_KEY: BLANK_SEAL})
            self._writer.close()
            position, seal = _seal(self._file, footer_start, BLANK_SEAL)
            self._file.seek(position)
            self._file.write(seal)
            size = self._file.seek(0, os.SEEK_END)
        self._output.put(place, self._file)
        return size

    def close(self) -> None:
        for open_thing in (self._writer, self._file):
            with suppress(OSError):  # closing writes, and a full disk may be why we are here
                open_thing.close()

    def _flush(self) -> None:
        if self._pending:
            with self._output.writing():
                self._writer.write_table(pa.Table.from_batches(self._pending, self._schema))
            self._pending, self._pending_rows, self._pending_bytes = [], 0, 0


def _seal(file: IO[bytes], footer_start: int, present: bytes) -> tuple[int, bytes]:
    """Where the seal is, and what it should be. Its place now holds `present`."""
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, footer_start, BLOCK_BYTES):
        digest.update(file.read(min(BLOCK_BYTES, footer_start - start)))
    footer = file.read(BLOCK_BYTES)
    while more := file.read(BLOCK_BYTES):
        footer += more
    offset = footer.index(present, footer.rindex(SEAL_KEY))
    digest.update(footer[:offset] + BLANK_SEAL + footer[offset + len(BLANK_SEAL) :])
    return footer_start + offset, digest.hexdigest().encode()
