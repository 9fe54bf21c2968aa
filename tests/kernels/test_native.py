"""The C kernels against torch, at real shapes. Whole models on them are in tests/models."""

import pytest
import torch

from shardgen.kernels.cpu import library
from shardgen.kernels.cpu.native import NativeKernels
from shardgen.kernels.portable import Kernels
from support import kernel_cases as cases

WHERE = torch.device("cpu"), torch.float32


@pytest.fixture(scope="module", params=["", " -mno-avx512f"], ids=["widest", "narrower"])
def native(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "FLAGS", library.FLAGS + request.param)
        return NativeKernels(library.compiled.__wrapped__() or pytest.skip("needs a C compiler with OpenMP, for x86"))


@pytest.mark.parametrize("shape", cases.ATTENTION.values(), ids=cases.ATTENTION)
def test_rotation_and_attention(native, shape):
    cases.assert_same(cases.attention(native, shape, *WHERE), cases.attention(Kernels(), shape, *WHERE), WHERE[1])


@pytest.mark.parametrize("width", [*cases.WIDTHS, 20])
def test_norms_and_gates(native, width):
    cases.assert_same(cases.pointwise(native, width, *WHERE), cases.pointwise(Kernels(), width, *WHERE), WHERE[1])


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_at_their_extremes(native, activation):
    x = torch.cat([torch.linspace(-120, 120, 1020), torch.tensor([0, 1e9, -1e9, torch.nan])])[None]
    torch.testing.assert_close(native.gate(x, None, activation), Kernels().gate(x, None, activation), equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 5, 3), (7, 576, 960), (193, 1600, 100), (400, 64, 64), (0, 8, 8)]
)
def test_linear(native, rows, depth, width):
    torch.manual_seed(0)
    x, layer = torch.randn(rows, 2 * depth)[:, :depth], torch.nn.Linear(depth, width).requires_grad_(False)
    torch.testing.assert_close(native.packed(layer.weight, layer.bias)(x), layer(x), atol=1e-5, rtol=1e-5)


def test_without_a_compiler_there_is_no_library(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert library.compiled.__wrapped__() is None
