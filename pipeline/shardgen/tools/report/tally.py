"""Finding the commonest of any number of values, in bounded memory."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

CAPACITY = 20_000
LONGEST_VALUE = 200


class Count(NamedTuple):
    value: str
    rows: int
    is_exact: bool = True  # otherwise there may be more


class Tally:
    """Lossy counting: exact up to `capacity` different values. Beyond that, it forgets the rarest."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.doubt = 0  # no value has more rows than this that were not counted
        self._capacity, self._counts = capacity, Counter[str]()
        self._missed: dict[str, int] = {}  # the doubt when a value came in, for those that outlived a purge

    def __len__(self) -> int:
        return len(self._counts)

    def update(self, values: Iterable[str]) -> None:
        self._counts.update(value if len(value) <= LONGEST_VALUE else _shortened(value) for value in values)
        if len(self._counts) > self._capacity:
            missed = {value: self._missed.get(value, self.doubt) for value in self._counts}
            most = sorted((rows + missed[value] for value, rows in self._counts.items()), reverse=True)
            self.doubt = most[self._capacity // 2]
            self._counts = Counter({value: n for value, n in self._counts.items() if n + missed[value] > self.doubt})
            self._missed = {value: missed[value] for value in self._counts}

    def commonest(self, limit: int, least: int = 1) -> list[Count]:
        return [
            Count(_readable(value), rows, not self._missed.get(value, self.doubt))
            for value, rows in self._counts.most_common(limit)
            if rows >= least
        ]


def _shortened(value: str) -> str:
    """The digest keeps apart texts that only start alike."""
    return value[:LONGEST_VALUE] + xxhash.xxh3_64_hexdigest(value.encode(errors="replace"))


def _readable(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE else f"{value[:LONGEST_VALUE]}\u2026"
