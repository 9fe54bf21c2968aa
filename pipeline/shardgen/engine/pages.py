"""Who owns which page of the KV cache, and which slot of recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardgen.models.decoder import CacheSpec
from shardgen.records import SCRATCH


class PagePool:
    """The pages of the layers that have one attention window.

    Freed pages go out again before untouched ones, so a CPU cache occupies only what it has needed.
    """

    def __init__(self, pages: int, page_size: int, window: int | None) -> None:
        self.total, self._page_size, self._window = pages, page_size, window
        self._returned: list[int] = []
        self._touched = 0

    @property
    def free(self) -> int:
        return self.total - self._touched + len(self._returned)

    def pages_for(self, tokens: int) -> int:
        return len(self._live(tokens))

    def extend(self, table: list[int], tokens: int, ahead: int = 0) -> bool:
        """Makes `table` hold what the last of `tokens` attends to, and `ahead` more. False if pages are short."""
        live = self._live(tokens, ahead)
        for index in reversed(range(min(live.start, len(table)))):
            if table[index] == SCRATCH:
                break
            self._returned.append(table[index])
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
        self._returned += (page for page in reversed(table) if page != SCRATCH)

    def _live(self, tokens: int, ahead: int = 0) -> range:
        first = max(0, tokens - self._window) if self._window else 0
        return range(first // self._page_size, -(-(tokens + ahead) // self._page_size))


@dataclass(frozen=True)
class Holding:
    """One running row's share of the cache."""

    tables: list[list[int]]  # one a pool
    slot: int


class Allocator:
    def __init__(self, spec: CacheSpec, pages: Sequence[int], slots: int) -> None:
        self.pools = [
            PagePool(count, spec.page_size, window and window + spec.lookback)
            for count, window in zip(pages, spec.windows, strict=True)
        ]
        self.free_slots = list(reversed(range(slots)))

    def could_hold(self, tokens: int) -> bool:
        return all(pool.pages_for(tokens) <= pool.total for pool in self.pools)

    def take(self, tokens: int, spare_pages: int = 0) -> Holding | None:
        """Room for a new row, if that leaves `spare_pages` in each pool."""
        if not self.free_slots or any(pool.pages_for(tokens) + spare_pages > pool.free for pool in self.pools):
            return None
        holding = Holding([[] for _ in self.pools], self.free_slots.pop())
        self.extend(holding, tokens)
        return holding

    def extend(self, holding: Holding, tokens: int, ahead: int = 0) -> bool:
        return all(pool.extend(table, tokens, ahead) for pool, table in zip(self.pools, holding.tables, strict=True))

    def release(self, holding: Holding) -> None:
        for pool, table in zip(self.pools, holding.tables, strict=True):
            pool.release(table)
        self.free_slots.append(holding.slot)
