"""The steps of `gpu_check.py`. Each returns the text of its section of the report."""

import json
import subprocess
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from random_models import add_empty_weights, save_without_weights
from timed_run import TimedRun, timed_command, timed_run
from workloads import MIXED, flags_of, write_shard

ROOT = Path(__file__).parents[1]
# The first job fills its batch and replaces it more than once. The others have less time.
JOBS = {"Qwen3.5-9B": 2500, "Qwen3-VL-8B-FP8": 800, "Qwen3.5-35B-A3B": 800}
TIMED_MODELS = (*JOBS, "Qwen3.5-35B-A3B-FP8")
# With less memory, the 35B's 70 GB would leave almost no cache.
BYTES_FOR_35B = 100 << 30
TINY_ROWS, SHOWN_LINES = 8, 80


class StepFailedError(Exception):
    pass


class Steps:
    def __init__(self, asked: Namespace, scratch: Path) -> None:
        self._asked, self._scratch, self._deadline = asked, scratch, time.monotonic() + 60 * asked.minutes

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def of(self, part: str) -> dict[str, Callable[[], str]]:
        is_small = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < BYTES_FOR_35B
        jobs = {name + "-FP8" * (is_small and "35B" in name): rows for name, rows in JOBS.items()}
        if part == "jobs":
            return {f"run {name}": partial(self.run, name, rows) for name, rows in jobs.items()}
        if part == "vllm":
            return {
                f"vllm {name}, {feeding}": partial(self.vllm, name, rows, feeding)
                for name, rows in jobs.items()
                for feeding in ("default", "parallel")
            }
        return {
            "machine": self.machine,
            **{f"candidates {name}": partial(self.timings, name) for name in TIMED_MODELS},
            "other kernels": self.timings,
            "kernel tests": partial(self.tests, "test_triton_kernels.py"),
            "small models": partial(self.tests, "test_decoders.py", "test_memory.py"),
        }

    def machine(self) -> str:
        """Only the padded engine needs causal-conv1d, which has no wheel."""
        printed = subprocess.run([sys.executable, "-m", "shardgen", "check", "--json"], capture_output=True, text=True)
        report = json.loads(printed.stdout)
        lines = [f"- {'ok' if one['ok'] else 'MISSING'}: {one['name']}: {one['detail']}" for one in report["checks"]]
        text = "\n".join([*lines, f"- versions: {report['versions']}"])
        if any(not one["ok"] and one["name"] != "causal-conv1d" for one in report["checks"]):
            raise StepFailedError(text)
        return text

    def timings(self, *model: str) -> str:
        return self._python("benchmarks/kernel_timings.py", *model, *["--tiny"] * self._asked.tiny)

    def tests(self, *files: str) -> str:
        # Most of the time goes to compiling, which other processes can share.
        workers = ["--numprocesses=auto", "--maxprocesses=8"] if find_spec("xdist") else []
        paths = [f"tests/gpu/{file}" for file in files]
        return self._python("-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", *workers, *paths)

    def run(self, name: str, rows: int) -> str:
        shard, settings = self._shard(name, rows)
        add_empty_weights(Path(settings["model"]))
        places = [f"--input={shard}", f"--output={tempfile.mkdtemp(dir=self._scratch)}", "--engine=continuous"]
        profile = self._asked.out.resolve() / f"profile-{name}.txt"
        run = timed_run([*flags_of(settings), *places], ("random_models", str(profile)), self.seconds_left)
        (self._asked.out / f"events-{name}.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in run.events))
        tokens = pc.sum(pq.read_table(shard, columns=["max_new_tokens"])["max_new_tokens"]).as_py()
        if run.end["completion_tokens"] != tokens:  # these models have no end token
            raise StepFailedError("\n".join([f"Not every row reached its limit: {run.end['counts']}", *_facts(run)]))
        return "\n".join([_speed(run.end["rows_generated"], tokens, run.end["generation_s"]), *_facts(run)])

    def vllm(self, name: str, rows: int, feeding: str) -> str:
        shard, _ = self._shard(name, rows)
        options = ["--max-model-len=8192", "--random-weights", *["--parallel"] * (feeding == "parallel")]
        command = [self._asked.vllm, str(ROOT / "benchmarks/vllm_run.py"), str(shard), *options]
        end = timed_command(command, quiet=True, timeout=self.seconds_left).end
        return _speed(len(end["answers"]), end["completion_tokens"], end["seconds"])

    def _shard(self, name: str, rows: int) -> tuple[Path, dict]:
        tiny, shard = self._asked.tiny, self._scratch / "input.parquet"
        model = save_without_weights(name, self._scratch / name, tiny)
        return shard, write_shard(MIXED, self._asked.rows or (TINY_ROWS if tiny else rows), model, shard, tiny)

    def _python(self, *arguments: str) -> str:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=self.seconds_left, check=False, **output)
        text = "\n".join(["```", *done.stdout.splitlines()[-SHOWN_LINES:], "```"])
        if done.returncode:
            raise StepFailedError(text)
        return text


def _speed(rows: int, tokens: int, seconds: float) -> str:
    return f"- measured: {rows} rows in {seconds:.1f} s, {rows / seconds:.1f} rows/s, {tokens / seconds:.0f} tokens/s"


def _facts(run: TimedRun) -> list[str]:
    loaded = run.first("model_loaded")
    sizes = ", ".join(f"{name} {loaded[name]}" for name in ("batch_size", "max_padded_tokens", "cache_tokens"))
    events = [one for one in run.events if one["event"] != "many_truncated"]  # every row is, on purpose
    notable = [one for one in events if one["level"] != "info" or one["event"] == "cache_resized"]
    return [
        f"- canary error: {loaded.get('canary_error')}",
        f"- start-up: {loaded['seen_s']:.0f} s, on {loaded['device']}; {sizes}",
        f"- kernels: {'; '.join(f'{operation} {kernel}' for operation, kernel in loaded['kernels'].items())}",
        *(f"- `{json.dumps(event)}`" for event in notable[:10]),
    ]


def attempt(step: Callable[[], str], seconds_left: float) -> tuple[str, str]:
    """Its outcome, and its text."""
    try:
        if seconds_left > 0:
            return "done", step()
    except (TimeoutError, subprocess.TimeoutExpired):
        pass
    except (StepFailedError, click.ClickException) as error:
        return "FAILED", str(error)
    except Exception:
        return "FAILED", f"```\n{traceback.format_exc()}```"
    return "out of time", "Run it with `--only`, or give more `--minutes`."


def run_part(part: str, asked: Namespace, scratch: Path) -> Iterator[str]:
    """Yields each step's outcome. The report is added to, so that a part can be finished in a second run."""
    if not (asked.tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA GPU; --tiny runs without one")
    steps = Steps(asked, scratch)
    asked.out.mkdir(parents=True, exist_ok=True)
    for title, step in steps.of(part).items():
        if not asked.only or any(text in title for text in asked.only):
            started, (outcome, text) = time.monotonic(), attempt(step, steps.seconds_left)
            section = (
                f"## {title}{' (shrunken)' * asked.tiny}: {outcome} ({time.monotonic() - started:.0f} s)\n\n{text}\n"
            )
            with (asked.out / f"{part}.md").open("a") as report:
                print(section, file=report)
            print(section, flush=True)
            yield outcome
