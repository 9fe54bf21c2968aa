"""Result files and checkpoints: built in a temporary file, with a checksum and metadata in the footer."""

import base64
import gzip
import hashlib
import io
import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.causes import Cause
from shardgen.errors import BadJobError, is_transient
from shardgen.inputs.readers.base import ENDPOINT, python_rows, read_as
from shardgen.inputs.readers.parquet import opened, read_batches
from shardgen.outputs.answers import RowResult, result_columns
from shardgen.outputs.folder import ListedFile, OutputFolder
from shardgen.outputs.schema import answer_fields_in
from shardgen.stores.location import Location
from shardgen.types.media import FileRead

METADATA_KEY = b"shardgen"
# The rows that are not ok, by cause. A job that an earlier release began has no column for that.
CAUSES_KEY = b"shardgen.causes"
# The rows that were OpenAI requests, by any endpoint other than chat, so that an export can answer in its form.
ENDPOINTS_KEY = b"shardgen.endpoints"
# The length of the list of files that the answers were made from. That list lies just before the footer, where no
# Parquet reader has to parse it.
READS_KEY = b"shardgen.reads"
FILES = "files"  # among a file's `uses`, if it has that list
# The SHA-256 of the whole file, computed with zeros where it is stored.
CHECKSUM_KEY, BLANK_CHECKSUM = b"shardgen.sha256", b"0" * 64
ROW_GROUP_ROWS = 16384
ROW_GROUP_BYTES = 16 << 20
BLOCK_BYTES = 8 << 20
UNCOUNTED = -1
# A checkpoint with this ending has parts of rows that are not finished, and no row's result. Each of its rows has the
# parts that were answered since the last one. A row with the status SPLIT lists all of its parts.
PARTS_CHECKPOINT, SPLIT = ".parts.checkpoint", "split"


@dataclass(frozen=True)
class FileMetadata:
    """What a result file or checkpoint says of itself, in its footer. The field names are part of the output format."""

    source: str
    start: int
    rows: int  # how many of the shard's rows had been read. A result file answers all of those, a checkpoint only some
    input_digest: str  # of those rows
    input_stamp: str  # of the file that they were read from
    input_rows: int  # of that whole file; UNCOUNTED for a tar that was not read to its end
    fingerprint: str
    uses: Sequence[str]  # the settings that are in the fingerprint for these rows
    round: int  # of --retry-failed
    retry_limit: int  # the max_new_tokens of that retry; 0 from an ordinary run
    counts: Mapping[str, int]  # by status


class SavedFile(NamedTuple):
    """A result file or a checkpoint that is whole."""

    file: ListedFile
    metadata: FileMetadata

    @property
    def is_checkpoint(self) -> bool:
        return self.file.entry.name.endswith(".checkpoint")

    @property
    def has_only_parts(self) -> bool:
        return self.file.entry.name.endswith(PARTS_CHECKPOINT)


def read_metadata(file: ListedFile) -> FileMetadata | None:
    """Reads every byte. None for a file that is gone, damaged or not ours."""
    size = file.entry.size
    try:
        with file.location.open(size) as stream:
            footer = pq.read_metadata(stream)
            checksum, metadata = ((footer.metadata or {})[key] for key in (CHECKSUM_KEY, METADATA_KEY))
            is_whole = _checksum(stream, size - footer.serialized_size - 8, checksum)[1] == checksum
            return FileMetadata(**json.loads(metadata)) if is_whole else None
    except (FileNotFoundError, KeyError, TypeError, ValueError, pa.ArrowException) as error:
        if is_transient(error):
            raise
        return None
    except OSError as error:
        if error.errno is None:  # pyarrow gives none for a garbled footer
            return None
        if is_transient(error):
            raise
        raise BadJobError(f"cannot read {file.location}: {error.strerror}") from error


def read_causes(saved: SavedFile) -> dict[int, Cause]:
    """Returns the causes by row of the file. A file from before the codes has none."""
    return {} if saved.metadata.counts.keys() <= {"ok"} else read_by_row(saved, CAUSES_KEY)


def read_by_row(saved: SavedFile, key: bytes) -> dict[int, Any]:
    with opened(*saved.file) as file:
        stored = file.metadata.metadata.get(key)
    by_value = json.loads(zlib.decompress(base64.b64decode(stored))) if stored else {}
    return {row: value for value, rows in by_value.items() for row in rows}


def read_reads(saved: SavedFile) -> Iterator[tuple[int, list[FileRead]]]:
    """For each row of the file that has any, in order: its index, and the files that its answer was made from."""
    if FILES not in saved.metadata.uses:
        return
    with opened(*saved.file) as file:
        end = saved.file.entry.size - 8 - file.metadata.serialized_size
        packed = saved.file.location.read(end - int(file.metadata.metadata[READS_KEY]), end)
    with read_as("a result file", *saved.file):  # another worker may have replaced it since it was listed
        for line in gzip.GzipFile(fileobj=io.BytesIO(packed)):
            index, reads = json.loads(line)
            yield index, [FileRead(*read) for read in reads]


