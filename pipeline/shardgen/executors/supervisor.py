"""Doing a job's work in a child process, and starting it again when a row kills or hangs it.

When a pod is preempted the supervisor dies too, so no crash record is written and no row is blamed.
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
from dataclasses import replace
from typing import Any, get_args

from shardgen.errors import ExitCode, JobError, Stopped, counted
from shardgen.executors.watchdog import TICK_S, Crash, HangWatchdog, MemoryWatchdog, record_crash
from shardgen.job.cancellation import SIGNALS
from shardgen.job.context import RunContext, WorkerConfig
from shardgen.job.messages import ClaimRequest, ExitStatus, Liveness, LogEvent, Message, ShardStarted, Totals
from shardgen.job.stats import SUMMED
from shardgen.llm.in_flight import ANSWERED, SHARED_BYTES, STOP, SUCCEEDED, InFlightRows

# A child that has not ended this long after a stop is killed. Its writer needs only a moment.
KILL_AFTER_S = 6
# When a pod is killed, its processes do not all die in the same instant. Wait this long before blaming a row.
POD_DEATH_S = 0.5
MAX_FRUITLESS_RESTARTS = 8
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
MESSAGE_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def supervise(run: RunContext, environment: Mapping[str, str] | None = None) -> ExitStatus:
    """`environment` is added to the child's."""
    totals, worker, fruitless = run.stats.totals(), run.worker, 0
    try:
        while True:
            child, worker = Child(run, worker, environment or {}), replace(worker, is_restart=True)
            outcome = child.watch()
            totals = child.totals | {name: round(totals[name] + child.totals[name], 3) for name in SUMMED}
            if isinstance(outcome, ExitStatus):
                if outcome.code == ExitCode.STOPPED:
                    run.cancellation.check()  # our cause is more exact than the child's
                return outcome._replace(totals=totals)
            run.send(Liveness(worker.index, None))
            time.sleep(POD_DEATH_S)
            if run.cancellation.requested and child.in_flight.cells[ANSWERED] > child.totals["rows_generated"]:
                raise JobError("stopped before the latest rows could be saved; run again to do them")
            run.cancellation.check()
            if not (rows := len({*outcome.rows.preparing, *outcome.rows.running})):
                raise JobError(f"the worker {outcome.how} while no row was at work; it may need more memory")
            record_crash(run, outcome)
            fruitless = 0 if child.in_flight.cells[SUCCEEDED] else fruitless + 1
            if fruitless > MAX_FRUITLESS_RESTARTS:
                raise JobError(
                    f"the worker died {fruitless} times without answering a row; the last time it {outcome.how}"
                )
            message = (
                f"the worker {outcome.how} with {counted(rows, 'row')} at work; starting it again to find the cause"
            )
            run.emit("worker_died", "warning", cause=outcome.how, rows=rows, message=message)
    except (JobError, Stopped, OSError) as error:
        return ExitStatus(*run.exit_code_of(error), totals)


class Child:
    """One life of the child process, which runs `child.py`."""

    def __init__(self, run: RunContext, worker: WorkerConfig, environment: Mapping[str, str]) -> None:
        self.totals, self._run, self._worker = run.stats.totals(), run, worker
        self._exit_status: ExitStatus | None = None
        self._pipe, their_end = os.pipe()
        with _shared_memory_file() as file:
            file.truncate(SHARED_BYTES)
            self.in_flight = InFlightRows(file.fileno())
            self._hangs, self._memory = (
                HangWatchdog(self.in_flight, run.spec.stall_seconds),
                MemoryWatchdog(self.in_flight, run),
            )
            arguments = map(str, (os.getpid(), their_end, file.fileno()))
            # The child inherits the mask, and lifts it when it can handle them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.child", *arguments],
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    stdout=2,  # whatever a library prints is no event
                    pass_fds=(their_end, file.fileno()),
                    env=os.environ | dict(environment) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.close(their_end)

    def watch(self) -> ExitStatus | Crash:
        run, process = self._run, self._process
        run.cancellation.on_request = self._ask_to_stop
        try:
            if run.cancellation.requested:
                self._ask_to_stop()
            self._send((run.spec, self._worker))
            hung = self._relay_until_it_ends()
        finally:
            process.kill()
            process.wait()
            os.close(self._pipe)
            assert process.stdin
            process.stdin.close()
        self._memory.withdraw()
        if outcome := self._exit_status or hung:
            return outcome
        number = -process.returncode
        how = (
            f"was killed by {signal.Signals(number).name}"
            if number in signal.valid_signals()
            else f"exited with {-number}"
        )
        if number == signal.SIGKILL:
            how += ", which is how the kernel answers a lack of memory"
        return Crash(how, number in FAULTS, self.in_flight.keys())

    def _send(self, value: Any) -> None:
        assert self._process.stdin
        data = memoryview(pickle.dumps(value))
        with suppress(BrokenPipeError):
            while data:
                data = data[self._process.stdin.write(data) :]

    def _ask_to_stop(self) -> None:
        self.in_flight.cells[STOP] = 1  # for its writer, which cannot wait until the main thread handles a signal
        self._process.terminate()

    def _relay_until_it_ends(self) -> Crash | None:
        """Relays the child's messages until it exits. Returns a `Crash` if it was killed for hanging."""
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
                if hung or self._run.cancellation.age > KILL_AFTER_S:
                    self._process.kill()
                self._memory.tick()

    def _relay(self, line: bytes) -> None:
        try:
            kind, *values = json.loads(line)
        except ValueError:
            return
        match message := MESSAGE_TYPES[kind](*values):
            case LogEvent(event, level, fields):
                self._run.emit(event, level, **fields)
            case ClaimRequest(shard, is_idle):
                self._send(self._run.claim(shard, is_idle))
            case ShardStarted(shard, tag):
                self._run.crash_tags[shard] = tag
            case ExitStatus(code, text, totals):
                self._exit_status, self.totals = ExitStatus(ExitCode(code), text, totals), totals
            case _:
                self.totals = message.values if isinstance(message, Totals) else self.totals
                self._run.send(message)


def _shared_memory_file() -> Any:
    """In memory where that can be had: a container may have no writable folder at all."""
    return (
        os.fdopen(os.memfd_create("in-flight rows"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
    )
