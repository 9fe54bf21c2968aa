"""Telling of a run's work before it begins, and of whatever in it the user may not expect."""

import hashlib
import re

from shardgen.errors import without_secrets
from shardgen.records import Emit
from shardgen.runner.context import Run
from shardgen.runner.work import Work
from shardgen.storage.columns import MEDIA_FIELDS
from shardgen.storage.fingerprint import PRIVATE_SETTINGS
from shardgen.storage.inputs import InputFile
from shardgen.storage.schema import columns_left_out

LIKE_MEDIA = re.compile(r"(image|img|photo|picture|video|clip)s?(_?(path|url|file|bytes|name)s?)?|file_name", re.I)


def announce(work: Work, run: Run) -> None:
    spec, settings = run.spec, run.spec.model_dump(mode="json")
    for name in PRIVATE_SETTINGS:
        if settings[name]:
            settings[name] = f"sha256:{hashlib.sha256(str(settings[name]).encode()).hexdigest()[:16]}"
    settings |= {
        "input": list(map(without_secrets, spec.input)),
        "output": without_secrets(spec.output),
        "ray": spec.ray and without_secrets(spec.ray),
    }
    run.emit("job_start", settings=settings, shards=len(work.counts), rows=work.rows)
    warn_of_surprises(work, run.emit)


def announce_skipped(work: Work, emit: Emit) -> None:
    for state in work.skipped:
        where = {"shard": state.shard.number, "source": state.shard.source, "first_row": state.shard.start}
        emit("shard_skipped", "info", **where, rows=state.published_rows)


def warn_of_surprises(work: Work, emit: Emit) -> None:
    survey, sources = work.found.survey, set(work.found.sources)
    published = (state.shard.source for state in survey.states.values() if state.published)
    if gone := [source for source in published if source not in sources]:
        message = f"{len(gone)} result files, such as that of {gone[0]}, have no input in this run and are kept"
        emit("results_without_input", "warning", files=len(gone), message=message)
    for event, files, remark in (
        ("damaged_files", survey.damaged, "are damaged, and their rows are done again"),
        ("foreign_files", survey.foreign, "are not this job's results, but readers of the folder will see them"),
    ):
        if files:
            message = f"{len(files)} files in the output, such as {files[0].entry.name}, {remark}"
            emit(event, "warning", files=len(files), message=message)
    for why, passed in work.found.passed_over.items():
        message = f"{len(passed)} files, such as {passed[0].place}, are not read: they {why}"
        emit("files_passed_over", "warning", files=len(passed), message=message)
    for file in work.files:
        for remark in file.layout.remarks:
            emit("input_remark", "warning", source=file.source, message=f"{file.source} {remark}")
        if file.rows:
            _warn_of_columns(file, work, emit)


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
