"""Getting a job's first answers out early. On a CPU, a full batch's prefill can take many minutes.

A few rows go first, and the rest wait until one of them has ended. Work is counted in tokens of the text model.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator

from shardgen.engine.pacing import FREE_TOKENS
from shardgen.engine.sequence import Sequence
from shardgen.records import PreparedRequest

# A small first batch uses the weights poorly. Skip it if it could add more than this share to the job's work.
MAX_COST_SHARE = 1 / 5


def first_batch_rows(waiting: list[Sequence], tokens: int, media_work: Callable[[PreparedRequest], int]) -> int | None:
    """Returns the first batch's size, or None. It takes at most `tokens` of prefill, and at most half of it all."""
    seen, work, totals = set[Hashable](), 0, []
    for row in waiting:
        new = {name: size for name, size in _parts(row, media_work) if name not in seen}
        seen |= new.keys()
        totals.append(work := work + sum(new.values()))
    rows, limits = max(1, bisect_right(totals, min(tokens, work // 2))), [row.output_limit for row in waiting]
    saves_much = totals[rows - 1] <= work // 2
    costs_little = FREE_TOKENS["cpu"] * min(limits[:rows]) <= MAX_COST_SHARE * (work + sum(limits))
    return rows if saves_much and costs_little else None


def _parts(row: Sequence, media_work: Callable[[PreparedRequest], int]) -> Iterator[tuple[Hashable, int]]:
    """A row's prefill. A part that rows share has the same name in each."""
    yield row, row.length - row.prefix_length
    for prefix in row.prefixes:
        yield prefix.key, prefix.length - (prefix.parent.length if prefix.parent else 0)
    if (request := row.unembedded) and request.placeholders:
        yield tuple(placeholder.digest for placeholder in request.placeholders), media_work(request)
