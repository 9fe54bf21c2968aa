"""WebDataset samples as rows. A tar has no index, so its rows are not counted until it has been read to its end."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from shardgen.errors import escaped
from shardgen.inputs.readers.base import (
    BATCH_BYTES,
    BATCH_ROWS,
    CONTENT,
    IMAGES,
    KEY,
    PROBLEM,
    REMARK,
    VIDEOS,
    Batches,
    Cursor,
    Layout,
    is_reserved,
)
from shardgen.inputs.readers.jsonl import array_of
from shardgen.inputs.readers.tar import MAX_SAMPLE_BYTES, DamagedTarError, Member, Sample, codec_of, read_samples
from shardgen.inputs.sidecars import TEXT_EXTENSIONS, sidecar_columns
from shardgen.inputs.sources import media_kind
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

# The job's columns, and the size of a sample, are learnt from this much of one tar.
HEAD_SAMPLES, HEAD_BYTES = 64, 4 << 20
HEAD_PIECE_BYTES = 256 << 10
MEDIA_COLUMNS = {"image": IMAGES, "video": VIDEOS}
MEDIA_TYPE = pa.list_(pa.large_binary())


class TarOptions(NamedTuple):
    named: Sequence[str] = ()  # the columns that the job's settings name
    optional: Sequence[str] = ()  # those of them that a row may lack
    members: Mapping[str, str] = {}  # by kind: the field that --image-column or --video-column names
    skip_existing: str | None = None


class Head(NamedTuple):
    schema: pa.Schema
    bytes_a_row: float
    media_fields: list[str]
    unused_fields: list[str]


class TarLayouts:
    """Gives every tar the layout of the first one with samples, so that the others need not be opened."""

    def __init__(self, options: TarOptions) -> None:
        self._options, self._lock = options, threading.Lock()
        self._head: Head | None = None

    def scan(self, location: Location, entry: Entry) -> Layout:
        with self._lock:
            is_first = self._head is None
            head = self._head = self._head or _read_head(location, entry, self._options)
        dialect = {"tar": self._options, "media": head.media_fields if head else []}
        if not head:
            return Layout(1, pa.schema({KEY: pa.string()}), f"tar:{entry.size}", dialect)
        remarks = [f"has members that are neither used nor carried: {', '.join(head.unused_fields)}"]
        rows = max(1, round(entry.size / head.bytes_a_row))
        return Layout(
            rows, head.schema, f"tar:{entry.size}", dialect, remarks if is_first and head.unused_fields else ()
        )


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    """Raises DamagedTarError after the rows that come before the damage."""
    options: TarOptions = layout.dialect["tar"]
    number, nbytes, held, skipped = 0, 0, list[Sample](), (options.skip_existing or "").lower()

    def is_wanted(field: str) -> bool:
        return field == skipped or (columns != [] and number >= cursor())

    def note_link(name: str) -> None:
        remarks.setdefault(
            "link",
            f"has links, which are skipped, such as {escaped(name):.100}; pack it with tar -h --hard-dereference",
        )

    def batch() -> tuple[int, pa.RecordBatch]:
        made = _batch(held, options, columns)
        return number - len(held), made.append_column(REMARK, pa.repeat("; and ".join(remarks.values()), len(made)))

    remarks: dict[str, str] = {}
    try:
        for sample in read_samples(location, entry.size, is_wanted, on_link=note_link):
            if len(media := _media(sample, "image", options)) > 1 and "." in media[0].field:
                remarks.setdefault(
                    "dots",
                    f"has pictures that are one row, {escaped(sample.key):.100}, as a key ends at a name's first dot",
                )
            if sample.has_text(skipped):
                continue
            number += 1
            if held or number > cursor():
                held.append(sample)
                nbytes += sum(len(member.data or b"") for member in sample.members)
            if len(held) == BATCH_ROWS or nbytes > BATCH_BYTES:
                yield batch()
                held, nbytes = [], 0
    except DamagedTarError:
        yield from [batch()] if held else ()
        raise
    yield from [batch()] if held else ()


def _read_head(location: Location, entry: Entry, options: TarOptions) -> Head | None:
    samples, end, is_whole = list[Sample](), 0, False
    with suppress(DamagedTarError), closing(read_samples(location, entry.size, bool, HEAD_PIECE_BYTES)) as stream:
        for sample in stream:
            samples.append(sample)
            end = sample.members[-1].header.offset_data + sample.members[-1].header.size
            if len(samples) == HEAD_SAMPLES or end > HEAD_BYTES:
                break
        else:
            is_whole = True
    if not samples:
        return None
    batch, fields = _batch(samples, options, None), {member.field for sample in samples for member in sample.members}
    used = {member.field for sample in samples for kind in MEDIA_COLUMNS for member in _media(sample, kind, options)}
    has_media = {name: any(batch[name].to_pylist()) for name in MEDIA_COLUMNS.values()}
    schema = {
        field.name: field.type
        for field in batch.schema
        if has_media.get(field.name, field.name not in (CONTENT, PROBLEM))
    }
    schema |= {name: pa.string() for name in options.optional if name in TEXT_EXTENSIONS and name not in schema}
    unused = sorted(field for field in fields - used if not _is_text(field, options))
    # What a compressed tar holds is mostly compressed already, and its padding takes no room.
    payload = sum(member.header.size for sample in samples for member in sample.members)
    size = entry.size if is_whole else payload if codec_of(location.name) else end
    return Head(pa.schema(schema), max(1, size / len(samples)), sorted(used), unused)


def _batch(samples: Sequence[Sample], options: TarOptions, columns: list[str] | None) -> pa.RecordBatch:
    arrays = {KEY: pa.array([escaped(sample.key) for sample in samples], pa.string())}
    if columns == []:
        return pa.record_batch(arrays)
    rows, problems = zip(*(_values(sample, options) for sample in samples), strict=True)
    for name in dict.fromkeys(name for row in rows for name in row if not is_reserved(name)):
        arrays[name] = array_of([row.get(name) for row in rows])
    for kind, name in MEDIA_COLUMNS.items():
        arrays[name] = pa.array([[one.data for one in _media(sample, kind, options)] for sample in samples], MEDIA_TYPE)
    arrays[CONTENT] = pa.array([content_digest(sample.members) for sample in samples], pa.binary())
    return pa.record_batch(arrays | {PROBLEM: pa.array(problems, pa.string())})


def _values(sample: Sample, options: TarOptions) -> tuple[dict[str, Any], str | None]:
    """The sample's columns, and why it cannot be a request, if so."""
    texts = {member.field: member.data or b"" for member in sample.members if _is_text(member.field, options)}
    values, problem = sidecar_columns(texts, options.named)
    if "id" in options.named:
        values.setdefault("id", escaped(sample.key))
    if len({member.field for member in sample.members}) < len(sample.members):
        problem = "the sample has two members of one name"
    if sum(member.header.size for member in sample.members) > MAX_SAMPLE_BYTES:
        problem = f"the sample is too large: the limit is {MAX_SAMPLE_BYTES:,} bytes"
    return values, problem


def _is_text(field: str, options: TarOptions) -> bool:
    is_named = field in options.named and field not in options.members.values()
    return is_named or field.rpartition(".")[2] in (*TEXT_EXTENSIONS, "json")


def _media(sample: Sample, kind: str, options: TarOptions) -> list[Member]:
    """Beside `jpg`, a field such as `seg.png` is a label. A flag picks a field for itself."""
    if options.members:
        return [member for member in sample.members if member.field == options.members.get(kind, "").lower()]
    media = [member for member in sample.members if media_kind(f"a.{member.field}") and member.field != "m4a"]
    media = [member for member in media if "." not in member.field] or media
    return [member for member in media if media_kind(f"a.{member.field}") == kind]


def content_digest(members: Iterable[Member]) -> bytes:
    """Output folders store what comes of this, so it must stay as it is."""
    digest = xxhash.xxh3_128()
    for member in members:
        digest.update(f"{member.header.name} {member.header.size}\n".encode(errors="surrogateescape"))
        digest.update(member.data or b"")
    return digest.digest()
