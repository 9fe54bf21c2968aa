"""From `--input` values to input files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from shardgen.errors import BadJobError, is_utf8, one_line

SUFFIXES = (".parquet", ".parq", ".pq")


class InputFile(NamedTuple):
    path: Path
    root: Path  # the folder given, a file's folder, or a glob's fixed part


def local_path(location: str) -> Path:
    scheme = re.match(r"([A-Za-z][\w+.-]*)://", location)
    if scheme and scheme[1] != "file":
        raise BadJobError(f"{scheme[0]} locations are not supported; use a local path or a mounted volume")
    path = unquote(urlsplit(location).path) if scheme else location
    # Not `resolve`: relative media paths start beside a linked file, not beside its target.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def find_files(inputs: Sequence[str], output: Path) -> list[InputFile]:
    """In the order of `inputs`, then by name. A file that is reached twice counts once."""
    found: dict[Path, InputFile] = {}
    for location in inputs:
        root, paths = _expand(local_path(location), output.resolve())
        if not paths:
            raise BadJobError(f"input {location} has no Parquet files ({', '.join(SUFFIXES)})")
        for path in paths:
            if path.parent.resolve() == output.resolve():
                raise BadJobError(f"input {path} lies in the output folder; choose another --output")
            if not is_utf8(str(path)):
                raise BadJobError(f"input {one_line(str(path))} has a name that is not UTF-8; rename it")
            found.setdefault(path.resolve(), InputFile(path, root))
    return list(found.values())


def _expand(path: Path, output: Path) -> tuple[Path, list[Path]]:
    if path.is_file():
        return path.parent, [path]
    if path.is_dir():
        return path, sorted(_walk(path, {output} - {path.resolve()}))
    if not glob.has_magic(str(path)):
        raise BadJobError(f"input {path} does not exist")
    root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    paths: set[Path] = set()
    for match in map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207
        if any(map(_is_hidden, match.relative_to(root).parts)):
            continue
        if match.resolve().is_relative_to(output) and not root.resolve().is_relative_to(output):
            continue
        if match.is_dir():
            paths.update(_walk(match, {output}))
        elif not path.name.endswith("*") or _is_parquet(match):  # a bare * also meets media
            paths.add(match)
    return root, sorted(paths)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links. `seen` holds folders not to enter, so that a loop of links ends."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise BadJobError(f"cannot list input folder {folder}: {error.strerror}") from error
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), seen)
        elif _is_parquet(Path(entry.path)):
            yield Path(entry.path)


def _is_hidden(name: str) -> bool:
    """Parquet writers keep markers and unfinished files under such names."""
    return name.startswith((".", "_"))


def _is_parquet(path: Path) -> bool:
    if path.suffix or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    with path.open("rb") as file:  # Hive and Athena write their parts with no suffix
        return file.read(4) == b"PAR1"
