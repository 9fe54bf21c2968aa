"""One worker's loop: rows go out as one stream across shards, and their results go to the saver."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import pyarrow as pa

from shardgen.errors import InvalidRowError, JobError
from shardgen.records import Request, Result
from shardgen.runner.board import row_key, shard_and_row
from shardgen.runner.context import Run
from shardgen.runner.feed import PAUSE, Item
from shardgen.runner.ordering import by_media
from shardgen.runner.saver import Chunk, OpenShard, Saver
from shardgen.runner.tally import OPENING_ROWS
from shardgen.runner.work import Task, Work
from shardgen.storage.columns import requests_in
from shardgen.storage.earlier import EarlierResults
from shardgen.storage.fingerprint import settings_used
from shardgen.storage.hashing import RowHash
from shardgen.storage.inputs import InputFile, RowReader, inspect_file
from shardgen.storage.repeats import RepeatedIds
from shardgen.storage.schema import input_side
from shardgen.storage.survey import outdated_receipts
from shardgen.stores.base import Entry

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference

# What a result from an earlier run takes in memory, roughly.
RESULT_BYTES = 1024


class Worker:
    def __init__(self, run: Run, work: Work, saver: Saver) -> None:
        self._run, self._work, self._saver = run, work, saver
        self._reader, self._opening_rows = RowReader(), 0
        self._repeats = RepeatedIds()

    def answer_all(self, inference: "Inference") -> None:
        # Each call ends with nothing at work. So rows that may have killed a process have the next one to themselves.
        for group, pairs in groupby(self._stream(), itemgetter(0)):
            items = (item for _, item in pairs)
            # A group of suspects is read to its end first, so that no reading goes on beside it either.
            inference.answer(items if group is None else list(items), self._saver.add_result)
        if repeats := self._repeats.find():
            self._run.emit("repeated_ids", "warning", rows=repeats.rows, message=repeats.message)

    def _stream(self) -> Iterator[tuple[int | None, Item]]:
        """Each item with its group of suspects, if it has one."""
        claim = self._run.claim
        for task in self._work.tasks:
            if claim is None or claim(task.shard.number):
                yield from self._with_suspects_apart(by_media(self._items(task)))
                if claim:  # so that it takes no more shards until the engine has room
                    yield None, PAUSE
            elif task is self._work.tasks[0]:  # in a pool, only the job's own first rows can stop it early
                self._opening_rows = OPENING_ROWS

    def _with_suspects_apart(self, items: Iterator[Item]) -> Iterator[tuple[int | None, Item]]:
        """A group is named by its first row's key."""
        sizes, groups = self._work.suspicions.group_sizes, dict[int, list[Item]]()
        for item in items:
            if not (size := sizes and item.request and sizes.get(shard_and_row(item.key))):
                yield None, item
                continue
            groups.setdefault(size, []).append(item)
            if len(groups[size]) == size:
                yield from ((group[0].key, member) for group in [groups.pop(size)] for member in group)
        yield from ((group[0].key, member) for group in groups.values() for member in group)

    def _items(self, task: Task) -> Iterator[Item]:
        run, work, shard = self._run, self._work, task.shard
        file = self._as_it_is_now(task)
        run.tags[shard.number] = work.tags[shard.number]
        run.tell_supervisor("tag", [shard.number, work.tags[shard.number]])
        run.emit("shard_start", shard=shard.number, source=shard.source, first_row=shard.start, rows=task.rows_left)
        opened, earlier = OpenShard(task, file.entry.stamp), EarlierResults(task.state)
        rows, uses, warned = RowHash(), set[str](), False
        if not task.rows:  # an empty input still gets its result file
            self._saver.add_chunk(Chunk(opened, shard.start, 0, {}, rows.digest(), []))
        for first, batch in self._reader.read(file, shard.start, shard.start + task.rows):
            rows.add(batch)
            if first + batch.num_rows == shard.start + task.rows:
                self._confirm_unchanged(file, task, rows.digest())
            side, unfit = input_side(batch, first, file, work.columns, work.schema)
            self._repeats.add(side)
            if unfit and not warned:
                message = f"{shard.source} has values unfit for the job's types, left null in: {', '.join(unfit)}"
                run.emit("columns_left_out", "warning", source=shard.source, columns=unfit, message=message)
                warned = True

            known = earlier.take(first, first + batch.num_rows)
            kept = {row: old.result for row, old in known.items() if not work.round.redoes(old)}
            to_do = [row for row in range(first, first + batch.num_rows) if row not in kept]
            requests = list(requests_in(batch, [row - first for row in to_do], file, work.columns))
            if run.spec.temperature:
                requests = [_identified(own, side, row - first) for row, own in zip(to_do, requests, strict=True)]
            uses = uses.union(*{tuple(old.receipt.uses) for old in known.values()}, *map(settings_used, requests))
            opening = [row for row in to_do if row not in known][: OPENING_ROWS - self._opening_rows]
            self._opening_rows += len(opening)
            replaced = {row: known[row].result for row in to_do if row in known}
            self._saver.add_chunk(
                Chunk(opened, first, batch.num_rows, side, rows.digest(), sorted(uses), kept, replaced, set(opening))
            )

            held = sum(column.nbytes for column in side.values()) + RESULT_BYTES * len(known)
            if not to_do:
                yield Item(0, None, held)
            for row, request in zip(to_do, requests, strict=True):
                if cause := work.suspicions.guilty.get((shard.number, row)):
                    self._saver.add_result(row_key(shard.number, row), Result(status="error", error=cause))
                else:
                    yield Item(row_key(shard.number, row), request, held // len(to_do))

    def _as_it_is_now(self, task: Task) -> InputFile:
        """Hours may have passed since the file was checked."""
        file = task.file
        if (entry := file.entry_now()) == file.entry:
            return file
        now = inspect_file(file.place, entry, file.source, self._work.reading) if entry else None
        if now and now.signature == file.signature and not outdated_receipts(now, [task.state], self._work.ledger):
            return now
        raise _changed(file, entry)

    def _confirm_unchanged(self, file: InputFile, task: Task, digest: str) -> None:
        """A file that is rewritten while it is read would give a result file of old and new rows."""
        if (entry := file.entry_now()) and entry != file.entry:
            now, rows = inspect_file(file.place, entry, file.source, self._work.reading), RowHash()
            for _, batch in RowReader().read(now, task.shard.start, min(now.rows, task.shard.start + task.rows)):
                rows.add(batch)
            if rows.digest() != digest:
                raise _changed(file, entry)


def _identified(
    request: Request | InvalidRowError, side: Mapping[str, pa.Array], index: int
) -> Request | InvalidRowError:
    """With the id that its result will have, which seeds its random draws."""
    if isinstance(request, InvalidRowError):
        return request
    id, source, row = (side[name][index].as_py() for name in ("id", "source", "row"))
    return replace(request, id=f"{source}:{row}" if id is None else id)


def _changed(file: InputFile, now: Entry | None) -> JobError:
    return JobError(f"input {file.place} was {'changed' if now else 'removed'} while the job ran; run again")