def read_results(saved: SavedFile) -> Iterator[tuple[int, RowResult]]:
    """Each with its row of the shard's source, in row order."""
    causes, reads = read_causes(saved), read_reads(saved)
    pending = next(reads, None)
    with opened(*saved.file) as file:
        columns = checkpoint_schema(file.schema_arrow).names
    for first, batch in read_batches(*saved.file, columns):
        for index, values in enumerate(python_rows(batch), first):
            row, its_reads = values.pop("row"), list[FileRead]()  # always 0 in a media shard's result file
            if pending and pending[0] == index:
                its_reads, pending = pending[1], next(reads, None)
            result = RowResult(values | {"cause": causes.get(index)}, its_reads)
            yield row if saved.is_checkpoint else saved.metadata.start + index, result


def checkpoint_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([("row", pa.int64()), *answer_fields_in(schema)])


class ResultFileWriter:
    """Takes results in row order. Nothing is visible, or left behind, until `publish`."""

    def __init__(self, output: OutputFolder, schema: pa.Schema) -> None:
        self.counts: Counter[str] = Counter()
        self._output, self._schema = output, schema
        self._rows_by_value = {key: defaultdict[str, list[int]](list) for key in (CAUSES_KEY, ENDPOINTS_KEY)}
        self._packer, self._reads = zlib.compressobj(wbits=31), list[bytes]()  # as gzip
        self._pending: list[pa.RecordBatch] = []
        self._pending_rows = self._pending_bytes = 0
        with output.writing():
            self._file = output.temporary_file()
            self._writer = pq.ParquetWriter(self._file, schema, compression="zstd")

    @property
    def has_reads(self) -> bool:
        return bool(self._reads)

    def append(self, input_values: Mapping[str, pa.Array], results: Sequence[RowResult]) -> None:
        """`input_values` has the columns that do not come from the results."""
        for index, result in enumerate(results, self.counts.total()):
            if result.cause:
                self._rows_by_value[CAUSES_KEY][result.cause].append(index)
            if result.reads:
                self._reads.append(self._packer.compress(json.dumps([index, result.reads]).encode() + b"\n"))
        endpoints = input_values[ENDPOINT].to_pylist() if ENDPOINT in input_values else []
        for index, endpoint in enumerate(endpoints, self.counts.total()):
            if endpoint not in (None, "chat"):
                self._rows_by_value[ENDPOINTS_KEY][endpoint].append(index)
        self.counts.update(result.status for result in results)
        answers = result_columns(results, answer_fields_in(self._schema))
        self._pending.append(batch := pa.RecordBatch.from_pydict({**input_values, **answers}, self._schema))
        self._pending_rows += batch.num_rows
        self._pending_bytes += batch.nbytes
        if self._pending_rows >= ROW_GROUP_ROWS or self._pending_bytes >= ROW_GROUP_BYTES:
            self._flush()

    def publish(self, location: Location, metadata: FileMetadata) -> int:
        """Returns the file's size."""
        self._flush()
        with self._output.writing():
            reads = b"".join([*self._reads, self._packer.flush()]) if self._reads else b""
            if reads:
                self._writer.add_key_value_metadata({READS_KEY: str(len(reads))})
            for key, rows in self._rows_by_value.items():
                if rows:
                    self._writer.add_key_value_metadata(
                        {key: base64.b64encode(zlib.compress(json.dumps(rows).encode()))}
                    )
            self._writer.add_key_value_metadata(
                {METADATA_KEY: json.dumps(asdict(metadata)), CHECKSUM_KEY: BLANK_CHECKSUM}
            )
            self._writer.close()
            self._file.seek(-8, os.SEEK_END)
            footer_start = self._file.seek(-8 - int.from_bytes(self._file.read(4), "little"), os.SEEK_END)
            footer = self._file.read()
            self._file.seek(footer_start)
            footer_start += self._file.write(reads)
            self._file.write(footer)
            position, checksum = _checksum(self._file, footer_start, BLANK_CHECKSUM)
            self._file.seek(position)
            self._file.write(checksum)
            size = self._file.seek(0, os.SEEK_END)
        self._output.put(location, self._file)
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


def _checksum(file: IO[bytes], footer_start: int, present: bytes) -> tuple[int, bytes]:
    """Returns the checksum's offset, and its correct value. `present` is what the file has there now."""
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, footer_start, BLOCK_BYTES):
        digest.update(file.read(min(BLOCK_BYTES, footer_start - start)))
    footer = file.read(BLOCK_BYTES)
    while more := file.read(BLOCK_BYTES):
        footer += more
    offset = footer.index(present, footer.rindex(CHECKSUM_KEY))
    digest.update(footer[:offset] + BLANK_CHECKSUM + footer[offset + len(BLANK_CHECKSUM) :])
    return footer_start + offset, digest.hexdigest().encode()
