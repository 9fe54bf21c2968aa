"""Which of a fixed number of workers does which shard. Each works that out alone, and all agree."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby

from shardgen.outputs.manifest import Shard


def assign(shards: Sequence[Shard], borders: Sequence[int], workers: int) -> dict[int, int]:
    """By shard number, its worker. `borders` are the numbers at which a later run began to add shards.

    Shards that came together are dealt out together, the largest first, each to the worker with the fewest rows. So
    a file that arrives later moves no shard, and a rerun for new files spreads those evenly too.
    """
    owners = {}
    for _, group in groupby(sorted(shards), lambda shard: bisect_right(borders, shard.number)):
        together = list(group)
        loads = [(0, turn) for turn in range(workers)]
        for shard in sorted(together, key=lambda shard: -shard.rows):
            rows, turn = loads[0]
            owners[shard.number] = (together[0].number + turn) % workers
            heapq.heapreplace(loads, (rows + max(1, shard.rows), turn))
    return owners
