"""WebDataset samples as rows. A tar has no index, so its rows are not counted until it has been read to its end."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from shardgen.errors import escaped
from shardgen.inputs.readers.base import (
    AUDIOS,
    BATCH_BYTES,
    BATCH_ROWS,
    CONTENT,
    DOCUMENTS,
    FRAMES,
    IMAGES,
    KEY,
    MEDIA_COLUMNS,
    PROBLEM,
    VIDEOS,
    Batches,
    Cursor,
    Layout,
    ScanOptions,
    is_reserved,
)
from shardgen.inputs.readers.compression import codec_of
from shardgen.inputs.readers.jsonl import array_of
from shardgen.inputs.readers.samples import media_of, merged_names
from shardgen.inputs.readers.tar import MAX_SAMPLE_BYTES, DamagedTarError, TarSample, UnsortedTarError, read_samples
from shardgen.inputs.sidecars import MAX_SIDECAR_BYTES, TEXT_EXTENSIONS, sidecar_columns, too_large
from shardgen.media.modalities import is_tiff, media_kind
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

# The job's columns, and the size of a sample, are learnt from this much of one tar.
HEAD_SAMPLES, HEAD_BYTES = 64, 4 << 20
HEAD_PIECE_BYTES = 256 << 10
SAMPLE_COLUMNS = (IMAGES, VIDEOS, FRAMES, AUDIOS, DOCUMENTS)  # in the order of `SampleMedia`
MEDIA_TYPE = pa.list_(pa.large_binary())


class Head(NamedTuple):
    schema: pa.Schema
    bytes_a_row: float
    media_fields: list[str]
    unused_fields: list[str]


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    """Gives every tar the layout of the first one with samples, so that the others need not be opened."""
    with options.lock:
        is_first = not options.shared.get("tar")
        head: Head | None = options.shared.get("tar") or _read_head(location, entry, options)
        options.shared["tar"] = head
    head = head or Head(pa.schema({KEY: pa.string()}), max(1, entry.size), [], [])
    remark = f"has members that are neither used nor carried: {', '.join(head.unused_fields)}"
    has_parts = any(name in head.schema.names for name in (AUDIOS, DOCUMENTS))
    has_parts |= any(is_tiff(f"a.{field}") for field in head.media_fields)
    return Layout(
        max(1, round(entry.size / head.bytes_a_row)),
        head.schema,
        f"tar:{entry.size}",
        {"scan": options, "media": head.media_fields, "unused": head.unused_fields, "has_parts": has_parts},
        [remark] if is_first and head.unused_fields else [],
        is_counted=False,
        schema_may_grow=True,
        is_table=False,
    )


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    """Raises DamagedTarError after the rows that come before the damage."""
    options: ScanOptions = layout.dialect["scan"]
    number, nbytes, held, skipped = 0, 0, list[TarSample](), (options.skip_existing or "").lower()

    is_sorted = not options.rules.checks_tars  # or taken to be

    def is_read(field: str) -> bool:
        return field == skipped or (columns != [] and number >= cursor())

    def batch() -> tuple[int, pa.RecordBatch]:
        nonlocal is_sorted
        samples, held[:] = list(held), []
        made = _batch(samples, options, columns)
        # A member that a row may lack could also lie further on, and the row would be answered without it.
        has_gaps = any(name not in made.schema.names or made[name].null_count for name in options.optional)
        if has_gaps and columns != [] and not is_sorted:
            is_sorted = True
            _require_sorted(location, entry, options)
        return number - len(samples), made

    try:
        for sample in _samples(location, entry, options, is_read):
            if sample.has_text(skipped):
                continue
            number += 1
            if held or number > cursor():
                held.append(sample)
                nbytes += sum(len(member.data or b"") for member in sample.members)
            if len(held) == BATCH_ROWS or nbytes > BATCH_BYTES:
                yield batch()
                nbytes = 0
    except DamagedTarError:
        yield from [batch()] if held else ()
        raise
    yield from [batch()] if held else ()


def _samples(
    location: Location, entry: Entry, options: ScanOptions, is_read: Callable[[str], bool], **more: int
) -> Generator[TarSample, None, None]:
    def is_kept(field: str, size: int) -> bool:
        if _is_text(field, options) or field == (options.skip_existing or "").lower():
            return size <= MAX_SIDECAR_BYTES
        return bool(media_kind(f"a.{field}")) or field in map(str.lower, options.members.values())

    return read_samples(location, entry.size, is_read, is_kept, options.rules, **more)


def _require_sorted(location: Location, entry: Entry, options: ScanOptions) -> None:
    with _other_damage_suppressed():
        for _ in _samples(location, entry, options, lambda field: False):
            pass


@contextmanager
def _other_damage_suppressed() -> Iterator[None]:
    try:
        yield
    except DamagedTarError as error:
        if isinstance(error, UnsortedTarError):
            raise


def _read_head(location: Location, entry: Entry, options: ScanOptions) -> Head | None:
    samples, end, is_whole = list[TarSample](), 0, False
    stream = _samples(location, entry, options, bool, piece_bytes=HEAD_PIECE_BYTES)
    with _other_damage_suppressed(), closing(stream):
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
    media = [media_of(sample, options.members) for sample in samples]
    used = {member.field for own in media for members in own for member in members}
    has_media = {name: any(own[index] for own in media) for index, name in enumerate(SAMPLE_COLUMNS)}
    schema = {
        field.name: _for_later_samples(batch[field.name], field.name == options.id)
        for field in batch.schema
        if has_media.get(field.name, field.name not in (CONTENT, PROBLEM))
    }
    schema |= {name: pa.string() for name in options.optional if name in TEXT_EXTENSIONS and name not in schema}
    unused = sorted(field for field in fields - used if not _is_text(field, options))
    # What a compressed tar holds is mostly compressed already, and its padding takes no room.
    payload = sum(member.header.size for sample in samples for member in sample.members)
    size = entry.size if is_whole else payload if codec_of(location.name) else end
    picked = {kind: has_media[name] or (kind == "video" and has_media[FRAMES]) for kind, name in MEDIA_COLUMNS.items()}
    shown = [name for kind, name in options.members.items() if picked[kind]] or sorted(used)
    return Head(pa.schema(schema), max(1, size / len(samples)), shown, unused)


def _for_later_samples(values: pa.Array, is_id: bool) -> pa.DataType:
    """JSON has one kind of number, so a key that starts with whole ones may go on with 0.93."""
    is_exact = values.type == pa.int64() and all(abs(value or 0) < 2**53 for value in values.to_pylist())
    return pa.float64() if is_exact and not is_id else values.type


def _batch(samples: Sequence[TarSample], options: ScanOptions, columns: list[str] | None) -> pa.RecordBatch:
    arrays = {KEY: pa.array([escaped(sample.key) for sample in samples], pa.string())}
    if columns == []:
        return pa.record_batch(arrays)
    rows, problems = zip(*(_values(sample, options) for sample in samples), strict=True)
    for name in dict.fromkeys(name for row in rows for name in row if not is_reserved(name)):
        arrays[name] = array_of([row.get(name) for row in rows])
    media = [media_of(sample, options.members) for sample in samples]
    for index, name in enumerate(SAMPLE_COLUMNS):
        arrays[name] = pa.array([[member.data for member in own[index]] for own in media], MEDIA_TYPE)
    arrays[CONTENT] = pa.array([sample.digest.digest() for sample in samples], pa.binary())
    return pa.record_batch(arrays | {PROBLEM: pa.array(problems, pa.string())})


def _values(sample: TarSample, options: ScanOptions) -> tuple[dict[str, Any], str | None]:
    """The sample's columns, and why it cannot be a request, if so."""
    texts = {member.field: member.data or b"" for member in sample.members if _is_text(member.field, options)}
    values, problem = sidecar_columns(texts, options.named, options.encoding)
    problem = problem if options.members else merged_names(sample) or problem
    for member in sample.members:
        if not member.header.isreg() and (member.field in texts or media_kind(f"a.{member.field}")):
            problem = f"its {escaped(member.field):.40} is a link; pack the tar with tar -h --hard-dereference"
        elif member.field in texts and member.header.size > MAX_SIDECAR_BYTES:
            problem = too_large(escaped(member.field))
    if "id" in options.named:
        values.setdefault("id", escaped(sample.key))
    if len({member.field for member in sample.members}) < len(sample.members):
        problem = "the sample has two members of one name"
    if sum(member.header.size for member in sample.members) > MAX_SAMPLE_BYTES:
        problem = f"the sample is too large: the limit is {MAX_SAMPLE_BYTES:,} bytes"
    return values, problem


def _is_text(field: str, options: ScanOptions) -> bool:
    is_named = field in options.named and field not in options.members.values()
    return is_named or field.rpartition(".")[2] in (*TEXT_EXTENSIONS, "json")
