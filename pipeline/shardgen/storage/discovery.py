"""From `--input` values to input files, each with the name that its results carry."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from shardgen.errors import BadJobError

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
        elif match.suffix.lower() in SUFFIXES or not path.name.endswith("*"):  # a bare * also meets media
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
        elif entry.name.lower().endswith(SUFFIXES):
            yield Path(entry.path)


def _is_hidden(name: str) -> bool:
    """Parquet writers keep markers and unfinished files under such names."""
    return name.startswith((".", "_"))


def label_roots(files: Sequence[InputFile], known: Mapping[str, str]) -> dict[str, str]:
    """A prefix for the sources under each root: none for a single root, else the shortest ending that differs.

    Roots in `known` keep their labels, so adding an input renames no earlier result.
    """
    roots = list(dict.fromkeys(file.root for file in files))
    labels = {str(root): known[str(root)] for root in roots if str(root) in known}
    for root in roots:
        if str(root) not in labels:
            endings = ["/".join(root.parts[start:]) for start in reversed(range(len(root.parts)))]
            others = [str(other) for other in roots if other != root]
            distinct = (
                ending
                for ending in endings
                if ending not in labels.values() and not any(other.endswith(f"/{ending}") for other in others)
            )
            labels[str(root)] = next(distinct, str(root)) if others else ""
    return labels


def name_sources(files: Sequence[InputFile], labels: Mapping[str, str]) -> list[str]:
    sources = [Path(labels[str(file.root)], file.path.relative_to(file.root)).as_posix() for file in files]
    source, count = Counter(sources).most_common(1)[0]
    if count > 1:
        raise BadJobError(f"two input files would both be called {source}; rename one of their folders")
    return sources
