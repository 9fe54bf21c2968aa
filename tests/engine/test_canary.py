"""The start-up that a GPU gets, played on the CPU: measuring, capturing, the canary and what follows from it."""

from copy import copy
from types import SimpleNamespace

import pytest
import torch

from shardgen.engine import build, canary, scheduler
from shardgen.errors import UnfitMachineError
from shardgen.job import startup
from shardgen.kernels.checking import OPERATIONS
from shardgen.kernels.portable import REPLACEABLE, Kernels
from shardgen.llm import config, llm
from shardgen.models import families
from shardgen.models.backend import Backend
from shardgen.models.loading import LoadedModel
from shardgen.models.paged import PagedDecoder
from shardgen.programs.precedence import resolve
from shardgen.settings import GeneratorSettings
from support import tiny
from support.families import FAMILIES
from support.gpu import call_again
from support.jobs import Events, write_shard

pytestmark = pytest.mark.usefixtures("windows_fill", "the_device_lags")


class StandIn(Kernels):
    """For the GPU's kernels. Spoiling it leaves the canary's reference sound."""


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    """1 GB is free, and a token of prefill takes 10 kB."""
    machine = SimpleNamespace(free=10**9, profiled=[])

    def measure_peak(device, work):
        work()
        machine.profiled.append(sum(len(chunk.tokens) for chunk in work.args[0].chunks))
        if (peak := 10_000 * machine.profiled[-1]) > machine.free:
            raise torch.OutOfMemoryError("injected")
        return peak

    monkeypatch.setattr(families, "choose_backend", lambda model: Backend(StandIn(), pack=False))
    monkeypatch.setattr(build, "is_on_gpu", lambda loaded: True)
    monkeypatch.setattr(build, "measure_peak", measure_peak)
    monkeypatch.setattr(config, "can_multiply_fp8", lambda *_: True)
    monkeypatch.setattr(config, "is_faster_in_float32", lambda model: False)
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
    monkeypatch.setattr(StandIn, name, lambda *arguments: change(sound(*arguments)))


def reason_of(outcome):
    (warning,) = outcome.events.named("engine_fallback")
    assert warning["level"] == "warning" and outcome.events.named("model_loaded")[0]["engine"] == "padded"
    return warning["reason"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"batch_size": 1}),
        ("smolvlm", {}),
        ("qwen3.5 moe", {}),
        ("gemma4 26B", {}),
        ("qwen3.5", {"dtype": "bfloat16", "drafter": "ngram"}),
        ("qwen3.5 moe", {"dtype": "bfloat16"}),
        ("gemma4 26B", {"dtype": "bfloat16", "drafter": "ngram"}),
        ("gemma4 E4B", {"dtype": "bfloat16"}),
        ("gemma4 26B", {"dtype": "bfloat16", "quantize": "fp8"}),
    ],
)
def test_a_sound_decoder_passes(start, family, settings):
    outcome = start(family, **settings)
    (loaded,) = outcome.events.named("model_loaded")
    assert outcome.code == 0 and loaded["engine"] == "continuous"
    assert loaded["canary_error"] < (0.3 if "dtype" in settings else 1e-4)


@pytest.mark.parametrize("kernel", sorted({*OPERATIONS, "sample"} - {"store", *REPLACEABLE}))
def test_a_wrong_kernel_is_named(start, monkeypatch, kernel):
    spoil(monkeypatch, kernel, lambda x: (x[0], x[1].roll(1, -1)) if kernel == "route" else x.roll(1, -1))
    assert f"wrong: {kernel} " in reason_of(start("qwen3.5 moe", dtype="bfloat16", drafter="ngram"))


def test_after_a_failed_canary_the_padded_engine_gives_the_right_answers(start, monkeypatch):
    expected = start(output="padded", engine="padded", dtype="bfloat16").table
    spoil(monkeypatch, "delta_prompts", lambda x: x * torch.nan)
    outcome = start(dtype="bfloat16")
    assert "delta_prompts" in reason_of(outcome) and outcome.table == expected


def only_in_a_mixed_step(kernels, q, kv, queries, scale):
    """There the decodes' queries are a slice that starts after the prompts'."""
    return Kernels.attend_pages(kernels, q, kv, queries, scale * (2 if q.storage_offset() else 1))


def blind_to_the_window(kernels, q, kv, queries, scale):
    wider = copy(kv)
    wider.extra_reach = 9 if int(queries.places.max()) > 300 else 0
    return Kernels.attend_pages(kernels, q, wider, queries, scale)


