"""One worker's loop: rows go out as one stream across shards, and results are put back in input order."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from shardgen.errors import InvalidRowError
from shardgen.records import FAILED, Emit, Request, Result
from shardgen.runner.tally import Tally
from shardgen.runner.work import Task, Work
from shardgen.storage.columns import requests_in
from shardgen.storage.results import ResultWriter, result_batch
from shardgen.storage.schema import input_side
from shardgen.storage.shards import read_batches

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference


@dataclass
class Chunk:
    """Consecutive rows of one shard that are waiting for their results. It holds no media bytes."""

    task: Task
    started: float  # when its shard was opened
    first_row: int
    rows: int
    side: dict[str, pa.Array]
    results: dict[int, Result] = field(default_factory=dict)  # by row

    @cached_property
    def bytes_a_row(self) -> int:
        return int(sum(column.nbytes for column in self.side.values()) // self.rows)


class Worker:
    def __init__(self, work: Work, tally: Tally, emit: Emit, keep_token_ids: bool) -> None:
        self._work, self._tally, self._emit, self._keep_token_ids = work, tally, emit, keep_token_ids
        # The reading thread adds to these two, and the main thread takes from them.
        self._chunks: deque[Chunk] = deque()
        self._places: dict[int, tuple[Chunk, int]] = {}  # a request's number -> its chunk and row
        self._writer: ResultWriter | None = None

    def run(self, inference: "Inference") -> None:
        try:
            with closing(inference.answer(self._requests(), self._held_bytes)) as answers:
                for number, result in answers:
                    self._accept(number, result)
                    if not self._tally.looks_hopeless:
                        self._write_finished()
            self._write_finished()
        finally:
            if self._writer:
                self._writer.discard()

    def _requests(self) -> Iterator[Request | InvalidRowError]:
        work, number = self._work, 0
        for task in work.unfinished:
            shard, started, warned = task.shard, time.perf_counter(), False
            self._emit("shard_start", shard=shard.source, rows=task.rows_left)
            if not task.rows_left:  # an empty input still gets its result file
                self._chunks.append(Chunk(task, started, 0, 0, {}))
            for first, batch in read_batches(shard.path, task.start, task.wanted):
                side, unfit = input_side(batch, first, shard, work.columns, work.schema)
                if unfit and not warned:
                    message = f"{shard.source} has values unfit for the job's types, left null in: {', '.join(unfit)}"
                    self._emit("columns_left_out", "warning", shard=shard.source, columns=unfit, message=message)
                    warned = True
                chunk = Chunk(task, started, first, batch.num_rows, side)
                self._chunks.append(chunk)
                for row, request in enumerate(requests_in(batch, shard, work.columns), first):
                    self._places[number] = (chunk, row)
                    number += 1
                    yield request

    def _held_bytes(self, number: int) -> int:
        return self._places[number][0].bytes_a_row

    def _accept(self, number: int, result: Result) -> None:
        chunk, row = self._places.pop(number)
        chunk.results[row] = result if self._keep_token_ids else replace(result, token_ids=None)
        if result.status in FAILED:
            source = chunk.task.shard.source
            self._emit("row_failed", "warning", source=source, row=row, status=result.status, error=result.error)
        self._tally.add(number, result)

    def _write_finished(self) -> None:
        work = self._work
        while self._chunks and len(self._chunks[0].results) == self._chunks[0].rows:
            chunk = self._chunks.popleft()
            task, end = chunk.task, chunk.first_row + chunk.rows
            if self._writer is None:
                self._writer = work.output.writer(task.shard, work.schema)
                if task.start:
                    self._writer.keep_published(task.start)
            if chunk.rows:
                results = [chunk.results[row] for row in range(chunk.first_row, end)]
                self._writer.append(result_batch(chunk.side, results, work.schema))
            if end == task.wanted:
                self._writer.publish()
                counts, self._writer = dict(self._writer.counts), None
                self._emit(
                    "shard_end",
                    shard=task.shard.source,
                    rows=end,
                    partial=end < task.shard.rows,
                    counts=counts,
                    file=work.output.result_path(task.shard.source).name,
                    elapsed_s=round(time.perf_counter() - chunk.started, 3),
                )
