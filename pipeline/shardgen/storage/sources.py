"""The `source` of each input file. It identifies the file's results, so it must not change between runs."""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from shardgen.errors import BadJobError
from shardgen.storage.discovery import FoundFile
from shardgen.stores.location import Location


def name_sources(
    files: Sequence[FoundFile], known: Mapping[str, str], is_known_as: Callable[[FoundFile, str], bool]
) -> tuple[list[str], dict[str, str]]:
    """The sources, and every root's label, to be passed back as `known` in the job's next run.

    A source is a root's label and then the path below that root. The root is the earliest that holds the file,
    however the file was reached this time. `is_known_as` says whether the job has seen a file's content as a source.
    """
    labels = {files[0].place.stores.at(root): label for root, label in known.items()}

    def root_of(file: FoundFile) -> Location | None:
        return next((root for root in labels if file.place.below(root)), None)

    def source(file: FoundFile, root: Location, label: str) -> str:
        return posixpath.join(label, file.place.below(root) or "")

    in_use = set(map(root_of, files))
    roots = list(dict.fromkeys(file.root for file in files if root_of(file) is None))
    for root in roots:
        own = [file for file in files if file.root == root and root_of(file) is None]
        if not own:
            continue
        unused = [old for old in labels if old not in in_use]
        same = (old for old in unused if any(is_known_as(file, source(file, root, labels[old])) for file in own))
        if moved_from := next(same, None) or next((old for old in unused if not old.stat()), None):
            labels = {root if old == moved_from else old: label for old, label in labels.items()}
        else:
            labels[root] = _label(root, {*labels, *roots} - {root}, set(labels.values()))
        in_use.add(root)

    sources = [source(file, home, labels[home]) for file in files if (home := root_of(file))]
    commonest, count = Counter(sources).most_common(1)[0]
    if count > 1:
        raise BadJobError(f"two input files would both be called {commonest}; rename one of their folders")
    return sources, {str(root): label for root, label in labels.items()}


def places_of(source: str, roots: Mapping[str, str], near: Location) -> list[Location]:
    """Where a source's file could be, the likeliest first."""
    prefixes = {root: label and f"{label}/" for root, label in sorted(roots.items(), key=lambda pair: -len(pair[1]))}
    return [
        near.stores.at(root) / source.removeprefix(prefix)
        for root, prefix in prefixes.items()
        if source.startswith(prefix)
    ]


def _label(root: Location, others: set[Location], taken: set[str]) -> str:
    """None for a job's only root, and else the shortest ending of its path that tells it apart."""
    parts = [part for part in str(root).split("/") if part]
    endings = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
    free = (end for end in endings if end not in taken and not any(str(other).endswith(f"/{end}") for other in others))
    return next(free, str(root)) if others else ""
