"""A few tokens of the gated delta rule, in place on each row's slot.

The state is most of a decode step's traffic. fla's own step has no slot indices, and gathering and scattering
around it would triple that.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Queries
from shardgen.kernels.delta import UNIT_EPSILON
from shardgen.kernels.layers import DeltaLayer

# A state's columns are independent. This many are 128 contiguous bytes.
COLUMNS = 32


@triton.jit
def _step(channels, a, b, decay_rate, decay_bias, states, slots, bounds, counts, out,
          channels_stride, a_stride, b_stride, scale, WRITE: tl.constexpr,
          EPSILON: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_HEADS: tl.constexpr,
          VALUE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2)
    line, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    slot = tl.load(slots + row).to(tl.int64)
    cell = states + ((slot * VALUE_HEADS + head) * KEY_SIZE + line[:, None]) * VALUE_SIZE + column[None, :]
    real = (line < KEY_SIZE)[:, None] & (column < VALUE_SIZE)[None, :]
    state = tl.load(cell, real, other=0.0)

    first, count = tl.load(bounds + row).to(tl.int64), 1
    if counts is not None:
        count = tl.load(counts + row)
    for offset in range(count):
        token = first + offset
        token_channels = channels + token * channels_stride
        q = tl.load(token_channels + key_head * KEY_SIZE + line, line < KEY_SIZE, other=0.0).to(tl.float32)
        k = tl.load(token_channels + (KEY_HEADS + key_head) * KEY_SIZE + line, line < KEY_SIZE, other=0.0).to(
            tl.float32
        )
        v = tl.load(
            token_channels + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column, column < VALUE_SIZE, other=0.0
        )
        q *= tl.rsqrt(tl.sum(q * q, 0) + EPSILON) * scale
        k *= tl.rsqrt(tl.sum(k * k, 0) + EPSILON)

        x = tl.load(a + token * a_stride + head).to(tl.float32) + tl.load(decay_bias + head)
        softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        state *= tl.exp(tl.load(decay_rate + head) * softplus)
        state += k[:, None] * (beta * (v.to(tl.float32) - tl.sum(k[:, None] * state, 0)))[None, :]
        output = tl.sum(q[:, None] * state, 0).to(out.dtype.element_ty)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_SIZE + column, output, column < VALUE_SIZE)
    if WRITE:
        tl.store(cell, state, real)


def delta_step(
    convolved: Tensor,
    a: Tensor,
    b: Tensor,
    layer: DeltaLayer,
    decodes: Queries,
    counts: Tensor | None = None,
    write: bool = True,
) -> Tensor:
    """`counts` are the tokens to take of each sequence; without them, one."""
    convolved = convolved.contiguous()
    out = convolved.new_empty(len(convolved), layer.value_heads, layer.value_size)
    _step[triton.cdiv(layer.value_size, COLUMNS), layer.value_heads, len(decodes.slots)](
        *(convolved, a, b, layer.decay_rate, layer.decay_bias, layer.state, decodes.slots, decodes.bounds, counts, out),
        *(convolved.stride(0), a.stride(0), b.stride(0), layer.key_size**-0.5, write, UNIT_EPSILON),
        *(layer.key_heads, layer.key_size, layer.value_heads, layer.value_size),
        *(triton.next_power_of_2(layer.key_size), COLUMNS),
    )
    return out
