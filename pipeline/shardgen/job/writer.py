"""Saving results: checkpoints and result files, from a thread of their own so that no model step can delay them."""

import json
import queue
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from shardgen.errors import BadJobError, JobError, Stopped, StoppedError
from shardgen.inputs.readers.base import READS
from shardgen.job.cancellation import POLL_S
from shardgen.job.context import RunContext
from shardgen.job.early_stop import EarlyStop
from shardgen.job.messages import RowFailed, RowsCheckpointed, ShardPublished
from shardgen.job.tasks import Task, Work
from shardgen.llm.in_flight import ANSWERED, SUCCEEDED, shard_and_row
from shardgen.outputs.answers import PARTS, RowResult, part_values
from shardgen.outputs.folder import ListedFile
from shardgen.outputs.manifest import shard_name
from shardgen.outputs.results import (
    FILES,
    PARTS_CHECKPOINT,
    SPLIT,
    UNCOUNTED,
    FileMetadata,
    ResultFileWriter,
    SavedFile,
    checkpoint_schema,
    read_metadata,
)
from shardgen.outputs.state import cache_metadata
from shardgen.programs.driver import Finished
from shardgen.programs.steps import after_retrying
from shardgen.stores.location import Location
from shardgen.types.answer import FAILED, Verdict, verdict_of
from shardgen.types.media import FileRead
from shardgen.types.parts import Part, Split, fewest_reads, has_answers

# While a store is slow, the model waits once this many results have piled up.
MAX_QUEUED = 8192
MAX_QUEUED_BATCHES = 64
FIRST_CHECKPOINT_S = 5  # at the earliest, so that a short job writes none


@dataclass
class UnsavedParts:
    """What an unfinished row has gained since the last checkpoint."""

    parts: dict[int, Part] = field(default_factory=dict)  # by index
    is_list: bool = False  # whether all of the row's are among them
    reads: list[FileRead] = field(default_factory=list)

    @property
    def answered(self) -> int:
        return sum(bool(part.answers) for part in self.parts.values())

    def as_result(self, token_ids: bool) -> RowResult:
        parts = [part_values(part, token_ids) for part in self.parts.values()]
        return RowResult(
            {"status": SPLIT if self.is_list else "", "cause": None, PARTS: parts}, fewest_reads(self.reads)
        )


@dataclass(eq=False)
class OpenShard:
    task: Task
    input_stamp: str
    started: float = field(default_factory=time.perf_counter)
    batches: deque["RowBatch"] = field(default_factory=deque)  # not yet in the result file
    newest: "RowBatch | None" = None
    unsaved: dict[int, RowResult] = field(default_factory=dict)  # by row
    unsaved_parts: dict[int, UnsavedParts] = field(default_factory=dict)  # by row
    checkpoints: list[Location] = field(default_factory=list)  # of this run


@dataclass(eq=False)
class RowBatch:
    """Consecutive rows of one shard that are waiting for their results. It holds no media bytes."""

    shard: OpenShard
    rows: range
    input_values: dict[str, pa.Array]  # the result columns that come from the input
    input_digest: str  # of the shard's input rows, up to this batch's end
    uses: list[str]  # the job's defaults, such as `prompt`, that those rows rely on
    results: dict[int, RowResult] = field(default_factory=dict)  # by row
    retried: dict[int, RowResult] = field(default_factory=dict)  # the previous results of rows that are done again
    is_last: bool = False  # of its task
    input_rows: int = UNCOUNTED  # of the whole file

    def sidecars(self, row: int) -> list[FileRead]:
        reads = self.input_values.get(READS)
        return [] if reads is None else [FileRead(*read) for read in json.loads(reads[row - self.rows.start].as_py())]


