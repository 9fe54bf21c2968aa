"""Reading a worker's tasks as one stream of rows, across shard borders."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter

import pyarrow as pa

from shardgen.errors import JobError, without_secrets
from shardgen.inputs.files import InputFile, RowReader, inspect_file
from shardgen.inputs.hashing import RowHash
from shardgen.inputs.readers.base import Batches
from shardgen.inputs.readers.tar import DamagedTarError
from shardgen.inputs.repeated_ids import RepeatedIds
from shardgen.inputs.rows import Row, rows_in
from shardgen.job.announce import warn_of_new_columns
from shardgen.job.context import RunContext
from shardgen.job.early_stop import EarlyStop
from shardgen.job.messages import InputDamaged, ShardStarted
from shardgen.job.seeds import Seeds
from shardgen.job.tasks import Task, Work
from shardgen.job.writer import OpenShard, OutputWriter, RowBatch
from shardgen.llm.in_flight import row_key, shard_and_row
from shardgen.outputs.fingerprint import OVERRIDES, settings_used
from shardgen.outputs.previous import PreviousResult, PreviousResults
from shardgen.outputs.results import UNCOUNTED
from shardgen.outputs.run_records import crash_tag, find_suspects
from shardgen.outputs.schema import columns_left_out, input_columns
from shardgen.outputs.state import outdated_metadata
from shardgen.programs.driver import Pause
from shardgen.programs.ordering import by_media
from shardgen.stores.base import Entry
from shardgen.types.answer import Failure
from shardgen.types.parts import Part

# Roughly what a result from an earlier run takes in memory.
RESULT_BYTES = 1024
# After so many rows, a pool's worker claims no more until its engine has room. Fewer would starve its batches.
CLAIMED_AT_ONCE = 2000
AFTER_OWN_SHARE = -1  # as a group, it ends the stream before it

Item = Row | Pause


class TaskReader:
    """Gives the `Worker` the rows that need the model, and tells the writer of every row that it reads."""

    def __init__(self, run: RunContext, work: Work, writer: OutputWriter, early_stop: EarlyStop) -> None:
        self._run, self._work, self._writer, self._early_stop = run, work, writer, early_stop
        self._reader, self._repeats = RowReader(), RepeatedIds()
        self._seeds = Seeds(work) if work.draws else None
        self._claimed_rows = 0
        self._columns_left_out: set[str] = set()
        self._read_options = work.columns.read_options(work.cache)
        fingerprint, round_number = work.record.fingerprint(), work.round.number
        self._tags = {
            task.shard.number: crash_tag(fingerprint, task.file.signature, round_number) for task in work.tasks
        }
        self._suspects = find_suspects(work.crashes, self._tags)

    def streams(self) -> Iterator[Iterable[Item]]:
        """Usually one stream. Rows that may have crashed an earlier process get streams of their own, to run apart."""
        for group, pairs in groupby(self._all_items(), itemgetter(0)):
            items = (item for _, item in pairs)
            if group is not None:
                yield list(items)  # so that nothing is read while suspects run
                continue
            yield self._until_a_verdict_is_due(items)
            if (item := next(items, None)) is not None:
                yield chain([item], items)
        if repeats := self._repeats.find():
            self._run.emit("repeated_ids", "warning", rows=repeats.rows, message=repeats.message)

    def _until_a_verdict_is_due(self, items: Iterator[Item]) -> Iterator[Item]:
        """`EarlyStop` needs the model to itself, between two streams."""
        for item in items:
            yield item
            if self._early_stop.needs_verdict:
                return

    def _all_items(self) -> Iterator[tuple[int | None, Item]]:
        """Yields each item with its group of suspects, or None."""
        in_pool, others = self._run.worker.in_pool, []
        for task in self._work.tasks:
            if not in_pool or self._run.claim(task.shard.number, False):
                yield from self._items_of(task)
            else:
                others.append(task)
        # A batch has room for many shards. So it takes those of slower workers only when its own are all answered.
        yield from [(AFTER_OWN_SHARE, Pause(flush=True))] if others else ()
        for task in others:
            yield from self._items_of(task) if self._run.claim(task.shard.number, True) else ()

    def _items_of(self, task: Task) -> Iterator[tuple[int | None, Item]]:
        yield from self._with_suspects_apart(by_media(self._items(task)))
        self._claimed_rows += task.rows_left
        if self._run.worker.in_pool and self._claimed_rows >= CLAIMED_AT_ONCE:
            self._claimed_rows = 0
            yield None, Pause(flush=True)

    def _with_suspects_apart(self, items: Iterator[Item]) -> Iterator[tuple[int | None, Item]]:
        """Holds back the rows suspected of a crash, and yields them in groups that are tagged with their first key."""
        # A row's program keeps its suspected parts apart from each other, so that row runs alone.
        sizes, groups = self._suspects.group_sizes | dict.fromkeys(self._suspects.parts, 1), dict[int, list[Row]]()
        for item in items:
            if not (sizes and isinstance(item, Row) and (size := sizes.get(shard_and_row(item.key)))):
                yield None, item
                continue
            groups.setdefault(size, []).append(item)
            if len(groups[size]) == size:
                yield from ((group[0].key, member) for group in [groups.pop(size)] for member in group)
        yield from ((group[0].key, member) for group in groups.values() for member in group)

    def _items(self, task: Task) -> Iterator[Item]:
        run, work, shard = self._run, self._work, task.shard
        file = self._checked_again(task)
        run.crash_tags[shard.number] = self._tags[shard.number]
        run.send(ShardStarted(shard.number, self._tags[shard.number]))
        run.emit("shard_start", shard=shard.number, source=shard.source, first_row=shard.start, rows=task.rows_left)
        opened, previous = OpenShard(task, file.entry.stamp), PreviousResults(task.state)
        row_hash, settings_in_use, stop = RowHash(), set[str](), shard.start
        input_rows = file.rows if file.is_counted else UNCOUNTED
        for first, batch in self._batches(file, task):
            rows = range(first, stop := first + batch.num_rows)
            row_hash.add(batch)
            if is_last := stop == task.stop:
                self._confirm_unchanged(file, task, row_hash.digest())
            values, unfit = input_columns(batch, first, file, work.columns, work.schema)
            self._repeats.add(values)
            if file.layout.schema_may_grow:
                self._warn_of_new_columns(file, batch)

            earlier = previous.take(rows.start, rows.stop)
            kept = {row: old.result for row, old in earlier.items() if not work.round.redoes(old)}
            indices = [row - first for row in rows if row not in kept]
            to_do = list(rows_in(batch, indices, file, work.columns, row_key(shard.number, first)))
            held_bytes = sum(column.nbytes for column in values.values()) + RESULT_BYTES * len(earlier)
            settings_in_use.update(*{tuple(old.metadata.uses) for old in earlier.values()}, *map(settings_used, to_do))
            if file.request_options and to_do:
                settings_in_use.add(OVERRIDES)
            retried = {row: old.result for row, old in earlier.items() if row not in kept}
            self._writer.add_batch(
                RowBatch(
                    opened, rows, values, row_hash.digest(), sorted(settings_in_use), kept, retried, is_last, input_rows
                )
            )

            if not to_do:
                yield Pause(held_bytes)
            for index, row in zip(indices, to_do, strict=True):
                row.held_bytes = held_bytes // len(to_do)
                if self._seeds:
                    row.id = self._seeds.of(values, index, file)
                if old := retried.get(first + index):
                    row.earlier = old.answers(list(work.precedence.defaults))
                if work.has_parts:
                    row.parts = self._earlier_parts(previous.parts_of(first + index, earlier.get(first + index)))
                    row.suspects = self._suspects.parts.get((shard.number, first + index), {})
                if crash := self._suspects.confirmed.get((shard.number, first + index)):
                    row.content, row.values = Failure("crash", crash), {}
                elif not old:
                    self._early_stop.watch(row.key)
                if index in unfit and not crash:
                    row.content = Failure.of(unfit[index])
                yield row
        if stop != task.stop or not task.rows:  # a tar has ended, or an empty input gets its result file
            if task.to_the_end and shard.number not in run.stats.damaged:
                self._confirm_unchanged(file, task, row_hash.digest())
                input_rows = stop
            uses = sorted(settings_in_use)
            self._writer.add_batch(
                RowBatch(opened, range(stop, stop), {}, row_hash.digest(), uses, {}, {}, True, input_rows)
            )

    def _earlier_parts(self, found: Mapping[Part, PreviousResult | None]) -> list[Part]:
        names, redoes = list(self._work.precedence.defaults), self._work.round.redoes
        return [
            replace(part, answers=old.result.answers(names), is_final=not redoes(old)) if old else part
            for part, old in found.items()
        ]

    def _batches(self, file: InputFile, task: Task) -> Batches:
        """A damaged tar ends early, and the job goes on."""
        try:
            yield from self._reader.read(file, task.shard.start, task.stop)
        except DamagedTarError as error:
            self._run.stats.damaged[task.shard.number] = message = without_secrets(str(error))
            self._run.send(InputDamaged(task.shard.number, message))
            self._run.emit("damaged_input", "warning", source=file.source, message=message)

    def _warn_of_new_columns(self, file: InputFile, batch: pa.RecordBatch) -> None:
        """A job's columns come from the start of one tar."""
        left_out = columns_left_out(batch.schema, self._work.columns.for_file(file), self._work.schema)
        if new := [name for name in left_out if name not in self._columns_left_out]:
            self._columns_left_out.update(new)
            warn_of_new_columns(file.source, new, self._run.emit)

    def _checked_again(self, task: Task) -> InputFile:
        """Hours may have passed since the file was checked."""
        file = task.file
        if (entry := file.entry_now()) == file.entry:
            return file
        now = inspect_file(file.location, entry, file.source, self._read_options) if entry else None
        if (
            now
            and (now.signature == file.signature or not now.is_counted)
            and not outdated_metadata(now, [task.state], self._work.cache)
        ):
            return now
        raise _changed(file, entry)

    def _confirm_unchanged(self, file: InputFile, task: Task, digest: str) -> None:
        """A file that is rewritten while it is read would give a result file of old and new rows."""
        if (entry := file.entry_now()) and entry != file.entry:
            now, row_hash = inspect_file(file.location, entry, file.source, self._read_options), RowHash()
            for _, batch in RowReader().read(
                now, task.shard.start, min(now.exact_rows or task.stop, task.stop) if now.rows else 0
            ):
                row_hash.add(batch)
            if row_hash.digest() != digest:
                raise _changed(file, entry)


def _changed(file: InputFile, now: Entry | None) -> JobError:
    return JobError(f"input {file.location} was {'changed' if now else 'removed'} while the job ran; run again")
