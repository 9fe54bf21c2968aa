"""A decode and its draft through the gated delta rule and its convolution, in place on each row's slot.

The state is most of a decode step's traffic. It is read once, brought up to date in registers, and seldom written.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Queries
from shardgen.kernels.delta import UNIT_EPSILON
from shardgen.kernels.layers import BUFFERED_UPDATES, DeltaLayer

# A state's columns are independent. This many are 128 contiguous bytes.
COLUMNS = 32
# Buffered updates are replayed so many at a time, which is the least that `tl.dot` takes.
UPDATES = 16
CHANNELS = 1024


@triton.jit
def _convolve(channels, weight, recent, slots, bounds, places, out, channels_stride,
              SIZE: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    row, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real, first = channel < SIZE, tl.load(bounds + row).to(tl.int64)
    ring = recent + tl.load(slots + row).to(tl.int64) * (RING * SIZE) + channel
    for offset in range(tl.load(bounds + row + 1) - tl.load(bounds + row)):
        token, total = first + offset, tl.zeros([BLOCK], tl.float32)
        place = tl.load(places + token)
        for lag in tl.static_range(WIDTH):
            x = tl.load(channels + (token - lag) * channels_stride + channel, real & (offset >= lag), other=0.0)
            if lag == 0:
                tl.store(ring + place % RING * SIZE, x, real)
            earlier = tl.load(ring + (place + RING - lag) % RING * SIZE, real & (offset < lag), other=0.0)
            tap = tl.load(weight + channel * WIDTH + WIDTH - 1 - lag, real, other=0.0)
            total += (x.to(tl.float32) + earlier.to(tl.float32)) * tap.to(tl.float32)
        tl.store(out + token * SIZE + channel, (total * tl.sigmoid(total)).to(out.dtype.element_ty), real)


@triton.jit
def _step(channels, a, b, decay_rate, decay_bias, states, keys, writes, decays, slots, bounds, places, buffered, out,
          channels_stride, a_stride, b_stride, scale, EPSILON: tl.constexpr, RING: tl.constexpr, FULL: tl.constexpr,
          KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
          BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_U: tl.constexpr):  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2)
    first, count = tl.load(bounds + row).to(tl.int64), tl.load(bounds + row + 1) - tl.load(bounds + row)
    if count == 0:
        return
    line, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_line, is_column, key_head = line < KEY_SIZE, column < VALUE_SIZE, head // (VALUE_HEADS // KEY_HEADS)
    slot, place, waiting = tl.load(slots + row).to(tl.int64), tl.load(places + first), tl.load(buffered + row)
    cell = states + (slot * VALUE_HEADS + head) * (KEY_SIZE * VALUE_SIZE) + line[:, None] * VALUE_SIZE + column[None, :]
    state = tl.load(cell, is_line[:, None] & is_column[None, :], other=0.0)
    keys += (slot * RING * KEY_HEADS + key_head) * KEY_SIZE
    writes += (slot * RING * VALUE_HEADS + head) * VALUE_SIZE
    decays += slot * RING * VALUE_HEADS + head

    for start in range(place - waiting, place, BLOCK_U):
        earlier = start + tl.arange(0, BLOCK_U)
        entries, is_update = earlier % RING, earlier < place
        old_keys = keys + entries[None, :] * (KEY_HEADS * KEY_SIZE) + line[:, None]
        old_writes = writes + entries[:, None] * (VALUE_HEADS * VALUE_SIZE) + column[None, :]
        ks = tl.load(old_keys, is_line[:, None] & is_update[None, :], other=0.0).to(tl.float32)
        gs = tl.load(decays + entries * VALUE_HEADS, is_update, other=0.0)
        fade = tl.exp(tl.cumsum(gs, 0, reverse=True) - gs) * tl.rsqrt(tl.sum(ks * ks, 0) + EPSILON)
        faded = tl.load(old_writes, is_update[:, None] & is_column[None, :], other=0.0) * fade[:, None]
        # On tensor cores, and nearly as exact as float32.
        state = tl.dot(ks, faded, state * tl.exp(tl.sum(gs, 0)), input_precision="tf32x3")
    if waiting >= FULL:
        tl.store(cell, state, is_line[:, None] & is_column[None, :])

    for offset in range(count):
        token, entry = first + offset, (place + offset) % RING
        inputs = channels + token * channels_stride
        q = tl.load(inputs + key_head * KEY_SIZE + line, is_line, other=0.0).to(tl.float32)
        key = tl.load(inputs + (KEY_HEADS + key_head) * KEY_SIZE + line, is_line, other=0.0)
        v = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column, is_column, other=0.0)
        k = key.to(tl.float32)
        q *= tl.rsqrt(tl.sum(q * q, 0) + EPSILON) * scale
        k *= tl.rsqrt(tl.sum(k * k, 0) + EPSILON)

        x = tl.load(a + token * a_stride + head).to(tl.float32) + tl.load(decay_bias + head)
        g = tl.load(decay_rate + head) * (tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x))))
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        state *= tl.exp(g)
        write = beta * (v.to(tl.float32) - tl.sum(k[:, None] * state, 0))
        state += k[:, None] * write[None, :]
        output = tl.sum(q[:, None] * state, 0).to(out.dtype.element_ty)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_SIZE + column, output, is_column)
        tl.store(writes + entry * (VALUE_HEADS * VALUE_SIZE) + column, write, is_column)
        if tl.program_id(0) == 0:
            tl.store(decays + entry * VALUE_HEADS, g)
            tl.store(
                keys + entry * (KEY_HEADS * KEY_SIZE) + line, key, is_line & (head % (VALUE_HEADS // KEY_HEADS) == 0)
            )


def convolution_step(channels: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
    out, (size, width) = channels.new_empty(channels.shape), layer.conv_weight.shape
    _convolve[triton.cdiv(size, CHANNELS), len(decodes.slots)](
        *(channels, layer.conv_weight.contiguous(), layer.recent, decodes.slots, decodes.bounds, decodes.places, out),
        *(channels.stride(0), size, width, layer.recent.shape[1], CHANNELS),
    )
    return out


def delta_step(convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
    # A graph with drafts may have filler that belongs to no sequence. It must not be NaN when it reaches a router.
    new = convolved.new_zeros if decodes.max_per_sequence > 1 else convolved.new_empty
    out = new(len(convolved), layer.value_heads, layer.value_size)
    _step[triton.cdiv(layer.value_size, COLUMNS), layer.value_heads, len(decodes.slots)](
        *(convolved, a, b, layer.decay_rate, layer.decay_bias, layer.state, layer.keys, layer.writes, layer.decays),
        *(decodes.slots, decodes.bounds, decodes.places, decodes.buffered, out),
        *(convolved.stride(0), a.stride(0), b.stride(0), layer.key_size**-0.5, UNIT_EPSILON),
        *(layer.keys.shape[1], BUFFERED_UPDATES, layer.key_heads, layer.key_size, layer.value_heads, layer.value_size),
        *(max(UPDATES, triton.next_power_of_2(layer.key_size)), COLUMNS, UPDATES),
        num_stages=1,
    )
    return out
