"""Getting a job's first answers out early. On a CPU, a full batch's prefill can take many minutes.

A few rows go first, and the rest wait until one of them has ended. Work is counted in tokens of the text model.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence

from shardgen.engine.pacing import FREE_TOKENS
from shardgen.engine.scheduler import Row
from shardgen.records import Prepared

# Their steps read the weights for few rows. A small job goes without, if that could add over this share to its work.
MOST_COST_SHARE = 1 / 5


def opening_rows(waiting: Sequence[Row], tokens: int, media_work: Callable[[Prepared], int]) -> int | None:
    """How many of the first rows go ahead, with at most `tokens`, and half, of the prefill. None if none should."""
    seen, work, totals = set[Hashable](), 0, []
    for row in waiting:
        own = {name: size for name, size in _parts(row, media_work) if name not in seen}
        seen |= own.keys()
        totals.append(work := work + sum(own.values()))
    rows, limits = max(1, bisect_right(totals, min(tokens, work // 2))), [row.output_limit for row in waiting]
    saves_much = totals[rows - 1] <= work // 2
    costs_little = FREE_TOKENS["cpu"] * min(limits[:rows]) <= MOST_COST_SHARE * (work + sum(limits))
    return rows if saves_much and costs_little else None


def _parts(row: Row, media_work: Callable[[Prepared], int]) -> Iterator[tuple[Hashable, int]]:
    """A row's prefill. A part that rows share has the same name in each."""
    yield row, row.length - (row.prefix.length if row.prefix else 0)
    for prefix in row.prefixes:
        yield prefix.key, prefix.length - (prefix.parent.length if prefix.parent else 0)
    if (request := row.unembedded) and request.marks:
        yield tuple(mark.digest for mark in request.marks), media_work(request)
