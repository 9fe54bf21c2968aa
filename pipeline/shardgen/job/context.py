"""What all the parts of one run share."""

import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from shardgen.errors import ExitCode, JobError, Stopped, describe, without_secrets
from shardgen.job.cancellation import Cancellation
from shardgen.job.messages import Message
from shardgen.job.stats import JobStats
from shardgen.llm.in_flight import InFlightRows, RowKeys, place_of
from shardgen.outputs.run_records import CrashRecord
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores
from shardgen.types.events import Emit


@dataclass(frozen=True)
class WorkerConfig:
    """Who a worker is. Executors send this to the process that does the work."""

    run_id: str
    progress_interval: float = 0
    index: int = 0
    workers_per_machine: int = 1  # they share its memory
    in_pool: bool = False
    is_restart: bool = False


@dataclass
class RunContext:
    """One process's view of a run: its settings, its counters, and its ways to report. Executors make it."""

    spec: JobSpec
    worker: WorkerConfig
    emit: Emit
    cancellation: Cancellation
    send: Callable[[Message], None] = lambda message: None  # to the supervisor or the pool
    claim: Callable[[int, bool], bool] = lambda shard, is_idle: True  # as `ClaimRequest`
    in_flight: InFlightRows = field(default_factory=InFlightRows)
    is_supervised: bool = False  # whether this is a supervisor's child process

    def __post_init__(self) -> None:
        self.stats = JobStats(self.spec.max_failed, self.spec.strict)
        self.stores = Stores(self.spec.store_retry_seconds, self.emit, self.cancellation.pause, self.in_flight.waiting)
        self.crash_tags: dict[int, str] = {}  # by shard

    @property
    def has_peers(self) -> bool:
        """Whether other workers are meant to be writing to the same output."""
        return self.worker.in_pool or self.spec.worker_count > 1

    @property
    def lease_name(self) -> str:
        return f"{self.worker.run_id}-{self.worker.index}.json"

    def crash_record(self, cause: str, certain: bool, rows: RowKeys) -> CrashRecord:
        preparing, running = (list(map(place_of, keys)) for keys in rows)
        tags = {str(shard): self.crash_tags.get(shard, "") for shard, *_ in preparing + running}
        return CrashRecord(cause, certain, preparing, running, tags)

    def exit_code_of(self, raised: BaseException) -> tuple[ExitCode, str | None]:
        """Returns the exit code and the message for an exception that ended the run."""
        error = self.cancellation.cause if isinstance(raised, Stopped) else raised
        if isinstance(error, JobError):
            return error.exit_code, without_secrets(str(error))
        if isinstance(error, KeyboardInterrupt):  # from the calling program's signal handler
            return ExitCode.STOPPED, "interrupted. Finished rows are saved; run again to do the rest"
        if not isinstance(error, OSError):  # a bug needs a traceback, and a failing mount does not
            traceback.print_exception(error)
        return ExitCode.FAULT, describe(error or raised)


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]
