"""`shardgen export`: which format goes where."""

import io
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from shardgen.answers import names_in
from shardgen.errors import BadJobError, JobError, RowsFailedError, StoppedError, counted
from shardgen.outputs.folder import OutputFolder
from shardgen.records import STATUSES
from shardgen.stores.location import Stores
from shardgen.tools.export import UNCHANGED, WRITTEN, Outcomes, PublishedResults, write_csv, write_jsonl, write_lines
from shardgen.tools.export_openai import batch_output
from shardgen.tools.export_tars import TarExport
from shardgen.tools.export_text import ExportText
from shardgen.tools.sidecars import SidecarExport

TABLE_WRITERS = {"jsonl": write_jsonl, "csv": write_csv}
FILE_FORMS = (*TABLE_WRITERS, "openai")


def export_results(
    output: str,
    form: str | None,
    to: str | None,
    statuses: Sequence[str],
    overwrite: bool,
    text_options: tuple[str | None, str | None, Sequence[str]] = (None, None, ()),
    partial: bool = False,
    keep_lines: bool = False,
) -> Iterator[str]:
    """Yields what to tell the user. `text_options` are the extension, the template and the patterns to remove."""
    stores = Stores()
    target = stores.at(to) if to and to != "-" else None
    if form == "webdataset" and not target:
        raise BadJobError("--format webdataset needs -o FOLDER, for the new tars")
    if form != "webdataset":
        form = form or (target.name.rpartition(".")[2].lower() if target else "jsonl")
        if target and (form not in FILE_FORMS or target.name.lower().endswith((".gz", ".zst", ".bz2"))):
            raise BadJobError("-o takes a plain .jsonl or .csv file, or any name with --format jsonl or csv")
    if form in FILE_FORMS and any(text_options):
        raise BadJobError("--extension, --text-template and --remove are for --format txt and webdataset")
    if keep_lines and form != "txt":
        raise BadJobError("--keep-lines is for --format txt; the other formats always keep line breaks")
    published = PublishedResults(OutputFolder(stores.at(output)))
    if published.rows_missing:
        about = "about " * any(not file.is_counted for file in published.manifest.files.values())
        missing = f"{about}{counted(published.rows_missing, 'row')}"
        if not partial:
            raise BadJobError(
                f"the job has no result yet for {missing}; finish it, or add --partial to go without them"
            )
        yield f"The job is not finished, so this leaves out {missing}."

    if form == "txt":
        text = ExportText(published.schema, *text_options)
        outcomes = SidecarExport(published, text, statuses or ["ok"], keep_lines).run(overwrite)
        yield from _told(outcomes, f".{text.extension} file")
        return _require_done(outcomes)
    if form == "webdataset" and target:
        export = TarExport(
            published, target, ExportText(published.schema, *text_options), statuses or ["ok"], overwrite
        )
        export.run()
        yield from _told(export.outcomes, "tar")
        if export.failures:
            raise BadJobError(f"{counted(len(export.failures), 'tar')} could not be written: {min(export.failures)}")
        return _require_done(export.outcomes)

    def write(stream: TextIO) -> int:
        if form == "openai":
            return write_lines(batch_output(published, statuses or STATUSES), stream)
        return TABLE_WRITERS[form](published.schema, published.batches(statuses or STATUSES), stream)

    if form == "openai" and len(names := names_in(published.schema.names)) > 1:
        raise BadJobError(f"a line of this format has one answer, and the job has {', '.join(names)}; use jsonl")
    if target is None:
        stream = io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="")
        try:
            write(stream)
        finally:
            stream.detach()
        return
    if target.resolved().below(published.output.location.resolved()):
        raise BadJobError(f"{target} lies in the output folder, whose readers would take it for a result")
    if target.stat() and not overwrite:
        raise BadJobError(f"{target} exists; add --overwrite to replace it")
    try:
        with tempfile.TemporaryFile() as file:
            # Without the mark, Excel reads a CSV file in the machine's own code page.
            stream = io.TextIOWrapper(file, "utf-8-sig" if form == "csv" else "utf-8", newline="")
            rows = write(stream)
            target.put(stream.detach(), None, replace=overwrite)
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
    yield f"{counted(rows, 'row')} written to {target}"


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """SIGTERM then unwinds as Ctrl-C does, so that no temporary file is left."""

    def stop(*_: object) -> None:
        raise StoppedError("the export was stopped; the same command does the rest")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _require_done(outcomes: Outcomes) -> None:
    if undone := outcomes.undone:
        raise RowsFailedError(f"the export is not complete: {outcomes.counts[undone[0]]:,} {undone[0]}")


def _told(outcomes: Outcomes, noun: str) -> Iterator[str]:
    yield f"{counted(outcomes.counts[WRITTEN], noun)} written."
    for outcome, count in outcomes.counts.items():
        if outcome != WRITTEN:
            yield f"{count:,} {outcome}" + ("." if outcome == UNCHANGED else f". One is {outcomes.examples[outcome]}")
