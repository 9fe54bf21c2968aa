"""Checkpoints and result files, written on a thread of their own so that no step of the model can delay them."""

import queue
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardgen.errors import BadJobError, JobError, Stopped, StoppedError
from shardgen.records import FAILED, Result
from shardgen.runner.board import ANSWERED, shard_and_row
from shardgen.runner.context import Run
from shardgen.runner.stop import POLL_S
from shardgen.runner.work import Task, Work
from shardgen.storage.manifest import shard_name
from shardgen.storage.output import Listed
from shardgen.storage.results import CHECKPOINT_SCHEMA, Receipt, ResultWriter, Saved, read_receipt
from shardgen.storage.survey import note_result
from shardgen.stores.location import Location

# While a store is slow, the model waits once this many results have piled up.
MOST_QUEUED = 8192
MOST_QUEUED_CHUNKS = 64
FIRST_CHECKPOINT_S = 5  # at the earliest, so that a short job writes none


@dataclass(eq=False)
class OpenShard:
    task: Task
    input_stamp: str
    started: float = field(default_factory=time.perf_counter)
    chunks: deque["Chunk"] = field(default_factory=deque)  # not yet in the result file
    newest: "Chunk | None" = None
    unsaved: dict[int, Result] = field(default_factory=dict)  # by row
    checkpoints: list[Location] = field(default_factory=list)  # of this run


@dataclass(eq=False)
class Chunk:
    """Consecutive rows of one shard that are waiting for their results. It holds no media bytes."""

    shard: OpenShard
    first_row: int
    rows: int
    side: dict[str, pa.Array]
    input_digest: str  # this and `uses` are of the shard, up to the chunk's end
    uses: list[str]
    results: dict[int, Result] = field(default_factory=dict)  # by row
    replaced: dict[int, Result] = field(default_factory=dict)  # the earlier results of rows that are retried
    opening: set[int] = field(default_factory=set)  # rows that are among the run's first