class OutputWriter:
    """Takes the `Worker`'s results in any order, checkpoints them, and publishes each shard in row order."""

    def __init__(
        self, run: RunContext, work: Work, early_stop: EarlyStop, on_saved: Callable[[list[int]], None]
    ) -> None:
        """`on_saved` gets the numbers of the open shards, at the start and after each save."""
        self._run, self._work, self._stats, self._on_saved = run, work, run.stats, on_saved
        self._early_stop = early_stop
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._batches_sent = self._batches_taken = 0
        self._open: dict[int, OpenShard] = {}  # by number, oldest first
        self._awaited: dict[tuple[int, int], RowBatch] = {}  # by shard and row
        self._file: ResultFileWriter | None = None  # of the oldest open shard
        self._manifest = work.manifest
        self._failure: BaseException | None = None

    @property
    def has_open_shards(self) -> bool:
        return bool(self._open)

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the body ends, all results that were added are saved, or the reason is raised."""
        cancellation, thread = (
            self._run.cancellation,
            threading.Thread(target=self._save_all, name="writer", daemon=True),
        )
        thread.start()
        try:
            yield
        except BaseException as error:
            cancellation.request(error)
            raise
        finally:
            self._inbox.put(None)
            thread.join()
            if self._failure and (cancellation.cause is self._failure or isinstance(cancellation.cause, StoppedError)):
                raise self._failure

    def add_batch(self, batch: RowBatch) -> None:
        """Call this before adding any of the batch's results."""
        self._wait_while(lambda: self._batches_sent - self._batches_taken > MAX_QUEUED_BATCHES)
        self._batches_sent += 1
        self._inbox.put(partial(self._register, batch))

    def add_result(self, finished: Finished) -> None:
        self._early_stop.add(finished, verdict := verdict_of(finished.answers))
        self._inbox.put(partial(self._accept, finished, verdict))
        self._run.in_flight.cells[ANSWERED] += 1
        self._run.in_flight.cells[SUCCEEDED] += verdict.status not in FAILED
        self._wait_while(lambda: self._inbox.qsize() > MAX_QUEUED)

    def add_split(self, key: int, parts: Sequence[Part], split: Split) -> None:
        self._inbox.put(partial(self._accept_split, key, parts, split.reads))

    def add_part(self, key: int, part: Part) -> None:
        self._inbox.put(partial(self._accept_part, key, part))
        self._run.in_flight.cells[SUCCEEDED] += has_answers([part])
        self._wait_while(lambda: self._inbox.qsize() > MAX_QUEUED)

    def _wait_while(self, is_full: Callable[[], bool]) -> None:
        while is_full():
            self._run.cancellation.check()
            time.sleep(POLL_S / 10)

    def _save_all(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            unsaved = JobError("stopped while the output's store was failing, so the latest rows are not saved")
            self._failure = unsaved if isinstance(error, Stopped) else error
            self._run.cancellation.request(self._failure)
        finally:
            if self._file:
                self._file.close()

    def _loop(self) -> None:
        cancellation, interval = self._run.cancellation, self._run.spec.checkpoint_seconds
        started = time.monotonic()
        due, ended, is_first = started + interval, False, True
        while not ended:
            ended, stopping = self._drain_inbox(), cancellation.requested
            # Save the first answer soon, for users to see.
            if is_first and (self._stats.answered > self._stats.failed or self._stats.parts.answered):
                due, is_first = min(due, max(time.monotonic(), started + FIRST_CHECKPOINT_S)), False
            with_failures = not self._early_stop.is_failing or (ended and not stopping)
            # On a stop, do not wait for the engine: it may be deep in one operation, and be killed there.
            if stopping or time.monotonic() >= due:
                self._checkpoint(with_failures)
                due = time.monotonic() + interval
            while with_failures and cancellation.age < 1 and self._write_finished():
                if time.monotonic() >= due and interval:  # many small files must not hold a checkpoint up
                    self._checkpoint(with_failures)
                    due = time.monotonic() + interval
            if ended:
                self._checkpoint(with_failures)

    def _drain_inbox(self) -> bool:
        """Takes what is in the inbox now. Returns whether the last message has come."""
        with suppress(queue.Empty):
            for _ in range(1 + self._inbox.qsize()):
                message = self._inbox.get(timeout=POLL_S)
                if message is None:
                    return True
                message()
        return False

    def _register(self, batch: RowBatch) -> None:
        shard, number, is_first = batch.shard, batch.shard.task.shard.number, not self._open
        self._open[number], shard.newest = shard, batch
        if is_first:
            self._on_saved([number])
        shard.batches.append(batch)
        if batch.is_last and shard.task.to_the_end:
            self._stats.correct_estimate(batch.rows.stop - shard.task.rows)
        self._awaited |= {(number, row): batch for row in batch.rows if row not in batch.results}
        self._batches_taken += 1

    def _accept(self, finished: Finished, verdict: Verdict) -> None:
        (number, row), answers = shard_and_row(finished.key), finished.answers
        batch = self._awaited.pop((number, row))
        values, index = batch.input_values, row - batch.rows.start
        if verdict.status in FAILED:
            place = {name: values[name][index].as_py() for name in ("source", "row")}
            self._run.send(RowFailed(verdict.cause, verdict.error or ""))
            self._run.emit("row_failed", "warning", shard=number, **place, **verdict._asdict())
        parts = finished.parts if self._work.has_parts else ()
        if (old := batch.retried.get(row)) and not parts:  # each part has kept its own better answer
            answers = after_retrying(self._work.columns.graph, old.answers(list(answers)), answers)
        result = RowResult.of(answers, finished.spent, batch.sidecars(row), self._run.spec.token_ids, parts)
        batch.shard.unsaved_parts.pop(row, None)
        self._stats.parts.close(finished.key)
        batch.results[row] = batch.shard.unsaved[row] = result
        self._stats.add(number, result, old)

    def _accept_split(self, key: int, parts: Sequence[Part], reads: Sequence[FileRead]) -> None:
        self._stats.parts.open(key, len(parts), sum(part.is_final for part in parts))
        bare = {part.index: replace(part, answers={}) for part in parts}
        unsaved = self._unsaved_parts(key)
        unsaved.parts, unsaved.is_list = bare, True
        unsaved.reads += reads

    def _accept_part(self, key: int, part: Part) -> None:
        self._stats.parts.add(key)
        if verdict_of(part.answers).status not in FAILED or has_answers([part]):  # a rerun tries the others again
            (unsaved := self._unsaved_parts(key)).parts[part.index] = part
            unsaved.reads += [read for answer in part.answers.values() for read in answer.reads]

    def _unsaved_parts(self, key: int) -> UnsavedParts:
        batch, row = self._awaited[shard_and_row(key)], shard_and_row(key)[1]
        return batch.shard.unsaved_parts.setdefault(row, UnsavedParts(reads=batch.sidecars(row)))

    def _checkpoint(self, with_failures: bool) -> None:
        saved = []
        for shard in self._open.values():
            rows = sorted(row for row, result in shard.unsaved.items() if with_failures or not result.is_lost)
            counts = self._write_checkpoint(shard, {row: shard.unsaved[row] for row in rows}) if rows else {}
            self._stats.note_saved([shard.unsaved.pop(row) for row in rows])
            if parts := sorted(shard.unsaved_parts.items()):
                results = {row: one.as_result(self._run.spec.token_ids) for row, one in parts}
                self._write_checkpoint(shard, results, PARTS_CHECKPOINT)
                shard.unsaved_parts = {}
            if rows or parts:
                saved.append((shard.task.shard, len(rows), sum(one.answered for _, one in parts), counts))
        self._stats.parts.saved = self._stats.parts.answered
        self._on_saved(list(self._open))
        for (number, source, *_), count, part_count, counts in saved:  # last, so that a closed log costs no rows
            self._run.send(RowsCheckpointed(number, counts))
            self._run.emit("checkpoint", shard=number, source=source, rows=count, parts=part_count, counts=counts)
        self._work.cache.save_if_due()

    def _write_checkpoint(
        self, shard: OpenShard, results: Mapping[int, RowResult], ending: str = ".checkpoint"
    ) -> dict[str, int]:
        """Returns its rows by status."""
        output, name = self._work.output, f"{shard_name(*shard.task.shard[1:3])}.{uuid.uuid4().hex[:16]}{ending}"
        shard.checkpoints.append(output.metadata_folder / "checkpoints" / name)
        with closing(ResultFileWriter(output, checkpoint_schema(self._work.schema))) as file:
            file.append({"row": pa.array(list(results), pa.int64())}, list(results.values()))
            counts = {} if ending == PARTS_CHECKPOINT else dict(file.counts)
            file.publish(shard.checkpoints[-1], replace(self._metadata(shard, file), counts=counts))
        return counts

    def _write_finished(self) -> bool:
        """Moves the oldest shard's finished batches into its result file. Returns whether that was published."""
        shard = next(iter(self._open.values()), None)
        while shard and shard.batches and len(shard.batches[0].results) == len(shard.batches[0].rows):
            batch = shard.batches.popleft()
            self._file = self._file or ResultFileWriter(self._work.output, self._work.schema)
            if batch.rows:
                self._file.append(batch.input_values, [batch.results[row] for row in batch.rows])
            if batch.is_last:
                with closing(self._file) as file:
                    self._file = None
                    self._publish(shard, file)
                return True
        return False

    def _publish(self, opened: OpenShard, file: ResultFileWriter) -> None:
        output, task, shard = self._work.output, opened.task, opened.task.shard
        self._manifest = self._manifest.latest(output)
        source = self._manifest.files.get(shard.source)
        if self._manifest.job != self._work.record or not source or shard not in source.shards:
            raise BadJobError(f"another run has given output {output.location} other settings or inputs")
        location = output.location / f"{shard_name(shard.source, shard.start)}.parquet"
        metadata = self._metadata(opened, file)
        if better := self._better_than(metadata, location, task):
            metadata = better
        else:
            size = file.publish(location, metadata)
            if (entry := location.stat()) and entry.size == size:  # or another worker has replaced it already
                cache_metadata(self._work.cache, SavedFile(ListedFile(location, entry), metadata))
        del self._open[shard.number]
        self._stats.note_saved(list(opened.unsaved.values()))
        self._stats.set_counts(shard.number, Counter(metadata.counts))
        earlier = [saved.file.location for saved in task.state.checkpoints if saved.metadata.rows <= metadata.rows]
        output.delete(earlier + opened.checkpoints)
        self._on_saved(list(self._open))
        self._run.send(ShardPublished(shard.number, dict(metadata.counts)))
        self._run.emit(
            "shard_end",
            shard=shard.number,
            source=shard.source,
            first_row=shard.start,
            rows=metadata.rows,
            partial=metadata.rows < shard.rows if shard.is_counted else metadata.rows != metadata.input_rows,
            counts=metadata.counts,
            file=location.name,
            elapsed_s=round(time.perf_counter() - opened.started, 3),
        )

    def _better_than(self, ours: FileMetadata, location: Location, task: Task) -> FileMetadata | None:
        """Returns what another run has published meanwhile, if that has more rows or is from a later retry."""
        entry, published = location.stat(), task.state.published
        if entry is None or (published and entry == published.file.entry):
            return None
        theirs = read_metadata(ListedFile(location, entry))
        if not theirs or not self._work.record.made(theirs):
            return None
        is_better = (theirs.rows, theirs.round) > (ours.rows, ours.round)
        return theirs if is_better and theirs.input_stamp == ours.input_stamp else None

    def _metadata(self, opened: OpenShard, file: ResultFileWriter) -> FileMetadata:
        shard, batch, work = opened.task.shard, opened.newest, self._work
        assert batch
        return FileMetadata(
            source=shard.source,
            start=shard.start,
            rows=batch.rows.stop - shard.start,
            input_digest=batch.input_digest,
            input_stamp=opened.input_stamp,
            input_rows=batch.input_rows,
            fingerprint=work.record.fingerprint(batch.uses),
            uses=sorted({*batch.uses, FILES} if file.has_reads else set(batch.uses) - {FILES}),
            round=work.round.number,
            retry_limit=work.round.limit,
            counts=dict(file.counts),
        )
