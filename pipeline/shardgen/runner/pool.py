"""Several workers under one coordinator, which hands out shards as they come free and speaks for the job.

Each worker is the ordinary one. It plans all of the work, and asks before it starts a shard.
"""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from shardgen.errors import ExitCode, JobError, Stopped
from shardgen.runner.announcing import announce, announce_skipped
from shardgen.runner.context import Ending, Run, ending_of
from shardgen.runner.stop import POLL_S, Stop
from shardgen.runner.tally import SUMMED
from shardgen.runner.work import Work
from shardgen.storage.ledger import Ledger
from shardgen.storage.output import OutputFolder

MOST_RESTARTS = 3
# These would end every other worker too.
FATAL = (ExitCode.BAD_JOB, ExitCode.ROWS_FAILED)

Seat = Callable[[Run], Ending]  # does one worker's work, somewhere


class Crew(NamedTuple):
    seats: Sequence[Seat]
    a_machine: int = 1  # how many of them share one machine's memory


def coordinate(run: Run, gather_crew: Callable[[], Crew]) -> Ending:
    """`gather_crew` is called only if there is work."""
    totals, crew = dict.fromkeys(SUMMED, 0.0), None
    code, message = ExitCode.DONE, None
    try:
        output = OutputFolder(run.stores.at(run.spec.output))
        ledger = Ledger(output)
        for compare_all in (False, *[True] * MOST_RESTARTS):
            with run.stop.interruptible():
                work = Work(run, output, ledger, compare_all)
                run.tally.begin(work.counts, work.rows, sum(task.rows_left for task in work.tasks))
                if not compare_all:
                    announce(work, run)
                    announce_skipped(work, run.emit)
                crew = crew or (gather_crew() if work.tasks else None)
            if not (work.tasks and work.deletes_results):  # else a worker does it, once the model has proved to load
                work.begin(work.record)
            ledger.save(merge=not work.put_off)
            pool = Pool(run, work, crew, totals) if crew and work.tasks else None
            if pool and (failure := pool.work()):
                code, message = failure.code, failure.message
                break
            work.finish()
            if not (work.put_off or work.has_grown() or (pool and pool.has_shards_left)):
                run.tally.conclude(run.emit)
                break
        else:
            raise JobError("the input keeps changing while the job runs; run again")
    except (Exception, Stopped) as error:
        code, message = ending_of(error, run)
    counted = {name: round(total, 3 if name == "generation_s" else None) for name, total in totals.items()}
    return Ending(code, message, run.tally.totals() | counted)


class Pool:
    def __init__(self, run: Run, work: Work, crew: Crew, totals: dict[str, float]) -> None:
        self._run, self._crew, self._totals, self._lock = run, crew, totals, threading.RLock()
        self._left = {task.shard.number: task.rows_left for task in work.tasks}  # unsaved rows, by unfinished shard
        self._counts = {number: Counter(counts) for number, counts in work.counts.items()}
        # A shard is kept for each worker, which would otherwise load its model for nothing in a small job.
        self._owners = dict(zip(self._left, range(len(crew.seats)), strict=False))
        self._ended: set[int] = set()
        self._latest: dict[int, dict[str, Any]] = {}  # by seat: its progress
        self._seconds: Counter[int] = Counter()
        self._fatal: Ending | None = None

    @property
    def has_shards_left(self) -> bool:
        """Also those that a worker has found gone, or done by another run."""
        return bool(self._left)

    def work(self) -> Ending | None:
        """Returns the failure, if the work could not be done."""
        seats = sorted(self._owners.values())
        while True:
            endings: dict[int, Ending] = {}
            threads = [threading.Thread(target=self._keep_working, args=(seat, endings), daemon=True) for seat in seats]
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(POLL_S)
            self._totals["generation_s"] += max(self._seconds.values(), default=0)
            self._seconds.clear()
            failures = [ending for ending in endings.values() if ending.code]
            seats = [seat for seat in seats if not endings[seat].code]
            if self._fatal or not failures or not self._left:
                return self._fatal
            if self._run.stop.requested:
                if unsaved := next((own for own in failures if own.code == ExitCode.FAULT), None):
                    return unsaved
                raise Stopped
            if not seats:
                return failures[0]
            self._owners = {}  # the others take over from those that are lost
            seats = seats[: len(self._left)]

    def _keep_working(self, seat: int, endings: dict[int, Ending]) -> None:
        run, worker = self._run, self._run.worker * len(self._crew.seats) + seat
        for restart in range(MOST_RESTARTS + 1):
            stop = Stop(lambda: run.stop.requested or self._fatal is not None)
            emit, claim = partial(self._relay, seat, worker), partial(self._claim, seat)
            own = Run(run.spec, run.id, emit, stop, run.progress_interval, worker=worker, claim=claim)
            own.neighbours = self._crew.a_machine
            try:
                ending = self._crew.seats[seat](own)
            except Exception as error:
                traceback.print_exception(error)
                ending = Ending(ExitCode.FAULT, f"worker {worker} could not be run: {error}", own.tally.totals())
            with self._lock:
                endings[seat] = ending
                self._latest.pop(seat, None)
                self._seconds[seat] += ending.totals["generation_s"]
                self._totals |= {
                    name: self._totals[name] + ending.totals[name] for name in SUMMED if name != "generation_s"
                }
                if ending.code in FATAL and not self._fatal:
                    self._fatal = ending
            again = ending.code in (ExitCode.FAULT, ExitCode.STOPPED) and restart < MOST_RESTARTS and not stop.requested
            with suppress(JobError):  # the log may be what failed
                emit(
                    "worker_end",
                    "warning" if ending.code else "info",
                    exit_code=int(ending.code),
                    error=ending.message,
                    restarting=again,
                )
            if not again:
                return

    def _claim(self, seat: int, shard: int) -> bool:
        with self._lock:
            return shard not in self._ended and self._owners.setdefault(shard, seat) == seat

    def _relay(self, seat: int, worker: int, event: str, level: str = "info", **fields: Any) -> None:
        tally, shard = self._run.tally, fields.get("shard", -1)
        with self._lock:
            if event == "checkpoint" and shard in self._left:
                self._left[shard] = max(0, self._left[shard] - fields["rows"])
                if not self._run.spec.retry_failed:  # a retry's rows are counted already
                    self._counts[shard].update(fields["counts"])
                    tally.set_counts(shard, self._counts[shard])
            elif event == "shard_end":
                self._ended.add(shard)
                self._left.pop(shard, None)
                tally.set_counts(shard, Counter(fields["counts"]))
            elif event == "row_failed":
                tally.causes.add(fields["error"])
            elif event == "progress":
                self._latest[seat] = fields
                fields = fields | self._job_progress()
        self._run.emit(event, level, **fields, worker=worker)

    def _job_progress(self) -> dict[str, Any]:
        """A worker does not know how much of the rest it will get, so its events tell of the whole job's rows."""
        unsaved, speed = (
            sum(own[name] or 0 for own in self._latest.values()) for name in ("rows_unsaved", "rows_per_second")
        )
        left = max(0, sum(self._left.values()) - unsaved)
        seconds = round(left / speed, 1) if speed else None
        return {"rows_done": max(0, self._run.tally.rows - left), "rows_left": left, "seconds_left": seconds}
