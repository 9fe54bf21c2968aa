"""Times three prompts for each picture against one, and against vLLM given the same three requests.

Each run is a process of its own, and they take turns. A third job of ours has the other two prompts and no
picture, which shows what their own tokens cost.
"""

import json
import random
import shlex
import statistics
import tempfile
from itertools import islice
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
from make_shard import VISION_MODEL, pictures
from timed_run import timed_command, timed_run
from workloads import flags_of

PROMPTS = ("Describe this image in one sentence.", "Describe this image in detail.", "List five tags for this image.")


@click.command(help=__doc__)
@click.option("--pictures", "count", default=16, show_default=True)
@click.option("--max-new-tokens", default=16, show_default=True)
@click.option("--runs", default=3, show_default=True, help="Runs of each; the median counts.")
@click.option("--vllm", metavar="COMMAND", help="Such as 'ENV/bin/python benchmarks/vllm_run.py'.")
def main(count: int, max_new_tokens: int, runs: int, vllm: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings, shard = VISION_MODEL | {"max_new_tokens": max_new_tokens}, Path(folder, "a.parquet")
        table = pa.table({"image": list(islice(pictures(random.Random(0)), count))})
        pq.write_table(table.replace_schema_metadata({"workload": json.dumps(settings | {"prompts": PROMPTS})}), shard)
        pq.write_table(pa.table({"n": range(count)}), texts := Path(folder, "texts.parquet"))
        jobs = {
            "one": [f"--input={shard}", f"--prompt={PROMPTS[0]}"],
            "three": [f"--input={shard}", *(f"--ask=a{n}={prompt}" for n, prompt in enumerate(PROMPTS))],
            # The number keeps the rows from being answered once for all.
            "other_two_without_picture": [f"--input={texts}", *(f"--ask=a{n}={{n}}{PROMPTS[n]}" for n in (1, 2))],
        }
        ends: dict[str, list[dict]] = {name: [] for name in [*jobs, *["vllm"] * bool(vllm)]}
        for turn, name in enumerate([*ends] * runs):
            if name == "vllm":
                end = timed_command([*shlex.split(vllm or ""), str(shard)], quiet=True).end
                ends[name].append(end | {"generation_s": end["seconds"]})
            else:
                ends[name].append(timed_run([*flags_of(settings), *jobs[name], f"--output={folder}/{turn}"]).end)
    seconds = {name: statistics.median(end["generation_s"] for end in own) for name, own in ends.items()}
    figures = {
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
        "completion_tokens": {name: own[0]["completion_tokens"] for name, own in ends.items()},
        "three_over_one": round(seconds["three"] / seconds["one"], 3),
        "apart_from_own_tokens": round((seconds["three"] - seconds["other_two_without_picture"]) / seconds["one"], 3),
    }
    click.echo(
        json.dumps(figures | ({"speed_over_vllm": round(seconds["vllm"] / seconds["three"], 2)} if vllm else {}))
    )


if __name__ == "__main__":
    main()
