"""A mixture of experts as two grouped matrix products.

A pair is a token and one of its experts. Pairs are sorted by expert, and each program multiplies a tile of one expert's
pairs. The grid is the most tiles that there can be, so the host never learns how the tokens were routed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.gpu.pointwise import activated
from shardgen.kernels.layers import Experts

# By the most pairs that an expert has on average: the pairs in a tile, and warps.
TILES = {8: (16, 4), 96: (64, 4), 2**31: (128, 8)}
BLOCK_K = 64


@triton.jit
def _multiply(x, experts, out, order, bounds, weights, x_stride, ACTIVATION: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
              EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
              BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # fmt: skip
    """With an ACTIVATION an expert has gate and up matrices. With `weights` each pair's output is scaled."""
    tile, block = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK_N), tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_N)
    each = tl.arange(0, BLOCK_E)
    starts, stops = tl.load(bounds + each, each < EXPERTS, other=0), tl.load(bounds + each + 1, each < EXPERTS, other=0)
    tiles = tl.cdiv(stops - starts, BLOCK_M)
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(each == expert, starts + (tile - tiles_so_far + tiles) * BLOCK_M, 0), 0)
    line = first + tl.arange(0, BLOCK_M)
    is_pair = line < tl.load(bounds + expert + 1)
    pair = tl.load(order + line, is_pair, other=0)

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


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
    (count, hidden, width), pairs = experts.down.shape, chosen.numel()
    by_expert, order = chosen.flatten().to(torch.int16).sort()  # a radix sort, so narrow keys are quicker
    bounds = torch.searchsorted(by_expert, torch.arange(count + 1, dtype=torch.int16, device=x.device), out_int32=True)
    block_m, warps = next(tile for most, tile in TILES.items() if pairs <= most * count)
    tiles, inner, out = pairs // block_m + min(count, pairs), x.new_empty(pairs, width), x.new_empty(pairs, hidden)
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
