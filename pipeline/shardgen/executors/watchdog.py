"""How a supervisor detects that its child hangs or is running out of memory."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from shardgen.errors import JobError, Stopped
from shardgen.job.context import RunContext
from shardgen.kernels.machine import free_host_memory
from shardgen.llm.in_flight import ANSWERED, SUCCEEDED, InFlightRows, RowKeys
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.run_records import write_crash_record
from shardgen.stores.location import Location

TICK_S = 0.1


class Crash(NamedTuple):
    how: str
    certain: bool  # as in `CrashRecord`
    rows: RowKeys


def record_crash(run: RunContext, crash: Crash) -> Location:
    output = OutputFolder(run.stores.at(run.spec.output))
    cause = f"the worker {crash.how} on this row, also when it ran alone; check its media and its size"
    return write_crash_record(output, run.crash_record(cause, crash.certain, crash.rows))


class HangWatchdog:
    """Counts ticks and not seconds, so that a suspended machine is not taken for a hang."""

    def __init__(self, in_flight: InFlightRows, stall_seconds: float) -> None:
        self._in_flight, self._stall_seconds = in_flight, stall_seconds
        self._unchanged: Counter[tuple[str, int]] = Counter()  # by activity

    def tick(self) -> Crash | None:
        activities = self._in_flight.activities()
        self._unchanged = Counter({name: self._unchanged[name] + 1 for name in activities})
        for name, ticks in self._unchanged.most_common(1):
            if ticks * TICK_S > self._stall_seconds:
                return Crash(f"hung for {self._stall_seconds:g} s (--stall-seconds)", True, activities[name])
        return None


class MemoryWatchdog:
    """A container's OOM killer ends all its processes at once. So whenever free memory halves with no row
    finishing, a crash record is written in advance. It is deleted if the worker survives.
    """

    def __init__(self, in_flight: InFlightRows, run: RunContext) -> None:
        self._in_flight, self._run = in_flight, run
        self._answered, self._free_before, self._free_last_tick = -1, 0, 0
        self._was_idle = True
        self._record: Location | None = None
        self._recorded: set[int] = set()

    def tick(self) -> None:
        free, answered, rows = (
            free_host_memory(),
            self._in_flight.cells[ANSWERED] + self._in_flight.cells[SUCCEEDED],  # the second also counts parts
            self._in_flight.keys(),
        )
        keys = {*rows.preparing, *rows.running}
        if not keys & self._recorded:
            self.withdraw()
        if answered != self._answered or self._was_idle:
            # The baseline is the previous tick, as a new row may already have allocated its memory.
            self._answered, self._free_before = answered, self._free_last_tick
        self._free_last_tick, self._was_idle = free, not keys
        if keys and free < self._free_before / 2:
            self._free_before = free
            with suppress(JobError, Stopped):
                record = record_crash(self._run, Crash("ran out of memory", False, rows))
                self.withdraw()
                self._record, self._recorded = record, keys

    def withdraw(self) -> None:
        record, self._record = self._record, None
        with suppress(JobError, Stopped, OSError):
            if record:
                record.delete()
