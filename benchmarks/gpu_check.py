"""The first day on an H100 or H200, most valuable part first: the kernels, the canary, and then real jobs.

The jobs are `shardgen run` on random weights of true size, beside the simulator's prediction and vLLM. Nothing is
downloaded. The report is written again after each part, and a part that fails does not stop the next.
"""

import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import click
import torch
from random_models import save_without_weights
from simulate import simulate
from timed_run import TimedRun, timed_command, timed_run
from workloads import WORKLOADS, flags_of, write_shard

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "triton", "transformers", "fla-core", "causal-conv1d", "vllm")
# Of each workload's rows: about half a minute of the simulated device.
ROWS_SHARE = 0.3
CANARY_ROWS = TINY_ROWS = 8
SHOWN_LINES = 60


class PartFailedError(Exception):
    pass


class Check:
    """The parts. Each returns the text of its section of the report."""

    def __init__(self, folder: Path, minutes: float, rows: int | None, tiny: bool) -> None:
        self._folder, self._deadline, self._rows, self._tiny = folder, time.monotonic() + 60 * minutes, rows, tiny
        self._predictions: dict[str, Future[tuple[float, list]]] = {}
        self._seconds: dict[str, float] = {}  # of our run, by workload

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def rows(self, name: str) -> int:
        return self._rows or (TINY_ROWS if self._tiny else int(WORKLOADS[name].rows * ROWS_SHARE))

    def predict(self, names: list[str], pool: ThreadPoolExecutor) -> None:
        """The simulator needs no GPU, so it runs beside the parts that are not timed."""
        for name in names:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            self._predictions[name] = pool.submit(simulate, name, folder, self.rows(name), (), self._tiny)

    def machine(self) -> str:
        versions = {package.name.replace("_", "-"): package.version for package in distributions()}
        gate = self._python("-m", "shardgen", "check", check=False)
        return ", ".join(f"{name} {versions.get(name, 'absent')}" for name in PACKAGES) + f"\n\n{gate}"

    def tests(self, *files: str) -> str:
        # Most of the time goes to compiling, which other processes can share.
        workers = ["--numprocesses=auto", "--maxprocesses=8"] if find_spec("xdist") else []
        paths = [f"tests/gpu/{file}" for file in files]
        return self._python("-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", *workers, *paths)

    def canary(self, name: str) -> str:
        return "\n".join(self._facts(self._job(name, CANARY_ROWS)))

    def run(self, name: str) -> str:
        if wait(self._predictions.values(), self.seconds_left).not_done:
            raise TimeoutError
        run, prediction = self._job(name, rows := self.rows(name)), self._predictions[name]
        seconds = self._seconds[name] = run.end["generation_s"]
        predicted = f"failed ({error})" if (error := prediction.exception()) else f"{prediction.result()[0]:.1f} rows/s"
        lines = [
            f"- measured: {rows} rows in {seconds:.1f} s, {rows / seconds:.1f} rows/s, "
            f"{run.end['completion_tokens'] / seconds:.0f} output tokens/s",
            f"- simulated H200: {predicted}",
        ]
        return "\n".join([*lines, *self._facts(run)])

    def vllm(self, name: str, python: str) -> str:
        shard, _ = self._shard(name, rows := self.rows(name))
        options = ["--dtype=auto", "--max-model-len=8192", "--random-weights"]
        command = [python, str(ROOT / "benchmarks/vllm_run.py"), str(shard), *options]
        seconds = timed_command(command, quiet=True, timeout=self.seconds_left).end["seconds"]
        ratio = f"; shardgen is {seconds / self._seconds[name]:.2f} times as fast" if name in self._seconds else ""
        return f"- measured: {rows} rows in {seconds:.1f} s, {rows / seconds:.1f} rows/s{ratio}"

    def _shard(self, name: str, rows: int) -> tuple[Path, dict]:
        workload, shard = WORKLOADS[name], self._folder / "input.parquet"
        model = save_without_weights(workload.model, self._folder / workload.model, self._tiny)
        return shard, write_shard(workload, rows, model, shard, self._tiny)

    def _job(self, name: str, rows: int) -> TimedRun:
        shard, settings = self._shard(name, rows)
        places = [f"--input={shard}", f"--output={tempfile.mkdtemp(dir=self._folder)}", "--engine=continuous"]
        run = timed_run([*flags_of(settings), *places], ("random_models",), self.seconds_left)
        # These models have no end token.
        if run.end["completion_tokens"] != rows * settings["max_new_tokens"]:
            raise PartFailedError(
                "\n".join([f"Not every row reached its limit: {run.end['counts']}", *self._facts(run)])
            )
        return run

    def _facts(self, run: TimedRun) -> list[str]:
        loaded = run.first("model_loaded")
        sizes = ", ".join(f"{name} {loaded[name]}" for name in ("batch_size", "max_padded_tokens", "cache_tokens"))
        events = [one for one in run.events if one["event"] != "many_truncated"]  # every row is, on purpose
        notable = [one for one in events if one["level"] != "info" or one["event"] == "cache_resized"]
        return [
            f"- canary error: {loaded.get('canary_error')}",
            f"- start-up: {loaded['seen_s']:.0f} s, on {loaded['device']}; {sizes}",
            f"- kernels: {', '.join(f'{operation} {kernel}' for operation, kernel in loaded['kernels'].items())}",
            *(f"- `{json.dumps(event)}`" for event in notable[:10]),
        ]

    def _python(self, *arguments: str, check: bool = True) -> str:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=self.seconds_left, check=False, **output)
        text = "\n".join(["```", *done.stdout.splitlines()[-SHOWN_LINES:], "```"])
        if check and done.returncode:
            raise PartFailedError(text)
        return text


