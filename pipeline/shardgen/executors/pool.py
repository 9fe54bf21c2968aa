"""Several workers under one command. Each plans all of the job's work, and claims a shard before it starts it."""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardgen.errors import ExitCode, JobError, Stopped
from shardgen.job.announce import warn_of_idle_workers
from shardgen.job.cancellation import POLL_S, Cancellation
from shardgen.job.context import RunContext
from shardgen.job.messages import (
    ExitStatus,
    InputDamaged,
    Liveness,
    Message,
    RowFailed,
    RowsCheckpointed,
    ShardPublished,
)
from shardgen.job.shares import assign
from shardgen.job.stats import SUMMED
from shardgen.job.tasks import Work
from shardgen.outputs.fingerprint import JobRecord

MAX_RESTARTS = 3
MAX_PASSES = 4
# These would end every other worker too.
FATAL = (ExitCode.BAD_JOB, ExitCode.ROWS_FAILED)


class WorkerLauncher(NamedTuple):
    """Runs one worker to its end, in a local process or on Ray."""

    launch: Callable[[RunContext], ExitStatus]
    workers_per_machine: int = 1


class WorkerError(JobError):
    def __init__(self, status: ExitStatus) -> None:
        super().__init__(status.message)
        self.exit_code = status.code


class Pool:
    """The `TaskRunner` of `--workers` and `--ray`. It hands out shards, restarts workers, and adds up their counts."""

    def __init__(self, run: RunContext, make_launchers: Callable[[], Sequence[WorkerLauncher]]) -> None:
        """`make_launchers` is called only if there is work."""
        self._run, self._make_launchers, self._lock = run, make_launchers, threading.RLock()
        self._launchers: Sequence[WorkerLauncher] = ()
        self._totals, self._passes = dict.fromkeys(SUMMED, 0.0), 0
        self._rows_left: dict[int, int] = {}  # unsaved rows, by unfinished shard
        self._progress: dict[int, dict[str, Any]] = {}  # by rank: its last `progress` event
        self._threads: list[threading.Thread] = []
        self._fatal: ExitStatus | None = None

    @property
    def has_shards_left(self) -> bool:
        """True too when a worker has found a shard gone, or done by another run."""
        return bool(self._rows_left)

    def start(self, work: Work) -> None:
        """Each worker checks its own machine."""

    def prepare(self, work: Work) -> JobRecord | None:
        if self._passes == MAX_PASSES:
            raise JobError("the input keeps changing while the job runs; run again")
        if work.tasks and not self._launchers:
            with self._run.cancellation.interruptible():
                self._launchers = self._make_launchers()
        # Outdated results are deleted by a worker, once it has shown that the model loads.
        return None if work.tasks and work.resumed.outdated else work.record

    def run(self, work: Work) -> None:
        work.save_cache()  # so that the workers need not verify the inputs again
        self._passes, self._rows_left = self._passes + 1, {task.shard.number: task.rows_left for task in work.tasks}
        self._counts = {number: Counter(counts) for number, counts in work.counts.items()}
        left = [task.shard._replace(start=0, stop=task.rows_left) for task in work.tasks]
        self._shares = assign(left, (), len(self._launchers)) if left else {}
        # Each keeps its first shard, as it might otherwise load its model for nothing in a small job.
        self._owners = {
            shard: rank for rank, shard in {rank: n for n, rank in sorted(self._shares.items())[::-1]}.items()
        }
        if 0 < len(left) < len(self._launchers) and self._passes == 1 and not self._run.spec.limit:
            warn_of_idle_workers(len(left), len(self._launchers), self._run.emit)
        self._published: set[int] = set()
        ranks = sorted(self._owners.values())
        while ranks:
            statuses = self._run_workers(ranks)
            failures = [status for status in statuses.values() if status.code]
            if self._fatal:
                raise WorkerError(self._fatal)
            if not failures or not self._rows_left:
                return
            if self._run.cancellation.requested:
                unsaved = [status for status in failures if status.code == ExitCode.FAULT]
                raise WorkerError(unsaved[0]) if unsaved else Stopped
            # The healthy workers take over from those that were given up.
            ranks, self._owners = [rank for rank in ranks if not statuses[rank].code][: len(self._rows_left)], {}
            if not ranks:
                raise WorkerError(failures[0])

    def close(self, error: BaseException | None) -> None:
        """After an interrupt, this waits for the workers to save their rows."""
        for thread in self._threads:
            thread.join()

    def totals(self) -> dict[str, Any]:
        summed = {name: round(total, 3 if name == "generation_s" else None) for name, total in self._totals.items()}
        return self._run.stats.totals() | summed

    def _run_workers(self, ranks: Sequence[int]) -> dict[int, ExitStatus]:
        """Returns each worker's last exit status, by rank."""
        statuses: dict[int, list[ExitStatus]] = {rank: [] for rank in ranks}
        threads = [threading.Thread(target=self._keep_running, args=pair, daemon=True) for pair in statuses.items()]
        for thread in threads:
            thread.start()
            self._threads.append(thread)
        for thread in threads:
            while thread.is_alive():
                thread.join(POLL_S)
        for name in SUMMED:  # workers generate at the same time, so the slowest one's seconds count
            by_worker = (sum(status.totals[name] for status in tries) for tries in statuses.values())
            self._totals[name] += max(by_worker) if name == "generation_s" else sum(by_worker)
        return {rank: tries[-1] for rank, tries in statuses.items()}

    def _keep_running(self, rank: int, statuses: list[ExitStatus]) -> None:
        """Runs one worker, and restarts it after a fault."""
        run, launcher = self._run, self._launchers[rank]
        index = run.worker.index * len(self._launchers) + rank
        worker = replace(run.worker, index=index, workers_per_machine=launcher.workers_per_machine, in_pool=True)
        emit, claim = partial(self._relay_event, rank, index), partial(self._claim, rank)
        for restart in range(MAX_RESTARTS + 1):
            cancellation = Cancellation(lambda: run.cancellation.requested or self._fatal is not None)
            worker_run = RunContext(run.spec, worker, emit, cancellation, self._receive, claim)
            try:
                status = launcher.launch(worker_run)
            except Exception as error:
                traceback.print_exception(error)
                message = f"worker {index} could not be run: {error}"
                status = ExitStatus(ExitCode.FAULT, message, worker_run.stats.totals())
            with self._lock:
                statuses.append(status)
                self._progress.pop(rank, None)
                self._fatal = self._fatal or (status if status.code in FATAL else None)
            run.send(Liveness(index, None))
            may_restart = restart < MAX_RESTARTS and not cancellation.requested
            restarting = may_restart and status.code in (ExitCode.FAULT, ExitCode.STOPPED)
            with suppress(JobError):  # the log may be what failed
                level = "warning" if status.code else "info"
                emit("worker_end", level, exit_code=int(status.code), error=status.message, restarting=restarting)
            if not restarting:
                return

    def _claim(self, rank: int, shard: int, is_idle: bool) -> bool:
        with self._lock:
            is_allowed = is_idle or self._owners.get(shard, self._shares.get(shard)) == rank
            return is_allowed and shard not in self._published and self._owners.setdefault(shard, rank) == rank

    def _receive(self, message: Message) -> None:
        stats = self._run.stats
        with self._lock:
            match message:
                case RowsCheckpointed(shard, counts) if shard in self._rows_left:
                    self._rows_left[shard] = max(0, self._rows_left[shard] - sum(counts.values()))
                    if not self._run.spec.retry_failed:  # a retry's rows are counted already
                        self._counts[shard].update(counts)
                        stats.set_counts(shard, self._counts[shard])
                case ShardPublished(shard, counts):
                    self._published.add(shard)
                    self._rows_left.pop(shard, None)
                    stats.set_counts(shard, Counter(counts))
                case RowFailed(cause, error):
                    stats.causes.add(cause, error)
                case InputDamaged(shard, error):
                    stats.damaged[shard] = error
                case Liveness():
                    self._run.send(message)

    def _relay_event(self, rank: int, index: int, event: str, level: str = "info", **fields: Any) -> None:
        """A worker cannot know how many more rows it will get, so its progress is restated for the whole job."""
        if event == "progress":
            with self._lock:
                self._progress[rank] = fields
                unsaved = sum(latest["rows_unsaved"] for latest in self._progress.values())
                speed = sum(latest["rows_per_second"] or 0 for latest in self._progress.values())
                left = max(0, sum(self._rows_left.values()) - unsaved)
            fields = fields | {"rows_done": max(0, self._run.stats.rows - left), "rows_left": left}
            fields["seconds_left"] = round(left / speed, 1) if speed else None
        self._run.emit(event, level, **fields, worker=index)
