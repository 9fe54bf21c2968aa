"""How the job scales apart from its model: memory and time for ten times the rows, and rechecking many shards.

The model has one layer and writes one token. The tokenizer and chat template are a real model's.
"""

import random
import tempfile
from itertools import islice
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from make_shard import TEXT_MODEL, chat_rows
from random_models import save_one_layer_model
from timed_run import TimedRun, timed_run

PROMPT_CHARACTERS = 200


def write_input(folder: Path, files: int, rows: int) -> None:
    """Every prompt is different, so nothing can be gained from repeats."""
    folder.mkdir()
    source = (
        f"{number}. {row['prompt']}"[:PROMPT_CHARACTERS] for number, row in enumerate(chat_rows(random.Random(0)))
    )
    for file in range(files):
        pq.write_table(pa.table({"prompt": list(islice(source, rows))}), folder / f"{file:06}.parquet")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rows", type=click.IntRange(1), default=100_000, help="Of the smaller job, in one file.")
@click.option("--shards", type=click.IntRange(1), default=10_000, help="Files of two rows, for the recheck.")
@click.option("--tokenizer", default=TEXT_MODEL["model"])
def main(rows: int, shards: int, tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_one_layer_model(folder / "model", transformers.AutoTokenizer.from_pretrained(tokenizer))

        def run(name: str) -> TimedRun:
            places = {"input": folder / name, "output": folder / f"{name}-out", "model": folder / "model"}
            return timed_run(
                [*(f"--{flag}={place}" for flag, place in places.items()), "--max-new-tokens=1", "--device=cpu"]
            )

        runs = []
        for count in (rows, 10 * rows):
            write_input(folder / str(count), 1, count)
            runs.append(run(str(count)))
            seconds, peak = runs[-1].end["generation_s"], runs[-1].peak_bytes / 1e9
            click.echo(f"{count:9} rows: {seconds:7.1f} s, {count / seconds:6.0f} rows/s, peak {peak:.2f} GB")
        times, memory = (
            runs[1].end["generation_s"] / runs[0].end["generation_s"],
            runs[1].peak_bytes / runs[0].peak_bytes,
        )
        click.echo(f"ten times the rows take {times:.2f} times the time and {memory:.2f} times the memory")

        write_input(folder / "many", shards, 2)
        first, again = run("many"), run("many")
        if again.end["rows_generated"] or sum(again.end["counts"].values()) != 2 * shards:
            raise click.ClickException("the rerun did not find the job finished")
        click.echo(f"{shards} shards: done in {first.seconds:.1f} s, and rechecked in {again.seconds:.1f} s")


if __name__ == "__main__":
    main()
