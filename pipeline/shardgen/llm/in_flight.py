"""Which rows a worker is working on, kept in shared memory."""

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
# The memory is an array of 64-bit cells: five counters and flags, the preparing slots, and the running rows' keys.
# A preparing slot has its row's key plus one, and a serial number that is 0 while the row waits for a store.
STOP, ANSWERED, SUCCEEDED, BEAT, RUNNING_COUNT, SLOTS = range(6)
RUNNING = SLOTS + 2 * PREPARING_SLOTS
SHARED_BYTES = 8 * (RUNNING + 2 * MAX_BATCH_SIZE)  # room for the step on the device, and the next


def row_key(shard: int, row: int) -> int:
    return shard << ROW_BITS | row


def shard_and_row(key: int) -> tuple[int, int]:
    return divmod(key, 1 << ROW_BITS)


class RowKeys(NamedTuple):
    preparing: list[int]
    running: list[int]


class InFlightRows:
    """The `LLM` writes this. Its supervisor reads it, also after a crash or while native code hangs the worker."""

    def __init__(self, descriptor: int = -1) -> None:
        """Without a file descriptor, the memory is private."""
        self.cells = memoryview(mmap.mmap(descriptor, SHARED_BYTES)).cast("q")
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
        """Marks time that this thread spends on a store, which must not be taken for a hang."""
        if slot := getattr(self._thread, "slot", 0):
            self.cells[slot + 1] = 0
        try:
            yield
        finally:
            if slot:
                self.cells[slot + 1] = next(self._serials)

    def set_running(self, keys: Sequence[int]) -> None:
        self.cells[RUNNING_COUNT] = 0
        self.cells[RUNNING : RUNNING + len(keys)] = array("q", keys)
        self.cells[RUNNING_COUNT] = len(keys)
        self.cells[BEAT] += 1

    def keys(self) -> RowKeys:
        preparing = [key - 1 for key in self.cells[SLOTS:RUNNING:2] if key]
        running = self.cells[RUNNING : RUNNING + self.cells[RUNNING_COUNT]]
        return RowKeys(preparing, list(dict.fromkeys(running)))

    def activities(self) -> dict[tuple[str, int], RowKeys]:
        """Returns what the worker is doing, each under a name that changes as soon as it makes progress."""
        slots = zip(self.cells[SLOTS:RUNNING:2].tolist(), self.cells[SLOTS + 1 : RUNNING : 2].tolist(), strict=True)
        found = {("preparing", serial): RowKeys([key - 1], []) for key, serial in slots if key and serial}
        return found | ({("running", self.cells[BEAT]): self.keys()} if self.cells[RUNNING_COUNT] else {})
