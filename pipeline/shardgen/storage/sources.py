"""The `source` of each input file. It identifies the file's results, so it must not change between runs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shardgen.errors import BadJobError
from shardgen.storage.discovery import InputFile


def name_sources(
    files: Sequence[InputFile], known: Mapping[str, str], has_results: Callable[[Path, str], bool]
) -> tuple[list[str], dict[str, str]]:
    """The sources, and every root's label, to be passed back as `known` in the job's next run.

    A source is a root's label and then the path below that root. The root is the earliest that holds the file,
    however the file was reached this time. `has_results` says whether a file's content was answered as a source.
    """
    labels = {Path(root): label for root, label in known.items()}

    def root_of(path: Path) -> Path | None:
        return next((root for root in labels if path.is_relative_to(root)), None)

    def source(path: Path, root: Path, label: str) -> str:
        return Path(label, path.relative_to(root)).as_posix()

    in_use = {root_of(file.path) for file in files}
    roots = list(dict.fromkeys(file.root for file in files if root_of(file.path) is None))
    for root in roots:
        own = [file.path for file in files if file.root == root and root_of(file.path) is None]
        if not own:
            continue
        unused = [old for old in labels if old not in in_use]
        same = (old for old in unused if any(has_results(path, source(path, root, labels[old])) for path in own))
        if moved_from := next(same, None) or next((old for old in unused if not old.exists()), None):
            labels = {root if old == moved_from else old: label for old, label in labels.items()}
        else:
            labels[root] = _label(root, {*labels, *roots} - {root}, set(labels.values()))
        in_use.add(root)

    sources = [source(file.path, home, labels[home]) for file in files if (home := root_of(file.path))]
    commonest, count = Counter(sources).most_common(1)[0]
    if count > 1:
        raise BadJobError(f"two input files would both be called {commonest}; rename one of their folders")
    return sources, {str(root): label for root, label in labels.items()}


def _label(root: Path, others: set[Path], taken: set[str]) -> str:
    """None for a job's only root, and else the shortest ending of its path that tells it apart."""
    endings = ("/".join(root.parts[start:]) for start in reversed(range(1, len(root.parts))))
    free = (end for end in endings if end not in taken and not any(str(other).endswith(f"/{end}") for other in others))
    return next(free, str(root)) if others else ""
