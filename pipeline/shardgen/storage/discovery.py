"""From `--input` values to input files."""

import glob
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from shardgen.errors import BadJobError, is_utf8, one_line
from shardgen.stores.base import Entry, Wanted
from shardgen.stores.location import Location

SUFFIXES = (".parquet", ".parq", ".pq")

Found = tuple[Location, Entry]


class FoundFile(NamedTuple):
    place: Location
    entry: Entry
    root: Location  # the folder given, a file's folder, or a glob's fixed part


def find_files(inputs: Sequence[Location], output: Location) -> list[FoundFile]:
    """In the order of `inputs`, then by name. A file that is reached twice counts once."""
    files: dict[Location, FoundFile] = {}
    output = output.resolved()
    for location in inputs:
        try:
            root, found = _expand(location, output)
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or location}: {error.strerror}") from error
        if not found:
            raise BadJobError(f"input {location} has no Parquet files ({', '.join(SUFFIXES)})")
        for place, entry in sorted(found, key=lambda pair: pair[0].path.split("/")):
            if place.parent.resolved() == output:
                raise BadJobError(f"input {place} lies in the output folder; choose another --output")
            if not is_utf8(place.path):
                raise BadJobError(f"input {one_line(str(place))} has a name that is not UTF-8; rename it")
            files.setdefault(place.resolved(), FoundFile(place, entry, root))
    return list(files.values())


def _expand(location: Location, output: Location) -> tuple[Location, list[Found]]:
    if entry := location.stat():
        if not entry.is_folder:
            return location.parent, [(location, entry)]
        return location, list(_walk(location, {output} - {location.resolved()}))
    root = location
    while glob.has_magic(root.path):
        root = root.parent
    if (pattern := location.below(root)) is None or root == location:
        raise BadJobError(f"input {location} does not exist")
    return root, list(_match(root, pattern.split("/"), output))


def _match(folder: Location, parts: list[str], output: Location) -> Iterator[Found]:
    part, *rest = parts
    if part == "**":
        for below in _folders(folder, {output} - {folder.resolved()}) if rest else ():
            yield from _match(below, rest, output)
        yield from () if rest else _walk(folder, {output})
        return
    for entry in _visible(folder, lambda name: not rest and fnmatchcase(name, part)):
        place = folder / entry.name
        if not entry.is_folder:
            if not part.endswith("*") or _is_parquet(place, entry):  # a bare * also meets media
                yield place, entry
        elif fnmatchcase(entry.name, part) and place.resolved() != output:
            yield from _match(place, rest, output) if rest else _walk(place, {output})


def _walk(folder: Location, seen: set[Location]) -> Iterator[Found]:
    """Follows links. `seen` holds folders not to enter, so that a loop of links ends."""
    if _is_new(folder, seen):
        for entry in _visible(folder, lambda name: PurePosixPath(name).suffix.lower() in ("", *SUFFIXES)):
            if entry.is_folder:
                yield from _walk(folder / entry.name, seen)
            elif _is_parquet(folder / entry.name, entry):
                yield folder / entry.name, entry


def _folders(folder: Location, seen: set[Location]) -> Iterator[Location]:
    if _is_new(folder, seen):
        yield folder
        for entry in _visible(folder, lambda name: False):
            yield from _folders(folder / entry.name, seen)


def _is_new(folder: Location, seen: set[Location]) -> bool:
    before = len(seen)
    seen.add(folder.resolved())
    return len(seen) > before


def _visible(folder: Location, wanted: Wanted) -> list[Entry]:
    """Parquet writers keep markers and unfinished files under the other names."""
    return [entry for entry in folder.entries(wanted) if not entry.name.startswith((".", "_"))]


def _is_parquet(place: Location, entry: Entry) -> bool:
    if suffix := PurePosixPath(entry.name).suffix:
        return suffix.lower() in SUFFIXES
    return entry.size >= 4 and place.read(0, 4) == b"PAR1"  # Hive and Athena write their parts with no suffix
