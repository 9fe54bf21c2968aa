"""What a run has to do: its shards, less what the output folder already holds."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from shardgen.records import Emit
from shardgen.settings import JobSpec
from shardgen.storage.columns import MEDIA_FIELDS, Columns, check_columns, named_columns
from shardgen.storage.discovery import find_files, local_path
from shardgen.storage.output import JobRecord, OutputFolder
from shardgen.storage.results import Receipt
from shardgen.storage.schema import check_ids, columns_left_out, unify_schema
from shardgen.storage.shards import Shard, inspect_shard
from shardgen.storage.sources import name_sources


@dataclass(frozen=True)
class Task:
    shard: Shard
    published: Receipt | None
    wanted: int  # the shard's first so many rows

    @property
    def start(self) -> int:
        return self.published.rows if self.published else 0

    @property
    def rows_left(self) -> int:
        return max(0, self.wanted - self.start)

    @property
    def finished(self) -> bool:
        return self.published is not None and not self.rows_left


@dataclass(frozen=True)
class Work:
    tasks: list[Task]
    columns: Columns
    schema: pa.Schema
    output: OutputFolder
    record: JobRecord | None  # None on a job's first run
    roots: dict[str, str]
    strays: list[str]  # result files whose input is not among this run's

    @property
    def unfinished(self) -> list[Task]:
        return [task for task in self.tasks if not task.finished]

    @property
    def published_counts(self) -> Counter[str]:
        return sum((Counter(task.published.counts) for task in self.tasks if task.published), Counter())


def find_work(spec: JobSpec) -> Work:
    """Reads only footers, writes nothing, and raises for whatever can be known to be wrong by now."""
    output = OutputFolder(local_path(spec.output))
    files = find_files(spec.input, output.path)
    record = output.load_record(spec)
    sources, roots = name_sources(files, record.roots if record else {}, output.has_results)
    shards = [inspect_shard(file.path, source) for file, source in zip(files, sources, strict=True)]
    columns = Columns.of(spec)
    check_columns(spec, columns, shards)
    schema = record.schema if record else unify_schema(shards, columns)

    tasks, allowed = [], spec.limit or sum(shard.rows for shard in shards)
    for shard in shards:
        if allowed or not spec.limit:
            tasks.append(Task(shard, output.receipt(shard), min(shard.rows, allowed)))
            allowed -= tasks[-1].wanted
            if not tasks[-1].finished:
                check_ids(shard, columns, schema)
    strays = sorted(set(output.result_names()) - {output.result_path(shard.source).name for shard in shards})
    return Work(tasks, columns, schema, output, record, roots, strays)


def warn_of_surprises(spec: JobSpec, work: Work, emit: Emit) -> None:
    if work.strays:
        message = f"{len(work.strays)} result files, such as {work.strays[0]}, have no input in this run and are kept"
        emit("results_without_input", level="warning", files=len(work.strays), message=message)
    for shard in (task.shard for task in work.unfinished if task.rows_left):
        if new := columns_left_out(shard, work.columns, work.schema):
            message = f"{shard.source} has columns that the job's first run did not, left out: {', '.join(new)}"
            emit("columns_left_out", level="warning", shard=shard.source, columns=new, message=message)
        if absent := [name for name in named_columns(spec).values() if name not in shard.schema.names]:
            message = f"{shard.source} has no column {', '.join(absent)}, so its rows go without"
            emit("columns_missing", level="warning", shard=shard.source, columns=absent, message=message)
        if not work.columns.present(shard.schema, "prompt", "messages", *MEDIA_FIELDS):
            message = (
                f"every row of {shard.source} gets the same prompt and no media; it has the columns "
                f"{', '.join(shard.schema.names)}. Is --image-column or --video-column missing?"
            )
            emit("same_prompt_for_all", level="warning", shard=shard.source, message=message)
