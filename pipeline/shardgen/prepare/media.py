"""Opening a media value, whichever form it has."""

import io
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_mount_fault, is_out_of_memory
from shardgen.stores.location import URL, Location

# In these a URL names a bucket, so a row cannot choose the address that is contacted.
BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "hf", "memory")
# A larger file on a disk is decoded from the disk, where a failing read cannot be tried again.
READ_WHOLE_BYTES = 64 << 20


@contextmanager
def open_media(value: Any, folder: Location, noun: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while the file is being decoded becomes an InvalidRowError that names it."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, Mapping) else (None, value)
    if isinstance(path, bytes | bytearray | memoryview):
        data, path = path, None
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRowError(f"the {noun} must be bytes, a path or {{bytes, path}}, not {type(path).__name__}")
    if not data and not path:
        raise InvalidRowError(f"the {noun} is empty")

    name = f"{noun} {path or 'bytes'}"
    try:
        with io.BytesIO(data) if data else _open(_locate(str(path), folder, noun), noun) as stream:
            yield stream
    except Exception as error:  # decoders raise many kinds on damaged files
        if isinstance(error, InvalidRowError | JobError) or is_out_of_memory(error):
            raise
        if type(error).__module__ == "builtins" and is_mount_fault(error):  # FFmpeg says EIO of damaged files too
            raise JobError(f"cannot read {name}: {describe(error)}") from error
        raise InvalidRowError(f"cannot read {name}: {describe(error)}") from error


def _locate(path: str, folder: Location, noun: str) -> Location:
    url = URL.fullmatch(path)
    if url is None and not path.startswith("data:"):
        place = replace(folder, origin="", path=path) if path.startswith("/") else folder / path
        return replace(place, path=posixpath.normpath(place.path)) if place.origin else place
    is_bucket = url and url["scheme"] in BUCKET_SCHEMES and re.fullmatch(r"[\w.-]*", url["host"])
    if url and (is_bucket or url["scheme"] == "file" or url["origin"] == folder.origin):
        with suppress(BadJobError):
            return folder.stores.at(path)
    # Not quoted: a URL may hold a credential.
    raise InvalidRowError(f"the {noun} is a URL, and is not fetched unless it is in a bucket or on the input's server")


def _open(place: Location, noun: str) -> IO[bytes]:
    try:
        if not place.origin:
            if (entry := place.stat()) is None:
                raise FileNotFoundError
            if not entry.size or entry.is_folder:
                raise InvalidRowError(
                    f"{noun} {place} is {'not a file' if entry.is_folder else 'empty, or not a file'}"
                )
            if entry.size > READ_WHOLE_BYTES:
                return place.open(entry.size)
        if not (data := place.read()):
            raise InvalidRowError(f"{noun} {place} is empty")
        return io.BytesIO(data)
    except FileNotFoundError:
        raise InvalidRowError(f"{noun} file not found: {place}") from None