def wrapping_at_a_high_page(kernels, k, v, kv, cells):
    Kernels.store(kernels, k, v, kv, cells % (32 * max(1, len(kv.keys) - 5)))


@pytest.mark.parametrize(
    ("name", "faulty"),
    [("attend_pages", only_in_a_mixed_step), ("attend_pages", blind_to_the_window), ("store", wrapping_at_a_high_page)],
)
def test_a_kernel_that_is_wrong_only_in_a_corner_is_caught(start, monkeypatch, name, faulty):
    monkeypatch.setattr(StandIn, name, faulty)
    assert f"wrong: {name} " in reason_of(start("gemma4 26B", dtype="bfloat16"))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_fault_in_the_largest_graph_alone_is_caught(start, monkeypatch, family):
    for module in (canary, scheduler):  # with recurrent state, the batch then takes four steps to prefill
        monkeypatch.setattr(module, "MAX_CHUNKS_WITH_STATE", 6)

    def capture(work):
        replay = call_again(work)
        return lambda: replay().roll(int(len(work.args[0].tokens) == 24), 0)

    monkeypatch.setattr(StandIn, "graph_safe", True)
    monkeypatch.setattr(build, "cuda_capture", lambda device: capture)
    assert "among 24 requests, differ from the model's own" in reason_of(start(family, batch_size=24))


def test_a_model_that_makes_much_of_rounding_gets_a_wider_limit(start, monkeypatch):
    monkeypatch.setitem(canary.TOLERANCE, torch.bfloat16, 1e-3)
    assert start("gemma4 26B", dtype="bfloat16").events.named("model_loaded")[0]["canary_error"] > 1e-3
    monkeypatch.setattr(canary, "NOISE_FACTOR", 0)
    assert "each operation is right alone" in reason_of(start("gemma4 26B", "strict", dtype="bfloat16"))


def unbuilt(_):
    raise SyntaxError("ptxas failed")


@pytest.mark.parametrize("settings", [{"engine": "continuous"}, {"require_fast_kernels": True}], ids=str)
@pytest.mark.parametrize(("change", "cause"), [(torch.zeros_like, "attend_pages"), (unbuilt, "ptxas failed")])
def test_where_the_fast_path_is_required_the_job_exits_3(start, monkeypatch, settings, change, cause):
    monkeypatch.setattr(startup.gate, "inspect_machine", lambda *_: [])
    spoil(monkeypatch, "attend_pages", change)
    outcome = start(**settings)
    assert outcome.code == 3 and cause in outcome.end["error"] and not outcome.events.named("shard_start")


def rolled(x):
    return x._replace(scales=2 * x.scales) if isinstance(x, tuple) else x.roll(1, -1)


def test_plain_torch_takes_over_from_each_newer_kernel_that_fails_its_trial(start, monkeypatch):
    def run(output, **settings):
        return start("qwen3.5 moe", output, dtype="bfloat16", quantize="fp8", **settings)

    sound = run("sound")
    for kernel in set(REPLACEABLE) - {"quantize"}:  # which this model has no need of
        spoil(monkeypatch, kernel, unbuilt if kernel.endswith("_step") else rolled)
    outcome = run("spoiled")
    warned = [event["kernel"] for event in outcome.events.named("slow_kernels") if "its trial" in event["message"]]
    assert sorted(warned) == sorted(set(REPLACEABLE) - {"quantize"}) and outcome.table == sound.table
    assert outcome.events.named("model_loaded")[0]["engine"] == "continuous"
    monkeypatch.setattr(startup.gate, "inspect_machine", lambda *_: [])
    assert "failed its trial" in run("strict", require_fast_kernels=True).end["error"]


def test_the_trial_reaches_the_tiles_of_a_large_step(start, monkeypatch):
    spoil(monkeypatch, "linear_fp8", lambda x: x * (1 + (len(x) > 512)))
    outcome = start("llama", dtype="bfloat16", quantize="fp8", max_padded_tokens=600)
    assert outcome.events.named("model_loaded")[0]["kernels"]["linear_fp8"] == "torch"


def test_a_model_in_fp8_that_fails_the_canary_runs_in_the_padded_engine(start, monkeypatch):
    spoil(monkeypatch, "rotate", torch.zeros_like)
    outcome = start("qwen3 moe", dtype="bfloat16", quantize="fp8")
    assert "rotate" in reason_of(outcome) and outcome.code == 0 and all(outcome.column("completion_tokens"))


