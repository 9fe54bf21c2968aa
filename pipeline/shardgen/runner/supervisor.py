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
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardgen.errors import ExitCode, JobError, Stopped
from shardgen.runner.board import ANSWERED, BOARD_BYTES, STOP, Board
from shardgen.runner.context import Ending, Run, ending_of
from shardgen.runner.stop import SIGNALS
from shardgen.runner.tally import SUMMED
from shardgen.runner.watch import TICK_S, Death, HangWatch, MemoryWatch, note_death

# A child that has not ended this long after a stop is killed. Its saver needs only a moment.
KILL_AFTER_S = 6
# When a pod is killed its processes do not all die in the same instant.
WITNESS_S = 0.5
MOST_FRUITLESS_RESTARTS = 8
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
ONCE_A_RUN = ("job_start", "shard_skipped")


def supervise(run: Run, environment: Mapping[str, str] | None = None) -> Ending:
    """`environment` is added to the child's."""
    totals, fruitless, is_restart = run.tally.totals(), 0, False
    try:
        while True:
            child, is_restart = Child(run, is_restart, environment or {}), True
            outcome = child.watch()
            totals = child.totals | {name: round(totals[name] + child.totals[name], 3) for name in SUMMED}
            if isinstance(outcome, Ending):
                if outcome.code == ExitCode.STOPPED:
                    run.stop.check()  # its cause is the more exact
                return outcome._replace(totals=totals)
            time.sleep(WITNESS_S)
            if run.stop.requested and child.board.cells[ANSWERED] > child.totals["rows_generated"]:
                raise JobError("stopped before the latest rows could be saved; run again to do them")
            run.stop.check()
            if not any(outcome.at_work):
                raise JobError(f"the worker {outcome.how} while no row was at work; it may need more memory")
            note_death(run, outcome)
            fruitless = 0 if child.board.cells[ANSWERED] > child.failed_rows else fruitless + 1
            if fruitless > MOST_FRUITLESS_RESTARTS:
                raise JobError(
                    f"the worker died {fruitless} times without answering a row; the last time it {outcome.how}"
                )
            rows = len({*outcome.at_work.preparing, *outcome.at_work.running})
            message = f"the worker {outcome.how} with {rows} rows at work; starting it again to find the cause"
            run.emit("worker_died", "warning", cause=outcome.how, rows=rows, message=message)
    except (JobError, Stopped, OSError) as raised:
        return Ending(*ending_of(raised, run), totals)


class Child:
    def __init__(self, run: Run, is_restart: bool, environment: Mapping[str, str]) -> None:
        self.totals, self.failed_rows = run.tally.totals(), 0
        self._run, self._is_restart = run, is_restart
        self._ending: Ending | None = None
        self._pipe, their_end = os.pipe()
        with _board_file() as file:
            file.truncate(BOARD_BYTES)
            self.board = Board(file.fileno())
            self._hangs, self._memory = HangWatch(self.board, run.spec.stall_seconds), MemoryWatch(self.board, run)
            arguments = map(str, (os.getpid(), their_end, file.fileno()))
            # The child inherits the mask, and lifts it when it can handle them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "shardgen.runner.child", *arguments],
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    stdout=2,  # whatever a library prints is no event
                    pass_fds=(their_end, file.fileno()),
                    env=os.environ | dict(environment) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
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
            self._send((run.spec, run.id, run.progress_interval, run.worker, run.neighbours, bool(run.claim)))
            hung = self._relay_until_it_ends()
        finally:
            process.kill()
            process.wait()
            os.close(self._pipe)
            assert process.stdin
            process.stdin.close()
        self._memory.withdraw()
        if outcome := self._ending or hung:
            return outcome
        number = -process.returncode
        how = (
            f"was killed by {signal.Signals(number).name}"
            if number in signal.valid_signals()
            else f"exited with {-number}"
        )
        how += ", which is how the kernel answers a lack of memory" * (number == signal.SIGKILL)
        return Death(how, number in FAULTS, self.board.at_work())

    def _send(self, value: Any) -> None:
        assert self._process.stdin
        data = memoryview(pickle.dumps(value))
        with suppress(BrokenPipeError):
            while data:
                data = data[self._process.stdin.write(data) :]

    def _ask_to_stop(self) -> None:
        self.board.cells[STOP] = 1  # for its saver, which cannot wait until the main thread handles a signal
        self._process.terminate()

    def _relay_until_it_ends(self) -> Death | None:
        """Returns its hang, if that is how it ended."""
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
                next_tick, hung = time.monotonic() + TICK_S, hung or self._hangs.tick()
                if hung or self._run.stop.age > KILL_AFTER_S:
                    self._process.kill()
                self._memory.tick()

    def _relay(self, line: bytes) -> None:
        try:
            kind, content = json.loads(line)
        except ValueError:
            return
        if kind == "tag":
            self._run.tags[content[0]] = content[1]
        elif kind == "totals":
            self.totals = content
            self._run.tell_supervisor(kind, content)
        elif kind == "claim":
            self._send(self._run.claim and self._run.claim(content))
        elif kind == "ending":
            self._ending, self.totals = Ending(ExitCode(content[0]), *content[1:]), content[2]
        elif not (self._is_restart and content["event"] in ONCE_A_RUN):
            self.failed_rows += content["event"] == "row_failed"
            self._run.emit(**content)


def _board_file() -> Any:
    """In memory where that can be had: a container may have no writable folder at all."""
    return os.fdopen(os.memfd_create("board"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
