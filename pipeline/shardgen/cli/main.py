"""The `shardgen` command."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from shardgen.cli.options import flags_for, gather
from shardgen.errors import ExitCode, JobError
from shardgen.settings import DeviceSettings, JobSpec, validate


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shardgen")
def main() -> None:
    """Offline batch captioning and generation over Parquet shards."""


@main.command(params=flags_for(JobSpec))
@click.argument("job_file", metavar="[JOB.toml]", required=False)
def run(job_file: str | None, **flags: Any) -> None:
    """Answer every row of the input. Running it again resumes.

    Each flag is also a job-file key (max_new_tokens) and a variable (SHARDGEN_MAX_NEW_TOKENS).
    Flags beat variables, which beat the file.
    """
    from shardgen.runner.job import refuse_job, run_job

    values = {"log_prefix": flags["log_prefix"] or os.environ.get("SHARDGEN_LOG_PREFIX", "")}
    try:
        values = gather(job_file, os.environ, flags)
        spec = validate(JobSpec, values)
    except JobError as error:
        sys.exit(refuse_job(error, str(values.get("log_prefix", ""))))
    sys.exit(run_job(spec, isolate=True))


@main.command(params=flags_for(DeviceSettings))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(device: str | None, as_json: bool) -> None:
    """Is this machine ready for the fast kernels? Exits 3 if not."""
    try:
        settings = validate(DeviceSettings, {"device": device or os.environ.get("SHARDGEN_DEVICE") or "auto"})
    except JobError as error:
        raise click.UsageError(str(error)) from None
    from shardgen.kernels import gate

    with redirect_stdout(sys.stderr):
        findings, versions = gate.inspect_machine(settings.device), gate.versions()
    ready = all(finding.ok for finding in findings)
    if as_json:
        click.echo(json.dumps({"ready": ready, "checks": list(map(asdict, findings)), "versions": versions}))
    else:
        for finding in findings:
            click.echo(f"{'ok' if finding.ok else 'MISSING':8}{finding}")
        click.echo("Versions: " + ", ".join(f"{name} {version}" for name, version in versions.items() if version))
        click.echo("Ready." if ready else "Not ready. Jobs still run here, without --require-fast-kernels.")
    sys.exit(ExitCode.DONE if ready else ExitCode.UNFIT_MACHINE)


@main.command()
@click.argument("output")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--all-shards", is_flag=True, help="List every shard, not just the first that are not done.")
def status(output: str, as_json: bool, all_shards: bool) -> None:
    """Progress, verdicts, and an audit that each input row has exactly one result. Exits 4 if not."""
    from shardgen.cli.status_text import status_text
    from shardgen.runner.status import read_status

    try:
        found = read_status(output)
    except (JobError, OSError) as error:
        click.echo(f"shardgen: {error}", err=True)
        sys.exit(error.exit_code if isinstance(error, JobError) else ExitCode.FAULT)
    click.echo(json.dumps(asdict(found)) if as_json else status_text(found, all_shards))
    sys.exit(ExitCode.DONE if found.audit.ok else ExitCode.ROWS_FAILED)
