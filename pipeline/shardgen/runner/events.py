"""Events: one JSON object a line for monitors, or a progress bar for a person."""

import json
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

import structlog

from shardgen.errors import JobError

Event = dict[str, Any]
Sink = Callable[[Event], None]

# Container runtimes split longer lines, at 16 KiB. This leaves room for a prefix.
MAX_EVENT_BYTES = 15_000


class EventLog:
    """Stamps events and hands them to a sink, one at a time, from any thread."""

    def __init__(self, sink: Sink, run_id: str) -> None:
        lock = threading.Lock()

        def deliver(_: Any, __: str, event: Any) -> Any:
            with lock:
                sink({"event": event["event"], **event})
            raise structlog.DropEvent

        stamps: list[Any] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", utc=True, key="utc"),
        ]
        # Built whole here, so that a host program's own structlog configuration is neither read nor changed.
        self._logger = structlog.BoundLogger(None, [*stamps, deliver], {"run_id": run_id, "worker": 0})

    def __call__(self, event: str, level: str = "info", **fields: Any) -> None:
        getattr(self._logger, level)(event, **fields)


def default_sink(prefix: str) -> Sink:
    if sys.stdout.isatty():
        from shardgen.runner.terminal import TerminalView

        return TerminalView(sys.stdout)
    return json_lines(sys.stdout, prefix)


def json_lines(stream: TextIO, prefix: str) -> Sink:
    def write(event: Event) -> None:
        try:
            stream.write(f"{prefix}{_within_limit(event)}\n")
            stream.flush()
        except OSError as error:
            raise JobError(f"cannot write events to standard output: {error.strerror}") from error

    return write


def _within_limit(event: Event) -> str:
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
