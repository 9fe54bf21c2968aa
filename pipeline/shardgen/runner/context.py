"""What all the parts of one run share."""

import traceback
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardgen.errors import ExitCode, JobError, Stopped, describe, without_secrets
from shardgen.records import Emit
from shardgen.runner.board import AtWork, Board, shard_and_row
from shardgen.runner.stop import Stop
from shardgen.runner.tally import Tally
from shardgen.settings import JobSpec
from shardgen.storage.notes import CrashNote
from shardgen.stores.location import Stores


class Ending(NamedTuple):
    code: ExitCode
    message: str | None
    totals: dict[str, Any]  # as `job_end` has them


@dataclass
class Run:
    spec: JobSpec
    id: str
    emit: Emit
    stop: Stop
    progress_interval: float
    board: Board = field(default_factory=Board)
    tell_supervisor: Callable[[str, Any], None] = lambda kind, content: None
    tags: dict[int, str] = field(default_factory=dict)  # by shard, for crash notes
    worker: int = 0
    claim: Callable[[int], bool] | None = None  # in a pool: asks whether this worker may do a shard
    neighbours: int = 1  # the workers that share this machine's memory, with this one
    is_supervised: bool = False  # whether this is a supervisor's child process

    def __post_init__(self) -> None:
        self.tally = Tally(self.spec.max_failed, self.spec.strict)
        self.stores = Stores(self.spec.store_retry_seconds, self.emit, self.stop.pause, self.board.waiting)

    @property
    def has_peers(self) -> bool:
        """Whether other workers are meant to be writing to the same output."""
        return self.claim is not None or self.spec.worker_count > 1

    @property
    def note_name(self) -> str:
        return f"{self.id}-{self.worker}.json"


def ending_of(raised: BaseException, run: Run) -> tuple[ExitCode, str | None]:
    error = run.stop.cause if isinstance(raised, Stopped) else raised
    if isinstance(error, JobError):
        return error.exit_code, without_secrets(str(error))
    if isinstance(error, KeyboardInterrupt):  # from the program's own handler
        return ExitCode.STOPPED, "interrupted. Finished rows are saved; run again to do the rest"
    if not isinstance(error, OSError):  # a failing mount needs no traceback, and a bug does
        traceback.print_exception(error)
    return ExitCode.FAULT, describe(error or raised)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def crash_note(cause: str, certain: bool, at_work: AtWork, tags: Mapping[int, str]) -> CrashNote:
    preparing, running = ([shard_and_row(key) for key in keys] for keys in at_work)
    own_tags = {str(shard): tags.get(shard, "") for shard, _ in preparing + running}
    return CrashNote(cause, certain, preparing, running, own_tags)
