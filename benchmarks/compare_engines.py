"""Times our engines, and vLLM if it is there, on one shard: each in a process of its own, by turns.

Settings come from the shard's `workload` metadata, if it has any. Other flags go to `shardgen run`.
"""

import json
import shlex
import shutil
import statistics
import sys
import tempfile
import timeit
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import pyarrow.parquet as pq
from timed_run import timed_command, timed_run
from workloads import flags_of


@dataclass(frozen=True)
class Run:
    seconds: float
    start_up_s: float
    first_saved_s: float | None
    tokens: int
    peak_bytes: int
    answers: list[list[int] | None] | None


def workload_of(shard: Path) -> dict:
    return json.loads((pq.read_schema(shard).metadata or {}).get(b"workload", "{}"))


def measure(shard: Path, engine: str, flags: tuple[str, ...], keep: Path | None) -> tuple[Run, dict]:
    """Also gives its `job_end`."""
    with tempfile.TemporaryDirectory() as output:
        places = [f"--input={shard}", f"--output={output}", f"--engine={engine}", "--token-ids"]
        given = {flag.partition("=")[0] for flag in flags} - {"--processor-option"}
        stored = [flag for flag in flags_of(workload_of(shard)) if flag.partition("=")[0] not in given]
        run = timed_run([*stored, *flags, *places])
        answers = pq.read_table(output)["token_ids"].to_pylist()
        if keep:
            shutil.copytree(output, keep / engine, dirs_exist_ok=True)
    end, loaded, saved = run.end, run.first("model_loaded")["seen_s"], run.first("checkpoint", "shard_end")["seen_s"]
    return Run(end["generation_s"], loaded, saved, end["completion_tokens"], run.peak_bytes, answers), end


def measure_vllm(shard: Path, command: str) -> Run:
    end, _, peak, _ = timed_command([*shlex.split(command), str(shard)], quiet=True)
    return Run(end["seconds"], end["start_up_seconds"], None, end["completion_tokens"], peak, end.get("answers"))


def measure_ceiling(size: int = 2048) -> float:
    """Operations a second of a large product, torch's or ours: on some processors torch's is far from the limit."""
    import torch

    from shardgen.kernels.cpu.native import native_kernels

    matrix = torch.randn(size, size)
    products = [matrix.matmul, *([native.packed(matrix, None)] if (native := native_kernels(matrix.dtype)) else [])]
    seconds = min(min(timeit.repeat(partial(product, matrix), number=1, repeat=20)) for product in products)
    return 2 * size**3 / seconds


def seconds_at_the_ceiling(shard: Path, end: dict) -> tuple[float, float]:
    """The least time for the matrix products that are left after all reuse, and the measured operations a second."""
    import torch
    import transformers

    from shardgen.models.loading import ModelName, load_meta_model

    transformers.utils.logging.set_verbosity_error()
    model = load_meta_model(ModelName(workload_of(shard)["model"]), torch.float32).model

    def size(module: torch.nn.Module) -> int:
        return sum(part.weight.numel() for part in module.modules() if isinstance(part, torch.nn.Linear))

    tokens = end["prompt_tokens"] - end["reused_prompt_tokens"] + end["completion_tokens"]
    products = tokens * size(model.get_decoder()) + end["completion_tokens"] * size(model.lm_head)
    if "image" in pq.read_schema(shard).names:  # of one tile each
        vision = model.config.vision_config
        patches = (end["rows_generated"] - end["reused_images"]) * (vision.image_size // vision.patch_size) ** 2
        products += patches * size(model.get_encoder("image"))
    ceiling = measure_ceiling()
    return 2 * products / ceiling, ceiling


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("shard", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option("--runs", type=click.IntRange(1), default=1, help="Runs of each; the median counts.")
@click.option("--padded/--no-padded", default=True, help="Whether to run the slow engine too.")
@click.option(
    "--vllm", metavar="COMMAND", help="Such as 'ENV/bin/python benchmarks/vllm_run.py'; it is given the shard."
)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for each engine's last output.")
def main(shard: Path, flags: tuple[str, ...], runs: int, padded: bool, vllm: str | None, keep: Path | None) -> None:
    if not vllm and find_spec("vllm"):
        vllm = shlex.join([sys.executable, str(Path(__file__).with_name("vllm_run.py"))])
    results: dict[str, list[Run]] = {name: [] for name in ["continuous", *["padded"] * padded, *["vllm"] * bool(vllm)]}
    ends = []
    for engine in [*results] * runs:
        run, end = (measure_vllm(shard, vllm or ""), None) if engine == "vllm" else measure(shard, engine, flags, keep)
        results[engine].append(run)
        ends.append(end)
        click.echo(f"{engine} {asdict(run) | {'answers': ...}}", err=True)

    def median(engine: str, name: str) -> float:
        return statistics.median(getattr(run, name) or 0 for run in results[engine])

    least, ceiling = seconds_at_the_ceiling(shard, ends[0]) if workload_of(shard) and not flags else (0, 0)
    ours = results["continuous"][0].answers or []
    titles = ("seconds", "ratio", "rows/s", "tokens/s", "peak GB", "start-up", "first saved", "same rows", "of ceiling")
    click.echo(f"{'engine':10}" + "".join(f"{title:>12}" for title in titles))
    for engine, own in results.items():
        seconds, theirs = median(engine, "seconds"), None if engine == "continuous" else own[0].answers
        figures = (seconds, seconds / median("continuous", "seconds"), len(ours) / seconds, own[0].tokens / seconds)
        figures += (median(engine, "peak_bytes") / 1e9, median(engine, "start_up_s"), median(engine, "first_saved_s"))
        cells = [f"{figure:.2f}" if figure else "" for figure in figures]
        cells += [f"{sum(a == b for a, b in zip(ours, theirs, strict=True))}/{len(ours)}" if theirs else ""]
        click.echo(
            f"{engine:10}" + "".join(f"{cell:>12}" for cell in [*cells, f"{least / seconds:.0%}" if least else ""])
        )
    if ceiling:
        click.echo(f"The ceiling is a large matrix product's {ceiling / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
