"""The `shardgen` command."""

import io
import json
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from shardgen.cli.options import Command, GroupedCommand, flags_for, gather
from shardgen.errors import (
    BadJobError,
    ExitCode,
    JobError,
    StoppedError,
    escape_unencodable,
    printable,
    without_secrets,
)
from shardgen.settings import JobSpec, SingleSettings
from shardgen.types.answer import STATUSES
from shardgen.types.fields import flag, validate
from shardgen.types.params import CHECKS
from shardgen.types.request import Request

ONLY_FOR_MANY = ["prompt", "batch_size", "max_padding_ratio", "pad_batch_power2", "fixed_batch_size"]
ONLY_FOR_MANY += SingleSettings.in_group(CHECKS)  # what has been streamed cannot be taken back
FOR_CHECK = ("model", "revision", "trust_remote_code", "device", "dtype", "quantize", "batch_size", "max_padded_tokens")
RUN_EXAMPLE = """\b
Example:
  shardgen run --input photos/ --output captions/ \\
    --model HuggingFaceTB/SmolVLM2-256M-Video-Instruct \\
    --prompt "Describe this image in one sentence."
"""


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shardgen")
def main() -> None:
    """Offline batch captioning and generation over Parquet, JSONL, CSV, WebDataset and media folders."""
    escape_unencodable(sys.stdout)


main.command_class = Command


@main.command(cls=GroupedCommand, params=flags_for(JobSpec), epilog=RUN_EXAMPLE)
@click.argument("job_file", metavar="[JOB.toml]", required=False)
def run(job_file: str | None, **flags: Any) -> None:
    """Answer every row of the input, or resume doing so.

    Each flag is also a job-file key (max_new_tokens) and a variable (SHARDGEN_MAX_NEW_TOKENS).
    Flags beat variables, which beat the file.
    """
    from shardgen.executors.launch import refuse_job, run_job

    # What a refusal needs, in case the job file cannot be read.
    values = {
        name: flags[name] or os.environ.get(f"SHARDGEN_{name.upper()}") for name in ("log_prefix", "termination_log")
    }
    values["worker_index"] = flags["worker_index"] or os.environ.get("JOB_COMPLETION_INDEX")
    try:
        values = gather(job_file, os.environ, flags)
        spec = validate(JobSpec, values)
    except JobError as error:
        sys.exit(refuse_job(error, values))
    sys.exit(run_job(spec, isolate=True))


@main.command(cls=GroupedCommand, params=flags_for(JobSpec))
@click.argument("job_file", metavar="[JOB.toml]", required=False)
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Rows to read. Default: 1024, or 64 with parts.")
@click.option("--all", "read_all", is_flag=True, help="Read every row.")
@click.option("--gpu", default="H200", metavar="NAME", help="Such as H100, or its memory in GiB. Default: H200.")
@click.option("--earlier", metavar="OUTPUT", help="A trial's output. One from a GPU replaces the estimate of the cost.")
@click.option("--rows", type=click.IntRange(1, 10**15), metavar="N", help="Give the cost of so many rows like these.")
@click.option("--gpus", type=click.IntRange(1, 10**6), metavar="N", help="Give the hours on so many GPUs. Default: 1.")
@click.option("--gpu-price", type=click.FloatRange(0, 10**6), metavar="DOLLARS", help="Of one GPU for one hour.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(
    job_file: str | None, sample: int | None, read_all: bool, gpu: str, earlier: str | None, as_json: bool, **flags: Any
) -> None:
    """Check a job's rows, memory and cost before you run it.

    It takes the settings of `run`, loads no weights, and writes nothing. With --output, it plans what is left.
    """
    from shardgen.cli.plan_text import plan_lines
    from shardgen.tools.plan.cost import Scale
    from shardgen.tools.plan.plan import make_plan

    scale = Scale(*map(flags.pop, ("rows", "gpus", "gpu_price")))
    if sample and read_all:
        raise click.UsageError("give --sample or --all, not both")
    with _reporting_errors(), redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as nowhere:
        spec = validate(JobSpec, {"output": nowhere} | gather(job_file, os.environ, flags))
        made = make_plan(spec, None if read_all else sample or 0, gpu, earlier, None if scale == Scale() else scale)
    _say([json.dumps(asdict(made))] if as_json else plan_lines(made))


