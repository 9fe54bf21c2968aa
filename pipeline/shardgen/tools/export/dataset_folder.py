"""The folder of an exported dataset: whether it may be written, and filling it with files of bounded size."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shardgen.errors import BadJobError, JobError
from shardgen.inputs.readers.parquet import opened
from shardgen.outputs.job_results import JobResults
from shardgen.stores.base import Entry
from shardgen.stores.location import METADATA_FOLDER, Location

FILE_BYTES = 256 << 20
ROW_GROUP_BYTES, ROW_GROUP_ROWS = 32 << 20, 16384
NAME = re.compile(r"train-\d{5,}\.parquet")  # `datasets` takes the split's name from it
MARK = b"shardgen.dataset"  # in the footer of each file, so that no one else's is ever replaced
STAGING = ".shardgen"  # hidden, so that readers of the folder pass over it
NOTES = re.compile(r"\..*|(readme|licen[cs]e)(\.md)?", re.IGNORECASE)  # which are no part of a dataset's rows


class DatasetFolder:
    """On a disk, a failed export leaves the folder as it was. A store cannot rename, so there it leaves no files."""

    def __init__(self, folder: Location, results: JobResults, overwrite: bool) -> None:
        self._folder, self._staging = folder, folder if folder.origin else folder / STAGING
        require_apart(folder, results)
        if (entry := folder.stat()) and not entry.is_folder:
            raise BadJobError(f"{folder} is a file, and --format parquet writes a folder")
        entries = [entry for entry in folder.entries() if not NOTES.fullmatch(entry.name)]
        if other := next((entry for entry in entries if not self._is_ours(entry)), None):
            raise BadJobError(f"{folder} holds {other.name}, which no export of a dataset wrote; choose another -o")
        if entries and not overwrite:
            raise BadJobError(f"{folder} holds a dataset; add --overwrite to replace it")

    def write(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> int:
        """Returns the number of files."""
        groups, names = row_groups(batches), list[str]()
        try:
            group = next(groups, None)  # most faults of the input show here, before anything is deleted
            _clear(self._staging)
            try:
                while group is not None:
                    names.append(f"train-{len(names):05}.parquet")
                    self._write_file(self._staging / names[-1], schema, group, groups)
                    group = next(groups, None)
            except BaseException:
                _clear(self._staging)
                raise
            if self._staging != self._folder and names:
                _clear(self._folder)
                for name in names:
                    Path((self._staging / name).path).replace((self._folder / name).path)
        except OSError as error:
            raise JobError(f"cannot write to {self._folder}: {error.strerror or error}") from error
        finally:
            with suppress(OSError):
                if self._staging != self._folder:
                    Path(self._staging.path).rmdir()
        return len(names)

    def _write_file(self, target: Location, schema: pa.Schema, first: pa.Table, groups: Iterator[pa.Table]) -> None:
        if scratch := None if target.origin else Path(self._staging.path):
            scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=scratch) as file:
            write_file(file, schema, first, groups)
            target.put(file, None)

    def _is_ours(self, entry: Entry) -> bool:
        with suppress(BadJobError):
            if NAME.fullmatch(entry.name) and not entry.is_folder:
                with opened(self._folder / entry.name, entry) as file:
                    return MARK in (file.metadata.metadata or {})
        return False


def write_file(file: IO[bytes], schema: pa.Schema, first: pa.Table, groups: Iterator[pa.Table]) -> int:
    """Takes row groups until the file is full. Returns its rows."""
    rows = 0
    with pq.ParquetWriter(file, schema) as writer:
        writer.add_key_value_metadata({MARK: "1"})
        for group in chain([first], groups):
            writer.write_table(group)
            rows += len(group)
            if file.tell() >= FILE_BYTES:
                break
    return rows


def require_apart(folder: Location, results: JobResults) -> None:
    """A later run or audit of a job would take an export's files for results, or for new input."""
    real = place = folder.resolved()
    while place != place.parent:
        with suppress(OSError):  # a role may not see the folders above its own
            if (place / METADATA_FOLDER).stat():
                raise BadJobError(f"{folder} lies in the output folder {place}; choose another -o")
        place = place.parent
    for job in results.lineage():
        for root in map(folder.stores.at, job.manifest.roots):
            if real == root.resolved() or (real.below(root.resolved()) and str(root) in job.manifest.inputs):
                raise BadJobError(f"{folder} lies in {root}, where the job reads; choose another -o")


def _clear(folder: Location) -> None:
    for entry in folder.entries(lambda name: bool(NAME.fullmatch(name))):
        if not entry.is_folder:
            (folder / entry.name).delete()


def row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size, rows = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        held.append(batch)
        size, rows = size + batch.nbytes, rows + len(batch)
        if size >= ROW_GROUP_BYTES or rows >= ROW_GROUP_ROWS:
            yield pa.Table.from_batches(held)
            held, size, rows = [], 0, 0
    yield from [pa.Table.from_batches(held)] if held else ()
