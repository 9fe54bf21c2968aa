"""The GPU job files, each on a tiny model of its family with that family's real processor."""

import tomllib
from pathlib import Path

import pytest

from support import tiny
from support.jobs import write_shard
from support.media import clip, encoded, picture

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize(
    ("name", "family", "column", "least_tokens", "most_tokens"),
    [
        ("qwen3.5-image-captions", tiny.qwen3_5, lambda: {"image": [encoded(picture(size=(1600, 1200)))]}, 950, 1150),
        ("qwen3-vl-image-captions", tiny.qwen_vl, lambda: {"image": [encoded(picture(size=(1600, 1200)))]}, 950, 1150),
        ("qwen3-vl-fp8-image-captions", tiny.qwen_vl, lambda: {"image": [encoded(picture())]}, 64, 200),
        ("qwen3.5-video-captions", tiny.qwen3_5, lambda: {"video": [clip([picture(size=(320, 320))] * 20)]}, 200, 400),
        ("gemma4-text", tiny.gemma4, lambda: {"prompt": ["Hello"]}, 5, 30),
    ],
)
def test_it_runs(job, tmp_path, name, family, column, least_tokens, most_tokens):
    write_shard(tmp_path / "in/a.parquet", **column())
    model, processor = family(max_position_embeddings=4096)
    if "qwen" in name:  # as published
        for part, least, most in (
            (processor.image_processor, 65536, 2**24),
            (processor.video_processor, 4096, 25165824),
        ):
            part.size = type(part.size)(shortest_edge=least, longest_edge=most)
    model = tiny.save(tmp_path / "model", model, processor)
    here = {"model": model, "device": "cpu", "require_fast_kernels": False, "max_new_tokens": 2}
    outcome = job(**tomllib.loads((JOBS / f"{name}.toml").read_text()) | here)
    assert outcome.code == 0 and outcome.column("completion_tokens")[0]
    assert least_tokens < outcome.column("prompt_tokens")[0] < most_tokens
