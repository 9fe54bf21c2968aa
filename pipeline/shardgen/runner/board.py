"""Which rows a worker has at work, in shared memory, so that its supervisor can read them after it has died."""

import itertools
import mmap
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardgen.settings import MAX_BATCH_SIZE

ROW_BITS = 40
PREPARING_SLOTS = 32
# Cells have 64 bits. A slot has its row's key plus one, and a serial number that is 0 while it waits for a store.
STOP, ANSWERED, BEAT, RUNNING_COUNT, SLOTS = range(5)
RUNNING = SLOTS + 2 * PREPARING_SLOTS
BOARD_BYTES = 8 * (RUNNING + 2 * MAX_BATCH_SIZE)  # the step on the device, and the next


def row_key(shard: int, row: int) -> int:
    return shard << ROW_BITS | row


def shard_and_row(key: int) -> tuple[int, int]:
    return divmod(key, 1 << ROW_BITS)


class AtWork(NamedTuple):
    preparing: list[int]
    running: list[int]


class Board:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a file's descriptor it is private."""
        self.cells = memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")
        self._free_slots = list(range(SLOTS, RUNNING, 2))
        self._serials, self._thread = itertools.count(1), threading.local()

    @contextmanager
    def preparing(self, key: int) -> Iterator[None]:
        self._thread.slot = slot = self._free_slots.pop()
        self.cells[slot], self.cells[slot + 1] = key + 1, next(self._serials)
        try:
            yield
        finally:
            self.cells[slot] = self._thread.slot = 0
            self._free_slots.append(slot)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A slow store is not a row's hang."""
        if slot := getattr(self._thread, "slot", 0):
            self.cells[slot + 1] = 0
        try:
            yield
        finally:
            if slot:
                self.cells[slot + 1] = next(self._serials)

    def running(self, keys: Sequence[int]) -> None:
        self.cells[RUNNING_COUNT] = 0
        self.cells[RUNNING : RUNNING + len(keys)] = array("q", keys)
        self.cells[RUNNING_COUNT] = len(keys)
        self.cells[BEAT] += 1

    def at_work(self) -> AtWork:
        preparing = [key - 1 for key in self.cells[SLOTS:RUNNING:2] if key]
        return AtWork(preparing, list(dict.fromkeys(self.cells[RUNNING : RUNNING + self.cells[RUNNING_COUNT]])))

    def activities(self) -> dict[tuple[str, int], AtWork]:
        """What is being done, each under a name that changes as soon as it gets on."""
        slots = zip(self.cells[SLOTS:RUNNING:2].tolist(), self.cells[SLOTS + 1 : RUNNING : 2].tolist(), strict=True)
        found = {("preparing", serial): AtWork([key - 1], []) for key, serial in slots if key and serial}
        return found | ({("running", self.cells[BEAT]): self.at_work()} if self.cells[RUNNING_COUNT] else {})
