"""The events at the start of a run: its work, and warnings about its inputs and output."""

import hashlib
import time
from typing import Any

from shardgen.errors import and_others, counted, shown
from shardgen.inputs.readers.base import is_reserved
from shardgen.job.context import RunContext
from shardgen.job.tasks import Work
from shardgen.outputs.schema import PREFIX, columns_left_out
from shardgen.settings import JobSpec
from shardgen.types.events import Emit
from shardgen.types.fields import flag


def announce_start(run: RunContext, work: Work) -> None:
    if run.worker.in_pool:  # the pool has announced the job
        return
    spec, settings = run.spec, run.spec.model_dump(mode="json")
    for name in JobSpec.tagged("private"):
        if settings[name]:
            settings[name] = f"sha256:{hashlib.sha256(str(settings[name]).encode()).hexdigest()[:16]}"
    settings |= {
        "input": list(map(shown, spec.input)),
        "output": shown(spec.output),
        "ray": spec.ray and shown(spec.ray),
        "endpoint": spec.endpoint and shown(spec.endpoint),
    }
    if not run.worker.is_restart:
        run.emit("job_start", settings=settings, shards=len(work.counts), rows=work.rows, **column_uses(work))
    if joined := work.resumed.joined:
        run.emit("listing_joined", age_s=round(max(0, time.time() - joined.time), 1))
    if 0 < (shards := len(work.manifest.shards)) < spec.worker_count and work.tasks:
        warn_of_idle_workers(shards, spec.worker_count, run.emit)
    emit_warnings(work, run.emit)


def warn_of_idle_workers(shards: int, workers: int, emit: Emit) -> None:
    message = (
        f"there is work for only {shards} of {workers} workers, as each does whole shards. A tar is one shard, and "
        "other input is cut in a job's first run, by --shard-rows"
    )
    emit("idle_workers", "warning", shards=shards, workers=workers, message=message)


def column_uses(work: Work) -> dict[str, Any]:
    """Which input columns go into the requests, and which only into the results."""
    files = {id(file.layout.schema): file for file in work.resumed.files.values()}.values()
    names = (name for file in files for name in (*file.media_columns, *work.columns.for_file(file).used(file.schema)))
    used = list(dict.fromkeys(name for name in names if not is_reserved(name)))
    carried = [name.removeprefix(PREFIX) for name in work.schema.names if name.startswith(PREFIX)] if files else []
    return {"columns_used": used, "columns_carried": [name for name in carried if name not in used]}


def announce_skipped(run: RunContext, work: Work) -> None:
    for state in () if run.worker.in_pool or run.worker.is_restart else work.skipped:
        shard, rows = state.shard, state.published_rows
        run.emit("shard_skipped", shard=shard.number, source=shard.source, first_row=shard.start, rows=rows)


def emit_warnings(work: Work, emit: Emit) -> None:
    output_state, sources = work.resumed.output_state, set(work.resumed.sources)
    published = (state.shard.source for state in output_state.states.values() if state.published)
    if gone := [source for source in published if source not in sources]:
        message = f"keeping {counted(len(gone), 'result file')} whose input is not in this run, such as {gone[0]}"
        emit("results_without_input", "warning", files=len(gone), message=message)
    for event, files, remark in (
        ("damaged_files", output_state.damaged, "damaged, so the rows are done again"),
        ("foreign_files", output_state.foreign, "not from this job, but readers of the folder will see it"),
    ):
        if files:
            message = f"{and_others(files[0].entry.name, len(files))} in the output is {remark}"
            emit(event, "warning", files=len(files), message=message)
    for count, message in work.resumed.passed_over:
        emit("files_passed_over", "warning", files=count, message=message)
    schemas_seen = set[int]()  # files with equal columns share one object
    for file in work.files:
        for remark in file.layout.remarks:
            emit("input_remark", "warning", source=file.source, message=f"{file.source} {remark}")
        for setting in dict.fromkeys(filter(None, map(work.overridden_options.get, file.request_options))):
            names = ", ".join(name for name in file.request_options if work.overridden_options.get(name) == setting)
            message = f"{flag(setting)} replaces these options of the requests in {file.source}: {names}"
            emit("input_remark", "warning", source=file.source, message=message)
        if file.rows and (not file.layout.schema_may_grow or id(file.layout.schema) not in schemas_seen):
            schemas_seen.add(id(file.layout.schema))
            if new := columns_left_out(file.schema, work.columns.for_file(file), work.schema):
                warn_of_new_columns(file.source, new, emit)


def warn_of_new_columns(source: str, new: list[str], emit: Emit) -> None:
    message = f"{source} has columns that the job's first run did not find, left out: {', '.join(new)}"
    emit("columns_left_out", "warning", source=source, columns=new, message=message)
