"""Makes a shard to benchmark on, with its settings in the schema's `workload` metadata.

The text is the language reference that comes with Python. The pictures are crops of scikit-image's photos.
The `overhead` kinds time the engine alone, with a one-layer model that is saved beside the shard.
"""

import io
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
from PIL import Image
from random_models import byte_tokenizer, chat_template, save_one_layer_model

Rows = Iterator[dict[str, object]]

TEXT_MODEL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
VISION_MODEL = {
    "model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "processor_options": {"do_image_splitting": False},
}
OVERHEAD = {"max_new_tokens": 100, "batch_size": 512}
TASKS = ("Summarise this in one sentence.", "Explain this to a beginner.", "Write a title for this.")
QUESTIONS = (
    "What is this?",
    "Which colours stand out?",
    "Is this indoors or outdoors?",
    "Write a title for this photo.",
)
PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "coins.png")
EXAMPLES = 6


def paragraphs(rng: random.Random, shortest: int, longest: int) -> Iterator[str]:
    found = sorted({" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")})
    found = [paragraph for paragraph in found if shortest <= len(paragraph) <= longest]
    rng.shuffle(found)
    return cycle(found)


def pictures(rng: random.Random) -> Iterator[bytes]:
    """No two are the same, so none can be answered from a cache."""
    for name in cycle(PHOTOS):
        photo = Image.open(io.BytesIO((files("skimage.data") / name).read_bytes())).convert("RGB")
        left, top, right, bottom = (rng.randrange(side // 4) for side in photo.size * 2)
        photo.crop((left, top, photo.width - right, photo.height - bottom)).save(jpeg := io.BytesIO(), "JPEG")
        yield jpeg.getvalue()


def chat_rows(rng: random.Random) -> Rows:
    return ({"prompt": f"{rng.choice(TASKS)}\n\n{paragraph}"} for paragraph in paragraphs(rng, 80, 1500))


def fewshot_rows(rng: random.Random) -> Rows:
    """Every prompt starts with the same worked examples."""
    passages = paragraphs(rng, 150, 400)
    examples = "".join(f"Passage: {text}\nMain point: {text.split('. ')[0]}\n\n" for text in islice(passages, EXAMPLES))
    return ({"prompt": f"{examples}Passage: {text}\nMain point:"} for text in passages)


def caption_rows(rng: random.Random) -> Rows:
    return ({"prompt": "Describe this image.", "image": image} for image in pictures(rng))


def question_rows(rng: random.Random) -> Rows:
    """Four questions about each picture. A picture's rows lie eight apart."""
    source = pictures(rng)
    while True:
        images = list(islice(source, 8))
        yield from ({"prompt": question, "image": image} for question in QUESTIONS for image in images)


def short_rows(rng: random.Random) -> Rows:
    return ({"prompt": f"{number}. {text[:40]}"} for number, text in enumerate(paragraphs(rng, 20, 1500)))


# The rows, their default number, and the settings.
KINDS = {
    "chat": (chat_rows, 96, TEXT_MODEL | {"max_new_tokens": 192}),
    "fewshot": (fewshot_rows, 48, TEXT_MODEL | {"max_new_tokens": 96}),
    "captions": (caption_rows, 32, VISION_MODEL | {"max_new_tokens": 128}),
    "questions": (question_rows, 32, VISION_MODEL | {"max_new_tokens": 48}),
    "overhead": (short_rows, 4096, OVERHEAD),
    "overhead-sampled": (short_rows, 4096, OVERHEAD | {"sampling": {"temperature": 0.7, "top_p": 0.9}}),
}


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice(list(KINDS)))
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--rows", type=click.IntRange(1), help="Default: as in docs/development/benchmarks.md.")
@click.option("--seed", default=0, show_default=True)
def main(kind: str, path: Path, rows: int | None, seed: int) -> None:
    make_rows, default_rows, settings = KINDS[kind]
    source = islice(make_rows(random.Random(seed)), rows or default_rows)
    table = pa.Table.from_pylist([{"id": f"{kind}-{number}", **row} for number, row in enumerate(source)])
    path.parent.mkdir(parents=True, exist_ok=True)
    if "model" not in settings:
        model = path.absolute().with_suffix(".model")
        save_one_layer_model(model, byte_tokenizer([], chat_template=chat_template("")))
        settings = settings | {"model": str(model)}
    pq.write_table(table.replace_schema_metadata({"workload": json.dumps(settings)}), path)


if __name__ == "__main__":
    main()
