"""The text that goes with a picture or a clip: NAME.txt and NAME.json beside it, or the same members of a tar."""

import json
import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from shardgen.errors import BadJobError, one_line
from shardgen.inputs.readers.text import UNDECODED
from shardgen.stores.digests import digest_of
from shardgen.stores.location import Location, map_requests
from shardgen.types.media import FileRead

TEXT_EXTENSIONS = ("txt", "text", "cls", "cls2", "caption", "tags", "transcript")
SAMPLED_FILES = 256
# A larger file is not read to see whether it is blank.
MAX_BLANK_BYTES = 8
MAX_SIDECAR_BYTES = 16 << 20


class Sidecars(NamedTuple):
    values: dict[str, Any]
    problem: str | None = None
    reads: Sequence[FileRead] = ()
    size: int = 0


def sidecar_columns(
    files: Mapping[str, bytes], named: Collection[str], encoding: str | None = None
) -> tuple[dict[str, Any], str | None]:
    """By extension, each text is a column, and so is each key of a JSON object.

    Also returns what is wrong, if a file that cannot be read may hold one of the `named` columns.
    """
    values: dict[str, Any] = {}
    keys: dict[str, Any] = {}
    problem = json_problem = None
    for extension, data in files.items():
        try:
            unicode = json.detect_encoding(data)
            text = data.decode(encoding if encoding and unicode == "utf-8" and "json" not in extension else unicode)
        except UnicodeError:
            text = data.decode(errors="replace")
            problem = f"its {extension} is not valid UTF-8; give its --encoding" if extension in named else problem
        if extension.endswith("json") and text.strip():
            try:
                if isinstance(parsed := json.loads(text, strict=False), dict):
                    keys |= {UNDECODED.sub("\ufffd", key): value for key, value in parsed.items()}
                    continue
            except (ValueError, RecursionError) as error:
                json_problem = f"its {extension} is not JSON: {one_line(str(error))}"
        values[extension] = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    values = keys | values
    return values, problem or (json_problem if set(named) - values.keys() else None)


def sidecar_of(media: Location, extension: str) -> Location:
    return replace(media, path=f"{posixpath.splitext(media.path)[0]}.{extension}")


def too_large(extension: str) -> str:
    return f"its {extension} is too large: the limit is {MAX_SIDECAR_BYTES:,} bytes"


def is_blank(location: Location, size: int) -> bool:
    return not size or (size <= MAX_BLANK_BYTES and not sidecar_columns({"txt": location.read()}, ())[0]["txt"])


def read_sidecars(media: Location, named: Collection[str], encoding: str | None = None) -> Sidecars:
    """Reads only the files that the named columns may be in."""
    files, reads = dict[str, bytes](), list[FileRead]()
    for extension in [*(name for name in named if name in TEXT_EXTENSIONS), "json"]:
        if extension == "json" and not set(named) - files.keys():
            break
        location, stamp, digest = sidecar_of(media, extension), "", ""
        try:
            if entry := location.stat():
                if entry.size > MAX_SIDECAR_BYTES:
                    return Sidecars({extension: None}, too_large(extension))
                files[extension] = location.read(0, entry.size) if entry.size else b""
                stamp, digest = entry.stamp, digest_of(files[extension])
        except OSError as error:
            return Sidecars({}, f"cannot read its {extension}: {error.strerror}")
        reads.append(FileRead("sidecar", location.name, stamp, digest))
    return Sidecars(*sidecar_columns(files, named, encoding), reads, sum(map(len, files.values())))


def require_sidecars(sample: list[Location], named: Mapping[str, str], optional: Collection[str]) -> None:
    """A misspelt column would otherwise fail every row, or silently be left empty. `named` has each one's flag."""
    wanted = [name for name in named if not (name in optional and name in TEXT_EXTENSIONS)]
    if not (wanted and sample):
        return
    found = map_requests(lambda media: list(read_sidecars(media, wanted).values), sample, sample[0])
    existing = dict.fromkeys(name for values in found for name in values)
    for name in set(wanted) - existing.keys():
        raise BadJobError(
            f"the input has no column {name:.80} ({named[name]}): it is neither the extension of a sidecar, nor a key "
            f"of a .json beside the media" + (f", which have {one_line(', '.join(existing))}" if existing else "")
        )


def with_sidecar(extension: str) -> Callable[[Location], bool]:
    """Tells whether a file has a sidecar which is not blank. For files in order, each folder is listed once."""

    @lru_cache(maxsize=64)
    def sizes_in(folder: Location) -> dict[str, tuple[str, int]]:
        entries = folder.entries(lambda name: name.lower().endswith(f".{extension.lower()}"))
        return {entry.name[: -len(extension) - 1]: (entry.name, entry.size) for entry in entries if entry.size}

    def has_one(media: Location) -> bool:
        name, size = sizes_in(media.parent).get(posixpath.splitext(media.name)[0], ("", 0))
        with suppress(OSError):
            return not is_blank(media.parent / name, size)
        return True

    return has_one
