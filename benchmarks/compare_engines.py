"""Times both engines on one shard, each in a process of its own, and says how far their answers agree.

Settings come from the shard's `workload` metadata, if it has any. Other flags go to `shardgen run`.
"""

import json
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
import pyarrow.parquet as pq
from timed_run import timed_run

ENGINES = ("continuous", "padded")


@dataclass(frozen=True)
class Run:
    seconds: float
    tokens: int
    peak_bytes: int
    answers: list[list[int] | None]


def workload_flags(shard: Path) -> list[str]:
    settings = json.loads((pq.read_schema(shard).metadata or {}).get(b"workload", "{}"))
    options = settings.pop("processor_options", {})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return flags + [f"--processor-option={name}={json.dumps(value)}" for name, value in options.items()]


def measure(shard: Path, engine: str, flags: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as output:
        run = timed_run([*flags, "--input", str(shard), "--output", output, "--engine", engine, "--token-ids"])
        answers = pq.read_table(output)["token_ids"].to_pylist()
        return Run(run.end["generation_s"], run.end["completion_tokens"], run.peak_bytes, answers)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("shard", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--runs", type=click.IntRange(1), default=1, help="Alternating runs of each; the median counts.")
def main(shard: Path, flags: tuple[str, ...], runs: int) -> None:
    results: dict[str, list[Run]] = {engine: [] for engine in ENGINES}
    for engine in ENGINES * runs:
        click.echo(f"running {engine}", err=True)
        results[engine].append(measure(shard, engine, [*workload_flags(shard), *flags]))

    seconds = {engine: statistics.median(run.seconds for run in own) for engine, own in results.items()}
    click.echo(f"{'engine':12}{'seconds':>9}{'rows/s':>9}{'tokens/s':>10}{'peak GB':>9}")
    for engine, own in results.items():
        rows, tokens = len(own[0].answers) / seconds[engine], own[0].tokens / seconds[engine]
        peak = max(run.peak_bytes for run in own) / 1e9
        click.echo(f"{engine:12}{seconds[engine]:9.1f}{rows:9.2f}{tokens:10.1f}{peak:9.2f}")
    pairs = list(zip(*(results[engine][0].answers for engine in ENGINES), strict=True))
    click.echo(f"continuous is {seconds['padded'] / seconds['continuous']:.2f} times as fast")
    click.echo(f"{sum(ours == theirs for ours, theirs in pairs)} of {len(pairs)} rows have the same tokens")


if __name__ == "__main__":
    main()
