"""Where events are shown: as JSON lines for monitors, or as a progress bar on a terminal."""

import errno
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TextIO

from shardgen.errors import JobError
from shardgen.monitoring.events import Event, Sink, as_json

# While the log is blocked, events beyond this many are dropped.
MAX_WAITING = 50_000
LAST_WAIT_S = 1.0
POLL_S = 0.05


class QueuedSink:
    """Feeds a sink from a thread, so that a log which nobody reads cannot hold up a checkpoint or a stop."""

    def __init__(self, sink: Sink, on_error: Callable[[Exception], None], is_stopping: Callable[[], bool]) -> None:
        self.error: Exception | None = None
        self._sink, self._on_error, self._is_stopping = sink, on_error, is_stopping
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        if self._events.qsize() < MAX_WAITING or event["event"] == "job_end":
            self._events.put(event)

    def drain(self) -> bool:
        """Waits until the sink has had every event. After a stop it soon gives up, and returns False."""
        self._events.put(None)
        seconds_left = LAST_WAIT_S
        while self._thread.is_alive() and seconds_left > 0:
            self._thread.join(POLL_S)
            seconds_left -= POLL_S * self._is_stopping()
        return not self._thread.is_alive()

    def _write(self) -> None:
        try:
            for event in iter(self._events.get, None):
                self._sink(event)
        except Exception as error:
            self.error = error
            self._on_error(error)


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def default_sink(prefix: str) -> Sink:
    if on_terminal():
        from shardgen.monitoring.terminal import TerminalView  # rich takes a while to import

        return TerminalView(sys.stdout)
    return json_lines(sys.stdout, prefix)


def json_lines(stream: TextIO | None, prefix: str) -> Sink:
    def write(event: Event) -> None:
        line = f"{prefix}{as_json(event)}\n"
        try:
            if stream is None:
                raise OSError(errno.EBADF, "it is closed")
            stream.flush()
            if stream is sys.__stdout__:  # bypass its buffer, whose lock a blocked write would hold at exit
                data = line.encode()
                while data:
                    data = data[os.write(1, data) :]
            else:
                stream.write(line)
                stream.flush()
        except OSError as error:
            raise JobError(f"cannot write events to standard output: {error.strerror}") from error

    return write
