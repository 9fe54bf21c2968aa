"""Who owns which page of the KV cache, and which slot of recurrent state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shardgen.models.decoder import CacheSpec
from shardgen.records import SCRATCH, Past


class PagePool:
    """The pages of the layers that have one attention window.

    Freed pages go out again before untouched ones, so a CPU cache occupies only what it has needed.
    """

    def __init__(self, pages: int, page_size: int, window: int | None) -> None:
        self.total, self._page_size, self._window = pages, page_size, window
        self._returned: list[int] = []
        self._touched = 0
        self._sharers: Counter[int] = Counter()  # by page: its owners beside the first

    @property
    def free(self) -> int:
        return self.total - self._touched + len(self._returned)

    def pages_for(self, tokens: int, past_length: int = 0) -> int:
        live = self._live(tokens)
        return live.stop - max(live.start, past_length // self._page_size)

    def inherit(self, past: Sequence[int], past_length: int, tokens: int) -> list[int]:
        """The start of a table: the past's full pages, as far as the last of `tokens` still attends to them."""
        full = past_length // self._page_size
        first = min(full, self._live(tokens).start)
        self._sharers.update(past[first:full])
        return [*[SCRATCH] * first, *past[first:full]]

    def extend(self, table: list[int], tokens: int, ahead: int = 0) -> bool:
        """Makes `table` hold what the last of `tokens` attends to, and `ahead` more. False if pages are short."""
        live = self._live(tokens, ahead)
        for index in reversed(range(min(live.start, len(table)))):
            if table[index] == SCRATCH:
                break
            self.release([table[index]])
            table[index] = SCRATCH
        table += [SCRATCH] * (live.start - len(table))
        if live.stop - len(table) > self.free:
            return False
        while len(table) < live.stop:
            if not self._returned:
                self._returned.append(self._touched)
                self._touched += 1
            table.append(self._returned.pop())
        return True

    def release(self, table: list[int]) -> None:
        for page in reversed(table):
            if self._sharers[page]:
                self._sharers[page] -= 1
            elif page != SCRATCH:
                self._returned.append(page)

    def _live(self, tokens: int, ahead: int = 0) -> range:
        first = max(0, tokens - self._window) if self._window else 0
        return range(first // self._page_size, -(-(tokens + ahead) // self._page_size))


@dataclass(frozen=True)
class Holding:
    """A running row's, or a prefix's, share of the cache."""

    tables: list[list[int]]  # one a pool
    slot: int


class Allocator:
    def __init__(self, spec: CacheSpec, pages: Sequence[int], slots: int) -> None:
        self.pools = [
            PagePool(count, spec.page_size, window and window + spec.lookback)
            for count, window in zip(pages, spec.windows, strict=True)
        ]
        self.page_size, self._rows, self._has_state = spec.page_size, slots, bool(spec.slot_bytes)
        # Those for prefixes are numbered after the rows'.
        self.free_slots = list(reversed(range(slots)))
        self.free_prefix_slots = list(range(slots, slots + spec.prefix_slots(slots)))

    def could_hold(self, tokens: int) -> bool:
        return all(pool.pages_for(tokens) <= pool.total for pool in self.pools)

    def take(
        self, tokens: int, spare_pages: int = 0, past: Past | None = None, for_prefix: bool = False
    ) -> Holding | None:
        """Room for a new row or prefix, if that leaves `spare_pages` in each pool."""
        slots = self.free_slots if not for_prefix else self.free_prefix_slots if self._has_state else [SCRATCH]
        length, pasts = (past.length, past.pages) if past else (0, [()] * len(self.pools))
        if not slots or any(pool.pages_for(tokens, length) + spare_pages > pool.free for pool in self.pools):
            return None
        tables = [pool.inherit(own, length, tokens) for pool, own in zip(self.pools, pasts, strict=True)]
        self.extend(holding := Holding(tables, slots.pop()), tokens)
        return holding

    def extend(self, holding: Holding, tokens: int, ahead: int = 0) -> bool:
        return all(pool.extend(table, tokens, ahead) for pool, table in zip(self.pools, holding.tables, strict=True))

    def release(self, holding: Holding) -> None:
        for pool, table in zip(self.pools, holding.tables, strict=True):
            pool.release(table)
        if holding.slot != SCRATCH:
            (self.free_slots if holding.slot < self._rows else self.free_prefix_slots).append(holding.slot)
