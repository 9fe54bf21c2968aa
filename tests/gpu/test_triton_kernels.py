"""Each of our Triton kernels against its plain torch reference."""

import pytest
import torch

pytest.importorskip("triton")

from shardgen.kernels import packer
from shardgen.kernels.gpu import paged
from shardgen.kernels.gpu.fused import FusedKernels
from shardgen.kernels.portable import Kernels
from support import kernel_cases as cases
from support.gpu import DEVICE, DTYPE, ON_GPU, needs_gpu, round_to_fp8_as_a_gpu_does

# A value that lies on the border between two FP8 numbers may go either way.
REQUANTIZED = 0.06 if ON_GPU else 0.01


def compare(case, shape, dtype=DTYPE, delta_rule=False, tolerance=None, candidate=None):
    fused = cases.using(FusedKernels(delta_rule), case, candidate)
    cases.assert_same(*(case(kernels, shape, DEVICE, dtype) for kernels in (fused, Kernels())), dtype, tolerance)


def test_each_of_our_candidates_has_a_case():
    ours = {name: [*named] for name, named in FusedKernels(False).candidates().items() if len(named) > 1}
    for case, names in cases.OUR_CANDIDATES.items():
        assert [name for name in ours[cases.OPERATION_OF[case]] if name.startswith("triton")] == names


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


@pytest.mark.parametrize("candidate", cases.OUR_CANDIDATES[cases.experts])
@pytest.mark.parametrize("model", cases.EXPERTS if ON_GPU else ["uneven"])
def test_experts(model, candidate):
    compare(cases.experts, cases.EXPERTS[model], candidate=candidate)


@pytest.mark.parametrize("model", cases.EXPERTS)
def test_routing(model):
    compare(cases.routing, cases.EXPERTS[model])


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


@pytest.mark.skipif(ON_GPU, reason="there the real product runs, below")
def test_cublas_gets_the_layouts_that_torch_asks_for(monkeypatch):
    """torch has no such product on a CPU. Its own shape check runs, and the values follow its documentation."""
    real, by_block = torch._scaled_mm, []

    def scaled_mm(x, w, x_scales, w_scales, *bias, out_dtype):
        if x_scales.shape[1] == 1:
            return real(x, w, x_scales, w_scales, *bias, out_dtype=out_dtype)
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (x, w, x_scales, w_scales)
        ]
        by_block.append(real(*fakes, out_dtype=out_dtype))
        assert len(x) % 4 == 0 and x_scales.stride() == (1, len(x)) and w_scales.stride() == (1, len(w_scales))
        wide = w_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((x.float() * x_scales.repeat_interleave(128, 1)) @ (w.float() * wide)).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    compare(cases.products_in_fp8, (256, 512, [1, 6]), torch.float16, candidate="cublaslt")
    assert len(by_block) == 3


@needs_gpu
@pytest.mark.parametrize(
    ("case", "shape", "candidate", "package"),
    [
        (cases.products_in_fp8, cases.FP8_PRODUCTS["Qwen3-VL-8B down"], "cublaslt", "torch"),
        (cases.tower, cases.TOWERS["Qwen3.5"], "torch_varlen", "torch"),
        (cases.tower, cases.TOWERS["Qwen3.5"], "triton_capped", "torch"),
        (cases.delta_prefill, cases.DELTA["Qwen3.5-9B"], "fla", "fla"),
        (cases.delta_prefill, cases.DELTA["Qwen3.5-9B"], "flashinfer", "flashinfer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_candidates_that_only_a_gpu_can_run(case, shape, candidate, package):
    pytest.importorskip(package)
    compare(case, shape, delta_rule=True, candidate=candidate)


@pytest.mark.parametrize("candidate", cases.OUR_CANDIDATES[cases.experts_in_fp8])
@pytest.mark.parametrize("model", cases.EXPERTS if ON_GPU else ["uneven"])
def test_experts_in_fp8(model, candidate, monkeypatch):
    round_to_fp8_as_a_gpu_does(monkeypatch)
    compare(cases.experts_in_fp8, cases.EXPERTS[model], tolerance=REQUANTIZED, candidate=candidate)


def test_experts_in_fp8_whose_rows_share_their_scales(monkeypatch):
    round_to_fp8_as_a_gpu_does(monkeypatch)
    compare(cases.experts_in_fp8, (4, 2, 200, 256, "silu", [5]), tolerance=REQUANTIZED)


@pytest.mark.parametrize("vocabulary", [272, 248320 if ON_GPU else 4500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sampling_draws_what_torch_draws(vocabulary, dtype):
    compare(cases.sampling, vocabulary, dtype)


@pytest.mark.parametrize("candidate", cases.OUR_CANDIDATES[cases.delta_step])
@pytest.mark.parametrize("model", cases.DELTA if ON_GPU else ["uneven"])
def test_the_recurrent_step_changes_its_own_slots_only(model, candidate):
    compare(cases.delta_step, cases.DELTA[model] if ON_GPU else (2, 24, 4, 40), candidate=candidate)


@pytest.mark.parametrize("programs", [1, 8], ids=["one split", "two"])
def test_shared_pages_are_read_together_with_and_without_a_merge(programs, monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", programs)
    monkeypatch.setattr(packer, "MIN_SAVED_PAGES", 1)
    compare(cases.attention, (2, 1, 16, 16, None, False))
