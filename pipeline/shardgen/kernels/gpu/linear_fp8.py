"""Matrix products on FP8 tensor cores. Each block's product is scaled, and then added up in float32."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels import fp8
from shardgen.kernels.fp8 import Fp8
from shardgen.kernels.gpu.pointwise import BLOCK, ROW_MULTIPLE

# By the most tokens: the tokens and outputs in a tile, and warps. Few tokens need narrow tiles to fill the GPU.
TILES = {16: (16, 32, 4), 256: (64, 64, 4), 2**31: (128, 128, 8)}
# So many tiles of tokens go together through the weights, which then come from the L2 cache.
TILES_TOGETHER = 8
# torch's kernel takes sizes that are multiples of this.
ALIGNMENT = 16


@triton.jit
def load_block(values, rows, is_row, start, DEPTH: tl.constexpr):
    """The block from `start` of each of these rows."""
    step = start + tl.arange(0, BLOCK)[None, :]
    real = is_row[:, None] if DEPTH // BLOCK * BLOCK == DEPTH else is_row[:, None] & (step < DEPTH)
    return tl.load(values + rows[:, None] * DEPTH + step, real, other=0.0)


@triton.jit
def load_scales(scales, rows, is_row, start, row_stride, block_stride, BLOCKS: tl.constexpr):
    if BLOCKS > 1:
        scales += tl.cast(start // BLOCK, tl.int64) * block_stride
    return tl.load(scales + rows * row_stride, is_row, other=0.0)


@triton.jit(do_not_specialize=["tokens", "block_stride"])
def _linear_fp8(x, x_scales, matrix, matrix_scales, bias, out, tokens, row_stride, block_stride, WIDTH: tl.constexpr,
                DEPTH: tl.constexpr, BLOCKS: tl.constexpr, ONE_SCALE: tl.constexpr, TOGETHER: tl.constexpr,
                BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):  # fmt: skip
    """With ONE_SCALE, a tile's outputs share each block's scale."""
    tile, block = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), TOGETHER)
    first, line, column = tile.to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_M), block * BLOCK_N + tl.arange(0, BLOCK_N)
    x, x_scales, out = x + first * DEPTH, x_scales + first * row_stride, out + first * WIDTH
    sums, is_line, is_column = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), first + line < tokens, column < WIDTH
    for start in range(0, DEPTH, BLOCK):
        inputs = load_block(x, line, is_line, start, DEPTH)
        product = tl.dot(inputs, load_block(matrix, column, is_column, start, DEPTH).T)
        scales = load_scales(x_scales, line, is_line, start, row_stride, block_stride, BLOCKS)
        if ONE_SCALE:
            sums += product * (scales * tl.load(matrix_scales + block * BLOCK_N * BLOCKS + start // BLOCK))[:, None]
        else:
            sums += product * scales[:, None] * load_scales(matrix_scales, column, is_column, start, BLOCKS, 1, BLOCKS)
    if bias is not None:
        sums += tl.load(bias + column, is_column, other=0.0).to(tl.float32)[None, :]
    cells = out + line[:, None] * WIDTH + column[None, :]
    tl.store(cells, sums.to(out.dtype.element_ty), is_line[:, None] & is_column[None, :])


def linear(x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
    """torch has a tuned kernel for scales by row."""
    tokens, (width, depth) = len(x.values), weight.values.shape
    if weight.scaling == "row" and x.dtype == torch.bfloat16 and not (width % ALIGNMENT or depth % ALIGNMENT):
        return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.view(1, -1), bias, out_dtype=x.dtype)
    block_m, block_n, warps = next(tile for most, tile in TILES.items() if tokens <= most)
    out = x.values.new_empty(tokens, width, dtype=x.dtype)
    _linear_fp8[triton.cdiv(width, block_n), triton.cdiv(tokens, block_m)](
        *(x.values, x.scales, weight.values, weight.scales, bias, out, tokens, *x.scales.stride()),
        *(width, depth, x.scales.shape[1], weight.block_scales is not None, TILES_TOGETHER, block_m, block_n),
        num_warps=warps,
        num_stages=4,
    )
    return out


def linear_in_cublas(x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
    """By block, where cuBLASLt takes the shapes."""
    (tokens, depth), blocks = x.values.shape, x.scales.shape[1]
    if weight.block_scales is None or not fp8.suits_cublas(*weight.values.shape):
        return linear(x, weight, bias)
    padded = tokens + -tokens % ROW_MULTIPLE
    if x.scales.stride() == (1, padded):  # `empty_fp8` has left room. What is in those rows reaches only their outputs
        values = x.values.as_strided((padded, depth), (depth, 1))
        scales = x.scales.as_strided((padded, blocks), (1, padded))
    else:
        values = F.pad(x.values.view(torch.uint8), (0, 0, 0, padded - tokens)).view(fp8.E4M3)
        scales = F.pad(x.scales.T, (0, padded - tokens)).contiguous().T
    out = torch._scaled_mm(values, weight.values.T, scales, weight.block_scales.T, out_dtype=x.dtype)[:tokens]
    return out if bias is None else out.add_(bias)
