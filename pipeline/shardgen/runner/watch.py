"""What a supervisor looks out for in its child, and the evidence that it keeps."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from shardgen.errors import JobError, Stopped
from shardgen.kernels.machine import free_host_memory
from shardgen.runner.board import ANSWERED, AtWork, Board
from shardgen.runner.context import Run, crash_note
from shardgen.storage.notes import write_crash_note
from shardgen.storage.output import OutputFolder
from shardgen.stores.location import Location

TICK_S = 0.1


class Death(NamedTuple):
    how: str
    certain: bool  # as in a crash note
    at_work: AtWork


def note_death(run: Run, death: Death) -> Location:
    output = OutputFolder(run.stores.at(run.spec.output))
    cause = f"the worker {death.how} on this row, also when it ran alone; check its media and its size"
    return write_crash_note(output, crash_note(cause, death.certain, death.at_work, run.tags))


class HangWatch:
    """Counts its own ticks and not the time, so that a suspended machine is no hang."""

    def __init__(self, board: Board, stall_seconds: float) -> None:
        self._board, self._stall_seconds = board, stall_seconds
        self._unchanged: Counter[tuple[str, int]] = Counter()  # by activity

    def tick(self) -> Death | None:
        activities = self._board.activities()
        self._unchanged = Counter({name: self._unchanged[name] + 1 for name in activities})
        for name, ticks in self._unchanged.most_common(1):
            if ticks * TICK_S > self._stall_seconds:
                return Death(f"hung for {self._stall_seconds:g} s (--stall-seconds)", True, activities[name])
        return None


class MemoryWatch:
    """A container's OOM killer ends all its processes at once. So the evidence is stored while memory runs away."""

    def __init__(self, board: Board, run: Run) -> None:
        self._board, self._run = board, run
        self._answered, self._free_before, self._free_last_tick = -1, 0, 0
        self._was_idle = True
        self._note: Location | None = None
        self._noted: set[int] = set()

    def tick(self) -> None:
        free, answered, at_work = free_host_memory(), self._board.cells[ANSWERED], self._board.at_work()
        keys = {*at_work.preparing, *at_work.running}
        if not keys & self._noted:
            self.withdraw()
        if answered != self._answered or self._was_idle:
            # From the tick before: the row that has started since may have taken its memory already.
            self._answered, self._free_before = answered, self._free_last_tick
        self._free_last_tick, self._was_idle = free, not keys
        if keys and free < self._free_before / 2:
            self._free_before = free
            with suppress(JobError, Stopped):
                note = note_death(self._run, Death("ran out of memory", False, at_work))
                self.withdraw()
                self._note, self._noted = note, keys

    def withdraw(self) -> None:
        note, self._note = self._note, None
        with suppress(JobError, Stopped, OSError):
            if note:
                note.delete()
