"""`shardgen export`: which format goes where."""

import io
import sys
import tempfile
from collections.abc import Iterator, Sequence

from shardgen.errors import BadJobError, JobError, counted
from shardgen.outputs.folder import OutputFolder
from shardgen.records import STATUSES
from shardgen.stores.location import Stores
from shardgen.tools.export import PublishedResults, write_csv, write_jsonl
from shardgen.tools.sidecars import UNCHANGED, WRITTEN, write_sidecars

WRITERS = {"jsonl": write_jsonl, "csv": write_csv}


def export_results(
    output: str, form: str | None, to: str | None, statuses: Sequence[str], overwrite: bool
) -> Iterator[str]:
    """Yields what to tell the user."""
    stores = Stores()
    target = stores.at(to) if to and to != "-" else None
    form = form or (target.name.rpartition(".")[2].lower() if target else "jsonl")
    if target and (form not in WRITERS or target.name.lower().endswith((".gz", ".zst", ".bz2"))):
        raise BadJobError("-o takes a plain .jsonl or .csv file, or any name with --format jsonl or csv")
    published = PublishedResults(OutputFolder(stores.at(output)))
    if published.rows_missing:
        yield f"The job is not finished, so this leaves out {counted(published.rows_missing, 'row')}."

    if form == "txt":
        outcomes = write_sidecars(published, statuses or ["ok"], overwrite)
        yield f"{counted(outcomes.counts[WRITTEN], '.txt file')} written."
        for outcome, count in outcomes.counts.items():
            if outcome != WRITTEN:
                yield f"{count:,} {outcome}" + (
                    "." if outcome == UNCHANGED else f". One is {outcomes.examples[outcome]}"
                )
        if others := published.rows - outcomes.counts.total():
            yield f"{counted(others, 'row')} left out because of status; --status chooses which to take."
        return

    batches = published.batches(statuses or STATUSES)
    if target is None:
        stream = io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="")
        try:
            WRITERS[form](published.schema, batches, stream)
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
            rows = WRITERS[form](published.schema, batches, stream)
            target.put(stream.detach(), target.parent, replace=overwrite)
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
    yield f"{counted(rows, 'row')} written to {target}"
