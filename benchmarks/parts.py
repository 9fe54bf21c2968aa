"""What pages, scenes and sound cost. Each command prints one line of JSON.

Documents are made here, films are joined from real clips by ffmpeg, and the models are tiny unless you name one.
"""

import io
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from PIL import Image
from timed_run import timed_run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

LETTER = 612, 792
OCR_MODEL, OCR_PROMPT = "docling-project/SmolDocling-256M-preview", "Convert this page to docling."


def typeset(pages: int) -> bytes:
    """Each page has 55 lines of 14 words."""
    from support.documents import pdf

    rng, words = random.Random(0), re.findall("[a-z]+", (Path(__file__).parents[1] / "README.md").read_text())
    texts = ("\n".join(" ".join(rng.choices(words, k=14)) for _ in range(55)) for _ in range(pages))

    def draw(canvas) -> None:
        text = canvas.beginText(60, 740)
        text.setFont("Times-Roman", 10.5)
        text.textLines(next(texts))
        canvas.drawText(text)

    return pdf(*[draw] * pages, size=LETTER)


def scanned(pages: int) -> bytes:
    """Colour JPEGs at 300 dots an inch, with a scanner's noise."""
    from shardgen.media.pdf import Pdf

    source, noise = Pdf(io.BytesIO(typeset(pages))), np.random.default_rng(0).normal(0, 4, (3300, 2550, 3))
    drawn = (np.asarray(source.render(page + 1, (2550, 3300))) * 0.85 + 15 + noise for page in range(pages))
    first, *others = (Image.fromarray(page.clip(0, 255).astype(np.uint8)) for page in drawn)
    first.save(buffer := io.BytesIO(), "PDF", save_all=True, append_images=others, resolution=300, quality=85)
    return buffer.getvalue()


def qwen():
    """With the real processor's sizes, so a page is as large as for Qwen3.5-9B."""
    from support import tiny

    model, processor = tiny.qwen3_5(max_position_embeddings=4096)
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=65536, longest_edge=2**24)
    return model, processor


def in_turns(runs: int, **work: Callable[[], float]) -> dict[str, float]:
    """The median of what each returns."""
    turns = [[one() for one in work.values()] for _ in range(runs)]
    return {name: round(statistics.median(own), 3) for name, own in zip(work, zip(*turns, strict=True), strict=True)}


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return run


def on_one_core() -> None:
    """Also the processes that start later."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--pages", default=20, show_default=True)
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
def pages(pages: int, files: tuple[Path, ...]) -> None:
    """Pages a second that one core splits, renders and takes through Qwen3.5's processor. Also of your own FILES."""
    on_one_core()
    import torch

    from shardgen.media.opening import RowMedia
    from shardgen.models.loading import LoadedModel
    from shardgen.prepare.preparer import ModelInputs, Preparer
    from shardgen.settings import GeneratorSettings
    from shardgen.stores.location import Stores
    from shardgen.types.conversation import Conversation, Turn
    from shardgen.types.media import MediaRef
    from shardgen.types.params import RequestParams
    from shardgen.types.parts import SplitRequest
    from shardgen.types.request import GenerationRequest

    torch.set_num_threads(1)
    preparer, speeds = Preparer(ModelInputs.of(LoadedModel(*qwen())), GeneratorSettings(), Stores()), {}

    def speed(data: bytes) -> float:
        started = time.perf_counter()
        parts = preparer.visuals.access.split(SplitRequest(0, MediaRef("document", data)), RowMedia()).parts
        for page in parts.values():
            turn = Turn("user", [page, "Read this."])
            preparer.prepare(GenerationRequest("", Conversation([turn]), RequestParams(required_tokens=1)))
        return len(parts) / (time.perf_counter() - started)

    documents = {"typeset": typeset(pages), "scanned": scanned(pages)} | {
        file.name: file.read_bytes() for file in files
    }
    for name, data in documents.items():
        speeds |= in_turns(3, **{name: lambda data=data: speed(data)})
    click.echo(json.dumps({"pages_per_second": speeds}))


@main.command()
@click.option("--pages", default=200, show_default=True)
@click.option("--runs", default=3, show_default=True)
def job(pages: int, runs: int) -> None:
    """A job on one PDF, beside the same pages as PNG files. A tiny model hides none of the difference."""
    from shardgen.media.pdf import Pdf
    from support import tiny

    with tempfile.TemporaryDirectory() as folder:
        (pdf := Path(folder, "a.pdf")).write_bytes(data := typeset(pages))
        (pictures := Path(folder, "pictures")).mkdir()
        for page in range(1, pages + 1):
            Pdf(io.BytesIO(data), "a").render(page, (992, 1280)).save(pictures / f"{page:05}.png")
        flags = [f"--model={tiny.save(Path(folder, 'model'), *qwen())}", "--prompt=Read this.", "--max-new-tokens=8"]
        tokens = {}

        def seconds(source: Path) -> float:
            end = timed_run([*flags, f"--input={source}", f"--output={tempfile.mkdtemp(dir=folder)}"]).end
            tokens[source.stem] = end["prompt_tokens"]
            return end["generation_s"]

        found = in_turns(runs, pdf=lambda: seconds(pdf), pictures=lambda: seconds(pictures))
    ratio = round(found["pdf"] / found["pictures"], 2)
    click.echo(json.dumps({"seconds": found, "prompt_tokens": list(tokens.values()), "time_over_pictures": ratio}))


