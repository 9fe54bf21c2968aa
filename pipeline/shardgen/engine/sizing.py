"""Dividing memory between recurrent state and the page pools, and choosing a batch size to suit."""

from typing import NamedTuple

from shardgen.models.decoder import CacheSpec

# For the default batch size only: the planner and the page pools hold real rows to the real room.
TYPICAL_ROW_TOKENS = 1024
# Pools are proportioned for rows of this many windows. Shorter rows then leave a little of the full-attention
# pool unused, and longer ones more of the sliding pool.
ROW_WINDOWS = 4
MOST_FOR_STATE = 0.8


class CacheSize(NamedTuple):
    rows: int
    pages: tuple[int, ...]  # one a pool


def size_cache(spec: CacheSpec, memory: int, batch_size: int | None, most_rows: int, context_length: int) -> CacheSize:
    """No more than `memory` bytes, scratch included, and no more than the rows and a prefix could ever fill."""

    def pages_a_row(tokens: int) -> list[int]:  # one more, as a window straddles page borders
        return [-(-min(tokens, context_length, window or tokens) // spec.page_size) + 1 for window in spec.windows]

    def cost(pages: list[int], first_pool: int = 0) -> int:
        return sum(count * size for count, size in list(zip(pages, spec.page_bytes, strict=True))[first_pool:])

    a_row = spec.slot_bytes + cost(pages_a_row(TYPICAL_ROW_TOKENS))
    for_prefixes = spec.prefix_slots(min(most_rows, memory // a_row)) * spec.slot_bytes
    rows = batch_size or min(most_rows, (memory - for_prefixes) // a_row)
    if spec.slot_bytes:
        slots = int(memory * MOST_FOR_STATE) // spec.slot_bytes - 1
        rows = min(rows, slots - spec.prefix_slots(min(rows, slots)))
    rows = max(1, rows)

    left = max(0, memory - (rows + spec.prefix_slots(rows) + 1) * spec.slot_bytes - sum(spec.page_bytes))
    shares = pages_a_row(ROW_WINDOWS * max([window or 1 for window in spec.windows], default=1))
    pages = []
    for pool, most in enumerate(pages_a_row(context_length)):
        pages.append(min((rows + 1) * most, left * shares[pool] // cost(shares, pool)))
        left -= pages[-1] * spec.page_bytes[pool]
    return CacheSize(rows, tuple(pages))
