"""The benchmarks run at a tiny size, and their sums are right. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import transformers

from support import tiny
from support.programs import needs

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run(script, *arguments):
    return subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], text=True)


@pytest.mark.parametrize(("name", "billions"), [("Qwen3.5-9B", 9.4), ("Qwen3.5-35B-A3B", 35.1), ("Gemma-4-31B", 31.3)])
def test_the_random_models_have_their_true_size(name, billions):
    from random_models import MODELS

    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(MODELS[name](False)[0])
    assert round(model.num_parameters() / 1e9, 1) == billions


def test_the_steady_state_of_a_known_run():
    from simulate import summarise

    # Steps start 10 ms apart, and the host waits for 6 of those. The device works for 8.
    steps = [
        {"started": n / 100, "waited_s": n * 0.006, "free_at": n / 100, "busy_s": n * 0.008, "rows": 10 * n}
        | {"finished": n >= 2, "is_mixed": n in (0, 3, 6), "tokens": 100 - n}
        for n in range(9)
    ]
    expected = {"busy": 0.8, "decode_host_ms": 4, "mixed_host_ms": 4, "rows_in_flight": 40, "most_tokens": 100}
    assert summarise(steps) == pytest.approx(expected)


def test_the_simulator_runs_a_job(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    from simulate import simulate

    _, steps = simulate("qwen-moe-captions", tmp_path, 8, (), tiny=True)
    assert sum(step["finished"] for step in steps) == 8


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B-FP8", "Qwen3.5-9B-FP8", "Gemma-4-31B"])
def test_random_weights_come_through_the_real_loader(name, tmp_path, monkeypatch):
    import random_models

    from shardgen.models.loading import ModelName, load_model

    monkeypatch.setitem(random_models.TINY_TEXT, "hidden_size", 256)
    random_models.add_empty_weights(random_models.save_without_weights(name, tmp_path, tiny=True))
    model = load_model(ModelName(str(tmp_path)), [torch.device("cpu")], torch.bfloat16, keep_fp8=True).model
    random_models.randomise(model)
    assert all(weight.float().any() for weight in model.parameters() if weight.ndim > 1)
    assert 0.1 < model(torch.arange(9)[None]).logits.std() < 10


def test_the_gpu_check_runs_and_profiles_a_real_job(tmp_path):
    run("gpu_check.py", "jobs", "--tiny", "--only=35B", f"--out={tmp_path}")
    assert "measured: 8 rows" in (tmp_path / "jobs.md").read_text()
    assert "aten::" in (tmp_path / "profile-Qwen3.5-35B-A3B.txt").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the gate must fail")
def test_the_gpu_check_goes_on_after_a_failed_gate_and_then_exits_1(tmp_path):
    steps = [f"--only={text}" for text in ("machine", "candidates Qwen3.5-9B", "other kernels")]
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        run("gpu_check.py", "kernels", "--tiny", *steps, f"--out={tmp_path}")
    report = (tmp_path / "kernels.md").read_text()
    assert "machine (shrunken): FAILED" in report and report.count(": done") == 2 and "attend_pages, ms" in report


def test_the_comparison_runs_on_a_shard_of_its_own(tmp_path, llama_folder):
    run("make_shard.py", "chat", shard := tmp_path / "text.parquet", "--rows", "4")
    report = run("compare_engines.py", shard, "--model", llama_folder, "--max-new-tokens", "3")
    assert [line.split()[0] for line in report.splitlines() if "4/4" in line] == ["padded"]


def test_the_overhead_shard_brings_a_model_that_runs_to_the_token_limit(tmp_path):
    run("make_shard.py", "overhead-sampled", shard := tmp_path / "overhead.parquet", "--rows", "4")
    run("compare_engines.py", shard, "--no-padded", "--keep", tmp_path)
    assert pq.read_table(tmp_path / "continuous")["completion_tokens"].to_pylist() == [100] * 4


def test_the_url_benchmark_runs():
    """These rows are too few to have one that hangs, which would take half a minute."""
    *runs, ratio = map(json.loads, run("urls.py", "--rows", "30").splitlines())
    before, after = (one["live_rows_per_second"] for one in runs)
    assert [one["hanging"] for one in runs] == [0, 0] and ratio["speed_kept"] == round(after / before, 3)


def test_the_tar_benchmark_runs():
    speed, *memory = map(json.loads, run("tars.py", "--tars", "1", "--samples", "8").splitlines())
    assert speed["samples"] == 80 and [one["rows"] for one in memory[:2]] == [8, 80]
    assert memory[2]["memory_ratio"] == pytest.approx(memory[1]["peak_mb"] / memory[0]["peak_mb"], abs=0.02)


def test_the_label_benchmark_runs(tmp_path):
    model = tiny.save(tmp_path, *tiny.text_model(max_position_embeddings=2048))
    figures = json.loads(run("labels.py", "choice", "--rows=2", "--runs=1", f"--model={model}"))
    (ours,), (one_token,) = figures["seconds"]["ours"], figures["seconds"]["one_token"]
    assert figures["time_over_one_token"] == round(ours / one_token, 3)
    assert figures["completion_tokens"]["one_token"] == 2 and figures["prompt_tokens_a_row"] > 885


def test_the_step_benchmark_answers_the_same_rows_in_both_jobs(smolvlm_folder):
    figures = json.loads(run("steps.py", "skip", "--rows=2", "--runs=1", f"--model={smolvlm_folder}"))
    (ours,), (simpler,) = figures["seconds"].values()
    assert figures["time_over_simpler"] == round(ours / simpler, 3)
    assert figures["completion_tokens"]["ours"] == figures["completion_tokens"]["simpler"] >= 2


def test_the_estimate_is_checked_against_each_published_figure():
    lines = list(map(json.loads, run("estimate.py").splitlines()))
    assert [line["slowdown"] > 1 for line in lines if "published" in line] == [True] * 5


@needs("ffmpeg")
def test_the_part_benchmarks_compare_like_with_like():
    from parts import word_error_rate

    assert word_error_rate("<text>A cat, sat on mat too</text>", "a cat sat on the mat") == round(2 / 6, 4)
    pdf, pictures = json.loads(run("parts.py", "job", "--pages=2", "--runs=1"))["prompt_tokens"]
    found = json.loads(run("parts.py", "cuts", "--repeats=1"))
    assert pdf == pictures and found["joins"] == found["found"] == found["right"] == 4
    assert list(json.loads(run("parts.py", "pages", "--pages=1"))["pages_per_second"]) == ["typeset", "scanned"]
