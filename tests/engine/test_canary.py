"""The start-up that a GPU gets, played on the CPU: measuring, capturing, the canary and what follows from it."""

from types import SimpleNamespace

import pytest
import torch

from shardgen.engine import build
from shardgen.kernels.portable import Kernels
from shardgen.models import families
from shardgen.models.paged import PagedDecoder
from shardgen.runner import startup
from support import tiny
from support.families import FAMILIES
from support.jobs import write_shard


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    """1 GB is free, and a token of prefill takes 10 kB."""
    machine = SimpleNamespace(free=10**9, rehearsed=[])

    def measure_peak(device, work):
        work()
        machine.rehearsed.append(work.args[1])
        if (peak := 10_000 * work.args[1]) > machine.free:
            raise torch.OutOfMemoryError("injected")
        return peak

    monkeypatch.setattr(families, "native_kernels", lambda: None)  # the torch kernels stand in for the GPU's
    monkeypatch.setattr(build, "is_on_gpu", lambda loaded: True)
    monkeypatch.setattr(build, "measure_peak", measure_peak)
    monkeypatch.setattr(build, "free_memory", lambda device: machine.free)
    write_shard(tmp_path / "in/a.parquet", prompt=["one", "two words"])
    return machine


@pytest.fixture
def start(job, tmp_path):
    def run(family="qwen3.5", output="out", **settings):
        folder = tiny.save(tmp_path / "model", *FAMILIES[family]())
        return job(model=folder, output=tmp_path / output, **{"max_padded_tokens": 512, "batch_size": 8} | settings)

    return run


def spoil(monkeypatch, name, change):
    sound = getattr(Kernels, name)
    monkeypatch.setattr(Kernels, name, lambda *arguments: change(sound(*arguments)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"batch_size": 1}),
        ("smolvlm", {}),
        ("qwen3.5 moe", {}),
        ("gemma4 26B", {}),
        ("qwen3.5", {"dtype": "bfloat16"}),
        ("gemma4 E4B", {"dtype": "bfloat16"}),
    ],
)
def test_a_sound_decoder_passes(start, family, settings):
    outcome = start(family, **settings)
    (loaded,) = outcome.events.named("model_loaded")
    assert outcome.code == 0 and loaded["engine"] == "continuous"
    assert loaded["canary_error"] < (0.1 if "dtype" in settings else 1e-4)


@pytest.mark.parametrize(
    "kernel", ["attend_prompts", "attend_newest", "delta_prompts", "delta_step", "convolution_step"]
)
@pytest.mark.parametrize("change", [lambda x: x.roll(1, 0), lambda x: x * torch.nan], ids=["rows mixed up", "NaN"])
def test_a_wrong_kernel_sends_auto_to_padded_with_the_right_answers(start, monkeypatch, kernel, change):
    expected = start(output="padded", engine="padded", dtype="bfloat16").table
    spoil(monkeypatch, kernel, change)
    outcome = start(dtype="bfloat16")
    (warning,) = outcome.events.named("engine_fallback")
    assert warning["level"] == "warning" and "differ from the model's own" in warning["reason"]
    assert outcome.events.named("model_loaded")[0]["engine"] == "padded" and outcome.table == expected


def unbuilt(_):
    raise SyntaxError("ptxas failed")


@pytest.mark.parametrize("settings", [{"engine": "continuous"}, {"require_fast_kernels": True}], ids=str)
@pytest.mark.parametrize(("change", "cause"), [(torch.zeros_like, "differ"), (unbuilt, "ptxas failed")])
def test_where_the_fast_path_is_required_the_job_exits_3(start, monkeypatch, settings, change, cause):
    monkeypatch.setattr(startup.gate, "inspect_machine", lambda device: [])
    spoil(monkeypatch, "attend_newest", change)
    outcome = start(**settings)
    assert outcome.code == 3 and cause in outcome.end["error"] and not outcome.events.named("shard_start")


def test_a_kernel_that_does_not_build_sends_auto_to_padded(start, monkeypatch):
    spoil(monkeypatch, "rotate", unbuilt)
    outcome = start()
    assert outcome.code == 0 and "ptxas failed" in outcome.events.named("engine_fallback")[0]["reason"]


def test_the_cache_gets_what_the_measured_peak_leaves(start, gpu):
    gpu.free = 3_000_000
    (loaded,) = start("llama", batch_size=64).events.named("model_loaded")
    assert gpu.rehearsed == [512, 256, 128] and loaded["max_padded_tokens"] == 128
    assert loaded["cache_tokens"] == pytest.approx(0.9 * (3_000_000 - 1_280_000) / 512, abs=64)  # 512 bytes a token


def test_no_room_beside_the_weights_is_a_clear_error(start, gpu):
    gpu.free = 20_000
    outcome = start()
    assert outcome.code == 3 and "too little memory" in outcome.end["error"]


def test_a_failed_capture_and_missing_packages_are_warned_of(start, monkeypatch):
    def refuse(self, *_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Kernels, "graph_safe", True)
    monkeypatch.setattr(build, "cuda_capture", lambda device: None)
    monkeypatch.setattr(PagedDecoder, "capture_graphs", refuse)
    outcome = start()
    assert outcome.code == 0 and outcome.events.named("model_loaded")[0]["kernels"]["decode"] == "eager"
    assert [event["kernel"] for event in outcome.events.named("slow_kernels")] == ["decode", "delta_prefill"]