class Saver:
    def __init__(self, run: Run, work: Work, report: Callable[[list[int]], None]) -> None:
        """`report` gets the numbers of the shards under way, at the start and after each save."""
        self._run, self._work, self._tally, self._report = run, work, run.tally, report
        self._inbox: queue.SimpleQueue[Chunk | tuple[int, Result] | None] = queue.SimpleQueue()
        self._chunks_sent = self._chunks_taken = 0
        self._open: dict[int, OpenShard] = {}  # by number, oldest first
        self._awaited: dict[tuple[int, int], Chunk] = {}  # by shard and row
        self._writer: ResultWriter | None = None  # of the oldest open shard
        self._manifest = work.manifest
        self._failure: BaseException | None = None

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """However the body ends, all results that were added are saved, or the reason is raised."""
        thread = threading.Thread(target=self._save_all, name="saver", daemon=True)
        thread.start()
        try:
            yield
        except BaseException as error:
            self._run.stop.request(error)
            raise
        finally:
            self._inbox.put(None)
            thread.join()
            if self._failure and (
                self._run.stop.cause is self._failure or isinstance(self._run.stop.cause, StoppedError)
            ):
                raise self._failure

    def add_chunk(self, chunk: Chunk) -> None:
        """Before any of its results."""
        self._wait_while(lambda: self._chunks_sent - self._chunks_taken > MOST_QUEUED_CHUNKS)
        self._chunks_sent += 1
        self._inbox.put(chunk)

    def add_result(self, key: int, result: Result) -> None:
        self._inbox.put((key, result))
        self._run.board.cells[ANSWERED] += 1
        self._wait_while(lambda: self._inbox.qsize() > MOST_QUEUED)

    def _wait_while(self, is_full: Callable[[], bool]) -> None:
        while is_full():
            self._run.stop.check()
            time.sleep(POLL_S / 10)

    def _save_all(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            unsaved = JobError("stopped while the output's store was failing, so the latest rows are not saved")
            self._failure = unsaved if isinstance(error, Stopped) else error
            self._run.stop.request(self._failure)
        finally:
            if self._writer:
                self._writer.close()

    def _loop(self) -> None:
        stop, interval = self._run.stop, self._run.spec.checkpoint_seconds
        started = time.monotonic()
        due, ended, is_first = started + interval, False, True
        while not ended:
            ended, stopping = self._take_messages(), stop.requested
            if is_first and self._tally.answered > self._tally.failed:  # the first answer is saved soon, to be seen
                due, is_first = min(due, max(time.monotonic(), started + FIRST_CHECKPOINT_S)), False
            # While a run looks hopeless, a rerun must not skip the rows that a fix could save.
            with_failures = not self._tally.looks_hopeless or (ended and not stopping)
            # On a stop nothing waits for the engine: it may be deep in one operation, and be killed there.
            if stopping or time.monotonic() >= due:
                self._checkpoint(with_failures)
                due = time.monotonic() + interval
            while with_failures and stop.age < 1 and self._write_finished():
                if time.monotonic() >= due and interval:  # many small files must not hold a checkpoint up
                    self._checkpoint(with_failures)
                    due = time.monotonic() + interval
            if ended:
                self._checkpoint(with_failures)

    def _take_messages(self) -> bool:
        """Those that are there now. Returns whether the last has come."""
        with suppress(queue.Empty):
            for _ in range(1 + self._inbox.qsize()):
                message = self._inbox.get(timeout=POLL_S)
                if message is None:
                    return True
                if isinstance(message, Chunk):
                    self._register(message)
                else:
                    self._accept(*shard_and_row(message[0]), message[1])
        return False

    def _register(self, chunk: Chunk) -> None:
        shard, number = chunk.shard, chunk.shard.task.shard.number
        is_first = not self._open
        self._open[number], shard.newest = shard, chunk
        if is_first:
            self._report([number])
        shard.chunks.append(chunk)
        rows = range(chunk.first_row, chunk.first_row + chunk.rows)
        self._awaited |= {(number, row): chunk for row in rows if row not in chunk.results}
        self._chunks_taken += 1

    def _accept(self, number: int, row: int, result: Result) -> None:
        chunk = self._awaited.pop((number, row))
        if not self._run.spec.token_ids:
            result = replace(result, token_ids=None)
        if result.status in FAILED:
            where = {name: chunk.side[name][row - chunk.first_row].as_py() for name in ("source", "row")}
            self._run.emit("row_failed", "warning", shard=number, **where, status=result.status, error=result.error)
        old = chunk.replaced.get(row)
        if old and old.status == "truncated" and result.status in FAILED:  # part of an answer is worth more
            result = old
        chunk.results[row] = chunk.shard.unsaved[row] = result
        if hopeless := self._tally.add(number, result, old, row in chunk.opening):
            self._run.stop.request(hopeless)

    def _checkpoint(self, with_failures: bool) -> None:
        events = []
        for number, shard in self._open.items():
            rows = sorted(row for row, result in shard.unsaved.items() if with_failures or result.status not in FAILED)
            if rows:
                name = f"{shard_name(*shard.task.shard[1:3])}.{uuid.uuid4().hex[:16]}.checkpoint"
                shard.checkpoints.append(self._work.output.own / "checkpoints" / name)
                with closing(ResultWriter(self._work.output, CHECKPOINT_SCHEMA)) as writer:
                    writer.append({"row": pa.array(rows, pa.int64())}, [shard.unsaved[row] for row in rows])
                    writer.publish(shard.checkpoints[-1], self._receipt(shard, writer.counts))
                self._tally.note_saved([shard.unsaved.pop(row) for row in rows])
                where = {"shard": number, "source": shard.task.shard.source}
                events.append({**where, "rows": len(rows), "counts": dict(writer.counts)})
        self._report(list(self._open))
        for event in events:  # last, so that a closed log costs no rows
            self._run.emit("checkpoint", "info", **event)
        self._work.ledger.save_if_due()

    def _write_finished(self) -> bool:
        """Moves the oldest shard's finished chunks into its result file. Returns whether that was published."""
        shard = next(iter(self._open.values()), None)
        while shard and shard.chunks and len(shard.chunks[0].results) == shard.chunks[0].rows:
            chunk, task = shard.chunks.popleft(), shard.task
            self._writer = self._writer or ResultWriter(self._work.output, self._work.schema)
            rows = range(chunk.first_row, chunk.first_row + chunk.rows)
            if rows:
                self._writer.append(chunk.side, [chunk.results[row] for row in rows])
            if rows.stop == task.shard.start + task.rows:
                with closing(self._writer) as writer:
                    self._writer = None
                    self._publish(shard, writer)
                return True
        return False

    def _publish(self, opened: OpenShard, writer: ResultWriter) -> None:
        output, task, shard = self._work.output, opened.task, opened.task.shard
        self._manifest = self._manifest.latest(output)
        cut = self._manifest.files.get(shard.source)
        if self._manifest.job != self._work.record or not cut or shard not in cut.shards:
            raise BadJobError(f"another run has given output {output.place} other settings or inputs")
        place = output.place / f"{shard_name(shard.source, shard.start)}.parquet"
        receipt = self._receipt(opened, writer.counts)
        if better := self._better_than(receipt, place, task):
            receipt = better
        else:
            size = writer.publish(place, receipt)
            if (entry := place.stat()) and entry.size == size:  # or it is another worker's already
                note_result(self._work.ledger, Saved(Listed(place, entry), receipt))
        del self._open[shard.number]
        self._tally.note_saved(list(opened.unsaved.values()))
        self._tally.set_counts(shard.number, Counter(receipt.counts))
        earlier = [file.place for file, old in task.state.checkpoints if old.rows <= task.rows]
        output.delete(earlier + opened.checkpoints)
        self._report(list(self._open))
        self._run.emit(
            "shard_end",
            shard=shard.number,
            source=shard.source,
            first_row=shard.start,
            rows=receipt.rows,
            partial=receipt.rows < shard.rows,
            counts=receipt.counts,
            file=place.name,
            elapsed_s=round(time.perf_counter() - opened.started, 3),
        )

    def _better_than(self, ours: Receipt, place: Location, task: Task) -> Receipt | None:
        """What another run has published meanwhile, if it has more rows or a later retry's."""
        entry, published = place.stat(), task.state.published
        if entry is None or (published and entry == published.file.entry):
            return None
        theirs = read_receipt(Listed(place, entry))
        if not theirs or not self._work.record.made(theirs):
            return None
        is_better = (theirs.rows, theirs.round) > (ours.rows, ours.round)
        return theirs if is_better and theirs.input_stamp == ours.input_stamp else None

    def _receipt(self, opened: OpenShard, counts: Counter[str]) -> Receipt:
        shard, chunk, work = opened.task.shard, opened.newest, self._work
        assert chunk
        return Receipt(
            source=shard.source,
            start=shard.start,
            rows=chunk.first_row + chunk.rows - shard.start,
            input_digest=chunk.input_digest,
            input_stamp=opened.input_stamp,
            input_rows=opened.task.file.rows,
            fingerprint=work.record.fingerprint(chunk.uses),
            uses=chunk.uses,
            round=work.round.number,
            retry_limit=work.round.limit,
            counts=dict(counts),
        )
