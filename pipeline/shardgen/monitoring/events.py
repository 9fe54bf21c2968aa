"""The event log. Events are for people and monitors: no code acts on them."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from shardgen.causes import CauseCounts

Event = dict[str, Any]
Sink = Callable[[Event], None]

# Container runtimes split longer lines, at 16 KiB. This leaves room for a prefix.
MAX_EVENT_BYTES = 15_000
# Of each of these events, a worker may send BURST at once and then one a second, so that failures cannot flood a log.
RATE_LIMITED = ("row_failed", "store_retry", "error_split")
BURST = 100
SHOWN_CAUSES = 5


@dataclass
class _TokenBucket:
    tokens: float = BURST
    filled_at: float = field(default_factory=time.monotonic)
    dropped: int = 0
    causes: CauseCounts = field(default_factory=CauseCounts)


class EventLog:
    """A run's `emit`. It stamps events, limits their rate, and hands them to each sink. Any thread may call it."""

    def __init__(self, sinks: Sequence[Sink], run_id: str, worker: int = 0) -> None:
        self._sinks, self._run_id = sinks, run_id
        self._worker, self._lock = worker, threading.RLock()
        self._buckets: defaultdict[tuple[str, int], _TokenBucket] = defaultdict(_TokenBucket)

    def __call__(self, event: str, level: str = "info", **fields: Any) -> None:
        with self._lock:
            if event in RATE_LIMITED:
                bucket, now = self._buckets[event, fields.get("worker", self._worker)], time.monotonic()
                bucket.tokens, bucket.filled_at = min(BURST, bucket.tokens + max(0, now - bucket.filled_at)), now
                if bucket.tokens < 1:
                    bucket.dropped += 1
                    return bucket.causes.add(fields.get("cause"), fields["error"])
                bucket.tokens -= 1
            elif event in ("progress", "job_end"):
                self._summarise_dropped()
            return self._deliver(event, level, **fields)

    def _deliver(self, event: str, level: str, **fields: Any) -> None:
        utc = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        for sink in self._sinks:
            sink({"event": event, "run_id": self._run_id, "worker": self._worker, **fields, "level": level, "utc": utc})

    def _summarise_dropped(self) -> None:
        for (kind, worker), bucket in self._buckets.items():
            if bucket.dropped:
                causes = [{"count": count, "example": text} for text, count in bucket.causes.commonest(SHOWN_CAUSES)]
                self._deliver("flood_summary", "warning", worker=worker, of=kind, count=bucket.dropped, causes=causes)
                bucket.dropped, bucket.causes = 0, CauseCounts()


def as_json(event: Event) -> str:
    """Returns one line. The largest fields are cut until it fits."""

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
