"""Matrix products on FP8 tensor cores. Each block's product is scaled, and then added up in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.fp8 import Fp8
from shardgen.kernels.gpu.pointwise import BLOCK

# By the most tokens: the tokens and outputs in a tile, and warps. Few tokens need narrow tiles to fill the GPU.
TILES = {16: (16, 32, 4), 256: (64, 64, 4), 2**31: (128, 128, 8)}
# So many tiles of tokens go together through the weights, which then come from the L2 cache.
TILES_TOGETHER = 8
# torch's kernel takes sizes that are multiples of this.
ALIGNMENT = 16


@triton.jit
def load_block(values, scales, rows, is_row, start, DEPTH: tl.constexpr, BLOCKS: tl.constexpr):
    """The block from `start` of each of these rows, and its scale."""
    step = start + tl.arange(0, BLOCK)[None, :]
    real = is_row[:, None] if DEPTH // BLOCK * BLOCK == DEPTH else is_row[:, None] & (step < DEPTH)
    block = tl.load(values + rows[:, None] * DEPTH + step, real, other=0.0)
    return block, tl.load(scales + rows * BLOCKS + (start // BLOCK if BLOCKS > 1 else 0), is_row, other=0.0)


@triton.jit
def scaled_dot(inputs, input_scales, weights, weight_scales):
    return tl.dot(inputs, weights.T) * input_scales[:, None] * weight_scales[None, :]


@triton.jit(do_not_specialize=["tokens"])
def _linear_fp8(x, x_scales, matrix, matrix_scales, bias, out, tokens, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
                BLOCKS: tl.constexpr, TOGETHER: tl.constexpr,
                BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):  # fmt: skip
    tile, block = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), TOGETHER)
    line, column = tile * BLOCK_M + tl.arange(0, BLOCK_M), block * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, DEPTH, BLOCK):
        inputs, input_scales = load_block(x, x_scales, line, line < tokens, start, DEPTH, BLOCKS)
        weights, weight_scales = load_block(matrix, matrix_scales, column, column < WIDTH, start, DEPTH, BLOCKS)
        sums += scaled_dot(inputs, input_scales, weights, weight_scales)
    if bias is not None:
        sums += tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)[None, :]
    cells = out + line[:, None].to(tl.int64) * WIDTH + column[None, :]
    tl.store(cells, sums.to(out.dtype.element_ty), (line < tokens)[:, None] & (column < WIDTH)[None, :])


def linear(x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
    """torch has a tuned kernel for scales by row."""
    tokens, (width, depth) = len(x.values), weight.values.shape
    if weight.scaling == "row" and x.dtype == torch.bfloat16 and not (width % ALIGNMENT or depth % ALIGNMENT):
        return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.view(1, -1), bias, out_dtype=x.dtype)
    block_m, block_n, warps = next(tile for most, tile in TILES.items() if tokens <= most)
    out = x.values.new_empty(tokens, width, dtype=x.dtype)
    _linear_fp8[triton.cdiv(width, block_n), triton.cdiv(tokens, block_m)](
        *(x.values, x.scales, weight.values, weight.scales, bias, out, tokens),
        *(width, depth, x.scales.shape[1], TILES_TOGETHER, block_m, block_n),
        num_warps=warps,
        num_stages=4,
    )
    return out