@main.command()
@click.option("--repeats", default=5, show_default=True, help="Of five shots, which take 12 s.")
def cuts(repeats: int) -> None:
    """Finding the cuts in 720p H.264 on one core, beside only decoding it."""
    import av

    from shardgen.media.opening import MediaPolicy
    from shardgen.media.splitting import Splitter
    from shardgen.types.media import MediaRef
    from shardgen.types.parts import SplitRequest
    from support.films import SHOTS, join

    with tempfile.TemporaryDirectory() as folder:
        joins, data = join(film := Path(folder, "a.mp4"), SHOTS * repeats, "1280x720"), film.read_bytes()
    on_one_core()

    def starts() -> list[float]:
        split = Splitter(None, "scenes", 0, 60, False, 30)(SplitRequest(0, MediaRef("video", data)), MediaPolicy(None))
        return [part.start for part in split.parts][1:]

    def decode() -> None:
        with av.open(io.BytesIO(data)) as container:
            for _ in container.decode(video=0):
                pass

    found = in_turns(3, cuts=timed(starts), decoding=timed(decode))
    counts = {
        "joins": len(joins),
        "found": len(ours := starts()),
        "right": len({*np.round(joins, 3)} & {*np.round(ours, 3)}),
    }
    click.echo(
        json.dumps({"seconds": found, **counts, "time_over_decoding": round(found["cuts"] / found["decoding"], 2)})
    )


@main.command()
@click.argument("kind", type=click.Choice(["pages", "film", "sound"]))
@click.option("--size", type=click.IntRange(1), help="The smaller job's pages or minutes. Default: 300, 2 and 60.")
def memory(kind: str, size: int | None) -> None:
    """A job's peak memory on one file, and on one that is ten times as long."""
    from support import tiny
    from support.films import SHOTS, join
    from support.media import tones, wav
    from support.programs import ffmpeg

    size, peaks, parts = size or {"pages": 300, "film": 2, "sound": 60}[kind], [], []
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(Path(folder, "model"), *(tiny.qwen3_asr() if kind == "sound" else qwen()))
        flags = {"pages": ["--prompt=Read", "--max-image-tokens=320"], "film": ["--prompt=See", "--split=scenes"]}.get(
            kind, []
        )
        short = Path(folder, "short.wav" if kind == "sound" else "short.mp4")
        short.write_bytes(wav(tones(0, 12))) if kind == "sound" else join(short, SHOTS)
        for count in (size, 10 * size):
            if kind == "pages":
                (source := Path(folder, f"{count}.pdf")).write_bytes(typeset(count))
            else:
                ffmpeg("-stream_loop", 5 * count - 1, "-i", short, "-c", "copy", source := short.with_stem(str(count)))
            where = [f"--model={model}", f"--input={source}", f"--output={folder}/out-{count}"]
            run = timed_run([*flags, *where, "--max-new-tokens=8"])
            peaks.append(run.peak_bytes)
            parts.append(run.end["parts_generated"])
    ratio = round(peaks[1] / peaks[0], 2)
    click.echo(json.dumps({"parts": parts, "peak_mb": [peak // 10**6 for peak in peaks], "memory_ratio": ratio}))


def word_error_rate(text: str, truth: str) -> float:
    """Words are runs of letters and digits, in lower case. Tags do not count."""
    ours, theirs = (re.findall(r"\w+", re.sub(r"</?\w+>", " ", one).lower()) for one in (text, truth))
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, 1):
        before, row = row, [count]
        for place, other in enumerate(theirs):
            row.append(min(before[place] + (word != other), before[place + 1] + 1, row[-1] + 1))
    return round(row[-1] / len(theirs), 4)


@main.command()
@click.argument("pdf", type=click.Path(exists=True))
@click.argument("truth", type=click.File())
def errors(pdf: str, truth: io.TextIOBase) -> None:
    """SmolDocling's word error rate on a PDF's first page, beside transformers' on pypdfium2's rendering at 200 dpi."""
    import pypdfium2
    import torch
    import transformers

    from shardgen import Generator, Request

    generator, texts = Generator(OCR_MODEL, max_new_tokens=4096, pages="1"), {}
    processor = transformers.AutoProcessor.from_pretrained(OCR_MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(OCR_MODEL, dtype=torch.float32)

    def ours() -> None:
        texts["shardgen"] = generator.generate([Request(OCR_PROMPT, document=pdf)])[0].generated_text

    def theirs() -> None:
        page = pypdfium2.PdfDocument(pdf)[0].render(200 / 72).to_pil()
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": OCR_PROMPT}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[page], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=4096, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        texts["transformers"] = processor.decode(tokens)

    seconds, known = in_turns(1, shardgen=timed(ours), transformers=timed(theirs)), truth.read()
    rates = {name: word_error_rate(text, known) for name, text in texts.items()}
    click.echo(json.dumps({"word_error_rate": rates, "seconds": seconds}))


if __name__ == "__main__":
    main()
