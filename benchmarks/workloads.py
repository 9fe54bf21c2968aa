"""The jobs that the simulated H200 and `make gpu-check` run, and their input files."""

import io
import json
import random
import string
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

OUTPUT_TOKENS = 200
PICTURE_SIZE = (1024, 768)
MIXED_SIZES = [(640, 480), (1024, 768), (768, 1024), (1280, 720), (1280, 960), (800, 800)]
PREFIX_TOKENS, QUESTION_TOKENS = 4000, 100


class Workload(NamedTuple):
    model: str
    rows: int  # enough to fill the batch, and to replace it more than once
    has_pictures: bool = True
    sampling: dict[str, float] | None = None
    is_mixed: bool = False  # whether pictures and answers vary in size, around the same means


WORKLOADS = {
    "qwen-captions": Workload("Qwen3.5-9B", 2560),
    "qwen-fp8": Workload("Qwen3.5-9B-FP8", 2560),
    "qwen-vl-captions": Workload("Qwen3-VL-8B", 2560),
    "qwen-vl-fp8": Workload("Qwen3-VL-8B-FP8", 2560),
    "qwen-captions-top-p": Workload("Qwen3.5-9B", 2560, sampling={"temperature": 0.7, "top_p": 0.9}),
    "qwen-prefix": Workload("Qwen3.5-9B", 6144, has_pictures=False),
    "qwen-moe-captions": Workload("Qwen3.5-35B-A3B", 2560),
    "qwen-moe-fp8": Workload("Qwen3.5-35B-A3B-FP8", 2560),
    "gemma-captions": Workload("Gemma-4-31B", 640),
}
MIXED = Workload("Qwen3.5-9B", 2500, is_mixed=True)


def jpegs(count: int, size: tuple[int, int] = PICTURE_SIZE) -> list[bytes]:
    """Each is different, so that nothing is reused, and about as large as a photograph's file."""
    rng, files = np.random.default_rng(0), []
    picture = Image.fromarray(rng.integers(0, 256, (size[1] // 16, size[0] // 16, 3), np.uint8)).resize(size)
    for _ in range(count):
        picture.paste(Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)))
        picture.save(file := io.BytesIO(), "JPEG", quality=80)
        files.append(file.getvalue())
    return files


def write_shard(workload: Workload, rows: int, model: Path, path: Path, tiny: bool = False) -> dict[str, Any]:
    """Returns the job's settings, which also go into the file's `workload` metadata."""
    rng, shrink = random.Random(0), 20 if tiny else 1

    def text(tokens: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase + "     ", k=tokens // shrink))

    if workload.is_mixed:
        files = [file for size in MIXED_SIZES for file in jpegs(-(-rows // len(MIXED_SIZES)), size)]
        limits = [rng.randint(OUTPUT_TOKENS // 4, OUTPUT_TOKENS * 7 // 4) // shrink for _ in range(rows)]
        columns = {
            "prompt": ["Describe this image."] * rows,
            "image": rng.sample(files, rows),
            "max_new_tokens": limits,
        }
    elif workload.has_pictures:
        columns = {"prompt": ["Describe this image."] * rows, "image": jpegs(rows)}
    else:
        prefix = text(PREFIX_TOKENS)
        columns = {"prompt": [prefix + text(QUESTION_TOKENS) for _ in range(rows)]}
    settings = {"model": str(model), "max_new_tokens": OUTPUT_TOKENS // shrink, "sampling": workload.sampling or {}}
    table = pa.table(columns).replace_schema_metadata({"workload": json.dumps(settings)})
    pq.write_table(table, path, row_group_size=256)
    return settings


def flags_of(settings: dict[str, Any]) -> list[str]:
    """A shard's `workload` metadata as flags of `shardgen run`."""
    settings = dict(settings)
    options = settings.pop("processor_options", {})
    settings |= settings.pop("sampling", {})
    flags = [f"--processor-option={name}={json.dumps(value)}" for name, value in options.items()]
    flags += [f"--choice={text}" for text in settings.pop("choice", ())]
    return flags + [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
