"""Which rows a worker is working on, kept in shared memory."""

import itertools
import mmap
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardgen.settings import MAX_BATCH_SIZE
from shardgen.types.parts import ROW_KEY_BITS, row_key_of

ROW_BITS = 40
PREPARING_SLOTS = 32
# The memory is an array of 64-bit cells: six counters and flags, the preparing slots, and the running keys. A key takes
# two cells: its row's key, and its part's index plus one. Those of the parts are only written if there are any.
# A preparing slot has its row's key plus one, a serial number that is 0 while the row waits for a store, and its part.
STOP, ANSWERED, SUCCEEDED, BEAT, RUNNING_COUNT, HAS_PARTS, SLOTS = range(7)
SLOT_CELLS = 3
RUNNING = SLOTS + SLOT_CELLS * PREPARING_SLOTS
RUNNING_PARTS = RUNNING + 2 * MAX_BATCH_SIZE  # room for the step on the device, and the next
SHARED_BYTES = 8 * (RUNNING_PARTS + 2 * MAX_BATCH_SIZE)


def row_key(shard: int, row: int) -> int:
    return shard << ROW_BITS | row


def shard_and_row(key: int) -> tuple[int, int]:
    return divmod(key, 1 << ROW_BITS)


def place_of(key: int) -> tuple[int, ...]:
    """The shard and the row, and for a part its index too."""
    place, part = shard_and_row(row_key_of(key)), key >> ROW_KEY_BITS
    return (*place, part - 1) if part else place


class RowKeys(NamedTuple):
    preparing: list[int]
    running: list[int]


class InFlightRows:
    """The `LLM` writes this. Its supervisor reads it, also after a crash or while native code hangs the worker."""

    def __init__(self, descriptor: int = -1) -> None:
        """Without a file descriptor, the memory is private."""
        self.cells = memoryview(mmap.mmap(descriptor, SHARED_BYTES)).cast("q")
        self._free_slots = list(range(SLOTS, RUNNING, SLOT_CELLS))
        self._serials, self._thread = itertools.count(1), threading.local()

    @contextmanager
    def preparing(self, key: int) -> Iterator[None]:
        self._thread.slot = slot = self._free_slots.pop()
        self.cells[slot + 2] = key >> ROW_KEY_BITS
        self.cells[slot], self.cells[slot + 1] = row_key_of(key) + 1, next(self._serials)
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
            self.beat()

    def beat(self) -> None:
        """Says that this thread's row has made progress."""
        if slot := getattr(self._thread, "slot", 0):
            self.cells[slot + 1] = next(self._serials)

    def set_running(self, keys: Sequence[int]) -> None:
        self.cells[RUNNING_COUNT] = 0
        self.cells[HAS_PARTS] = has_parts = max(keys, default=0) >> ROW_KEY_BITS > 0
        if has_parts:
            self.cells[RUNNING_PARTS : RUNNING_PARTS + len(keys)] = array("q", [key >> ROW_KEY_BITS for key in keys])
        self.cells[RUNNING : RUNNING + len(keys)] = array("q", map(row_key_of, keys) if has_parts else keys)
        self.cells[RUNNING_COUNT] = len(keys)
        self.cells[BEAT] += 1

    def keys(self) -> RowKeys:
        running = self.cells[RUNNING : RUNNING + self.cells[RUNNING_COUNT]].tolist()
        if self.cells[HAS_PARTS]:
            running = [
                part << ROW_KEY_BITS | key for key, part in zip(running, self.cells[RUNNING_PARTS:], strict=False)
            ]
        return RowKeys([key for key, _ in self._preparing()], list(dict.fromkeys(running)))

    def activities(self) -> dict[tuple[str, int], RowKeys]:
        """Returns what the worker is doing, each under a name that changes as soon as it makes progress."""
        found = {("preparing", serial): RowKeys([key], []) for key, serial in self._preparing() if serial}
        return found | ({("running", self.cells[BEAT]): self.keys()} if self.cells[RUNNING_COUNT] else {})

    def _preparing(self) -> list[tuple[int, int]]:
        """Each key with its serial number."""
        slots = (self.cells[slot : slot + SLOT_CELLS].tolist() for slot in range(SLOTS, RUNNING, SLOT_CELLS))
        return [(part << ROW_KEY_BITS | key - 1, serial) for key, serial, part in slots if key]