def attempt(part: Callable[[], str], seconds_left: float) -> tuple[str, str]:
    """Its outcome, and its text."""
    try:
        if seconds_left > 0:
            return "done", part()
    except (TimeoutError, subprocess.TimeoutExpired):
        pass
    except (PartFailedError, click.ClickException) as error:
        return "FAILED", str(error)
    except Exception:
        return "FAILED", f"```\n{traceback.format_exc()}```"
    return "out of time", "Run it with `--only`, or give more `--minutes`."


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), default="out/gpu-check.md")
@click.option("--minutes", type=click.FloatRange(0), default=9.5, help="Parts that do not fit are listed as such.")
@click.option("--only", multiple=True, metavar="TEXT", help="Run the parts whose title has this text.")
@click.option("--rows", type=click.IntRange(1), help="For each job. Default: about half a minute's worth.")
@click.option("--vllm", metavar="PYTHON", help="The Python of an environment with vLLM. Default: this one, if it has.")
@click.option("--tiny", is_flag=True, help="Shrink the models and the rows, to try this script on a CPU.")
def main(report: Path, minutes: float, only: tuple[str, ...], rows: int | None, vllm: str | None, tiny: bool) -> None:
    if not (tiny or torch.cuda.is_available()):
        raise click.UsageError("there is no CUDA GPU; --tiny runs without one")
    vllm = vllm or (sys.executable if find_spec("vllm") else None)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(WORKLOADS)) as pool:
        check, by_model = Check(Path(folder), minutes, rows, tiny), dict[str, str]()
        for name, workload in WORKLOADS.items():
            if "FP8" not in workload.model:  # their runs begin with the canary too, and time is short
                by_model.setdefault(workload.model, name)
        parts = {
            "machine": check.machine,
            "kernels": partial(check.tests, "test_triton_kernels.py"),
            **{f"canary {model}": partial(check.canary, name) for model, name in by_model.items()},
            **{f"run {name}": partial(check.run, name) for name in WORKLOADS},
            "small models": partial(check.tests, "test_decoders.py", "test_memory.py"),
            **{f"vllm {name}": partial(check.vllm, name, vllm) for name in WORKLOADS if vllm},
        }
        if not (chosen := [title for title in parts if not only or any(text in title for text in only)]):
            raise click.UsageError(f"--only matches no part; they are: {', '.join(parts)}")
        check.predict([name for name in WORKLOADS if f"run {name}" in chosen], pool)
        sections, outcomes = [f"# GPU check{', on shrunken models' * tiny}\n"], []
        report.parent.mkdir(parents=True, exist_ok=True)
        for title in chosen:
            started = time.monotonic()
            outcome, text = attempt(parts[title], check.seconds_left)
            outcomes.append(outcome)
            sections.append(f"## {title}: {outcome} ({time.monotonic() - started:.0f} s)\n\n{text}\n")
            report.write_text("\n".join(sections))
            click.echo(sections[-1])
    click.echo(f"{outcomes.count('done')} of {len(outcomes)} parts are done. The report is {report}")
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
