"""A mixture of experts as two grouped matrix products.

A pair is a token and one of its experts. Pairs are sorted by expert, and each program multiplies a tile of one expert's
pairs. The grid is the most tiles that there can be, so the host never learns how the tokens were routed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.fp8 import Fp8
from shardgen.kernels.gpu.linear_fp8 import load_block, load_scales
from shardgen.kernels.gpu.pointwise import BLOCK, activated, empty_fp8, scale_for
from shardgen.kernels.layers import Experts


class Tile(NamedTuple):
    """Of a program. One of the first product has so many columns of the gate, and as many of the up matrix."""

    pairs: int
    columns: int
    warps: int
    stages: int = 4
    depth: int = 64


Tiles = tuple[Tile, Tile]  # for the first product, and for the second

# By the most pairs that an expert has on average.
TILES: dict[int, Tiles] = {
    8: (Tile(16, 64, 4), Tile(16, 128, 4)),
    96: (Tile(64, 64, 4), Tile(64, 128, 4)),
    2**31: (Tile(128, 64, 8), Tile(128, 128, 8)),
}
OTHER_TILES: dict[str, Tiles] = {
    "32x128": (Tile(32, 64, 4, 3, 128), Tile(32, 128, 4, 3, 128)),
    "64x256": (Tile(64, 128, 8), Tile(64, 256, 8)),
    "128x256": (Tile(128, 128, 8), Tile(128, 256, 8, 3)),
}
# In FP8 a tile's columns and depth are one block of scales.
FP8_TILES: dict[int, Tiles] = {8: (Tile(16, 128, 8, 3),) * 2, 2**31: (Tile(64, 128, 8, 3),) * 2}
OTHER_FP8_TILES: dict[str, Tiles] = {
    "32x128": (Tile(32, 128, 8, 3), Tile(32, 128, 4, 3)),
    "64x128": (Tile(64, 128, 8, 4), Tile(64, 128, 4, 3)),
    "128x128": (Tile(64, 128, 8, 4), Tile(128, 128, 8, 3)),
}


@triton.jit
def _route(logits, chosen, weights, stride, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr,
           BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr):  # fmt: skip
    """One token. NaN counts as the lowest score, so that its experts are still real and distinct."""
    token, expert, rank = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    scores = tl.load(logits + token * stride + expert, expert < EXPERTS, other=-float("inf")).to(tl.float32)
    shares = tl.exp(scores - tl.max(scores, 0))
    left = tl.where(expert < EXPERTS, tl.where(scores > -3e38, scores, -3e38), -float("inf"))
    picks, picked = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(left, 0)
        picks = tl.where(rank == place, best, picks)
        picked = tl.where(rank == place, tl.sum(tl.where(expert == best, shares, 0.0), 0), picked)
        left = tl.where(expert == best, -float("inf"), left)
    picked /= tl.sum(picked, 0) if NORMALISE else tl.sum(shares, 0)
    tl.store(chosen + token * TOP_K + rank, picks.to(tl.int64), rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, picked.to(weights.dtype.element_ty), rank < TOP_K)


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
def _scaled_dot(inputs, input_scales, matrix, scales, first, is_row, start, DEPTH: tl.constexpr, BLOCKS: tl.constexpr,
                ONE_SCALE: tl.constexpr):  # fmt: skip
    """With a block of the matrix's rows. Scales by row are left for the end."""
    rows = first + tl.arange(0, BLOCK)
    product = tl.dot(inputs, load_block(matrix, rows, is_row, start, DEPTH).T)
    if ONE_SCALE:
        input_scales *= tl.load(scales + first * BLOCKS + start // BLOCK)
    elif BLOCKS > 1:
        product *= load_scales(scales, rows, is_row, start, BLOCKS, 1, BLOCKS)[None, :]
    return product * input_scales[:, None]


@triton.jit(do_not_specialize=["block_stride", "out_block_stride"])
def _multiply_fp8(x, x_scales, experts, expert_scales, out, out_scales, order, bounds, weights, row_stride,
                  block_stride, out_block_stride, ACTIVATION: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
                  EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, X_BLOCKS: tl.constexpr,
                  BLOCKS: tl.constexpr, ONE_SCALE: tl.constexpr, BLOCK_E: tl.constexpr,
                  BLOCK_M: tl.constexpr):  # fmt: skip
    """As `_multiply`. A program has one block of outputs, so with an ACTIVATION it quantizes them itself."""
    tile, block = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK), tl.program_id(0) % tl.cdiv(WIDTH, BLOCK)
    expert, pair, is_pair = _pairs_of(tile, order, bounds, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    first, column = expert.to(tl.int64) * WIDTH * (1 if ACTIVATION is None else 2), block * BLOCK + tl.arange(0, BLOCK)
    experts, expert_scales = experts + first * DEPTH, expert_scales + first * BLOCKS
    rows, is_column = pair // PAIRS_A_ROW, column < WIDTH
    sums, up = tl.zeros([BLOCK_M, BLOCK], tl.float32), tl.zeros([BLOCK_M, BLOCK], tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inputs = load_block(x, rows, is_pair, start, DEPTH)
        scales = load_scales(x_scales, rows, is_pair, start, row_stride, block_stride, X_BLOCKS)
        own = block * BLOCK
        sums += _scaled_dot(inputs, scales, experts, expert_scales, own, is_column, start, DEPTH, BLOCKS, ONE_SCALE)
        if ACTIVATION is not None:
            own += WIDTH
            up += _scaled_dot(inputs, scales, experts, expert_scales, own, is_column, start, DEPTH, BLOCKS, ONE_SCALE)
    if BLOCKS == 1:
        sums *= tl.load(expert_scales + column, is_column, other=0.0)[None, :]
        if ACTIVATION is not None:
            up *= tl.load(expert_scales + WIDTH + column, is_column, other=0.0)[None, :]
    if ACTIVATION is None:
        sums *= tl.load(weights + pair, is_pair, other=0.0).to(tl.float32)[:, None]
    else:
        sums = activated(sums, ACTIVATION) * up
        inner_scales = scale_for(sums, 1)
        tl.store(out_scales + pair[:, None] + block.to(tl.int64) * out_block_stride, inner_scales, is_pair[:, None])
        sums /= inner_scales
    cells = out + pair[:, None] * WIDTH + column[None, :]
    tl.store(cells, sums.to(out.dtype.element_ty), is_pair[:, None] & (column < WIDTH)[None, :])


def route(logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    (tokens, count), block = logits.shape, triton.next_power_of_2
    chosen, weights = logits.new_empty(tokens, top_k, dtype=torch.int64), logits.new_empty(tokens, top_k)
    _route[(tokens,)](
        logits, chosen, weights, logits.stride(0), count, top_k, normalise, block(count), block(top_k), num_warps=1
    )
    return chosen, weights


def _sorted(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The pairs by expert, and where each expert's begin."""
    by_expert, order = chosen.flatten().to(torch.int16).sort()  # a radix sort, so narrow keys are quicker
    experts = torch.arange(count + 1, dtype=torch.int16, device=chosen.device)
    return order, torch.searchsorted(by_expert, experts, out_int32=True)


def _grid(pairs: int, count: int, columns: int, tile: Tile) -> tuple[int]:
    return ((pairs // tile.pairs + min(count, pairs)) * triton.cdiv(columns, tile.columns),)


def mix_experts(
    x: Tensor, experts: Experts[Tensor], chosen: Tensor, weights: Tensor, tiles: Tiles | None = None
) -> Tensor:
    (count, hidden, width), pairs = experts.down.shape, chosen.numel()
    first, second = tiles or next(own for most, own in TILES.items() if pairs <= most * count)
    (order, bounds), inner, out = _sorted(chosen, count), x.new_empty(pairs, width), x.new_empty(pairs, hidden)
    for source, matrices, target, scales, activation, tile in (
        (x, experts.gate_up, inner, None, experts.activation, first),
        (inner, experts.down, out, weights.contiguous(), None, second),
    ):
        _multiply[_grid(pairs, count, target.shape[1], tile)](
            *(source, matrices.contiguous(), target, order, bounds, scales, source.stride(0)),
            *(activation, pairs // len(source), count, target.shape[1], source.shape[1]),
            *(triton.next_power_of_2(count), tile.pairs, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out.view(len(x), -1, hidden).sum(1)


def mix_experts_fp8(
    x: Fp8, experts: Experts[Fp8], chosen: Tensor, weights: Tensor, tiles: Tiles | None = None
) -> Tensor:
    (count, hidden, width), pairs = experts.down.values.shape, chosen.numel()
    first, second = tiles or next(own for most, own in FP8_TILES.items() if pairs <= most * count)
    (order, bounds), out = _sorted(chosen, count), x.values.new_empty(pairs, hidden, dtype=x.dtype)
    inner = empty_fp8(out, pairs, width, "block")
    for source, matrices, target, target_scales, scales, activation, tile in (
        (x, experts.gate_up, inner.values, inner.scales, None, experts.activation, first),
        (inner, experts.down, out, None, weights.contiguous(), None, second),
    ):
        _multiply_fp8[_grid(pairs, count, target.shape[1], tile)](
            *(source.values, source.scales, matrices.values, matrices.scales, target, target_scales),
            *(order, bounds, scales, *source.scales.stride(), inner.scales.stride(1)),
            *(activation, pairs // len(source.values), count),
            *(target.shape[1], source.values.shape[1], source.scales.shape[1], matrices.scales.shape[2]),
            *(matrices.block_scales is not None, triton.next_power_of_2(count), tile.pairs),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out.view(len(chosen), -1, hidden).sum(1)
