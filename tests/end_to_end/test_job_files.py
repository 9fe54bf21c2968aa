"""The GPU job files, each on a tiny model of its family with that family's real processor."""

import shlex
import tomllib
from pathlib import Path

import pytest

from support import tiny
from support.documents import pdf
from support.jobs import put, shardgen, write_shard
from support.media import clip, encoded, picture, tones, wav

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize(
    ("name", "family", "column", "least_tokens", "most_tokens"),
    [
        ("qwen3.5-image-captions", tiny.qwen3_5, lambda: {"image": [encoded(picture(size=(1600, 1200)))]}, 950, 1150),
        ("qwen3-vl-image-captions", tiny.qwen_vl, lambda: {"image": [encoded(picture(size=(1600, 1200)))]}, 950, 1150),
        ("qwen3-vl-fp8-image-captions", tiny.qwen_vl, lambda: {"image": [encoded(picture())]}, 64, 200),
        ("qwen3.5-video-captions", tiny.qwen3_5, lambda: {"video": [clip([picture(size=(320, 320))] * 20)]}, 200, 400),
        ("qwen3-asr-transcripts", tiny.qwen3_asr, lambda: {"audio": [wav(tones(0, 2))]}, 26, 60),
        ("gemma4-text", tiny.gemma4, lambda: {"prompt": ["Hello"]}, 5, 30),
    ],
)
def test_it_runs(job, tmp_path, name, family, column, least_tokens, most_tokens):
    write_shard(tmp_path / "in/a.parquet", **column())
    model, processor = family(max_position_embeddings=4096)
    if hasattr(processor, "video_processor") and "qwen" in name:  # as published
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


@pytest.mark.parametrize(("is_upright", "status"), [(True, "ok"), (False, "rejected"), (None, "rejected")])
def test_olmocr_gets_the_text_first_and_is_asked_again_without_its_front_matter(job, tmp_path, is_upright, status):
    put(tmp_path / "in", {"a.pdf": pdf("a", size=(612, 792))})
    model, processor = tiny.qwen_vl("qwen2_5_vl", max_position_embeddings=8192)
    model.generation_config.eos_token_id = list(range(256))
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=4096, longest_edge=2**24)
    fields = f"primary_language: en\nis_rotation_valid: {is_upright}\nrotation_correction: 0"
    fields += "\nis_table: False\nis_diagram: False"
    prefix = "Text" if is_upright is None else f"---\n{fields}\n---\nText"
    here = {"model": tiny.save(tmp_path / "model", model, processor), "require_fast_kernels": False, "attempts": 2}
    text = (file := JOBS / "olmocr2-pdfs.toml").read_text()
    outcome = job(**tomllib.loads(text) | here, answer_prefix=prefix)
    if is_upright:
        assert (outcome.column("status"), outcome.column("attempts")) == ([status], [1])
        shardgen("export", outcome.output, *shlex.split(text.splitlines()[2])[4:])
        assert (tmp_path / "in/a.md").read_text()[:-1] == "Text"  # the end token is a byte
        shown = shardgen("plan", file, "--input", tmp_path / "in", "--model", here["model"]).stdout
        assert "is_diagram.<|vision_start|>" in shown
    else:
        assert outcome.column("status") == [status]
