"""Fused norm, rotary embedding and gated activation. Each reads its input once and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.layers import Activation, Norm, Rotation

# About how many values one program handles.
TILE = 2048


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


@triton.jit
def _norm(x, update, weight, bias, out, token_stride, head_stride, epsilon, scale,
          HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    source, dense, real = _tile(token_stride, head_stride, HEADS, SIZE, BLOCK_H, BLOCK_D)
    values = tl.load(x + source, real, other=0.0).to(tl.float32)
    if update is not None:
        summed = ((values + tl.load(update + dense, real, other=0.0).to(tl.float32)) * scale).to(x.dtype.element_ty)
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


@triton.jit
def _rotate(x, weight, cos, sin, out, token_stride, head_stride, epsilon, ROTARY: tl.constexpr, HALF: tl.constexpr,
            HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    source, dense, real = _tile(token_stride, head_stride, HEADS, SIZE, BLOCK_H, BLOCK_D)
    column = tl.arange(0, BLOCK_D)[None, :]
    turns, low = column < ROTARY, column % (2 * HALF) < HALF
    to_partner = tl.where(low, HALF, -HALF)
    values = tl.load(x + source, real, other=0.0).to(tl.float32)
    partner = tl.load(x + source + to_partner, real & turns, other=0.0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
        values *= inverse * tl.load(weight + column, column < SIZE, other=0.0)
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
def _gate(gate, x, out, gate_token_stride, gate_head_stride, x_token_stride, x_head_stride,
          ACTIVATION: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column, real = index // SIZE, index % SIZE, index < HEADS * SIZE
    g = tl.load(gate + token * gate_token_stride + head * gate_head_stride + column, real, other=0.0).to(tl.float32)
    g = activated(g, ACTIVATION)
    g *= tl.load(x + token * x_token_stride + head * x_head_stride + column, real, other=0.0).to(tl.float32)
    tl.store(out + token * (HEADS * SIZE) + index, g.to(out.dtype.element_ty), real)


def _by_head(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x[:, None]


def _tiling(x: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    tokens, heads, size = x.shape
    block_d = triton.next_power_of_2(size)
    block_h = min(triton.next_power_of_2(heads), max(1, TILE // block_d))
    sizes = {"HEADS": heads, "SIZE": size, "BLOCK_H": block_h, "BLOCK_D": block_d}
    return (tokens, triton.cdiv(heads, block_h)), sizes | {"num_warps": 8 if block_d > TILE else 4}


def norm(x: Tensor, norm: Norm, update: Tensor | None = None, scale: float = 1) -> Tensor:
    out, x = x.new_empty(x.shape), _by_head(x)
    grid, sizes = _tiling(x)
    update = None if update is None else update.contiguous()
    _norm[grid](x, update, norm.weight, norm.bias, out, *x.stride()[:2], float(norm.epsilon), float(scale), **sizes)
    return out


def rotate(x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
    out = x.new_empty(x.shape)
    grid, sizes = _tiling(x)
    weight, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0)
    cos, sin, rotary = rotation.cos.contiguous(), rotation.sin.contiguous(), rotation.cos.shape[-1]
    half = rotary // rotation.sections // 2
    _rotate[grid](x, weight, cos, sin, out, *x.stride()[:2], float(epsilon), rotary, half, **sizes)
    return out


def gate(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    out, gate, x = x.new_empty(x.shape), _by_head(gate), _by_head(x)
    tokens, heads, size = x.shape
    grid = (tokens, triton.cdiv(heads * size, TILE))
    _gate[grid](gate, x, out, *gate.stride()[:2], *x.stride()[:2], activation, heads, size, TILE)
    return out
