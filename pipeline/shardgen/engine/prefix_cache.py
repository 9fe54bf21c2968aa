"""Keeping the prefixes that requests share.

The first sequence with a prefix ends a chunk there, and its cache is forked at that point. The others wait a step for
that, and then fork from the copy. An ended sequence's pages may be kept too, for its row's next step.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from shardgen.engine.pages import Allocator, BlockTable
from shardgen.engine.prefixes import MIN_TOKENS, Prefix, prefix_in_common
from shardgen.engine.sequence import Sequence
from shardgen.types.prepared import PreparedRequest

MAX_CACHED_PREFIXES = 64
MAX_ENDED = 8  # of one row


@dataclass
class Ended:
    sequence: Sequence  # which also keeps its media's embeddings alive
    table: BlockTable | None  # None once evicted, and with recurrent state, which cannot be wound back
    computed: int
    keys: list[bytes] = field(default_factory=list)  # of the prefixes that were cut from it


class PrefixCache:
    """Holds the pages of shared prefixes for the scheduler, and evicts the least recently used."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._capacity = len(allocator.free_prefix_slots) if allocator.has_state else MAX_CACHED_PREFIXES
        self.tables: dict[bytes, BlockTable] = {}  # by key, least recently used first
        self._claims: dict[Sequence, Prefix] = {}  # the shared prefix that each sequence is computing
        self._ended: dict[int, list[Ended]] = {}  # by row, oldest first
        self._cut: set[bytes] = set()  # the keys in `tables` that serve one row, and do not count against the capacity

    def longest_cached(self, sequence: Sequence) -> Prefix | None:
        cached = (prefix for prefix in sequence.prefixes if prefix.key in self.tables)
        return next(filter(sequence.can_start_from, cached), None)

    def is_coming(self, sequence: Sequence) -> bool:
        """Whether another sequence is computing a prefix of this one that is not cached yet."""
        if sequence in self._claims or not (missing := self._missing(sequence)):
            return False
        return not self._claimed().isdisjoint(prefix.key for prefix in missing)

    def resume(self, sequence: Sequence, table: BlockTable) -> None:
        """Starts a sequence from its longest cached prefix, if there is one and a page for it."""
        prefix = self.longest_cached(sequence)
        if prefix and self._allocator.fork(self.tables[prefix.key], table, prefix.length):
            sequence.prefilled = sequence.shared_length = sequence.reused_tokens = prefix.length
            self.drop_claim(sequence)
            for used in sequence.prefixes:  # shorter ones last, as more requests share them
                if used.key in self.tables:
                    self.tables[used.key] = self.tables.pop(used.key)

    def make_room(self, sequence: Sequence, prefilling: Iterable[Sequence]) -> bool:
        """Whether the cache can take the next prefix that the sequence would compute."""
        if sequence in self._claims or not self._missing(sequence):
            return True
        return self._has_room() or self._evict(prefilling, self._cut)

    def claim(self, sequence: Sequence) -> int | None:
        """The length of the prefix that the sequence is to compute for the others. Its chunk must end there."""
        if sequence not in self._claims and self._has_room():
            missing = self._missing(sequence)
            if missing and missing[-1].key not in self._claimed():
                self._claims[sequence] = missing[-1]
        return self._claims[sequence].length if sequence in self._claims else None

    def keep(self, sequence: Sequence, table: BlockTable) -> None:
        """Caches the prefix that the sequence has claimed, if its last chunk ended there."""
        if (prefix := self._claims.get(sequence)) and prefix.length == sequence.prefilled:
            del self._claims[sequence]
            if self._allocator.fork(table, copy := self._allocator.table_for_prefix(), prefix.length):
                self.tables[prefix.key], sequence.shared_length = copy, prefix.length
            else:
                self._allocator.release(copy)

    def keep_ended(self, sequence: Sequence, table: BlockTable, computed: int) -> None:
        """Takes over the table of a sequence that has computed so many tokens."""
        assert sequence.row
        if self._allocator.has_state:
            self._allocator.release(table)
        ended = self._ended.setdefault(sequence.row[0], [])
        ended.append(Ended(sequence, None if self._allocator.has_state else self._allocator.park(table), computed))
        if len(ended) > MAX_ENDED:
            self._drop(ended.pop(0))

    def continued(self, request: PreparedRequest, shared: Prefix | None) -> Prefix | None:
        """Caches the most that the row's ended sequences have computed of a request, if that is more than `shared`."""
        options = []
        for ended in self._ended.get(request.row, ()) if request.row is not None else ():
            if ended.table and (sequence := ended.sequence).row:
                prompt = sequence.row[1]
                generated = sequence.tokens(len(prompt), max(len(prompt), min(ended.computed, sequence.length - 1)))
                prefix = prefix_in_common(
                    request, np.concatenate([prompt, generated], dtype=np.int32)[: ended.computed]
                )
                if self._allocator.still_holds(ended.table, prefix.length):
                    options.append((prefix, ended, ended.table))
        if not options:
            return shared
        prefix, ended, table = max(options, key=lambda option: option[0].length)
        if prefix.length < max(MIN_TOKENS, shared.length + 1 if shared and shared.key in self.tables else 0):
            return shared
        if prefix.key not in self.tables:
            if not self._allocator.fork(table, copy := self._allocator.table_for_prefix(), prefix.length):
                return shared
            self.tables[prefix.key] = copy
            self._cut.add(prefix.key)
            ended.keys.append(prefix.key)
        return prefix

    def forget(self, row: int) -> None:
        for ended in self._ended.pop(row, ()):
            self._drop(ended)

    def drop_claim(self, sequence: Sequence) -> None:
        self._claims.pop(sequence, None)

    def _evict(self, sparing: Iterable[Sequence], spared_keys: Collection[bytes] = ()) -> bool:
        """Frees the least recently used prefix, but none that one of these sequences is about to start from."""
        needed = {prefix.key for other in sparing if not other.prefilled and (prefix := self.longest_cached(other))}
        if (
            key := next((key for key in self.tables if key not in needed and key not in spared_keys), None)
        ) is not None:
            self._allocator.release(self.tables.pop(key))
            self._cut.discard(key)
        return key is not None

    def evict(self, sparing: Iterable[Sequence] = ()) -> bool:
        """Frees some pages. Ended sequences go first, as their rows' next steps have usually forked from them."""
        for ended in (ended for row in self._ended.values() for ended in row):
            if ended.table:
                self._allocator.release(ended.table)
                ended.table = None
                return True
        return bool(self.tables) and self._evict(sparing)

    def _drop(self, ended: Ended) -> None:
        for key in self._cut.intersection(ended.keys):
            self._allocator.release(self.tables.pop(key))
            self._cut.remove(key)
        if ended.table:
            self._allocator.release(ended.table)

    def _has_room(self) -> bool:
        return len(self.tables) - len(self._cut) + len(self._claims) < self._capacity

    def _missing(self, sequence: Sequence) -> list[Prefix]:
        """Its prefixes that go beyond what it has computed and what the cache has, longest first."""
        uncached = takewhile(lambda prefix: prefix.key not in self.tables, sequence.prefixes)
        return [prefix for prefix in uncached if prefix.length > sequence.prefilled]

    def _claimed(self) -> set[bytes]:
        return {prefix.key for prefix in self._claims.values()}
