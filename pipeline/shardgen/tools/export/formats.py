"""The table of export formats, and what they have in common."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from shardgen.errors import BadJobError
from shardgen.outputs.folder import OutputFolder
from shardgen.tools.export.base import ExportOptions
from shardgen.tools.export.clips import export_clips
from shardgen.tools.export.dataset import export_dataset
from shardgen.tools.export.openai import export_openai
from shardgen.tools.export.parts import require_parts
from shardgen.tools.export.sidecars import export_sidecars
from shardgen.tools.export.tables import export_csv, export_jsonl
from shardgen.tools.export.tars import export_tars
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import STATUSES
from shardgen.types.fields import flag

TEXT_OPTIONS = ("extension", "text_template", "remove")


class ExportFormat(NamedTuple):
    export: Callable[[PublishedResults, ExportOptions], Iterator[str]]  # yields what to tell the user
    statuses: Sequence[str]  # that it takes without --status
    options: Collection[str]  # that it takes beside --status and --overwrite


EXPORT_FORMATS = {
    "jsonl": ExportFormat(export_jsonl, STATUSES, ["to", "each_part"]),
    "csv": ExportFormat(export_csv, STATUSES, ["to", "each_part"]),
    "openai": ExportFormat(export_openai, STATUSES, ["to"]),
    "txt": ExportFormat(export_sidecars, ["ok"], [*TEXT_OPTIONS, "keep_lines", "each_part"]),
    "clips": ExportFormat(export_clips, ["ok"], [*TEXT_OPTIONS, "keep_lines", "each_part", "to"]),
    "webdataset": ExportFormat(export_tars, ["ok"], [*TEXT_OPTIONS, "to"]),
    "parquet": ExportFormat(export_dataset, ["ok"], ["to", "public"]),
}


def export_results(output: OutputFolder, name: str | None, options: ExportOptions, partial: bool) -> Iterator[str]:
    """Yields what to tell the user."""
    if options.hub and name != "parquet":
        raise BadJobError("only a dataset can go to the hub: give --format parquet -o hf:OWNER/NAME")
    if not name:
        name = options.to.name.rpartition(".")[2].lower() if options.to else "jsonl"
        if name not in ("jsonl", "csv"):
            raise BadJobError("-o takes a plain .jsonl or .csv file, or any name with --format jsonl or csv")
    if name not in EXPORT_FORMATS:
        raise BadJobError(f"--format must be one of {', '.join(EXPORT_FORMATS)}, not {name!r}")
    for option, value in options._asdict().items():
        takers = [other for other, form in EXPORT_FORMATS.items() if option in form.options]
        if value and takers and name not in takers:
            raise BadJobError(f"--format {name} takes no {flag(option)}, which is for {', '.join(takers)}")
    published, form = PublishedResults(output), EXPORT_FORMATS[name]
    if options.each_part:
        require_parts(published.schema)
    if published.rows_missing:
        missing = published.missing
        if not partial:
            raise BadJobError(
                f"the job has no result yet for {missing}; finish it, or add --partial to go without them"
            )
        yield f"The job is not finished, so this leaves out {missing}."
    yield from form.export(published, options._replace(statuses=options.statuses or form.statuses))