def test_a_kernel_that_does_not_build_sends_auto_to_padded(start, monkeypatch):
    spoil(monkeypatch, "rotate", unbuilt)
    outcome = start()
    assert outcome.code == 0 and "ptxas failed" in outcome.events.named("engine_fallback")[0]["reason"]


def test_the_cache_gets_what_the_measured_peak_leaves(start, gpu):
    gpu.free = 3_000_000
    (loaded,) = start("llama", batch_size=64).events.named("model_loaded")
    assert gpu.profiled == [512, 256, 128] and loaded["max_padded_tokens"] == 128
    assert loaded["cache_tokens"] == pytest.approx(0.94 * (3_000_000 - 1_280_000) / 512, abs=64)  # 512 bytes a token


def test_no_room_beside_the_weights_is_a_clear_error(start, gpu):
    gpu.free = 20_000
    outcome = start()
    assert outcome.code == 3 and "too little memory" in outcome.end["error"]


def test_a_failed_capture_and_missing_packages_are_warned_of(start, monkeypatch):
    def refuse(self, *_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(StandIn, "graph_safe", True)
    monkeypatch.setattr(build, "cuda_capture", lambda device: None)
    monkeypatch.setattr(PagedDecoder, "capture_graphs", refuse)
    outcome = start()
    assert outcome.code == 0 and outcome.events.named("model_loaded")[0]["kernels"]["decode"] == "eager"
    assert [event["kernel"] for event in outcome.events.named("slow_kernels")] == ["decode", "delta_prefill"]


@pytest.mark.parametrize(
    ("family", "has_graphs", "cause"),
    [("gpt2", True, "no decoder"), ("llama", False, "without CUDA graphs"), ("qwen3.5", True, "prefill is slow")],
)
def test_no_slow_path_is_taken_where_the_fast_kernels_are_required(start, monkeypatch, family, has_graphs, cause):
    monkeypatch.setitem(FAMILIES, "gpt2", lambda: tiny.text_model("gpt2"))
    monkeypatch.setattr(startup.gate, "inspect_machine", lambda *_: [])
    monkeypatch.setattr(StandIn, "graph_safe", has_graphs)
    monkeypatch.setattr(build, "cuda_capture", lambda device: call_again)
    outcome = start(family, require_fast_kernels=True)
    assert outcome.code == 3 and cause in outcome.end["error"] and not outcome.events.named("model_loaded")


def test_the_cache_is_divided_anew_and_its_graphs_captured_again_for_the_jobs_lengths(
    start, gpu, monkeypatch, tmp_path
):
    monkeypatch.setattr(StandIn, "graph_safe", True)
    monkeypatch.setattr(build, "cuda_capture", lambda device: call_again)
    write_shard(tmp_path / "in/a.parquet", prompt=[f"row {number}" for number in range(130)])
    expected, gpu.free = start(output="padded", engine="padded", batch_size=130).table, 6_000_000
    outcome = start(batch_size=64, max_padded_tokens=256)
    (resized,) = outcome.events.named("cache_resized")
    assert resized["batch_size"] > 40 and outcome.table == expected
    assert resized["cache_tokens"] < outcome.events.named("model_loaded")[0]["cache_tokens"]


def test_preparing_in_threads_is_a_slow_path_too(monkeypatch):
    monkeypatch.setattr(llm, "is_on_gpu", lambda loaded: True)
    monkeypatch.setattr(llm, "MediaProcesses", None)
    settings, hooks = GeneratorSettings(require_fast_kernels=True), llm.RuntimeHooks(may_use_processes=True)
    with pytest.raises(UnfitMachineError, match="prepared in threads"):
        llm.LLM(LoadedModel(*tiny.smolvlm()), settings, [resolve(settings)], Events(), hooks)


def test_the_canary_reaches_the_largest_tile_of_experts_in_16_bits(start, monkeypatch):
    monkeypatch.setitem(FAMILIES, "many", lambda: tiny.text_model("qwen3_moe", **tiny.EXPERTS | {"num_experts": 16}))
    spoil(monkeypatch, "mix_experts", lambda x: x * (1 + (len(x) * 2 > 96 * 16)))
    assert "wrong: mix_experts " in reason_of(start("many", max_padded_tokens=2048))
