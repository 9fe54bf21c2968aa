"""The C kernels against torch, at real shapes. Whole models on them are in tests/models."""

import itertools
import random

import pytest
import torch

from shardgen.kernels.cpu import library
from shardgen.kernels.cpu.native import NativeKernels, native_kernels
from shardgen.kernels.layers import KVLayer
from shardgen.kernels.packer import Packer
from shardgen.kernels.portable import Kernels
from shardgen.kernels.step import Decodes, TableWrite
from support import kernel_cases as cases

WHERE = torch.device("cpu"), torch.float32


@pytest.fixture(scope="module", params=["cc", "cc -mno-avx512f -ffast-math"], ids=["widest", "narrower"])
def native(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", request.param)
        return NativeKernels(library.compiled(torch.float32) or pytest.skip("needs a C compiler with OpenMP, for x86"))


@pytest.fixture(scope="module")
def narrow():
    return NativeKernels(library.compiled(torch.bfloat16) or pytest.skip("needs a processor with avx512_bf16"))


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        *((cases.attention, shape) for shape in cases.ATTENTION.values()),
        *((cases.tower, shape) for shape in cases.TOWERS.values()),
        *((cases.pointwise, width) for width in [*cases.WIDTHS, 20]),
        (cases.sampling, 49155),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_in_bfloat16(narrow, case, shape):
    cases.assert_same(*(case(own, shape, WHERE[0], torch.bfloat16) for own in (narrow, Kernels())), torch.bfloat16)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 5, 3), (7, 576, 960), (193, 3200, 100), (0, 8, 8)])
def test_a_product_in_bfloat16_is_rounded_only_once(narrow, rows, depth, width):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((rows, 2 * depth), (width, depth), (width,)))
    exact = x[:, :depth].double() @ weight.double().T + bias
    torch.testing.assert_close(narrow.packed(weight, bias)(x[:, :depth]).double(), exact, atol=1e-3, rtol=2**-8)


@pytest.mark.parametrize("shape", cases.ATTENTION.values(), ids=cases.ATTENTION)
def test_rotation_and_attention(native, shape):
    cases.assert_same(cases.attention(native, shape, *WHERE), cases.attention(Kernels(), shape, *WHERE), WHERE[1])


@pytest.mark.parametrize("shape", cases.TOWERS.values(), ids=cases.TOWERS)
def test_a_vision_towers_rotation_and_attention(native, shape):
    cases.assert_same(cases.tower(native, shape, *WHERE), cases.tower(Kernels(), shape, *WHERE), WHERE[1])


@pytest.mark.parametrize("size", [7, 272, 49155])
def test_sampling_draws_what_torch_draws(native, size):
    cases.assert_same(cases.sampling(native, size, *WHERE), cases.sampling(Kernels(), size, *WHERE), WHERE[1])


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


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 5, 3), (24, 576, 192), (25, 800, 192), (200, 1600, 100)])
def test_weights_from_bfloat16_are_stored_in_halves_and_change_no_bit(native, rows, depth, width):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, depth), torch.randn(width, depth).bfloat16().float(), torch.randn(width)
    other = weight.clone()
    other[-1, -1] = other[-1, -1].nextafter(torch.tensor(9.0))
    assert [native._call("words_for", own, own.numel()) / native._library.panel for own in (weight, other)] == [0.5, 1]
    halved, whole = native.packed(weight, bias)(x), native.packed(other, bias)(x)
    assert torch.equal(halved[:, :-1], whole[:, :-1])
    torch.testing.assert_close(halved, x @ weight.T + bias, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 70, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(3, 3, 16), (9, 3, 64), (14, 2, 80)])
def test_neighbours_read_a_tree_of_shared_pages_together(native, window, heads, kv_heads, size):
    rng, fresh, rows = random.Random(size), itertools.count(), [(700, [], [*range(900, 922)])]
    for _ in range(40):  # each row leaves an earlier one at some page border, and may have a draft
        parent_start, _, parent_pages = rng.choice(rows[-2:])
        shared = parent_pages[: rng.randint(0, parent_start // 32)]
        start, draft = 32 * len(shared) + rng.choice([1, 5, 31, 300]), [0] * rng.choice([0, 0, 3])
        rows.append((start, draft, [*shared, *itertools.islice(fresh, (start + len(draft)) // 32 + 1 - len(shared))]))
    torch.manual_seed(0)
    (starts, drafts, tables), packer = zip(*rows, strict=True), Packer({window: 922}, 41, 41, 9999, WHERE[0])
    packer.write_tables([TableWrite(0, slot, 0, table) for slot, table in enumerate(tables)])
    kv, decodes = KVLayer(kv_heads, size, window), packer.pack([], Decodes.of(range(41), starts, drafts)).decodes
    kv.allocate(922, torch.empty(1), transposed_keys=True)
    kv.keys[:] = kv.values[:] = torch.nan
    for start, draft, table in rows:
        places = torch.arange(start + 1 + len(draft))
        for cache in (kv.keys, kv.values):
            cache[torch.tensor(table)[places // 32], :, places % 32] = torch.randn(len(places), kv_heads, size)
    q = torch.randn(len(decodes.places), heads, size)
    cases.assert_same(*([own.attend_pages(q, kv, decodes, 0.3)] for own in (native, Kernels())), WHERE[1])


def test_a_tensor_of_another_dtype_is_refused(native):
    with pytest.raises(TypeError, match="bfloat16"):
        native.gate(torch.ones(2, 16, dtype=torch.bfloat16), None, "silu")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc '", "cc -E"])
def test_without_a_compiler_torch_does_the_work(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert native_kernels(torch.float32) is None


def test_kernels_that_compute_something_else_are_not_used(monkeypatch):
    if not library.compiled(torch.float32):
        pytest.skip("needs a C compiler with OpenMP, for x86")
    assert native_kernels(torch.float32)
    monkeypatch.setattr(NativeKernels, "rotate", lambda self, x, *_: x)
    assert native_kernels(torch.float32) is None
