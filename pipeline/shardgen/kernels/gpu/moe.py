"""A mixture of experts as two grouped matrix products.

A pair is a token and one of its experts. Pairs are sorted by expert, and each program multiplies a tile of one expert's
pairs. The grid is the most tiles that there can be, so the host never learns how the tokens were routed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels import fp8
from shardgen.kernels.fp8 import Fp8
from shardgen.kernels.gpu.linear_fp8 import load_block, scaled_dot
from shardgen.kernels.gpu.pointwise import BLOCK, activated, empty_fp8, scale_for
from shardgen.kernels.layers import Experts

# By the most pairs that an expert has on average: the pairs in a tile, and warps.
TILES = {8: (16, 4), 96: (64, 4), 2**31: (128, 8)}
FP8_TILES = {8: (16, 8), 2**31: (64, 8)}
BLOCK_K = 64


@triton.jit
def _pairs_of(tile, order, bounds, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):
    """A tile's expert, its pairs, and which of those are real. A tile that is not needed has no such expert."""
    each = tl.arange(0, BLOCK_E)
    starts, stops = tl.load(bounds + each, each < EXPERTS, other=0), tl.load(bounds + each + 1, each < EXPERTS, other=0)
    tiles = tl.cdiv(stops - starts, BLOCK_M)
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    first = tl.sum(tl.where(each == expert, starts + (tile - tiles_so_far + tiles) * BLOCK_M, 0), 0)
    line = first + tl.arange(0, BLOCK_M)
    is_pair = line < tl.sum(tl.where(each == expert, stops, 0), 0)
    return expert, tl.load(order + line, is_pair, other=0), is_pair


