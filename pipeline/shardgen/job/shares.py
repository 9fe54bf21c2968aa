"""How large shards are, and which of a fixed number of workers does which. Each works that out alone, and all agree."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby

from shardgen.outputs.manifest import Shard
from shardgen.settings import JobSpec

# New input is cut into about so many shards, as a rerun may have more workers, and so many for each worker there is.
SHARDS, SHARDS_A_WORKER = 256, 8
GPUS_A_MACHINE = 8  # for `--workers auto`, which counts them later
# The fewest and the most rows in a shard, by default. The fewest keep one worker from writing many tiny files.
TABLE_ROWS, PICTURE_ROWS, OTHER_MEDIA_ROWS = (256, 50_000), (16, 2000), (1, 2000)


def shard_size(spec: JobSpec, rows: int, bounds: tuple[int, int], group_rows: int = 1) -> int:
    """For so many new rows. Shards hold whole groups of `group_rows`, unless that would leave workers idle."""
    if spec.shard_rows or not rows:
        return spec.shard_rows or bounds[1]
    workers = spec.worker_count * (
        spec.workers if isinstance(spec.workers, int) else GPUS_A_MACHINE if spec.has_pool else 1
    )
    count = max(min(SHARDS, -(-rows // bounds[0])), SHARDS_A_WORKER * workers if workers > 1 else 1)
    size = min(bounds[1], -(-rows // count))
    return max(1, size // group_rows) * group_rows if 2 * max(workers, GPUS_A_MACHINE) * group_rows <= rows else size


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
