"""Doing a job's work in a child process, and starting it again when a row kills or hangs it.

A preemption ends the supervisor too, and so leaves no evidence against any row.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from shardgen.errors import ExitCode, JobError, Stopped, describe
from shardgen.kernels.machine import free_host_memory
from shardgen.runner.board import ANSWERED, BOARD_BYTES, STOP, AtWork, Board
from shardgen.runner.context import Ending, Run, crash_note, new_id
from shardgen.runner.stop import SIGNALS
from shardgen.storage.notes import write_note
from shardgen.storage.output import OutputFolder
from shardgen.stores.location import Location

TICK_S = 0.1
# A child that has not ended this long after a stop is killed. Its saver needs only a moment.
KILL_AFTER_S = 6
# When a pod is killed its processes do not all die in the same instant.
WITNESS_S = 0.5
MOST_FRUITLESS_RESTARTS = 8
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
SUMMED = ("rows_generated", "prompt_tokens", "completion_tokens", "drafted_tokens", "accepted_tokens", "generation_s")
ONCE_A_RUN = ("job_start", "shard_skipped")


class Death(NamedTuple):
    how: str
    certain: bool
    at_work: AtWork


def supervise(run: Run) -> Ending:
    totals, fruitless = run.tally.totals(0), 0
    try:
        for restarts in range(sys.maxsize):
            child = Child(run, is_restart=restarts > 0)
            outcome = child.watch()
            totals = child.totals | {name: round(totals[name] + child.totals[name], 3) for name in SUMMED}
            if isinstance(outcome, Ending):
                if outcome.code == ExitCode.STOPPED:
                    run.stop.check()  # its cause is the more exact
                return outcome._replace(totals=totals)
            time.sleep(WITNESS_S)
            run.stop.check()
            if not any(outcome.at_work):
                raise JobError(f"the worker {outcome.how} while no row was at work; it may need more memory")
            child.note(outcome)
            fruitless = 0 if child.board.cells[ANSWERED] > child.failed_rows else fruitless + 1
            if fruitless > MOST_FRUITLESS_RESTARTS:
                raise JobError(
                    f"the worker died {fruitless} times without answering a row; the last time it {outcome.how}"
                )
            rows = len({*outcome.at_work.preparing, *outcome.at_work.running})
            message = f"the worker {outcome.how} with {rows} rows at work; starting it again to find the cause"
            run.emit("worker_died", "warning", cause=outcome.how, rows=rows, message=message)
    except (JobError, Stopped, OSError) as raised:
        error = run.stop.cause if isinstance(raised, Stopped) else raised
        if isinstance(error, JobError):
            return Ending(error.exit_code, str(error), totals)
        return Ending(ExitCode.FAULT, describe(error or raised), totals)
    raise AssertionError


class Child:
    def __init__(self, run: Run, is_restart: bool) -> None:
        self.totals, self.failed_rows = run.tally.totals(0), 0
        self._run, self._is_restart = run, is_restart
        self._ending: Ending | None = None
        self._unchanged: Counter[tuple[str, int]] = Counter()  # by activity, in ticks
        self._answered, self._free_before = -1, 0
        self._alarm: tuple[Location, set[int]] | None = None  # a note of runaway memory, and its rows
        self._pipe, their_end = os.pipe()
        with _board_file() as file:
            file.truncate(BOARD_BYTES)
            self.board = Board(file.fileno())
            # The child inherits the mask, and lifts it when it can handle them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "shardgen.runner.child",
                        *map(str, (os.getpid(), their_end, file.fileno())),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=2,  # whatever a library prints is no event
                    pass_fds=(their_end, file.fileno()),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.close(their_end)

    def watch(self) -> Ending | Death:
        run, process = self._run, self._process
        run.stop.on_request = self._ask_to_stop
        try:
            if run.stop.requested:
                self._ask_to_stop()
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                pickle.dump((run.spec, run.id, run.progress_interval), process.stdin)
            hung = self._relay_until_it_ends()
        finally:
            process.kill()
            process.wait()
            os.close(self._pipe)
        with suppress(JobError, Stopped):
            self._clear_alarm()
        if self._ending:
            return self._ending
        if hung:
            return Death(f"hung for {run.spec.stall_seconds:g} s (--stall-seconds)", True, hung)
        number = -process.returncode
        how = (
            f"was killed by {signal.Signals(number).name}"
            if number in signal.valid_signals()
            else f"exited with {-number}"
        )
        how += ", which is how the kernel answers a lack of memory" * (number == signal.SIGKILL)
        return Death(how, number in FAULTS, self.board.at_work())

    def note(self, death: Death) -> Location:
        output = OutputFolder(self._run.stores.at(self._run.spec.output))
        place = output.own / "crashes" / f"{new_id()}.json"
        cause = f"the worker {death.how} on this row, also when it ran alone; check its media and its size"
        write_note(output, place, crash_note(cause, death.certain, death.at_work, self._run.tags))
        return place

    def _ask_to_stop(self) -> None:
        self.board.cells[STOP] = 1  # for its saver, which cannot wait until the main thread handles a signal
        self._process.terminate()

    def _relay_until_it_ends(self) -> AtWork | None:
        """Returns the rows that hung, if that is how it ended."""
        rest, next_tick, hung = b"", time.monotonic(), None
        while True:
            if select.select([self._pipe], [], [], TICK_S)[0]:
                if not (data := os.read(self._pipe, 1 << 16)):
                    return hung
                *lines, rest = (rest + data).split(b"\n")
                for line in filter(None, lines):
                    self._relay(line)
            elif self._process.poll() is not None:  # a process of its own may still hold the pipe
                return hung
            if time.monotonic() >= next_tick:
                next_tick, hung = time.monotonic() + TICK_S, hung or self._hung_rows()
                if hung or self._run.stop.age > KILL_AFTER_S:
                    self._process.kill()
                with suppress(JobError, Stopped):
                    self._watch_memory()

    def _relay(self, line: bytes) -> None:
        try:
            kind, content = json.loads(line)
        except ValueError:
            return
        if kind == "tag":
            self._run.tags[content[0]] = content[1]
        elif kind == "totals":
            self.totals = content
        elif kind == "ending":
            self._ending, self.totals = Ending(ExitCode(content[0]), *content[1:]), content[2]
        elif not (self._is_restart and content["event"] in ONCE_A_RUN):
            self.failed_rows += content["event"] == "row_failed"
            try:
                self._run.emit(**content)
            except JobError as error:  # nobody reads the log, but the rows can still be saved
                self._run.stop.request(error)

    def _hung_rows(self) -> AtWork | None:
        """Counted in our own ticks, so that a suspended machine or a blocked log is no hang."""
        activities = self.board.activities()
        self._unchanged = Counter({name: self._unchanged[name] + 1 for name in activities})
        stalled = [
            name for name, ticks in self._unchanged.most_common(1) if ticks * TICK_S > self._run.spec.stall_seconds
        ]
        return activities[stalled[0]] if stalled else None

    def _watch_memory(self) -> None:
        """A container's OOM killer ends all its processes at once. So the evidence is stored while memory runs away."""
        free, answered, at_work = free_host_memory(), self.board.cells[ANSWERED], self.board.at_work()
        keys = {*at_work.preparing, *at_work.running}
        if self._alarm and not keys & self._alarm[1]:
            self._clear_alarm()
        if answered != self._answered or not keys:
            self._answered, self._free_before = answered, free
        elif free < self._free_before / 2:
            before, self._free_before = self._alarm, free
            self._alarm = self.note(Death("ran out of memory", False, at_work)), keys
            if before:
                before[0].delete()

    def _clear_alarm(self) -> None:
        if self._alarm:
            self._alarm[0].delete()
            self._alarm = None


def _board_file() -> Any:
    """In memory where that can be had: a container may have no writable folder at all."""
    return os.fdopen(os.memfd_create("board"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
