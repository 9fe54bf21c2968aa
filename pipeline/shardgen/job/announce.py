"""The events at the start of a run: its work, and warnings about its inputs and output."""

import hashlib
import re

from shardgen.errors import counted, without_secrets
from shardgen.inputs.columns import MEDIA_FIELDS
from shardgen.inputs.files import InputFile
from shardgen.job.context import RunContext
from shardgen.job.tasks import Work
from shardgen.outputs.fingerprint import PRIVATE_SETTINGS
from shardgen.outputs.schema import columns_left_out
from shardgen.records import Emit

LIKE_MEDIA = re.compile(r"(image|img|photo|picture|video|clip)s?(_?(path|url|file|bytes|name)s?)?|file_name", re.I)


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
        run.emit("job_start", settings=settings, shards=len(work.counts), rows=work.rows)
    emit_warnings(work, run.emit)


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
            message = f"{_and_others(files[0].entry.name, len(files))} in the output is {remark}"
            emit(event, "warning", files=len(files), message=message)
    for why, passed in work.resumed.passed_over.items():
        message = f"{_and_others(passed[0].location, len(passed))} is not read: it {why}"
        emit("files_passed_over", "warning", files=len(passed), message=message)
    for file in work.files:
        for remark in file.layout.remarks:
            emit("input_remark", "warning", source=file.source, message=f"{file.source} {remark}")
        if file.rows:
            _warn_of_columns(file, work, emit)


def _and_others(first: object, count: int) -> str:
    return str(first) if count == 1 else f"{first} (like {counted(count - 1, 'other file')})"


def _warn_of_columns(file: InputFile, work: Work, emit: Emit) -> None:
    columns, source, names = work.columns, file.source, file.schema.names
    if new := columns_left_out(file, columns, work.schema):
        message = f"{source} has columns that the job's first run did not, left out: {', '.join(new)}"
        emit("columns_left_out", "warning", source=source, columns=new, message=message)
    if absent := [name for name in columns.named if name not in names]:
        message = f"{source} has no column {', '.join(absent)}, so its rows go without"
        emit("columns_missing", "warning", source=source, columns=absent, message=message)
    if columns.present(file.schema, "messages", *MEDIA_FIELDS):
        return
    if likely := list(filter(LIKE_MEDIA.fullmatch, names)):
        message = f"{source} is read as text alone; if {likely[0]} holds media, give --image-column or --video-column"
        emit("media_column_unused", "warning", source=source, columns=likely, message=message)
    if not (columns.template and columns.template.columns) and not columns.present(file.schema, "prompt"):
        message = (
            f"every row of {source} gets the same prompt and no media; it has the columns "
            f"{', '.join(names)}. Is --image-column or --video-column missing?"
        )
        emit("same_prompt_for_all", "warning", source=source, message=message)
