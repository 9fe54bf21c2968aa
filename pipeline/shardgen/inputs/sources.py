"""The `source` of each input file. It identifies the file's results, so it must not change between runs."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from shardgen.errors import BadJobError, escaped
from shardgen.media.modalities import media_kind
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

Labels = dict[Location, str]  # by root, earliest first
COMPARED_BYTES = 1 << 20


class FoundFile(NamedTuple):
    location: Location
    entry: Entry
    root: Location  # the folder given, a file's folder, or a glob's fixed part


def name_sources(
    files: Sequence[FoundFile], known_roots: Mapping[str, str], is_known_as: Callable[[FoundFile, str], bool]
) -> tuple[list[str], dict[str, str]]:
    """The sources, and every root's label, to be passed back as `known_roots` in the job's next run.

    A source is a root's label and then the path below that root. The root is the earliest that holds the file,
    however the file was reached this time. `is_known_as` says whether the job has seen a file's content as a source.
    """
    labels = {files[0].location.stores.at(root): label for root, label in known_roots.items()}

    def root_of(file: FoundFile, among: Labels) -> Location | None:
        return next((root for root in among if file.location.below(root)), None)

    def source(file: FoundFile, among: Labels) -> str:
        root = root_of(file, among)
        return escaped(posixpath.join(among[root], file.location.below(root) or "")) if root else ""

    def is_copy(media: Sequence[FoundFile], moved: Labels) -> bool:
        known = [file for file in media if is_known_as(file, source(file, moved))]
        originals = (
            (file, locations_of(source(file, moved), known_roots, file.location))
            for file in known[:: len(known) // 8 + 1]
        )
        return 2 * len(known) >= len(media) and all(
            not old.stat() or old.read(0, COMPARED_BYTES) == file.location.read(0, COMPARED_BYTES)
            for file, locations in originals
            for old in locations[:1]
        )

    in_use = {root_of(file, labels) for file in files}
    roots = list(dict.fromkeys(file.root for file in files if root_of(file, labels) is None))
    for root in roots:
        new_files = [file for file in files if file.root == root and root_of(file, labels) is None]
        if not new_files:
            continue
        # Outermost first. What moved may also be a folder above the one that is given now.
        unused = sorted((old for old in labels if old not in in_use), key=lambda old: len(old.path))
        moves = (_moved(labels, old, new) for new in (root, root.parent, root.parent.parent) for old in unused)
        # A media file is known only by its name and size, so one alone proves nothing.
        tables = [file for file in new_files if not media_kind(file.entry.name)]
        proven = (
            moved
            for moved in moves
            if (any(is_known_as(file, source(file, moved)) for file in tables) if tables else is_copy(new_files, moved))
        )
        presumed = (_moved(labels, old, root) for old in unused if not old.stat())
        new_root = {root: _label(root, {*labels, *roots} - {root}, set(labels.values()))}
        labels = next(chain(proven, presumed), labels | new_root)
        in_use |= {root_of(file, labels) for file in new_files}

    sources = [source(file, labels) for file in files]
    commonest, count = Counter(sources).most_common(1)[0]
    if count > 1:
        raise same_source(commonest)
    return sources, {str(root): label for root, label in labels.items()}


def same_source(source: str) -> BadJobError:
    return BadJobError(f"two input files would both be called {source}; rename one of their folders")


def _moved(labels: Labels, old: Location, new: Location) -> Labels:
    """The roots below `old` go with it."""
    return {
        new if root == old else new / path if (path := root.below(old)) else root: label
        for root, label in labels.items()
    }


def locations_of(source: str, roots: Mapping[str, str], near: Location) -> list[Location]:
    """Where a source's file could be, the likeliest first."""
    prefixes = {root: label and f"{label}/" for root, label in sorted(roots.items(), key=lambda pair: -len(pair[1]))}
    name = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), source)  # undoes `escaped`
    return [
        near.stores.at(root) / one.removeprefix(prefix)
        for one in dict.fromkeys([name, source])
        for root, prefix in prefixes.items()
        if one.startswith(prefix)
    ]


def location_of(source: str, roots: Mapping[str, str], near: Location) -> Location | None:
    """It asks the store only where there is a choice."""
    places = locations_of(source, roots, near)
    return next((place for place in places if len(places) == 1 or place.stat()), None)


def _label(root: Location, others: set[Location], taken: set[str]) -> str:
    """None for a job's only root, and else the shortest ending of its path that tells it apart."""
    parts = [part for part in str(root).split("/") if part]
    endings = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
    free = (end for end in endings if end not in taken and not any(str(other).endswith(f"/{end}") for other in others))
    return next(free, str(root)) if others else ""
