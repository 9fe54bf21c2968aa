"""transformers' own torch versions of the kernels stand in for the packages, whole and then spoilt."""

import sys
from inspect import unwrap
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from shardgen.kernels import gate
from support import tiny
from support.families import FAMILIES
from support.jobs import write_shard


def packed(kernel):
    """transformers' versions take one prompt, with as many key heads as value heads."""

    def run(q, k, v, g, beta, cu_seqlens, chunk_indices=None, initial_state=None, **options):
        inputs = (
            x.split(cu_seqlens.diff().tolist(), 1) for x in (*(x.repeat_interleave(2, 2) for x in (q, k)), v, g, beta)
        )
        runs = [kernel(*one[:3], g=one[3], beta=one[4], **options) for one in zip(*inputs, strict=True)]
        return torch.cat([output for output, _ in runs], 1), torch.cat([state for _, state in runs])

    return run


KERNELS = {
    "chunk_gated_delta_rule": packed(unwrap(qwen.torch_chunk_gated_delta_rule)),
    "fused_recurrent_gated_delta_rule": packed(unwrap(qwen.torch_recurrent_gated_delta_rule)),
    "causal_conv1d_fn": unwrap(qwen.causal_conv1d_fn),
    "causal_conv1d_update": unwrap(qwen.causal_conv1d_update),
}


def try_package(monkeypatch, name, kernel):
    monkeypatch.setitem(sys.modules, "stand_in", SimpleNamespace(**KERNELS | {name: kernel}))
    trial = gate.try_convolution if "conv" in name else gate.try_delta_rule
    return gate.check_package("package", "stand_in", trial, torch.device("cpu"), "the fix")


@pytest.mark.parametrize("name", KERNELS)
def test_right_kernels_pass(monkeypatch, name):
    assert try_package(monkeypatch, name, KERNELS[name]).ok


@pytest.mark.parametrize("factor", [0, 1.1, float("nan")])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_with_wrong_numbers_fails_by_name(monkeypatch, name, factor):
    def spoilt(*arguments, **options):
        output = KERNELS[name](*arguments, **options)
        return (output[0] * factor, output[1]) if isinstance(output, tuple) else output * factor

    finding = try_package(monkeypatch, name, spoilt)
    assert not finding.ok and f"{name} gives wrong numbers" in finding.detail and finding.fix == "the fix"


def test_a_kernel_that_raises_fails(monkeypatch):
    def unbuilt(*_, **__):
        raise RuntimeError("no kernel image is available")

    assert "no kernel image" in try_package(monkeypatch, "causal_conv1d_fn", unbuilt).detail


def test_capability_is_that_of_the_device_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 0), (9, 0)][device.index])
    monkeypatch.setattr(gate, "check_package", lambda name, *_, **__: gate.Finding(name, True, ""))
    missing = {
        name: [f.name for f in gate.inspect_machine(name) if not f.ok]
        for name in ("cuda:0", "cuda:1", "cpu", "cuda:all")
    }
    assert missing.pop("cuda:all") == ["compute capability 9.0"]
    assert missing == {"cuda:0": ["compute capability 9.0"], "cuda:1": [], "cpu": ["CUDA", "compute capability 9.0"]}


@pytest.mark.parametrize(
    ("family", "engine", "missing"),
    [
        ("llama", "auto", []),
        ("llama", "padded", []),
        ("qwen3.5", "auto", ["flash-linear-attention"]),
        ("qwen3.5", "padded", ["flash-linear-attention", "causal-conv1d"]),
    ],
)
def test_a_job_needs_only_the_packages_that_it_will_call(job, tmp_path, monkeypatch, family, engine, missing):
    for name, found in (
        ("_find_gpus", (gate.Finding("CUDA", True, ""), [])),
        ("_check_capability", gate.Finding("", True, "")),
    ):
        monkeypatch.setattr(gate, name, lambda _, found=found: found)
    write_shard(tmp_path / "in/a.parquet", prompt=["hi"])
    outcome = job(model=tiny.save(tmp_path / "model", *FAMILIES[family]()), engine=engine, require_fast_kernels=True)
    assert [one["name"] for one in outcome.events.named("kernel_check")[0]["checks"] if not one["ok"]] == missing
    assert outcome.code == (3 if missing else 0) and len(gate.inspect_machine("cuda")) == 4
