"""Makes a shard to benchmark on, with its settings in the schema's `workload` metadata."""

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import click
import pyarrow as pa
import pyarrow.parquet as pq

TEXT_TASKS = ("Summarise this in one sentence.", "Explain this to a beginner.", "Write a title for this.")
PHOTO_TASKS = ("Describe this image.", "Describe this image in one sentence.", "What colours do you see?")
PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "coins.png")
SETTINGS = {
    "text": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_new_tokens": 128},
    "photos": {
        "model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "max_new_tokens": 96,
        "processor_options": {"do_image_splitting": False},
    },
}


def text_rows(rng: random.Random) -> Iterator[dict[str, object]]:
    """Real prose of uneven length: paragraphs of the language reference that comes with Python."""
    paragraphs = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
    paragraphs = [paragraph for paragraph in paragraphs if 80 <= len(paragraph) <= 1500]
    rng.shuffle(paragraphs)
    for paragraph in cycle(paragraphs):
        yield {"prompt": f"{rng.choice(TEXT_TASKS)}\n\n{paragraph}"}


def photo_rows(rng: random.Random) -> Iterator[dict[str, object]]:
    for name in cycle(PHOTOS):
        yield {"prompt": rng.choice(PHOTO_TASKS), "image": (files("skimage.data") / name).read_bytes()}


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice(list(SETTINGS)))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--rows", type=click.IntRange(1), default=64, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kind: str, path: Path, rows: int, seed: int) -> None:
    source = (text_rows if kind == "text" else photo_rows)(random.Random(seed))
    table = pa.Table.from_pylist([{"id": f"{kind}-{n}", **row} for n, row in enumerate(islice(source, rows))])
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"workload": json.dumps(SETTINGS[kind])}), path)


if __name__ == "__main__":
    main()
