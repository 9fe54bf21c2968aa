"""What a worker tells the supervisor or pool above it. They act on these messages, and never on log events."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardgen.causes import Cause
from shardgen.errors import ExitCode


class ShardStarted(NamedTuple):
    shard: int
    crash_tag: str


class RowFailed(NamedTuple):
    cause: Cause | None
    error: str


class RowsCheckpointed(NamedTuple):
    shard: int
    counts: dict[str, int]  # by status


class ShardPublished(NamedTuple):
    shard: int
    counts: dict[str, int]


class InputDamaged(NamedTuple):
    shard: int
    error: str


class Liveness(NamedTuple):
    worker: int
    stalled_s: float | None  # None when the worker has ended


class Totals(NamedTuple):
    """The worker's totals so far, in case it dies before it can send its `ExitStatus`."""

    values: dict[str, Any]


class ExitStatus(NamedTuple):
    code: ExitCode
    message: str | None
    totals: dict[str, Any]  # the fields of `job_end`


class LogEvent(NamedTuple):
    """An event on its way from another process to the log."""

    event: str
    level: str
    fields: dict[str, Any]


class ClaimRequest(NamedTuple):
    """Asks the pool whether this worker may do a shard. The worker waits for the answer."""

    shard: int
    is_idle: bool  # whether it has finished its own share, and so may have another's


Message = (
    ShardStarted
    | RowFailed
    | RowsCheckpointed
    | ShardPublished
    | InputDamaged
    | Liveness
    | Totals
    | ExitStatus
    | LogEvent
    | ClaimRequest
)


@dataclass
class Channel:
    """A worker's end of its connection to another process, over which its events and claims travel too."""

    send: Callable[[Message], None]
    receive: Callable[[], bool]

    def emit(self, event: str, level: str = "info", **fields: Any) -> None:
        self.send(LogEvent(event, level, fields))

    def claim(self, shard: int, is_idle: bool) -> bool:
        self.send(ClaimRequest(shard, is_idle))
        return self.receive()
