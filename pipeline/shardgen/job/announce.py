"""The events at the start of a run: its work, and warnings about its inputs and output."""

import hashlib
from typing import Any

from shardgen.errors import and_others, counted, without_secrets
from shardgen.inputs.discovery import logged_table_message
from shardgen.inputs.files import InputFile
from shardgen.inputs.unused_columns import like_media, like_requests
from shardgen.job.context import RunContext
from shardgen.job.tasks import Work
from shardgen.outputs.fingerprint import PRIVATE_SETTINGS
from shardgen.outputs.schema import PREFIX, columns_left_out
from shardgen.records import MEDIA_FIELDS, Emit


def announce_start(run: RunContext, work: Work) -> None:
    if run.worker.in_pool:  # the pool has announced the job
        return
    spec, settings = run.spec, run.spec.model_dump(mode="json")
    for name in PRIVATE_SETTINGS:
        if settings[name]:
            settings[name] = f"sha256:{hashlib.sha256(str(settings[name]).encode()).hexdigest()[:16]}"
    settings |= {
        "input": list(map(without_secrets, spec.input)),
        "output": without_secrets(spec.output),
        "ray": spec.ray and without_secrets(spec.ray),
    }
    if not run.worker.is_restart:
        run.emit("job_start", settings=settings, shards=len(work.counts), rows=work.rows, **column_uses(work))
    emit_warnings(work, run.emit)


def column_uses(work: Work) -> dict[str, Any]:
    """Which input columns go into the requests, and which only into the results."""
    schemas = {id(file.layout.schema): file.schema for file in work.resumed.files.values()}.values()
    used = list(dict.fromkeys(name for schema in schemas for name in work.columns.used(schema)))
    carried = [name.removeprefix(PREFIX) for name in work.schema.names if name.startswith(PREFIX)] if schemas else []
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
    for count, message in work.resumed.listing.passed_over:
        emit("files_passed_over", "warning", files=count, message=message)
    for folder, kind in work.resumed.listing.logged_tables.items():
        emit("input_remark", "warning", source=str(folder), message=logged_table_message(folder, kind))
    schemas_seen = set[int]()  # files with equal columns share one object
    for file in work.files:
        for remark in file.layout.remarks:
            emit("input_remark", "warning", source=file.source, message=f"{file.source} {remark}")
        if file.rows:
            _warn_of_columns(file, work, emit)
        if file.rows and not file.entry.is_folder and id(file.layout.schema) not in schemas_seen:
            schemas_seen.add(id(file.layout.schema))
            _warn_of_unused_columns(file, work, emit)


def warn_of_uncastable(source: str, columns: list[str], emit: Emit) -> None:
    message = f"{source} has values unfit for the job's types, left null in: {', '.join(columns)}"
    emit("columns_left_out", "warning", source=source, columns=columns, message=message)


def _warn_of_columns(file: InputFile, work: Work, emit: Emit) -> None:
    columns, source, names = work.columns, file.source, file.schema.names
    if new := columns_left_out(file, columns, work.schema):
        message = f"{source} has columns that the job's first run did not, left out: {', '.join(new)}"
        emit("columns_left_out", "warning", source=source, columns=new, message=message)
    if absent := [name for name in columns.named if name not in names]:
        message = f"{source} has no column {', '.join(absent)}, so its rows go without"
        emit("columns_missing", "warning", source=source, columns=absent, message=message)


def _warn_of_unused_columns(file: InputFile, work: Work, emit: Emit) -> None:
    columns, source, names = work.columns, file.source, file.schema.names
    if unused := like_requests(file, columns):
        message = f"{source} has columns that are only carried, and do not reach the model: {', '.join(unused)}"
        emit("columns_unused", "warning", source=source, columns=unused, message=message)
    if columns.present(file.schema, *MEDIA_FIELDS):
        return
    if likely := like_media(file, columns):
        message = (
            f"the model does not see what the column {likely[0]} of {source} holds or points to; "
            f"if that is media, give --image-column {likely[0]} or --video-column {likely[0]}"
        )
        emit("media_column_unused", "warning", source=source, columns=likely, message=message)
    if not (columns.template and columns.template.columns) and not columns.present(file.schema, "prompt", "messages"):
        message = (
            f"every row of {source} gets the same prompt and no media; it has the columns "
            f"{', '.join(names)}. Is --image-column or --video-column missing?"
        )
        emit("same_prompt_for_all", "warning", source=source, message=message)
