"""Rows by their place in the input, which is the same in every job, however it was sharded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

import numpy as np
from numpy.typing import NDArray

from shardgen.errors import BadJobError, shown
from shardgen.outputs.results import SavedFile
from shardgen.tools.published import PublishedResults

Place = tuple[str, int]  # a result's `source` and `row`
Spans = Mapping[str, Sequence[range]]  # by source: rows, in order
# With these, the same file can be read as other values.
READING_SETTINGS = (
    "encoding",
    "image_column",
    "video_column",
    "audio_column",
    "document_column",
    "id_column",
    "ignore_column",
)


def common_rows(jobs: Sequence[PublishedResults]) -> Spans:
    """The rows that every job has published. Refuses jobs that cannot be shown side by side."""
    for one, other in combinations(jobs, 2):
        if one.output.location.resolved() == other.output.location.resolved():
            raise BadJobError(f"{other.output.location} is given twice; give each job once")
        if source := next(_differing(one, other), None):
            raise different_input(one, other, source)
    if empty := next((job for job in jobs if not job.rows), None):
        raise BadJobError(f"the jobs have no rows in common, as {empty.output.location} has published none yet")
    common = _spans(jobs[0])
    for spans in map(_spans, jobs[1:]):
        common = {name: both for name in common if (both := list(_overlaps(common[name], spans.get(name, ()))))}
    if not common:
        firsts = "; ".join(f"{job.output.location} starts at {_first_row(job)}" for job in jobs)
        raise BadJobError(
            f"the jobs have no rows in common ({firsts}); run them on the same --input, or report on each"
        )
    return common


def different_input(one: PublishedResults, other: PublishedResults, name: str) -> BadJobError:
    return BadJobError(
        f"{one.output.location} and {other.output.location} were run on different input: their {shown(name)} is not "
        "the same; run them on the same --input, or report on each"
    )


def mask_of(published: PublishedResults, saved: SavedFile, spans: Spans | None) -> NDArray[np.bool_]:
    """For each row of a result file: whether it is among `spans`. None stands for all rows."""
    start, rows = saved.metadata.start, saved.metadata.rows
    if spans is None:
        return np.ones(rows, bool)
    if members := _members(published, saved):
        return np.array([name in spans for name in members], bool)
    mask = np.zeros(rows, bool)
    for span in spans.get(saved.metadata.source, ()):
        mask[max(0, span.start - start) : max(0, span.stop - start)] = True
    return mask


def _members(published: PublishedResults, saved: SavedFile) -> list[str]:
    """The media files that a result file answers. Empty for a table's."""
    members, start = published.manifest.files[saved.metadata.source].members, saved.metadata.start
    return list(islice(members, start, start + saved.metadata.rows))


def _spans(published: PublishedResults) -> Spans:
    files, tables = dict[str, Sequence[range]](), defaultdict[str, list[range]](list)
    for saved in sorted(published.saved, key=lambda saved: saved.metadata.start):
        if members := _members(published, saved):
            files |= dict.fromkeys(members, (range(1),))
        elif rows := saved.metadata.rows:
            tables[saved.metadata.source].append(range(saved.metadata.start, saved.metadata.start + rows))
    return {**files, **tables}


def _overlaps(ours: Sequence[range], theirs: Sequence[range]) -> Iterator[range]:
    left = right = 0
    while left < len(ours) and right < len(theirs):
        one, other = ours[left], theirs[right]
        if both := range(max(one.start, other.start), min(one.stop, other.stop)):
            yield both
        left, right = (left + 1, right) if one.stop <= other.stop else (left, right + 1)


def _first_row(published: PublishedResults) -> str:
    source, spans = next(iter(_spans(published).items()))
    return f"row {spans[0].start:,} of {shown(source)}"


def _differing(one: PublishedResults, other: PublishedResults) -> Iterator[str]:
    """The input files that have one name in both jobs, and other contents."""
    sizes = {name: size for file in one.manifest.files.values() for name, size in file.members.items()}
    for file in other.manifest.files.values():
        yield from (name for name, size in file.members.items() if sizes.get(name, size) != size)
    ours, theirs = _digests(one), _digests(other)
    read_alike = all(
        (one.job.settings.get(name) or None) == (other.job.settings.get(name) or None) for name in READING_SETTINGS
    )
    for source in filter(theirs.__contains__, ours):
        same = [digest == theirs[source][rows] for rows, digest in ours[source].items() if rows in theirs[source]]
        if one.manifest.files[source].signature == other.manifest.files[source].signature:
            # A signature covers only a file's ends, so the rows' digests have the last word.
            yield from [source] if read_alike and not all(same) else ()
        elif not all(same) or len(same) < min(len(ours[source]), len(theirs[source])):
            yield source  # and not just written again with the same rows


def _digests(published: PublishedResults) -> dict[str, dict[tuple[int, int], str]]:
    """By table, and by each result file's start and length."""
    digests = defaultdict[str, dict[tuple[int, int], str]](dict)
    for _, metadata in published.saved:
        if not published.manifest.files[metadata.source].members:
            digests[metadata.source][metadata.start, metadata.rows] = metadata.input_digest.partition("+")[0]
    return dict(digests)
