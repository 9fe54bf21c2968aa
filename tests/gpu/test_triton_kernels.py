"""Each of our Triton kernels against its plain torch reference."""

import pytest
import torch

pytest.importorskip("triton")

from shardgen.kernels.gpu import paged
from shardgen.kernels.gpu.fused import FusedKernels
from shardgen.kernels.portable import Kernels
from support import kernel_cases as cases
from support.gpu import DEVICE, DTYPE, ON_GPU, needs_gpu, round_to_fp8_as_a_gpu_does

# A value that lies on the border between two FP8 numbers may go either way.
REQUANTIZED = 0.06 if ON_GPU else 0.01


def compare(case, shape, dtype=DTYPE, delta_rule=False, tolerance=None):
    ours, reference = (case(kernels, shape, DEVICE, dtype) for kernels in (FusedKernels(delta_rule), Kernels()))
    cases.assert_same(ours, reference, dtype, tolerance)


def with_fewer_heads(heads, kv_heads, *rest):
    """The interpreter runs one program at a time."""
    return (heads, kv_heads, *rest) if ON_GPU else (2 * heads // kv_heads, 2, *rest)


@pytest.mark.parametrize("width", cases.WIDTHS)
def test_norms_and_gates(width):
    compare(cases.pointwise, width)


@pytest.mark.slow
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


@pytest.mark.parametrize("width", [100, *cases.WIDTHS])
def test_norms_and_gates_that_quantize(width, monkeypatch):
    round_to_fp8_as_a_gpu_does(monkeypatch)
    compare(cases.quantizing, width, tolerance=REQUANTIZED)


@pytest.mark.parametrize("model", cases.FP8_PRODUCTS if ON_GPU else ["uneven"])
def test_products_in_fp8(model):
    compare(cases.products_in_fp8, cases.FP8_PRODUCTS[model])


def test_scales_by_row_go_to_torchs_own_kernel(monkeypatch):
    calls, real = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *some, **named: calls.append(some) or real(*some, **named))
    outputs = (
        cases.products_in_fp8(one, (64, 256, [5]), DEVICE, torch.bfloat16) for one in (FusedKernels(False), Kernels())
    )
    cases.assert_same(*([next(output)] for output in outputs), torch.bfloat16)
    assert len(calls) == 1


@pytest.mark.parametrize("model", cases.EXPERTS if ON_GPU else ["uneven"])
def test_experts_in_fp8(model, monkeypatch):
    round_to_fp8_as_a_gpu_does(monkeypatch)
    compare(cases.experts_in_fp8, cases.EXPERTS[model], tolerance=REQUANTIZED)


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
