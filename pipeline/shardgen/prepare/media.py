"""Opening a media value, whichever form it has, if the job may reach it."""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from shardgen.errors import InvalidRowError, JobError, describe, is_mount_fault, is_out_of_memory, shown
from shardgen.fetch.links import Downloads, Link
from shardgen.prepare.budget import Reserve
from shardgen.prepare.clip_cache import PIECE_BYTES
from shardgen.prepare.limits import MAX_BYTES, require_within
from shardgen.prepare.reach import Reach
from shardgen.records import Failure, FileRead, is_missing
from shardgen.signatures import kind_of_base64
from shardgen.stores.digests import BLOCK_BYTES, DigestedFile, digest_of
from shardgen.stores.location import Location, Ranges

# A larger file is read in pieces, and only where its decoder looks.
WHOLE_ON_DISK_BYTES, WHOLE_IN_STORE_BYTES = 1 << 20, 16 << 20
PIECE_IN_STORE_BYTES = 8 * BLOCK_BYTES
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,")
# Some Parquet writers do not mark text as text.
PATH_AS_BYTES = re.compile(rb"[^\x00-\x1f<>]{1,4096}\.[A-Za-z0-9]{2,5}|https?://[!-~]+")


# How files start that are taken for pictures or clips, and that no decoder here reads.
JPEG_XL = "a JPEG XL picture, which needs `pip install pillow-jxl-plugin`, or is damaged"
OTHER_FORMATS = {
    b"\xff\x0a": JPEG_XL,
    b"\0\0\0\x0cJXL ": JPEG_XL,
    b"%PDF": "a PDF",
    b"PK\x03\x04": "a zip archive",
    b"v/1\x01": "an OpenEXR picture; convert it to PNG or TIFF",
    b"#?RADIANCE": "a Radiance HDR picture; convert it to PNG or TIFF",
}


@dataclass(frozen=True)
class RowMedia:
    """What the prefetcher has got ready for one row."""

    downloads: Downloads = field(default_factory=dict)
    reserve: Reserve = field(default=lambda pixels: None)
    clips: Callable[[str, int | None], Any] | None = None  # as `ClipCache.get`


@dataclass(frozen=True)
class MediaPolicy:
    """Where a row's media may come from, and the files that `open_media` has read for it."""

    reach: Reach
    row: RowMedia = field(default_factory=RowMedia)
    reads: list[FileRead] = field(default_factory=list)


def path_of(value: Any, noun: str) -> str | None:
    """The path or URL that `open_media` would open. None if the value holds the bytes."""
    data, path = _data_and_path(value, noun)
    return None if data else str(path)


def link_of(value: Any, policy: MediaPolicy, noun: str) -> Link | None:
    """What has to be downloaded before `open_media` can open this."""
    path = path_of(value, noun)
    return place if path and isinstance(place := policy.reach.locate(path, noun), Link) else None


@contextmanager
def open_media(value: Any, policy: MediaPolicy, noun: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while the file is being decoded becomes an InvalidRowError that names it."""
    data, path = _data_and_path(value, noun)
    name, stream = f"{noun} {shown(path or 'bytes')}", None
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(_inline(data, noun) if data else _open(str(path), policy, noun, stack))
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
    if form := next((form for magic, form in OTHER_FORMATS.items() if head.startswith(magic)), None):
        return ValueError(f"it is {form}")
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"<"):
        return ValueError(f"it is {'an SVG drawing' if b'<svg' in start else 'an HTML or XML page'}, not {noun}")
    if start.startswith(b"version https://git-lfs"):
        return ValueError(f"it is a Git LFS pointer, not {noun}; run git lfs pull")
    if start.startswith((b"#extm3u", b"ffconcat")):
        return ValueError("it is a playlist, and the files that it names are never opened")
    return ValueError(f"it is cut off, or not {noun} in any known format")


def _data_and_path(value: Any, noun: str) -> tuple[Any, Any]:
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, Mapping) else (None, value)
    data, path = (None if is_missing(one) else one for one in (data, path))
    if isinstance(path, bytes) and PATH_AS_BYTES.fullmatch(path):
        path = os.fsdecode(path)
    elif isinstance(path, bytes | bytearray | memoryview) or (isinstance(path, str) and _is_inline(path)):
        data, path = path, None
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRowError(
            "bad_value", f"the {noun} must be bytes, a path or {{bytes, path}}, not {type(path).__name__}"
        )
    if not data and not path:
        raise InvalidRowError("missing_value", f"the {noun} is empty")
    return data, path


def _is_inline(text: str) -> bool:
    return bool(DATA_URL.match(text) or kind_of_base64(text))


def _inline(data: Any, noun: str) -> IO[bytes]:
    if isinstance(data, str):  # JSON holds bytes as base64
        if "," in (data := data.partition(",")[2] if DATA_URL.match(data) else data):
            raise ValueError("its base64 has several pieces; only data:video/jpeg takes frames with commas between")
        data = base64.urlsafe_b64decode(data + "==")
    require_within(len(data), MAX_BYTES[noun], "bytes", f"the {noun}")
    return io.BytesIO(data)


def _open(path: str, policy: MediaPolicy, noun: str, stack: ExitStack) -> IO[bytes]:
    if isinstance(place := policy.reach.locate(path, noun), Link):
        download = policy.row.downloads.get(place) or Failure("media_not_allowed", "URLs are not fetched here")
        if isinstance(download, Failure):
            raise InvalidRowError(*download)
        return download.open()
    try:
        return _open_file(place, policy, noun, stack)
    except FileNotFoundError:
        hint = " (write / between folders, not a backslash)" * ("\\" in path)
        raise InvalidRowError("media_not_found", f"{noun} file not found: {place}{hint}") from None


def _open_file(location: Location, policy: MediaPolicy, noun: str, stack: ExitStack) -> IO[bytes]:
    """What has been read goes to the policy's `reads`, at the latest when `stack` closes."""
    clips = policy.row.clips if location.origin and noun == "video" else None
    # Before any byte is read, so that a change meanwhile leaves a stamp that is out of date.
    if (entry := clips(str(location), None) if clips else location.stat()) is None:
        raise FileNotFoundError
    if not entry.size or entry.is_folder:
        raise InvalidRowError(
            "missing_value", f"{noun} {location} is {'not a file' if entry.is_folder else 'empty, or not a file'}"
        )
    require_within(entry.size, MAX_BYTES[noun], "bytes", f"{noun} {location}")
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