@triton.jit
def _multiply(x, experts, out, order, bounds, weights, x_stride, ACTIVATION: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
              EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
              BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # fmt: skip
    """With an ACTIVATION an expert has gate and up matrices. With `weights` each pair's output is scaled."""
    tile, block = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK_N), tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_N)
    expert, pair, is_pair = _pairs_of(tile, order, bounds, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    column, step = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    x += (pair // PAIRS_A_ROW)[:, None] * x_stride + step[None, :]
    experts += expert.to(tl.int64) * (WIDTH * DEPTH) * (1 if ACTIVATION is None else 2)
    cells = column * DEPTH + step[:, None]
    sums, up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        inputs = tl.load(x + k, is_pair[:, None] & (step[None, :] < DEPTH - k), other=0.0)
        real = (column < WIDTH) & (step[:, None] < DEPTH - k)
        sums = tl.dot(inputs, tl.load(experts + k + cells, real, other=0.0), sums, input_precision="ieee")
        if ACTIVATION is not None:
            up = tl.dot(
                inputs, tl.load(experts + WIDTH * DEPTH + k + cells, real, other=0.0), up, input_precision="ieee"
            )
    if ACTIVATION is not None:
        sums = activated(sums, ACTIVATION) * up
    if weights is not None:
        sums *= tl.load(weights + pair, is_pair, other=0.0).to(tl.float32)[:, None]
    tl.store(out + pair[:, None] * WIDTH + column, sums.to(out.dtype.element_ty), is_pair[:, None] & (column < WIDTH))


@triton.jit
def _multiply_fp8(x, x_scales, experts, expert_scales, out, out_scales, order, bounds, weights,
                  ACTIVATION: tl.constexpr, PAIRS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
                  DEPTH: tl.constexpr, X_BLOCKS: tl.constexpr, BLOCKS: tl.constexpr,
                  BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):  # fmt: skip
    """As `_multiply`. A program has one block of outputs, so with an ACTIVATION it quantizes them itself."""
    tile, block = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK), tl.program_id(0) % tl.cdiv(WIDTH, BLOCK)
    expert, pair, is_pair = _pairs_of(tile, order, bounds, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    first, column = expert.to(tl.int64) * WIDTH * (1 if ACTIVATION is None else 2), block * BLOCK + tl.arange(0, BLOCK)
    experts, expert_scales, rows = (
        experts + first * DEPTH,
        expert_scales + first * BLOCKS,
        pair.to(tl.int32) // PAIRS_A_ROW,
    )
    sums, up = tl.zeros([BLOCK_M, BLOCK], tl.float32), tl.zeros([BLOCK_M, BLOCK], tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inputs, input_scales = load_block(x, x_scales, rows, is_pair, start, DEPTH, X_BLOCKS)
        matrix, scales = load_block(experts, expert_scales, column, column < WIDTH, start, DEPTH, BLOCKS)
        sums += scaled_dot(inputs, input_scales, matrix, scales)
        if ACTIVATION is not None:
            matrix, scales = load_block(experts, expert_scales, WIDTH + column, column < WIDTH, start, DEPTH, BLOCKS)
            up += scaled_dot(inputs, input_scales, matrix, scales)
    if ACTIVATION is None:
        sums *= tl.load(weights + pair, is_pair, other=0.0).to(tl.float32)[:, None]
    else:
        sums = activated(sums, ACTIVATION) * up
        inner_scales = scale_for(sums, 1)
        tl.store(out_scales + pair[:, None] * tl.cdiv(WIDTH, BLOCK) + block, inner_scales, is_pair[:, None])
        sums /= inner_scales
    cells = out + pair[:, None] * WIDTH + column[None, :]
    tl.store(cells, sums.to(out.dtype.element_ty), is_pair[:, None] & (column < WIDTH)[None, :])


def _sorted(chosen: Tensor, count: int, tiles: dict[int, tuple[int, int]]) -> tuple[Tensor, Tensor, int, int, int]:
    """The pairs by expert, where each expert's begin, the most tiles, a tile's pairs, and its warps."""
    by_expert, order = chosen.flatten().to(torch.int16).sort()  # a radix sort, so narrow keys are quicker
    experts, pairs = torch.arange(count + 1, dtype=torch.int16, device=chosen.device), chosen.numel()
    block_m, warps = next(tile for most, tile in tiles.items() if pairs <= most * count)
    bounds = torch.searchsorted(by_expert, experts, out_int32=True)
    return order, bounds, pairs // block_m + min(count, pairs), block_m, warps


def mix_experts(x: Tensor, experts: Experts[Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    (count, hidden, width), pairs = experts.down.shape, chosen.numel()
    order, bounds, tiles, block_m, warps = _sorted(chosen, count, TILES)
    inner, out = x.new_empty(pairs, width), x.new_empty(pairs, hidden)
    for source, matrices, target, scales, activation, block_n in (
        (x, experts.gate_up, inner, None, experts.activation, 64),
        (inner, experts.down, out, weights.contiguous(), None, 128),
    ):
        _multiply[(tiles * triton.cdiv(target.shape[1], block_n),)](
            *(source, matrices.contiguous(), target, order, bounds, scales, source.stride(0)),
            *(activation, pairs // len(source), count, target.shape[1], source.shape[1]),
            *(triton.next_power_of_2(count), block_m, block_n, BLOCK_K),
            num_warps=warps,
            num_stages=4,
        )
    return out.view(len(x), -1, hidden).sum(1)


def mix_experts_fp8(x: Fp8, experts: Experts[Fp8], chosen: Tensor, weights: Tensor) -> Tensor:
    (count, hidden, width), pairs = experts.down.values.shape, chosen.numel()
    order, bounds, tiles, block_m, warps = _sorted(chosen, count, FP8_TILES)
    out = x.values.new_empty(pairs, hidden, dtype=x.dtype)
    inner = empty_fp8(out, pairs, width, "block")
    for source, matrices, target, target_scales, scales, activation in (
        (x, experts.gate_up, inner.values, inner.scales, None, experts.activation),
        (inner, experts.down, out, None, weights.contiguous(), None),
    ):
        _multiply_fp8[(tiles * triton.cdiv(target.shape[1], fp8.BLOCK),)](
            *(source.values, source.scales, matrices.values, matrices.scales, target, target_scales),
            *(order, bounds, scales, activation, pairs // len(source.values), count),
            *(target.shape[1], source.values.shape[1], source.scales.shape[1], matrices.scales.shape[2]),
            *(triton.next_power_of_2(count), block_m),
            num_warps=warps,
            num_stages=3,
        )
    return out.view(len(chosen), -1, hidden).sum(1)
