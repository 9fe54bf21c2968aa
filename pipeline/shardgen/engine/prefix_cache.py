"""Keeping the prefixes that requests share.

The first sequence with a prefix ends a chunk there, and its cache is forked at that point. The others wait a step for
that, and then fork from the copy.
"""

from collections.abc import Iterable
from itertools import takewhile

from shardgen.engine.pages import Allocator, BlockTable
from shardgen.engine.prefixes import Prefix
from shardgen.engine.sequence import Sequence

MAX_CACHED_PREFIXES = 64


class PrefixCache:
    """Holds the pages of shared prefixes for the scheduler, and evicts the least recently used."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._capacity = len(allocator.free_prefix_slots) if allocator.has_state else MAX_CACHED_PREFIXES
        self.tables: dict[bytes, BlockTable] = {}  # by key, least recently used first
        self._claims: dict[Sequence, Prefix] = {}  # the shared prefix that each sequence is computing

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
        return len(self.tables) + len(self._claims) < self._capacity or self.evict(prefilling)

    def claim(self, sequence: Sequence) -> int | None:
        """The length of the prefix that the sequence is to compute for the others. Its chunk must end there."""
        if sequence not in self._claims and len(self.tables) + len(self._claims) < self._capacity:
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

    def drop_claim(self, sequence: Sequence) -> None:
        self._claims.pop(sequence, None)

    def evict(self, sparing: Iterable[Sequence] = ()) -> bool:
        """Frees the least recently used prefix, but none that one of these sequences is about to start from."""
        if not self.tables:
            return False
        needed = {prefix.key for other in sparing if not other.prefilled and (prefix := self.longest_cached(other))}
        if (key := next((key for key in self.tables if key not in needed), None)) is not None:
            self._allocator.release(self.tables.pop(key))
        return key is not None

    def _missing(self, sequence: Sequence) -> list[Prefix]:
        """Its prefixes that go beyond what it has computed and what the cache has, longest first."""
        uncached = takewhile(lambda prefix: prefix.key not in self.tables, sequence.prefixes)
        return [prefix for prefix in uncached if prefix.length > sequence.prefilled]

    def _claimed(self) -> set[bytes]:
        return {prefix.key for prefix in self._claims.values()}
