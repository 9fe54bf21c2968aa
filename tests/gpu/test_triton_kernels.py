"""Each of our Triton kernels against its plain torch reference."""

import pytest
import torch

pytest.importorskip("triton")

from shardgen.kernels.gpu import paged
from shardgen.kernels.gpu.fused import FusedKernels
from shardgen.kernels.portable import Kernels
from support import kernel_cases as cases
from support.gpu import DEVICE, DTYPE, ON_GPU, needs_gpu


def compare(case, shape, dtype=DTYPE, delta_rule=False):
    ours, reference = (case(kernels, shape, DEVICE, dtype) for kernels in (FusedKernels(delta_rule), Kernels()))
    cases.assert_same(ours, reference, dtype)


def with_fewer_heads(heads, kv_heads, *rest):
    """The interpreter runs one program at a time."""
    return (heads, kv_heads, *rest) if ON_GPU else (2 * heads // kv_heads, 2, *rest)


@pytest.mark.parametrize("width", cases.WIDTHS)
def test_norms_and_gates(width):
    compare(cases.pointwise, width)


@pytest.mark.parametrize("model", cases.ATTENTION)
def test_rotation_and_attention(model, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(paged, "PROGRAMS", 12)  # two splits
    compare(cases.attention, with_fewer_heads(*cases.ATTENTION[model]))


@pytest.mark.parametrize("programs", [1, 1000], ids=["one split", "more splits than pages"])
def test_attention_in_float16(programs, monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", programs)
    compare(cases.attention, (2, 1, 64, 64, 40, True), torch.float16)


@pytest.mark.parametrize("model", cases.TOWERS)
def test_a_vision_towers_rotation_and_attention(model):
    compare(cases.tower, with_fewer_heads(*cases.TOWERS[model]))


@pytest.mark.parametrize("model", cases.EXPERTS if ON_GPU else ["uneven"])
def test_experts(model):
    compare(cases.experts, cases.EXPERTS[model])


@pytest.mark.parametrize("vocabulary", [272, 248320 if ON_GPU else 4500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sampling_draws_what_torch_draws(vocabulary, dtype):
    compare(cases.sampling, vocabulary, dtype)


@pytest.mark.parametrize("model", cases.DELTA if ON_GPU else ["uneven"])
def test_the_recurrent_step_changes_its_own_slots_only(model):
    compare(cases.delta_step, cases.DELTA[model])


@needs_gpu
def test_the_installed_packages_delta_kernels():
    pytest.importorskip("fla")
    assert FusedKernels(delta_rule=True).names["delta_prefill"] == "fla"
    compare(cases.delta_prefill, cases.DELTA["Qwen3.5-9B"], delta_rule=True)
