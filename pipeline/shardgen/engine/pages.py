"""Tracking who owns each page of the KV cache, and which slot of recurrent state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from shardgen.kernels.step import SCRATCH, CacheUpdate, TableWrite
from shardgen.models.decoder import CacheSize, CacheSpec


class PagePool:
    """The pages of the layers that have one attention window.

    Freed pages go out again before untouched ones, so a CPU cache occupies only what it has needed.
    """

    def __init__(self, pages: int, page_size: int, window: int | None) -> None:
        self.total, self._page_size, self.window = pages, page_size, window
        self.reserved = 0  # of the free pages, those that running sequences are expected to grow into
        self._returned: list[int] = []
        self.untouched = range(pages)
        self._sharers: Counter[int] = Counter()  # by page: its owners beside the first

    @property
    def free(self) -> int:
        return len(self.untouched) + len(self._returned)

    def first_page(self, tokens: int) -> int:
        """The index of the first page that the last of so many tokens attends to."""
        return max(0, tokens - self.window) // self._page_size if self.window else 0

    def take(self, count: int) -> list[int]:
        pages = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        if missing := count - len(pages):
            pages += self.untouched[:missing]
            self.untouched = self.untouched[missing:]
        return pages

    def share(self, pages: Iterable[int]) -> None:
        self._sharers.update(pages)

    def release(self, pages: list[int]) -> None:
        sharers = self._sharers
        for page in reversed(pages):
            if sharers.get(page):
                sharers[page] -= 1
            elif page != SCRATCH:
                self._returned.append(page)


@dataclass(eq=False)
class BlockTable:
    """A running sequence's, or a cached prefix's, share of the cache. Each list has an entry for each pool."""

    slot: int
    pages: list[list[int]]  # by position // page size; SCRATCH behind a sliding window
    reserved: list[int]
    first_held: list[int]  # the pages before this index have been released


class Allocator:
    """Hands out pages and slots, and collects what the device must be told of that in a `CacheUpdate`."""

    def __init__(self, spec: CacheSpec, size: CacheSize) -> None:
        self.pools = [
            PagePool(count, spec.page_size, window and window + spec.lookback)
            for count, window in zip(size.pages, spec.windows, strict=True)
        ]
        self.page_size, self.rows, self.has_state = spec.page_size, size.rows, bool(spec.slot_bytes)
        self.free_slots = list(reversed(range(size.rows)))
        # Slots for the recurrent state of prefixes are numbered after those of sequences.
        self.free_prefix_slots = list(range(size.rows, size.rows + spec.prefix_slots(size.rows)))
        self._spec, self._size, self._update = spec, size, CacheUpdate()
        self._changed: dict[tuple[BlockTable, int], int] = {}  # by table and pool: the first index that is new

    def take_highest_first(self) -> None:
        """Before anything has been handed out."""
        self.free_slots.reverse()
        for pool in self.pools:
            pool.untouched = pool.untouched[::-1]

    def could_hold(self, tokens: int) -> bool:
        return self._spec.holds(self._size, tokens)

    def reserve(self, tokens: int, shared_tokens: int = 0) -> BlockTable | None:
        """An empty table for a sequence that is expected to grow to `tokens`, if there is room for that."""
        stop, shared = -(-tokens // self.page_size), shared_tokens // self.page_size
        wanted = [stop - max(shared, pool.first_page(tokens)) for pool in self.pools]
        is_first = len(self.free_slots) == self.rows
        has_room = all(count <= pool.free - pool.reserved for count, pool in zip(wanted, self.pools, strict=True))
        if not self.free_slots or not (has_room or is_first):
            return None
        for count, pool in zip(wanted, self.pools, strict=True):
            pool.reserved += count
        return BlockTable(self.free_slots.pop(), [[] for _ in wanted], wanted, [0] * len(wanted))

    def table_for_prefix(self) -> BlockTable:
        slot = self.free_prefix_slots.pop() if self.has_state else SCRATCH
        return BlockTable(slot, [[] for _ in self.pools], [0] * len(self.pools), [0] * len(self.pools))

    def extend(self, table: BlockTable, start: int, stop: int, ahead: int = 0) -> bool:
        """Makes room to compute tokens `start` to `stop`, and `ahead` drafted ones. False if pages are short.

        Under a sliding window, a long chunk gets pages only for its end: nothing will read the rest again.
        """
        self.release_behind(table, start)
        last = -(-(stop + ahead) // self.page_size)
        firsts = [max(len(pages), pool.first_page(stop)) for pool, pages in zip(self.pools, table.pages, strict=True)]
        if any(last - first > pool.free for pool, first in zip(self.pools, firsts, strict=True)):
            return False
        for index, first in enumerate(firsts):
            if last > first:
                self._append(table, index, [SCRATCH] * (first - len(table.pages[index])), last - first)
        return True

    def release_behind(self, table: BlockTable, position: int) -> None:
        """Frees the pages that the token at `position` does not attend to."""
        for index, pool in enumerate(self.pools):
            if pool.window and (start := table.first_held[index]) < (stop := pool.first_page(position + 1)):
                pool.release(table.pages[index][start:stop])
                table.pages[index][start:stop], table.first_held[index] = [SCRATCH] * (stop - start), stop

    def fork(self, source: BlockTable, target: BlockTable, tokens: int) -> bool:
        """Lets the empty `target` go on from the first `tokens` of `source`, which must be all that it has computed.

        Full pages are shared. A partly filled page and the recurrent state are copied. False if pages are short.
        """
        full, has_partial = tokens // self.page_size, bool(tokens % self.page_size)
        if has_partial and not all(pool.free for pool in self.pools):
            return False
        for index, (pool, pages) in enumerate(zip(self.pools, source.pages, strict=True)):
            first = target.first_held[index] = min(full, pool.first_page(tokens + 1))
            pool.share(pages[first:full])
            self._append(target, index, [SCRATCH] * first + pages[first:full], has_partial)
            if has_partial:
                _add_copy(self._update.page_copies.setdefault(index, {}), pages[full], target.pages[index][full])
        if self.has_state:
            _add_copy(self._update.state_copies, source.slot, target.slot)
        return True

    def release(self, table: BlockTable) -> None:
        for index, pool in enumerate(self.pools):
            pool.release(table.pages[index])
            pool.reserved -= table.reserved[index]
            self._changed.pop((table, index), None)
        if table.slot != SCRATCH:
            (self.free_slots if table.slot < self.rows else self.free_prefix_slots).append(table.slot)

    def park(self, table: BlockTable) -> BlockTable:
        """Releases a sequence's table, and returns one without a slot that has its pages. Not with recurrent state."""
        parked = BlockTable(SCRATCH, table.pages, [0] * len(self.pools), table.first_held)
        table.pages = [[] for _ in self.pools]
        self.release(table)
        return parked

    def still_holds(self, table: BlockTable, tokens: int) -> bool:
        """Whether a sliding window has left it the pages to go on from its first `tokens`."""
        return all(held <= pool.first_page(tokens + 1) for held, pool in zip(table.first_held, self.pools, strict=True))

    def take_update(self) -> CacheUpdate:
        update, self._update = self._update, CacheUpdate()
        for (table, pool), first in self._changed.items():
            update.tables.append(TableWrite(pool, table.slot, first, table.pages[pool][first:]))
        self._changed.clear()
        return update

    def resend(self, table: BlockTable) -> None:
        """For when an update may not have reached the device."""
        self._changed |= {(table, index): 0 for index in range(len(self.pools))}

    def _append(self, table: BlockTable, index: int, known: list[int], count: int) -> None:
        """Adds the `known` pages, and then `count` new ones."""
        pool, pages, used = self.pools[index], table.pages[index], min(count, table.reserved[index])
        if 0 <= table.slot < self.rows:  # the device never reads through a prefix's table
            self._changed.setdefault((table, index), len(pages))
        pages += known + pool.take(count)
        table.reserved[index] -= used
        pool.reserved -= used


def _add_copy(copies: dict[int, int], source: int, target: int) -> None:
    """A source that is itself waiting for a copy is replaced by the source of that."""
    copies[target] = copies.get(source, source)
