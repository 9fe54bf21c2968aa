"""Events: one JSON object a line for monitors, or a progress bar for a person."""

import errno
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import structlog

from shardgen.errors import JobError, StoppedError
from shardgen.runner.monitoring.floods import Floodgate
from shardgen.runner.stop import POLL_S, Stop

Event = dict[str, Any]
Sink = Callable[[Event], None]

# Container runtimes split longer lines, at 16 KiB. This leaves room for a prefix.
MAX_EVENT_BYTES = 15_000
# While the log is blocked, events beyond these are dropped.
MOST_WAITING = 50_000
LAST_WAIT_S = 1.0


class EventLog:
    """Stamps events and hands them to each sink, one at a time, from any thread."""

    def __init__(self, sinks: Sequence[Sink], run_id: str, worker: int = 0) -> None:
        def deliver(_: Any, __: str, event: Any) -> Any:
            for sink in sinks:
                sink({"event": event["event"], **event})
            raise structlog.DropEvent

        stamps: list[Any] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", utc=True, key="utc"),
        ]
        # Built whole here, so that a host program's own structlog configuration is neither read nor changed.
        logger = structlog.BoundLogger(None, [*stamps, deliver], {"run_id": run_id, "worker": worker})
        self._worker, self._lock = worker, threading.RLock()
        self._gate = Floodgate(lambda event, level="info", **fields: getattr(logger, level)(event, **fields))

    def __call__(self, event: str, level: str = "info", **fields: Any) -> None:
        with self._lock:
            self._gate(event, level, **{"worker": self._worker} | fields)


class Backlog:
    """Feeds a sink from a thread of its own. A log that nobody reads must not hold up a checkpoint or a stop."""

    def __init__(self, sink: Sink, stop: Stop) -> None:
        self.error: Exception | None = None
        self._sink, self._stop = sink, stop
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        if self._events.qsize() < MOST_WAITING or event["event"] == "job_end":
            self._events.put(event)

    def drain(self) -> bool:
        """Waits until the sink has had every event. After a stop it soon gives up, and returns False."""
        self._events.put(None)
        patience = LAST_WAIT_S
        while self._thread.is_alive() and patience > 0:
            self._thread.join(POLL_S)
            patience -= POLL_S * isinstance(self._stop.cause, StoppedError)
        return not self._thread.is_alive()

    def _write(self) -> None:
        try:
            for event in iter(self._events.get, None):
                self._sink(event)
        except Exception as error:
            self.error = error
            self._stop.request(error)


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def default_sink(prefix: str) -> Sink:
    if on_terminal():
        from shardgen.runner.monitoring.terminal import TerminalView

        return TerminalView(sys.stdout)
    return json_lines(sys.stdout, prefix)


def json_lines(stream: TextIO | None, prefix: str) -> Sink:
    def write(event: Event) -> None:
        line = f"{prefix}{within_limit(event)}\n"
        try:
            if stream is None:
                raise OSError(errno.EBADF, "it is closed")
            stream.flush()
            if stream is sys.__stdout__:  # past its buffer, whose lock a blocked write would hold at exit
                data = line.encode()
                while data:
                    data = data[os.write(1, data) :]
            else:
                stream.write(line)
                stream.flush()
        except OSError as error:
            raise JobError(f"cannot write events to standard output: {error.strerror}") from error

    return write


def within_limit(event: Event) -> str:
    """Cuts the largest fields until the line fits."""

    def dump(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"), default=str)

    while len(line := dump(event)) > MAX_EVENT_BYTES:
        name = max(event, key=lambda name: len(dump(event[name])))
        event = {**event, name: _halved(event[name], dump), "shortened": True}
    return line


def _halved(value: Any, dump: Callable[[Any], str]) -> Any:
    if isinstance(value, dict):
        name = max(value, key=lambda name: len(dump(value[name])))
        if len(dump(value[name])) > 200:
            return {**value, name: _halved(value[name], dump)}
        return dict(list(value.items())[: len(value) // 2])
    return value[: len(value) // 2] if isinstance(value, str | list | tuple) else None
