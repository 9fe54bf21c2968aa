"""Result files: built whole out of sight, published in one step, and able to say what they hold."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.records import Result
from shardgen.storage.atomic import publish
from shardgen.storage.schema import ANSWER_FIELDS
from shardgen.storage.shards import Shard, read_batches

RECEIPT_KEY = b"shardgen"
ROW_GROUP_ROWS = 16384
ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Receipt:
    """Kept in a result file's own footer, so that the rows and their bookkeeping appear together."""

    source: str
    input_signature: str
    input_rows: int
    rows: int  # the input's first so many; fewer than input_rows after --limit
    counts: Mapping[str, int]  # by status


def read_receipt(path: Path) -> Receipt | None:
    """None for a file that is absent, damaged or not ours."""
    try:
        return Receipt(**json.loads((pq.read_metadata(path).metadata or {})[RECEIPT_KEY]))
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
        return None
    except OSError as error:
        if error.errno:  # the disk's fault; pyarrow gives no errno for a garbled footer
            raise
        return None


def result_batch(side: Mapping[str, pa.Array], results: Sequence[Result], schema: pa.Schema) -> pa.RecordBatch:
    answers = {
        field.name: pa.array([getattr(result, field.name) for result in results], field.type) for field in ANSWER_FIELDS
    }
    return pa.RecordBatch.from_pydict({**side, **answers}, schema)


class ResultWriter:
    """Takes one shard's results in input order. Nothing is visible, or left behind, until `publish`."""

    def __init__(self, shard: Shard, path: Path, scratch: Path, schema: pa.Schema) -> None:
        self.counts: Counter[str] = Counter()
        self._shard, self._path, self._scratch, self._schema = shard, path, scratch, schema
        # Nameless, so that even SIGKILL leaves no half-written file.
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._writer = pq.ParquetWriter(self._file, schema, compression="zstd")
        self._pending: list[pa.RecordBatch] = []

    def keep_published(self, rows: int) -> None:
        """Starts from the rows that a limited run published."""
        for _, batch in read_batches(self._path, 0, rows):
            self.append(batch.cast(self._schema))

    def append(self, batch: pa.RecordBatch) -> None:
        self.counts.update(batch.column("status").to_pylist())
        self._pending.append(batch)
        rows, size = sum(map(len, self._pending)), sum(pending.nbytes for pending in self._pending)
        if rows >= ROW_GROUP_ROWS or size >= ROW_GROUP_BYTES:
            self._flush()

    def publish(self) -> None:
        self._flush()
        shard = self._shard
        receipt = Receipt(shard.source, shard.signature, shard.rows, self.counts.total(), dict(self.counts))
        self._writer.add_key_value_metadata({RECEIPT_KEY: json.dumps(asdict(receipt))})
        self._writer.close()
        self._file.seek(0)
        publish(self._file, self._path, self._scratch)
        self._file.close()

    def discard(self) -> None:
        for open_thing in (self._writer, self._file):
            with suppress(OSError):  # closing writes, and a full disk may be why we are here
                open_thing.close()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.Table.from_batches(self._pending, self._schema))
            self._pending = []
