"""Runs the real command over a simulated H200, and reports how busy it keeps the device.

Device time is the roofline's, from counted bytes and operations, so rows a second are a ceiling: real kernels are
slower. Host time is real, on this machine. Preparing a picture takes its measured time, scaled to 16 cores.
Other flags go to `shardgen run`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
from random_models import save_without_weights
from timed_run import timed_run
from workloads import WORKLOADS, flags_of, write_shard

TITLES = {
    "busy": "device busy",
    "decode_host_ms": "host ms, decode",
    "mixed_host_ms": "host ms, mixed",
    "rows_in_flight": "rows in flight",
    "most_tokens": "largest step",
    "rows_a_second": "rows/s at most",
}


def summarise(steps: list[dict[str, Any]]) -> dict[str, float]:
    """The steady state lasts from the first finished row to the last prefill."""
    first = next(index for index, step in enumerate(steps) if step["finished"])
    last = max(index for index, step in enumerate(steps) if step.get("is_mixed"))
    if last <= first:
        raise click.ClickException("no row started after one had ended, so there is no steady state; use more --rows")
    steady, host_ms = steps[first : last + 1], {False: [], True: []}
    for step, after in pairwise(steps[first : last + 2]):
        seconds = after["started"] - step["started"] - (after["waited_s"] - step["waited_s"])
        host_ms[bool(step.get("is_mixed"))].append(1000 * seconds)
    return {
        "busy": (steady[-1]["busy_s"] - steady[0]["busy_s"]) / (steady[-1]["free_at"] - steady[0]["free_at"]),
        "decode_host_ms": statistics.mean(host_ms[False] or [float("nan")]),
        "mixed_host_ms": statistics.mean(host_ms[True]),
        "rows_in_flight": statistics.mean(step["rows"] for step in steady),
        "most_tokens": max(step.get("tokens", 0) for step in steps),
    }


def simulate(name: str, folder: Path, rows: int, flags: tuple[str, ...], tiny: bool) -> tuple[float, list[Any]]:
    """Rows a second, and a record of each step. `folder` keeps the counted costs for the next workload."""
    workload = WORKLOADS[name]
    model, costs = folder / workload.model, folder / f"{workload.model}.costs"
    if not costs.exists():
        save_without_weights(workload.model, model, tiny)
        subprocess.run([sys.executable, "-Wignore", Path(__file__).with_name("roofline.py"), model, costs], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        shard, record = Path(scratch, "input.parquet"), Path(scratch, "steps.json")
        settings = write_shard(workload, rows, model, shard, tiny)
        own = [*flags_of(settings), f"--input={shard}", f"--output={scratch}/output", "--device=cpu"]
        end = timed_run([*own, *flags], ("simulated_device", str(costs), str(record))).end
        return end["rows_generated"] / end["generation_s"], json.loads(record.read_text())


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--only", type=click.Choice(list(WORKLOADS)), multiple=True, help="A workload. Default: all.")
@click.option("--rows", type=click.IntRange(1), help="Default: enough for a steady state.")
@click.option("--tiny", is_flag=True, help="Shrink the models and the rows, to try this script.")
def main(flags: tuple[str, ...], only: tuple[str, ...], rows: int | None, tiny: bool) -> None:
    click.echo(f"{'simulated H200':20}" + "".join(f"{title:>17}" for title in TITLES.values()))
    with tempfile.TemporaryDirectory() as folder:
        for name in only or WORKLOADS:
            speed, steps = simulate(name, Path(folder), rows or WORKLOADS[name].rows, flags, tiny)
            figures = summarise(steps) | {"rows_a_second": speed}
            cells = (f"{figures[key]:.1%}" if key == "busy" else f"{figures[key]:.1f}" for key in TITLES)
            click.echo(f"{name:20}" + "".join(f"{cell:>17}" for cell in cells))


if __name__ == "__main__":
    main()
