"""Opening a media value, whichever form it has."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardgen.errors import InvalidRowError, describe, is_out_of_memory


@contextmanager
def open_media(value: Any, folder: Path, noun: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong while the file is being decoded becomes an InvalidRowError that names it."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, Mapping) else (None, value)
    if isinstance(path, bytes | bytearray | memoryview):
        data, path = path, None
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRowError(f"the {noun} must be bytes, a path or {{bytes, path}}, not {type(path).__name__}")
    if not data and not path:
        raise InvalidRowError(f"the {noun} is empty")
    if not data and re.match(r"[A-Za-z][\w+.-]*://|data:", str(path)):
        # Not quoted: a URL may hold a credential.
        raise InvalidRowError(f"the {noun} is a URL, and URLs are not fetched; give its bytes or a local path")

    name = f"{noun} {path or 'bytes'}"
    try:
        if data:
            yield io.BytesIO(data)
            return
        file = folder / str(path)
        if not file.exists():
            raise InvalidRowError(f"{noun} file not found: {file}")
        if not file.is_file() or not file.stat().st_size:
            raise InvalidRowError(f"{name} is {'empty' if file.is_file() else 'not a file'}")
        with file.open("rb") as stream:
            yield stream
    except InvalidRowError:
        raise
    except Exception as error:  # decoders raise many kinds on damaged files
        if is_out_of_memory(error):
            raise
        raise InvalidRowError(f"cannot read {name}: {describe(error)}") from error
