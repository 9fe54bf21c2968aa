"""What every reader of input files does."""

import hashlib
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from shardgen.errors import BadJobError, is_transient, one_line
from shardgen.inputs.readers.compression import DAMAGE
from shardgen.migration import Rules
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

BATCH_ROWS = 256
BATCH_BYTES, PYTHON_BYTES = 16 << 20, 512 << 10
# A request costs more than a read from a disk.
DISK_BUFFER_BYTES, STORE_BUFFER_BYTES = 1 << 20, 8 << 20
SIGNED_BYTES = 64 << 10

# Columns that a reader may add to a batch. They are in no digest or result.
PROBLEM = "shardgen:problem"  # why the row cannot be a request
CAUSE = "shardgen:cause"  # of that problem, unless it is bad_line
READS = "shardgen:reads"  # the `FileRead`s of the row's sidecars, as JSON
SOURCE, FOLDER = "shardgen:source", "shardgen:folder"  # where each row is a file of its own
ENDPOINT = "shardgen:endpoint"  # of an OpenAI request
OPTIONS = "shardgen:options"  # of an OpenAI request: its DIGESTED_OPTIONS, as a JSON object
BODY = "shardgen:body"  # of an OpenAI request: what else it asks for, as a JSON object
FRAMES = "shardgen:frames"  # of a tar's sample: one clip's pictures
KEY, IMAGES, VIDEOS = "shardgen:key", "shardgen:images", "shardgen:videos"  # where a layout fixes the id and the media
AUDIOS, DOCUMENTS = "shardgen:audios", "shardgen:documents"
MEDIA_COLUMNS = {"image": IMAGES, "video": VIDEOS, "audio": AUDIOS, "document": DOCUMENTS}  # by modality
CONTENT = "shardgen:content"  # a digest of the whole row, which stands for all of its columns
# With a column's name after it: what the digest takes for a value, where a release has corrected how that is read.
DIGESTED = "shardgen:digested:"
LABELS = b"shardgen:labels"  # in a field's metadata: the names of its numbered classes, as JSON

Batches = Generator[tuple[int, pa.RecordBatch], None, None]  # each with the number of its first row
# The first row that is still wanted. It may rise between batches, and a reader passes over what it cheaply can.
Cursor = Callable[[], int]


@dataclass(frozen=True)
class Layout:
    rows: int
    schema: pa.Schema
    signature: str  # cheap, and different for nearly any two files
    dialect: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the reader's own findings, as JSON
    remarks: Sequence[str] = field(default=(), compare=False)  # what it guessed or left out
    is_counted: bool = True  # whether `rows` is exact. Otherwise the file is one shard, which is read to its end
    schema_may_grow: bool = False  # whether `schema` was learnt from the first rows alone
    is_table: bool = True  # otherwise its rows are media, whose metadata is no part of a request


@dataclass(frozen=True)
class ScanOptions:
    """What a job's settings tell the readers."""

    names: Sequence[str] = ()  # the columns that it looks for, by which a text file's header is found
    encoding: str | None = None  # of text, if the user has named it
    named: Sequence[str] = ()  # the columns that its settings name
    optional: Sequence[str] = ()  # those of them that a row may lack
    members: Mapping[str, str] = field(default_factory=dict)  # by modality: what --image-column and the like name
    id: str = ""
    skip_existing: str | None = None
    rules: Rules = Rules()
    # What a reader has learnt from one file for all the others, and the lock for that.
    shared: dict[str, Any] = field(default_factory=dict, compare=False)
    lock: Any = field(default_factory=threading.Lock, compare=False)


class Reader(Protocol):
    """What each module in this package provides. `READERS` in `files.py` lists them by suffix."""

    def scan(self, location: Location, entry: Entry, options: ScanOptions) -> Layout: ...

    def read(
        self, location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None
    ) -> Batches:
        """At least `columns`, up to the file's end."""


@contextmanager
def read_as(form: str, location: Location, entry: Entry) -> Iterator[None]:
    """Whatever shows that the file is not of this form becomes an error that names it."""
    try:
        if not entry.size:
            raise ValueError("it is empty, or not a plain file")
        yield
    except DAMAGE as error:
        if is_transient(error) or isinstance(error, BadJobError):
            raise
        raise BadJobError(f"cannot read {location} as {form}: {one_line(str(error))}") from error


def slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Small enough to turn into Python values, where a list of log probabilities takes thirty times its bytes."""
    rows = max(1, len(batch) * PYTHON_BYTES // max(1, batch.nbytes))
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def python_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    return (row for piece in slices(batch) for row in piece.to_pylist())


def is_reserved(name: str) -> bool:
    reserved = PROBLEM, CAUSE, READS, SOURCE, FOLDER, ENDPOINT, OPTIONS, BODY, KEY, FRAMES, CONTENT
    return name in reserved or name in MEDIA_COLUMNS.values() or name.startswith(DIGESTED)


def python_values(array: pa.Array) -> list[Any]:
    """None for a value that Python cannot hold, such as a date after the year 9999."""
    with suppress(ValueError, OverflowError, LookupError):
        return list(array.to_pylist())
    return [python_values(array.slice(index, 1))[0] for index in range(len(array))] if len(array) > 1 else [None]


def buffer_bytes(location: Location) -> int:
    return STORE_BUFFER_BYTES if location.origin else DISK_BUFFER_BYTES


def signature_of_ends(location: Location, entry: Entry) -> str:
    ends = location.read(0, min(entry.size, SIGNED_BYTES)) + location.read(
        max(0, entry.size - SIGNED_BYTES), entry.size
    )
    return f"{entry.size}:{hashlib.sha256(ends).hexdigest()[:32]}"


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, spaces and invisible characters."""
    return re.sub(r"[\s_-]+", "_", re.sub("[\ufeff\u200b]", "", name).strip().lower())
