"""Times `--choice` against a one-token job and vLLM's constrained choice, and `--n 8` against vLLM's.

Each run is a process of its own, and they take turns.
"""

import json
import random
import shlex
import statistics
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq
from make_shard import TEXT_MODEL, chat_rows, paragraphs
from timed_run import timed_command, timed_run
from workloads import flags_of

CHOICES = ["syntax", "data model", "built-in types", "exceptions", "debugging"]
INSTRUCTION = (
    "You are sorting passages from the reference manual of a programming language. Choose syntax for statements and "
    "expressions, data model for objects and their special methods, built-in types for strings, numbers and "
    "containers, exceptions for errors and their handling, and debugging for the debugger's commands. Answer with "
    "the category alone.\n\nPassage: "
)


def texts_to_label(rng: random.Random, count: int) -> list[str]:
    """With the template, about 300 tokens, of which a third is shared."""
    source = paragraphs(rng, 80, 1500)
    return [INSTRUCTION + " ".join(islice(source, 12))[:885] for _ in range(count)]


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice(["choice", "samples"]))
@click.option("--rows", type=click.IntRange(1), help="Default: 96 for choice, and 24 for samples.")
@click.option("--model", default=TEXT_MODEL["model"], show_default=True)
@click.option("--runs", default=3, show_default=True, help="Runs of each; the median counts.")
@click.option("--vllm", metavar="COMMAND", help="Such as 'ENV/bin/python benchmarks/vllm_run.py'.")
def main(kind: str, rows: int | None, model: str, runs: int, vllm: str | None) -> None:
    rng, jobs = random.Random(0), dict[str, dict[str, Any]]()
    if kind == "choice":
        prompts = texts_to_label(rng, rows or 96)
        jobs = {"ours": {"choice": CHOICES}, "one_token": {"max_new_tokens": 1}}
        theirs = jobs["ours"] | {"max_new_tokens": 16}
    else:
        prompts = [row["prompt"] for row in islice(chat_rows(rng), rows or 24)]
        jobs["ours"] = theirs = {"max_new_tokens": 96, "sampling": {"n": 8, "temperature": 0.8, "top_p": 0.95}}
    ends: dict[str, list[dict]] = {name: [] for name in [*jobs, *["vllm"] * bool(vllm)]}
    with tempfile.TemporaryDirectory() as folder:
        metadata, shard = {"workload": json.dumps(theirs | {"model": model})}, Path(folder, "a.parquet")
        pq.write_table(pa.table({"prompt": prompts}).replace_schema_metadata(metadata), shard)
        for turn, name in enumerate([*ends] * runs):
            if name == "vllm":
                end = timed_command([*shlex.split(vllm or ""), str(shard)], quiet=True).end
                ends[name].append(end | {"generation_s": end["seconds"]})
            else:
                flags = [f"--model={model}", f"--input={shard}", f"--output={folder}/{turn}", *flags_of(jobs[name])]
                ends[name].append(timed_run(flags).end)
    seconds = {name: statistics.median(end["generation_s"] for end in own) for name, own in ends.items()}
    figures = {
        "prompt_tokens_a_row": round(ends["ours"][0]["prompt_tokens"] / len(prompts)),
        "seconds": {name: [end["generation_s"] for end in own] for name, own in ends.items()},
        "completion_tokens": {name: own[0]["completion_tokens"] for name, own in ends.items()},
    }
    if "one_token" in seconds:
        figures["time_over_one_token"] = round(seconds["ours"] / seconds["one_token"], 3)
    click.echo(json.dumps(figures | ({"speed_over_vllm": round(seconds["vllm"] / seconds["ours"], 2)} if vllm else {})))


if __name__ == "__main__":
    main()
