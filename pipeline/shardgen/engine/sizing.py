"""Dividing memory between recurrent state and the page pools, to suit the lengths of the job's sequences."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardgen.engine.sequence import Sequence
from shardgen.errors import is_out_of_memory
from shardgen.models.decoder import CacheSize, CacheSpec, Decoder

# Assumed until the job's own lengths are known.
TYPICAL_ROW_TOKENS = 1024
TYPICAL_OUTPUT_TOKENS = 256
# How many of the latest requests' lengths are used.
HISTORY_ROWS = 4096
# Resizing empties the batch and captures the graphs again. So it must let this many times more sequences run, and
# come after enough new requests to pay for itself.
MIN_GAIN = 1.1
MIN_ROWS = 128


def size_cache(
    spec: CacheSpec, memory: int, max_rows: int, context_length: int, lengths: NDArray[Any], longest: int = 0
) -> CacheSize:
    """The division of `memory`, scratch included, that runs the most sequences of these lengths at once.

    It also holds one of `longest` tokens, if that is possible. No pool gets more than its sequences could ever fill.
    """
    page_bytes, row_pages = np.array(spec.page_bytes, int), spec.mean_pages(np.minimum(lengths, context_length))
    floor = np.array(spec.pages_alone(longest), int)

    def left_for_pages(rows: int) -> int:
        return memory - (rows + spec.prefix_slots(rows) + 1) * spec.slot_bytes - sum(spec.page_bytes)

    if floor @ page_bytes > left_for_pages(1):
        floor[:] = 0
    counts = np.arange(1, max_rows + 1)
    needed = np.maximum(counts[:, None] * row_pages, floor) @ page_bytes
    rows = max(1, int((needed <= [left_for_pages(count) for count in counts.tolist()]).sum()))
    shares, left, pages = np.maximum(rows * row_pages, floor), max(0, left_for_pages(rows)), []
    for pool, most in enumerate(spec.pages_alone(context_length)):
        pages.append(min((rows + 1) * most, int(left * shares[pool] / (shares[pool:] @ page_bytes[pool:]) + 1e-6)))
        left -= pages[-1] * spec.page_bytes[pool]
    return CacheSize(rows, tuple(pages))


def rows_that_fit(spec: CacheSpec, size: CacheSize, lengths: NDArray[Any]) -> float:
    return float(min([size.rows, *(np.array(size.pages) / spec.mean_pages(lengths))]))


@dataclass
class CacheMemory:
    """The memory that is set aside for a decoder's caches."""

    decoder: Decoder
    nbytes: int
    max_rows: int
    context_length: int
    after_allocating: Callable[[], None] = lambda: None

    def best_size(self, lengths: NDArray[Any], longest: int) -> CacheSize:
        return size_cache(self.decoder.spec, self.nbytes, self.max_rows, self.context_length, lengths, longest)

    def allocate(self, lengths: NDArray[Any], longest: int) -> CacheSize:
        """Another process may have taken memory since it was measured, so settle for less if need be."""
        while self.nbytes > 0 and all((size := self.best_size(lengths, longest)).pages):
            self.decoder.release()
            try:
                self.decoder.allocate(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.nbytes = self.nbytes * 3 // 4
            else:
                self.after_allocating()
                return size
        self.decoder.release()
        raise MemoryError("there is no room for a cache")


class CacheSizer:
    """Follows the lengths of a job's prompts and outputs, and tells the engine when to divide memory again."""

    def __init__(self, spec: CacheSpec, size: CacheSize, memory: CacheMemory | None = None) -> None:
        """Without `memory` the cache stays as it is."""
        self._spec, self.size, self._memory = spec, size, memory
        self.clear()

    def clear(self) -> None:
        self._requests: deque[tuple[int, int]] = deque(maxlen=HISTORY_ROWS)  # unshared prompt tokens, and the limit
        self._rows_until_resize = MIN_ROWS
        self._outputs, self._mean_output = 1, float(TYPICAL_OUTPUT_TOKENS)
        self._wanted: tuple[NDArray[Any], int] | None = None  # the lengths to resize for, and the longest

    @property
    def expected_output(self) -> int:
        return round(self._mean_output)

    @property
    def wants_resize(self) -> bool:
        return self._wanted is not None

    def note_output(self, tokens: int) -> None:
        # Short outputs end first, so the first few count for little.
        self._outputs = min(self._outputs + 1, HISTORY_ROWS // 4)
        self._mean_output += (tokens - self._mean_output) / max(self._outputs, MIN_ROWS)

    def add(self, sequences: list[Sequence], waiting: Iterable[Sequence]) -> None:
        """`waiting` are all that have not started, the new ones too."""
        if not (self._memory and sequences):
            return
        self._requests.extend((sequence.own_length, sequence.output_limit) for sequence in sequences)
        self._rows_until_resize -= len(sequences)
        prompts, limits = np.array(self._requests).T
        lengths = prompts + np.minimum(limits, self.expected_output)
        longest = max(len(sequence.prompt) + sequence.output_limit for sequence in waiting)
        spec, best = self._spec, self._memory.best_size(lengths, longest)
        runs_more = rows_that_fit(spec, best, lengths) > MIN_GAIN * rows_that_fit(spec, self.size, lengths)
        holds_longest = spec.holds(best, longest) and not spec.holds(self.size, longest)
        if self._wanted or holds_longest or (runs_more and self._rows_until_resize <= 0):
            self._wanted = lengths, longest

    def resize(self) -> CacheSize:
        """The cache's content is lost."""
        assert self._memory and self._wanted
        self.size, self._wanted, self._rows_until_resize = self._memory.allocate(*self._wanted), None, HISTORY_ROWS
        return self.size
