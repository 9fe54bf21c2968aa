"""What steps and skipped rows cost: each job beside a simpler one, and a chain of three beside vLLM.

Each run is a process of its own, and they take turns.
"""

import json
import random
import shlex
import statistics
import sys
import tempfile
from itertools import islice
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
from make_shard import VISION_MODEL, pictures
from timed_run import timed_command, timed_run
from workloads import flags_of

CAPTION = {"prompt": "Describe this image in one sentence.", "max_new_tokens": 128}
VERDICT = {"follows": "caption", "max_new_tokens": 1}
CHAIN = {
    "caption": CAPTION,
    "rewrite": {
        "prompt_template": "Say this in five words: {generated_caption}",
        "media": False,
        "max_new_tokens": 128,
    },
    "judge": {"prompt_template": "Is this right? {generated_rewrite} Answer Yes or No.", **VERDICT},
}
JUDGED = {"caption": CAPTION, "judge": {"prompt": "Is that right? Answer Yes or No.", **VERDICT}}


def ask_flags(folder: str, name: str, asks: dict[str, dict]) -> list[str]:
    lines = (
        f"[ask.{ask}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        for ask, keys in asks.items()
    )
    (file := Path(folder, f"{name}.toml")).write_text("".join(lines))
    return [str(file)]


def memory_ratio(folder: str, rows: int) -> dict:
    """With a tiny model, so that the rows and not the weights make the peak."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import tiny
    from support.media import encoded, picture

    model, processor = tiny.smolvlm()
    model.generation_config.eos_token_id = list(range(128))  # so that its answers are complete
    flags, peaks = (
        [f"--model={tiny.save(Path(folder, 'model'), model, processor)}", *ask_flags(folder, "chain", CHAIN)],
        [],
    )
    for count in (rows, 10 * rows):
        table = pa.table({"image": [encoded(picture(n)) for n in range(count)]})
        pq.write_table(table, shard := Path(folder, f"{count}.parquet"), row_group_size=1000)
        peaks.append(timed_run([*flags, f"--input={shard}", f"--output={folder}/out-{count}"]).peak_bytes)
    return {
        "rows": [rows, 10 * rows],
        "peak_mb": [peak // 10**6 for peak in peaks],
        "memory_ratio": round(peaks[1] / peaks[0], 2),
    }


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice(["judge", "chain", "skip", "memory"]))
@click.option("--rows", type=click.IntRange(1), help="That are answered. Default: 16, and 1,000 for memory.")
@click.option("--model", default=VISION_MODEL["model"], show_default=True)
@click.option("--dtype", default="float32", show_default=True, help="For both engines.")
@click.option("--runs", default=3, show_default=True, help="Runs of each; the median counts.")
@click.option("--vllm", metavar="COMMAND", help="For chain, such as 'ENV/bin/python benchmarks/vllm_run.py'.")
def main(kind: str, rows: int | None, model: str, dtype: str, runs: int, vllm: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if kind == "memory":
            return click.echo(json.dumps(memory_ratio(folder, rows or 1000)))
        settings, shard, every = VISION_MODEL | {"model": model}, Path(folder, "a.parquet"), Path(folder, "all.parquet")
        images = list(islice(pictures(random.Random(0)), 10 * (rows or 16) if kind == "skip" else rows or 16))
        kept = images[::10] if kind == "skip" else images
        workload = {"workload": json.dumps(settings | {"ask": CHAIN})}
        pq.write_table(pa.table({"image": kept}).replace_schema_metadata(workload), shard)
        pq.write_table(pa.table({"image": images, "n": range(len(images))}), every)
        alone = [*ask_flags(folder, "caption", {"caption": CAPTION}), f"--input={shard}"]
        jobs = {
            "judge": {"ours": [*ask_flags(folder, "judge", JUDGED), f"--input={shard}"], "simpler": alone},
            "chain": {"ours": [*ask_flags(folder, "chain", CHAIN), f"--input={shard}"]},
            "skip": {"ours": [alone[0], f"--input={every}", "--where=n % 10 == 0"], "simpler": alone},
        }[kind]
        if vllm and kind != "chain":
            raise click.UsageError("--vllm is for chain")
        ends: dict[str, list[dict]] = {name: [] for name in ([*jobs, "vllm"] if vllm else jobs)}
        for turn, name in enumerate([*ends] * runs):
            if name == "vllm":
                end = timed_command([*shlex.split(vllm or ""), str(shard), f"--dtype={dtype}"], quiet=True).end
                ends[name].append(end | {"generation_s": end["seconds"]})
            else:
                flags = [*jobs[name], *flags_of(settings), f"--dtype={dtype}", f"--output={folder}/{turn}"]
                ends[name].append(timed_run(flags).end)
    seconds = {name: statistics.median(end["generation_s"] for end in own) for name, own in ends.items()}
    figures = {
        "seconds": {name: [end["generation_s"] for end in own] for name, own in ends.items()},
        "completion_tokens": {name: own[0]["completion_tokens"] for name, own in ends.items()},
    }
    if "simpler" in seconds:
        figures["time_over_simpler"] = round(seconds["ours"] / seconds["simpler"], 3)
    if vllm:
        figures["speed_over_vllm"] = round(seconds["vllm"] / seconds["ours"], 2)
    return click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
