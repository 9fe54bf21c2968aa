"""Opening a media value, whichever form it has, if the job may reach it."""

import base64
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import IO, Any

from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_mount_fault, is_out_of_memory
from shardgen.fetch.links import Downloads, Link, require_allowed
from shardgen.prepare.budget import Reserve
from shardgen.prepare.clip_cache import PIECE_BYTES
from shardgen.prepare.limits import MAX_BYTES, require_within
from shardgen.records import Failure, is_missing
from shardgen.stores.location import URL, Location, Ranges

# In these a URL names a bucket, so a row cannot choose the address that is contacted.
BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "hf", "memory")
# A larger file is read in pieces, and only where its decoder looks.
WHOLE_ON_DISK_BYTES, WHOLE_IN_STORE_BYTES = 1 << 20, 16 << 20
PIECE_ON_DISK_BYTES, PIECE_IN_STORE_BYTES = 256 << 10, 2 << 20
DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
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
    """Where a row's media may come from. `open_media` enforces it."""

    folder: Location  # where relative paths start
    roots: Sequence[Location] = ()  # with links followed; if there are any, every path lies below one
    hosts: Sequence[str] = ()
    row: RowMedia = field(default_factory=RowMedia)


def link_of(value: Any, policy: MediaPolicy, noun: str) -> Link | None:
    """What has to be downloaded before `open_media` can open this."""
    data, path = _data_and_path(value, noun)
    return place if not data and isinstance(place := _locate(str(path), policy, noun), Link) else None


@contextmanager
def open_media(value: Any, policy: MediaPolicy, noun: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while the file is being decoded becomes an InvalidRowError that names it."""
    data, path = _data_and_path(value, noun)
    name, stream = f"{noun} {path or 'bytes'}", None
    try:
        with _inline(data, noun) if data else _open(str(path), policy, noun) as stream:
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
    elif isinstance(path, bytes | bytearray | memoryview) or (isinstance(path, str) and DATA_URL.match(path)):
        data, path = path, None
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRowError(
            "bad_value", f"the {noun} must be bytes, a path or {{bytes, path}}, not {type(path).__name__}"
        )
    if not data and not path:
        raise InvalidRowError("missing_value", f"the {noun} is empty")
    return data, path


def _inline(data: Any, noun: str) -> IO[bytes]:
    if isinstance(data, str):  # JSON holds bytes as base64
        if "," in (data := data.partition(",")[2] if data.startswith("data:") else data):
            raise ValueError("its base64 has several pieces; only data:video/jpeg takes frames with commas between")
        data = base64.b64decode(data)
    require_within(len(data), MAX_BYTES[noun], "bytes", f"the {noun}")
    return io.BytesIO(data)


def _locate(path: str, policy: MediaPolicy, noun: str) -> Location | Link:
    folder, url = policy.folder, URL.fullmatch(path)
    if url is None:
        location = replace(folder, origin="", path=path) if path.startswith("/") else folder / path
        location = replace(location, path=posixpath.normpath(location.path)) if location.origin else location
    elif url["scheme"].lower() in ("http", "https") and url["origin"] != folder.origin:
        require_allowed(path, policy.hosts, f"the {noun} is a URL")
        return Link(path, noun)
    else:
        location = _in_a_store(url, folder, noun)
    if policy.roots and not any(map(_really(location).below, policy.roots)):
        raise InvalidRowError("media_not_allowed", f"{noun} {location} lies outside --media-root")
    return Link(f"{location}{location.query}", noun, is_own=True) if location.origin.startswith("http") else location


def _open(path: str, policy: MediaPolicy, noun: str) -> IO[bytes]:
    if isinstance(place := _locate(path, policy, noun), Link):
        download = policy.row.downloads.get(place) or Failure("media_not_allowed", "URLs are not fetched here")
        if isinstance(download, Failure):
            raise InvalidRowError(*download)
        return download.open()
    try:
        return _open_file(place, noun, policy.row.clips if place.origin and noun == "video" else None)
    except FileNotFoundError:
        hint = " (write / between folders, not a backslash)" * ("\\" in path)
        raise InvalidRowError("media_not_found", f"{noun} file not found: {place}{hint}") from None


def _really(location: Location) -> Location:
    return replace(location, path=posixpath.normpath(location.path)) if location.origin else location.resolved()


def _in_a_store(url: re.Match[str], folder: Location, noun: str) -> Location:
    is_bucket = url["scheme"] in BUCKET_SCHEMES and re.fullmatch(r"[\w.-]*", url["host"])
    if is_bucket or url["scheme"] == "file" or url["origin"] == folder.origin:
        with suppress(BadJobError):
            return folder.stores.at(url[0])
    # Not quoted: a URL may hold a credential.
    raise InvalidRowError(
        "media_not_allowed", f"the {noun} is a URL of a kind that is not fetched; use a path, a bucket or http(s)"
    )


def _open_file(location: Location, noun: str, clips: Callable[[str, int | None], Any] | None) -> IO[bytes]:
    if location.origin and not clips:  # one request for most files. Whatever is wrong shows again below
        with suppress(OSError):
            if 0 < len(data := location.read(0, WHOLE_IN_STORE_BYTES)) < WHOLE_IN_STORE_BYTES:
                return io.BytesIO(data)
    if (entry := clips(str(location), None) if clips else location.stat()) is None:
        raise FileNotFoundError
    if not entry.size or entry.is_folder:
        raise InvalidRowError(
            "missing_value", f"{noun} {location} is {'not a file' if entry.is_folder else 'empty, or not a file'}"
        )
    require_within(entry.size, MAX_BYTES[noun], "bytes", f"{noun} {location}")
    if clips:
        piece_at = lru_cache(maxsize=1)(partial(clips, str(location)))

        def read(start: int, stop: int) -> bytes:
            piece, offset = divmod(start, PIECE_BYTES)
            return bytes(piece_at(piece)[offset : offset + stop - start])

        return io.BufferedReader(Ranges(read, entry.size, location), PIECE_ON_DISK_BYTES)
    if entry.size <= WHOLE_ON_DISK_BYTES:
        return io.BytesIO(location.read())
    return location.in_pieces(entry.size, PIECE_IN_STORE_BYTES if location.origin else PIECE_ON_DISK_BYTES)