@main.command(cls=GroupedCommand, params=flags_for(SingleSettings, without=ONLY_FOR_MANY))
@click.argument("text", metavar="PROMPT")
@click.option("--image", "images", metavar="FILE", multiple=True, help="A picture to go with the prompt. Repeatable.")
@click.option("--video", metavar="FILE", help="A clip to go with the prompt.")
@click.option("--audio", metavar="FILE", help="A sound to go with the prompt, which may then be empty.")
@click.option("--document", metavar="FILE", help="A PDF or a TIFF. The prompt is asked about each page.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with counts and times.")
def generate(text: str, images: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Answer one prompt, to try it. The text is streamed, and any thinking goes to standard error."""
    from shardgen.cli.generate import generate_one

    media = {name: flags.pop(name) for name in ("video", "audio", "document")}
    with _reporting_errors():
        values = {name: value for name, value in gather(None, os.environ, flags).items() if name in flags}
        generate_one(Request(text, images=images or None, **media), values, as_json)


@main.command()
@click.argument("model", required=False, default="")
@click.option("--host", default="127.0.0.1", help="0.0.0.0 takes requests from other machines. Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="Default: 8080.")
def serve(model: str, host: str, port: int) -> None:
    """Answer single requests over HTTP. It is made for a container of Hugging Face Inference Endpoints."""
    from shardgen.cli.serve import serve_forever

    with _reporting_errors():
        serve_forever(model, host, port)


@main.command(params=flags_for(SingleSettings, without=SingleSettings.model_fields.keys() - set(FOR_CHECK)))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(as_json: bool, **flags: Any) -> None:
    """Test the fast GPU kernels on this machine. Exits 3 if they are not ready.

    With --model it also times that model's candidate kernels, on a CPU too, and keeps the choice for later jobs.
    """
    from shardgen.cli.check import check_lines, make_check

    with _reporting_errors(), redirect_stdout(sys.stderr):
        wanted = FOR_CHECK if flags["model"] else ["device"]
        if idle := [name for name in flags if flags[name] is not None and name not in wanted]:
            raise click.UsageError(f"{flag(idle[0])} needs --model")
        report = make_check({name: value for name, value in gather(None, os.environ, flags).items() if name in wanted})
    _say([json.dumps(report)] if as_json else check_lines(report))
    sys.exit(ExitCode.DONE if report["ready"] else ExitCode.UNFIT_MACHINE)


@main.command()
@click.argument("output")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--all-shards", is_flag=True, help="List every shard, not just the first that are not done.")
def status(output: str, as_json: bool, all_shards: bool) -> None:
    """Show a job's progress, and audit its results. Exits 4 unless each input row has exactly one result."""
    from shardgen.cli.status_text import status_lines
    from shardgen.tools.status import read_status

    with _reporting_errors():
        found = read_status(output)
    _say([json.dumps(asdict(found))] if as_json else status_lines(found, all_shards))
    sys.exit(ExitCode.DONE if found.audit.ok else ExitCode.ROWS_FAILED)


@main.command()
@click.argument("output")
@click.option(
    "--format",
    "form",
    metavar="NAME",
    help="jsonl, csv, openai, txt, clips, webdataset or parquet. Default: by the file's name, else jsonl.",
)
@click.option(
    "-o", "--to", metavar="PATH", help="A file, a folder, or for Parquet also hf:OWNER/NAME. Default: standard output."
)
@click.option(
    "--status",
    "statuses",
    type=click.Choice(STATUSES),
    multiple=True,
    help="Take only such rows. Repeatable. Default: all, but for txt, clips, webdataset and parquet only ok.",
)
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
@click.option("--extension", metavar="EXT", help="Of the sidecar or the tar's member. Default: txt.")
@click.option(
    "--text-template", metavar="TEXT", help="What to write there, from result columns. Default: {generated_text}."
)
@click.option("--remove", metavar="REGEX", multiple=True, help="Cut this from the answers first. Repeatable.")
@click.option("--keep-lines", is_flag=True, help="Keep a sidecar's line breaks. Most trainers read only one line.")
@click.option("--each-part", is_flag=True, help="Write a line or a file for each page or stretch.")
@click.option("--public", is_flag=True, help="Make a dataset on the hub public. Default: private.")
@click.option("--partial", is_flag=True, help="Export a job that is not finished.")
def export(output: str, form: str | None, to: str | None, partial: bool, **flags: Any) -> None:
    """Write the results as JSONL, CSV, sidecars, clips or a dataset.

    With openai, the lines are OpenAI's batch output. With txt, a text file goes beside each media file. With clips,
    a folder gets each stretch as a clip with its text. With webdataset, the input's tars are written again, with each
    answer as a member. With parquet, a folder gets the input's rows with their media and answers. Exits 4 if a part of
    that could not be done.
    """
    from shardgen.outputs.folder import OutputFolder
    from shardgen.stores.location import Stores
    from shardgen.tools.export.base import ExportOptions
    from shardgen.tools.export.formats import export_results

    with _reporting_errors(), _stopping_cleanly():
        stores = Stores(emit=_say_retry)
        hub = to if to and re.match("hf:(?!//buckets/)", to) else None
        options = ExportOptions(stores.at(to) if to and to != "-" and not hub else None, hub=hub, **flags)
        _say(export_results(OutputFolder(stores.at(output)), form, options, partial), err=True)


@main.command()
@click.argument("output", nargs=-1, required=True)
@click.option("-o", "--to", metavar="FILE.html", default="report.html", help="Default: report.html.")
def report(output: tuple[str, ...], to: str) -> None:
    """Write an HTML report, with answers beside their pictures.

    It also has totals and the settings. Several jobs on the same rows are shown side by side.
    """
    from shardgen.outputs.folder import OutputFolder
    from shardgen.stores.location import Stores
    from shardgen.tools.report.page import make_report

    with _reporting_errors():
        target, *sources = map(Stores().at, (to, *output))
        if not target.name.lower().endswith((".html", ".htm")):
            raise BadJobError("-o must name an .html file")
        if target.parent.resolved() in [source.resolved() for source in sources] and not target.name.startswith("_"):
            raise BadJobError(
                f"readers of the output folder would take {target.name} for a result; call it _{target.name}"
            )
        target.put(io.BytesIO(make_report(list(map(OutputFolder, sources)))), None)
    _say([f"Wrote {target}"], err=True)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # click ends quietly, as after `| head`
        raise
    except (JobError, OSError) as error:
        _say([f"shardgen: {without_secrets(str(error))}"], err=True)
        sys.exit(error.exit_code if isinstance(error, JobError) else ExitCode.FAULT)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """SIGTERM then unwinds as Ctrl-C does, so that no temporary file is left."""

    def stop(*_: object) -> None:
        raise StoppedError("the export was stopped; the same command does the rest")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _say_retry(event: str, level: str = "info", **fields: Any) -> None:
    _say([f"{fields['error']}; trying again in {fields['pause_s']:g} s"], err=True)


def _say(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)
