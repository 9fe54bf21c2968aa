"""Opening a file of media, wherever it is, if the job may reach it."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from shardgen.errors import InvalidRowError, JobError, describe, is_mount_fault, is_out_of_memory, shown
from shardgen.fetch.links import Body, Downloads, Link
from shardgen.media.budget import Reserve
from shardgen.media.clip_cache import PIECE_BYTES
from shardgen.media.limits import require_within
from shardgen.media.reach import Reach
from shardgen.media.signatures import other_format
from shardgen.stores.digests import BLOCK_BYTES, DigestedFile, digest_of
from shardgen.stores.location import Location, Ranges
from shardgen.types.answer import Failure
from shardgen.types.media import FileRead, MediaRef

# A larger file is read in pieces, and only where its decoder looks.
WHOLE_ON_DISK_BYTES, WHOLE_IN_STORE_BYTES = 1 << 20, 16 << 20
PIECE_IN_STORE_BYTES = 8 * BLOCK_BYTES


@dataclass(frozen=True)
class RowMedia:
    """What the prefetcher has got ready for one row."""

    downloads: Downloads = field(default_factory=dict)
    reserve: Reserve = field(default=lambda pixels: None)
    clips: Callable[[str, int | None], Any] | None = None  # as `ClipCache.get`
    beat: Callable[[], None] = field(default=lambda: None)  # long work calls this, so that it is not taken for a hang


NOTHING_READY = RowMedia()


@dataclass(frozen=True)
class MediaPolicy:
    """Where a row's media may come from, and the files that `open_media` has read for it."""

    reach: Reach
    row: RowMedia = field(default_factory=RowMedia)
    reads: list[FileRead] = field(default_factory=list)


@contextmanager
def open_media(ref: MediaRef, policy: MediaPolicy, max_bytes: int) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while the file is being decoded becomes an InvalidRowError that names it."""
    name, stream = f"{'document' if ref.page else ref.modality} {shown(ref.path or 'bytes')}", None
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(_inline(ref, max_bytes) if ref.data else _open(ref, policy, max_bytes, stack))
            yield stream
    except Exception as error:  # decoders raise many kinds on damaged files
        if isinstance(error, InvalidRowError | JobError) or is_out_of_memory(error):
            raise
        if type(error).__module__ == "builtins" and is_mount_fault(error):  # FFmpeg says EIO of damaged files too
            raise JobError(f"cannot read {name}: {describe(error)}") from error
        reason = error if type(error) in (ValueError, OSError, PermissionError) else describe(error)
        raise InvalidRowError(
            "media_undecodable" if stream else "media_unreadable", f"cannot read {name}: {reason}"
        ) from error


def explain_unknown(stream: IO[bytes], noun: str) -> ValueError:
    """For a file that no decoder takes: downloads and checkouts leave these in the place of media."""
    stream.seek(0)
    head = stream.read(256)
    if form := other_format(head):
        return ValueError(f"it is {form}")
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"<"):
        return ValueError(f"it is {'an SVG drawing' if b'<svg' in start else 'an HTML or XML page'}, not {noun}")
    return ValueError(f"it is cut off, or not {noun} in any known format")


def _inline(ref: MediaRef, max_bytes: int) -> IO[bytes]:
    if isinstance(data := ref.data, Body):
        return data.open()
    if isinstance(data, str):  # JSON holds bytes as base64
        if "," in data:
            raise ValueError("its base64 has several pieces; only data:video/jpeg takes frames with commas between")
        data = base64.urlsafe_b64decode(data + "==")
    require_within(len(data), max_bytes, "bytes", f"the {ref.modality}")
    return io.BytesIO(data)


def _open(ref: MediaRef, policy: MediaPolicy, max_bytes: int, stack: ExitStack) -> IO[bytes]:
    path, noun = str(ref.path), ref.modality
    if isinstance(place := policy.reach.locate(path, noun), Link):
        download = policy.row.downloads.get(place) or Failure("media_not_allowed", "URLs are not fetched here")
        if isinstance(download, Failure):
            raise InvalidRowError(*download)
        return download.open()
    try:
        return _open_file(place, policy, "document" if ref.page else noun, max_bytes, stack)
    except FileNotFoundError:
        hint = " (write / between folders, not a backslash)" if "\\" in path else ""
        raise InvalidRowError("media_not_found", f"{noun} file not found: {place}{hint}") from None


def _open_file(location: Location, policy: MediaPolicy, noun: str, max_bytes: int, stack: ExitStack) -> IO[bytes]:
    """What has been read goes to the policy's `reads`, at the latest when `stack` closes."""
    clips = policy.row.clips if location.origin and noun != "image" else None
    # Before any byte is read, so that a change meanwhile leaves a stamp that is out of date.
    if (entry := clips(str(location), None) if clips else location.stat()) is None:
        raise FileNotFoundError
    if not entry.size or entry.is_folder:
        raise InvalidRowError(
            "missing_value", f"{noun} {location} is {'not a file' if entry.is_folder else 'empty, or not a file'}"
        )
    require_within(entry.size, max_bytes, "bytes", f"{noun} {location}")
    name = location.below(policy.reach.folder) or str(location)
    if clips:
        file = DigestedFile(entry, lambda start, _: clips(str(location), start // PIECE_BYTES), PIECE_BYTES)
    elif entry.size <= (WHOLE_IN_STORE_BYTES if location.origin else WHOLE_ON_DISK_BYTES):
        policy.reads.append(FileRead(noun, name, entry.stamp, digest_of(data := location.read())))
        return io.BytesIO(data)
    else:
        file = DigestedFile(entry, location.read, PIECE_IN_STORE_BYTES if location.origin else BLOCK_BYTES)
    stack.callback(lambda: policy.reads.append(file.record(noun, name)))
    return io.BufferedReader(Ranges(file.read, entry.size, location), BLOCK_BYTES)
