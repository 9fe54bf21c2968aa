"""Fused norm, rotary embedding and gated activation. Each computes in float32, and can give its output in FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels import fp8
from shardgen.kernels.fp8 import Fp8, Scaling
from shardgen.kernels.layers import Activation, Norm, Rotation

# About how many values one program handles.
TILE = 2048
# cuBLAS takes FP8 inputs with a multiple of so many rows.
ROW_MULTIPLE = 4
BLOCK, LARGEST, SMALLEST = tl.constexpr(fp8.BLOCK), tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.SMALLEST)


@triton.jit
def scale_for(values, AXIS: tl.constexpr):
    return tl.maximum(tl.max(tl.abs(values), AXIS, keep_dims=True), SMALLEST) / LARGEST


@triton.jit
def _tile(
    token_stride, head_stride, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr
):
    """This program's heads of one token: offsets in the input and in a dense output, and which are real."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    source = token * token_stride + head * head_stride + column
    return source, (token * HEADS + head) * SIZE + column, (head < HEADS) & (column < SIZE)


@triton.jit(do_not_specialize=["scale_stride"])
def _norm(x, update, weight, bias, out, out_fp8, out_scales, scale_stride, token_stride, head_stride, epsilon, scale,
          BLOCKS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
          BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    source, dense, real = _tile(token_stride, head_stride, HEADS, SIZE, BLOCK_H, BLOCK_D)
    values = tl.load(x + source, real, other=0.0).to(tl.float32)
    if update is not None:
        summed = ((values + tl.load(update + dense, real, other=0.0).to(tl.float32)) * scale).to(x.dtype.element_ty)
        tl.debug_barrier()  # in a narrow row, several warps load the same values
        tl.store(x + source, summed, real)
        values = summed.to(tl.float32)
    if bias is not None:
        values = tl.where(real, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    if weight is not None:
        values *= tl.load(weight + column, column < SIZE, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, column < SIZE, other=0.0)
    tl.store(out + dense, values.to(out.dtype.element_ty), real)
    if out_fp8 is not None:  # a token has one head
        LINES: tl.constexpr = 1 if BLOCKS == 1 else BLOCK_D // BLOCK
        blocks, line = tl.reshape(values, [LINES, BLOCK_D // LINES]), tl.arange(0, LINES)[:, None]
        scales = scale_for(blocks, 1)
        tl.store(out_scales + tl.program_id(0) + line.to(tl.int64) * scale_stride, scales, line < BLOCKS)
        tl.store(out_fp8 + dense, tl.reshape(blocks / scales, [1, BLOCK_D]).to(tl.float8e4nv), real)


@triton.jit
def _rotate(x, weight, cos, sin, out, epsilon, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
            ROTARY: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
            HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """Every load has the tile's shape and runs of RUN values, so all are wide and none changes its layout."""
    source, dense, real = _tile(TOKEN_STRIDE, HEAD_STRIDE, HEADS, SIZE, BLOCK_H, BLOCK_D)
    column = tl.broadcast_to(tl.arange(0, BLOCK_D)[None, :], BLOCK_H, BLOCK_D)
    turns, low = real & (column < ROTARY), column // HALF % 2 == 0
    to_partner = tl.max_constancy(tl.multiple_of(tl.where(low, HALF, -HALF), [RUN, RUN]), [1, RUN])
    values = tl.load(x + source, real, other=0.0).to(tl.float32)
    partner = tl.load(x + source + to_partner, turns, other=0.0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
        values *= inverse * tl.load(weight + column, real, other=0.0)
        partner *= inverse * tl.load(weight + column + to_partner, turns, other=0.0)
    angle = tl.program_id(0).to(tl.int64) * ROTARY + column
    values *= tl.load(cos + angle, turns, other=1.0).to(tl.float32)
    values += tl.where(low, -partner, partner) * tl.load(sin + angle, turns, other=0.0).to(tl.float32)
    tl.store(out + dense, values.to(out.dtype.element_ty), real)


@triton.jit
def activated(g, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi)
        g *= tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    elif ACTIVATION == "silu":
        g *= tl.sigmoid(g)
    else:
        g = tl.sigmoid(g)
    return g


@triton.jit
def _gated(gate, x, index, gate_head_stride, x_head_stride,
           ACTIVATION: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):  # fmt: skip
    """Of one token. With no ACTIVATION it is just x."""
    head, column, real = index // SIZE, index % SIZE, index < HEADS * SIZE
    values = tl.load(x + head * x_head_stride + column, real, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        values *= activated(
            tl.load(gate + head * gate_head_stride + column, real, other=0.0).to(tl.float32), ACTIVATION
        )
    return values


@triton.jit
def _gate(gate, x, out, gate_token_stride, gate_head_stride, x_token_stride, x_head_stride,
          ACTIVATION: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):  # fmt: skip
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate, x = gate + token * gate_token_stride, x + token * x_token_stride
    values = _gated(gate, x, index, gate_head_stride, x_head_stride, ACTIVATION, HEADS, SIZE)
    tl.store(out + token * (HEADS * SIZE) + index, values.to(out.dtype.element_ty), index < HEADS * SIZE)


@triton.jit(do_not_specialize=["scale_stride"])
def _gate_fp8(gate, x, out, out_scales, scale_stride, gate_token_stride, gate_head_stride, x_token_stride,
              x_head_stride, ACTIVATION: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr,
              LINES: tl.constexpr):  # fmt: skip
    """One token, LINES blocks at a time. A whole row does not fit in registers, so its scale takes a first pass."""
    token, line = tl.program_id(0).to(tl.int64), tl.arange(0, LINES)[:, None]
    gate, x, index = gate + token * gate_token_stride, x + token * x_token_stride, line * BLOCK + tl.arange(0, BLOCK)
    scales = tl.zeros([LINES, 1], tl.float32)
    if BLOCKS == 1:
        largest = tl.zeros([LINES, BLOCK], tl.float32)
        for start in range(0, HEADS * SIZE, LINES * BLOCK):
            values = _gated(gate, x, start + index, gate_head_stride, x_head_stride, ACTIVATION, HEADS, SIZE)
            largest = tl.maximum(largest, tl.abs(values))
        scales += scale_for(largest, None)
    for start in range(0, HEADS * SIZE, LINES * BLOCK):
        values = _gated(gate, x, start + index, gate_head_stride, x_head_stride, ACTIVATION, HEADS, SIZE)
        if BLOCKS > 1:
            scales = scale_for(values, 1)
        block = start // BLOCK + line
        tl.store(out_scales + token + block.to(tl.int64) * scale_stride, scales, block < BLOCKS)
        quantized = (values / scales).to(tl.float8e4nv)
        tl.store(out + token * (HEADS * SIZE) + start + index, quantized, start + index < HEADS * SIZE)


def empty_fp8(like: Tensor, rows: int, size: int, scaling: Scaling) -> Fp8:
    """Laid out as cuBLAS takes it: with room for ROW_MULTIPLE, and with each block's scales side by side."""
    padded, blocks = rows + -rows % ROW_MULTIPLE, fp8.blocks_of(size, scaling)
    scales = like.new_empty_strided((padded, blocks), (1, padded if blocks > 1 else 1), dtype=torch.float32)
    return Fp8(like.new_empty(padded, size, dtype=fp8.E4M3)[:rows], scales[:rows], like.dtype)


def _by_head(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[:, None]


def _tiling(x: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    tokens, heads, size = x.shape
    block_d = triton.next_power_of_2(size)
    block_h = min(triton.next_power_of_2(heads), max(1, TILE // block_d))
    sizes = {"HEADS": heads, "SIZE": size, "BLOCK_H": block_h, "BLOCK_D": block_d}
    return (tokens, triton.cdiv(heads, block_h)), sizes | {"num_warps": 8 if block_d > TILE else 4}


def norm(x: Tensor, norm: Norm, update: Tensor | None = None, scale: float = 1, quantized: Fp8 | None = None) -> Tensor:
    """Also fills `quantized`."""
    out, x = x.new_empty(x.shape), _by_head(x)
    grid, sizes = _tiling(x)
    _norm[grid](
        *(x, None if update is None else update.contiguous(), norm.weight, norm.bias, out),
        *((*quantized[:2], quantized.scales.stride(1)) if quantized else (None, None, 0)),
        *(*x.stride()[:2], float(norm.epsilon), float(scale), quantized.scales.shape[1] if quantized else 0),
        **sizes,
    )
    return out


def rotate(x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
    out = x.new_empty(x.shape)
    grid, sizes = _tiling(x)
    weight, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0)
    cos, sin, rotary = rotation.cos.contiguous(), rotation.sin.contiguous(), rotation.cos.shape[-1]
    half = rotary // rotation.sections // 2
    _rotate[grid](x, weight, cos, sin, out, float(epsilon), *x.stride()[:2], rotary, half, half & -half, **sizes)
    return out


def gate(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    out, gate, x = x.new_empty(x.shape), _by_head(gate), _by_head(x)
    tokens, heads, size = x.shape
    grid = (tokens, triton.cdiv(heads * size, TILE))
    _gate[grid](gate, x, out, *gate.stride()[:2], *x.stride()[:2], activation, heads, size, TILE)
    return out


def gate_fp8(gate: Tensor, x: Tensor, activation: Activation | None, scaling: Scaling) -> Fp8:
    gate, x = _by_head(gate), _by_head(x)
    tokens, heads, size = x.shape
    out = empty_fp8(x, tokens, heads * size, scaling)
    _gate_fp8[(tokens,)](
        *(gate, x, out.values, out.scales, out.scales.stride(1), *gate.stride()[:2], *x.stride()[:2]),
        *(activation, heads, size, out.scales.shape[1], 2 * TILE // fp8.BLOCK),
        num_warps=8,
    )
    return out
