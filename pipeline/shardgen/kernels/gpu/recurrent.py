"""A decode and its draft through the gated delta rule and its convolution, in place on each row's slot.

The state is most of a decode step's traffic. The buffered kernel reads it once and seldom writes it. The plain one
holds it in registers, and suits a layer that writes it in every step.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Queries
from shardgen.kernels.delta import UNIT_EPSILON
from shardgen.kernels.layers import DeltaLayer

# A state's columns are independent. The plain kernel takes so many, which are 128 contiguous bytes.
COLUMNS = 32
# The buffered kernel streams a state so many lines at a time.
LINES = 16
CHANNELS = 1024
EPSILON = tl.constexpr(UNIT_EPSILON)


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
def _to_unit(x):
    """The factor that normalises it."""
    return tl.rsqrt(tl.sum(x * x) + EPSILON)


@triton.jit
def _gates(a, b, decay_rate, decay_bias):
    """As `DeltaLayer.gates`, from pointers."""
    x = tl.load(a).to(tl.float32) + tl.load(decay_bias)
    softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return tl.load(decay_rate) * softplus, tl.sigmoid(tl.load(b).to(tl.float32))


@triton.jit
def _replayed(state, keys, writes, decays, first, stop, line, column, RING: tl.constexpr, KEY_HEADS: tl.constexpr,
              KEY_SIZE: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
              BLOCK_K: tl.constexpr):  # fmt: skip
    """These lines and columns of a state, after the buffered updates of the places from `first` to `stop`."""
    whole = tl.arange(0, BLOCK_K)
    for earlier in range(first, stop):
        entry = earlier % RING
        key = keys + entry * (KEY_HEADS * KEY_SIZE)
        to_unit = _to_unit(tl.load(key + whole, whole < KEY_SIZE, other=0.0).to(tl.float32))
        write = tl.load(writes + entry * (VALUE_HEADS * VALUE_SIZE) + column, column < VALUE_SIZE, other=0.0) * to_unit
        k = tl.load(key + line, line < KEY_SIZE, other=0.0).to(tl.float32)
        state = state * tl.exp(tl.load(decays + entry * VALUE_HEADS)) + k[:, None] * write[None, :]
    return state


@triton.jit
def _plain_step(channels, a, b, decay_rate, decay_bias, states, keys, writes, decays, slots, bounds, places, buffered,
                out, channels_stride, a_stride, b_stride, scale, RING: tl.constexpr, FULL: tl.constexpr,
                KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
                BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):  # fmt: skip
    """One block of one head's columns. A token's update reaches memory a step late, so a draft can be rejected."""
    head, row = tl.program_id(1), tl.program_id(2)
    first, count = tl.load(bounds + row).to(tl.int64), tl.load(bounds + row + 1) - tl.load(bounds + row)
    if count == 0:
        return
    line, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_line, is_column, key_head = line < KEY_SIZE, column < VALUE_SIZE, head // (VALUE_HEADS // KEY_HEADS)
    slot, place, waiting = tl.load(slots + row).to(tl.int64), tl.load(places + first), tl.load(buffered + row)
    states += (slot * VALUE_HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    keys += (slot * RING * KEY_HEADS + key_head) * KEY_SIZE
    writes += (slot * RING * VALUE_HEADS + head) * VALUE_SIZE
    decays += slot * RING * VALUE_HEADS + head

    cell, is_cell = line[:, None] * VALUE_SIZE + column[None, :], is_line[:, None] & is_column[None, :]
    state = _replayed(tl.load(states + cell, is_cell, other=0.0), keys, writes, decays, place - waiting, place, line,
                      column, RING, KEY_HEADS, KEY_SIZE, VALUE_HEADS, VALUE_SIZE, BLOCK_K)  # fmt: skip
    if waiting >= FULL:
        tl.store(states + cell, state, is_cell)

    for offset in range(count):
        token, entry = first + offset, (place + offset) % RING
        inputs = channels + token * channels_stride
        key = tl.load(inputs + (KEY_HEADS + key_head) * KEY_SIZE + line, is_line, other=0.0)
        v = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column, is_column, other=0.0)
        g, beta = _gates(a + token * a_stride + head, b + token * b_stride + head, decay_rate + head, decay_bias + head)
        k = key.to(tl.float32) * _to_unit(key.to(tl.float32))
        state *= tl.exp(g)
        write = beta * (v.to(tl.float32) - tl.sum(k[:, None] * state, 0))
        state += k[:, None] * write[None, :]
        q = tl.load(inputs + key_head * KEY_SIZE + line, is_line, other=0.0).to(tl.float32)
        output = (tl.sum(q[:, None] * state, 0) * (_to_unit(q) * scale)).to(out.dtype.element_ty)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_SIZE + column, output, is_column)
        tl.store(writes + entry * (VALUE_HEADS * VALUE_SIZE) + column, write, is_column)
        if tl.program_id(0) == 0:
            tl.store(decays + entry * VALUE_HEADS, g)
            is_owner = head % (VALUE_HEADS // KEY_HEADS) == 0
            tl.store(keys + entry * (KEY_HEADS * KEY_SIZE) + line, key, is_line & is_owner)


@triton.jit
def _buffered_step(channels, a, b, decay_rate, decay_bias, states, keys, writes, decays, slots, bounds, places,
                   buffered, out, channels_stride, a_stride, b_stride, scale, RING: tl.constexpr, FULL: tl.constexpr,
                   KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_HEADS: tl.constexpr,
                   VALUE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
                   LINES: tl.constexpr):  # fmt: skip
    """One head. It multiplies the stored state by k and q, and corrects those two vectors from the buffer."""
    head, row = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(bounds + row).to(tl.int64), tl.load(bounds + row + 1) - tl.load(bounds + row)
    if count == 0:
        return
    whole, column = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    is_key, is_column, key_head = whole < KEY_SIZE, column < VALUE_SIZE, head // (VALUE_HEADS // KEY_HEADS)
    slot, place, waiting = tl.load(slots + row).to(tl.int64), tl.load(places + first), tl.load(buffered + row)
    states += (slot * VALUE_HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    keys += (slot * RING * KEY_HEADS + key_head) * KEY_SIZE
    writes += (slot * RING * VALUE_HEADS + head) * VALUE_SIZE
    decays += slot * RING * VALUE_HEADS + head

    if waiting >= FULL:
        for start in range(0, KEY_SIZE, LINES):
            line = start + tl.arange(0, LINES)
            cells = states + line[:, None] * VALUE_SIZE + column[None, :]
            is_cell = (line < KEY_SIZE)[:, None] & is_column[None, :]
            state = _replayed(tl.load(cells, is_cell, other=0.0), keys, writes, decays, place - waiting, place, line,
                              column, RING, KEY_HEADS, KEY_SIZE, VALUE_HEADS, VALUE_SIZE, BLOCK_K)  # fmt: skip
            tl.store(cells, state, is_cell)
    oldest = tl.where(waiting >= FULL, place, place - waiting)

    for offset in range(count):
        tl.debug_barrier()  # it reads the state and the updates that it has just written
        token = first + offset
        query = channels + token * channels_stride + key_head * KEY_SIZE
        by_k, by_q = tl.zeros([BLOCK_V], tl.float32), tl.zeros([BLOCK_V], tl.float32)
        for start in range(0, KEY_SIZE, LINES):
            line = start + tl.arange(0, LINES)
            is_cell = (line < KEY_SIZE)[:, None] & is_column[None, :]
            state = tl.load(states + line[:, None] * VALUE_SIZE + column[None, :], is_cell, other=0.0)
            q_part = tl.load(query + line, line < KEY_SIZE, other=0.0).to(tl.float32)
            k_part = tl.load(query + KEY_HEADS * KEY_SIZE + line, line < KEY_SIZE, other=0.0).to(tl.float32)
            by_k += tl.sum(k_part[:, None] * state, 0)
            by_q += tl.sum(q_part[:, None] * state, 0)

        key = tl.load(query + KEY_HEADS * KEY_SIZE + whole, is_key, other=0.0)
        q, k = tl.load(query + whole, is_key, other=0.0).to(tl.float32), key.to(tl.float32)
        for earlier in range(oldest, place + offset):
            # This step's keys are buffered by another head's program, so they are taken from the input.
            old_entry, in_input = earlier % RING, query - (place + offset - earlier) * channels_stride
            old = tl.load(keys + old_entry * (KEY_HEADS * KEY_SIZE) + whole, is_key & (earlier < place), other=0.0)
            new = tl.load(in_input + KEY_HEADS * KEY_SIZE + whole, is_key & (earlier >= place), other=0.0)
            old_k = old.to(tl.float32) + new.to(tl.float32)
            old_write = tl.load(writes + old_entry * (VALUE_HEADS * VALUE_SIZE) + column, is_column, other=0.0)
            fade, to_unit = tl.exp(tl.load(decays + old_entry * VALUE_HEADS)), _to_unit(old_k)
            by_k = by_k * fade + tl.sum(k * old_k) * to_unit * old_write
            by_q = by_q * fade + tl.sum(q * old_k) * to_unit * old_write

        value = channels + token * channels_stride + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
        g, beta = _gates(a + token * a_stride + head, b + token * b_stride + head, decay_rate + head, decay_bias + head)
        k_to_unit, entry = _to_unit(k), (place + offset) % RING
        write = beta * (tl.load(value + column, is_column, other=0.0).to(tl.float32) - by_k * (tl.exp(g) * k_to_unit))
        output = (by_q * tl.exp(g) + tl.sum(q * k) * k_to_unit * write) * (_to_unit(q) * scale)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_SIZE + column, output.to(out.dtype.element_ty), is_column)
        tl.store(writes + entry * (VALUE_HEADS * VALUE_SIZE) + column, write, is_column)
        tl.store(decays + entry * VALUE_HEADS, g)
        tl.store(keys + entry * (KEY_HEADS * KEY_SIZE) + whole, key, is_key & (head % (VALUE_HEADS // KEY_HEADS) == 0))


def convolution_step(channels: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
    out, (size, width) = channels.new_empty(channels.shape), layer.conv_weight.shape
    _convolve[triton.cdiv(size, CHANNELS), len(decodes.slots)](
        *(channels, layer.conv_weight.contiguous(), layer.recent, decodes.slots, decodes.bounds, decodes.places, out),
        *(channels.stride(0), size, width, layer.recent.shape[1], CHANNELS),
    )
    return out


def delta_step(
    convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, decodes: Queries, plain: bool = False
) -> Tensor:
    # A graph with drafts may have filler that belongs to no sequence. It must not be NaN when it reaches a router.
    new = convolved.new_zeros if decodes.max_per_sequence > 1 else convolved.new_empty
    out, rows = new(len(convolved), layer.value_heads, layer.value_size), len(decodes.slots)
    arguments = (
        *(convolved, a, b, layer.decay_rate, layer.decay_bias, layer.state, layer.keys, layer.writes, layer.decays),
        *(decodes.slots, decodes.bounds, decodes.places, decodes.buffered, out),
        *(convolved.stride(0), a.stride(0), b.stride(0), layer.key_size**-0.5, layer.keys.shape[1]),
        *(layer.write_interval, layer.key_heads, layer.key_size, layer.value_heads, layer.value_size),
        triton.next_power_of_2(layer.key_size),
    )
    # With one warp, no sum needs shared memory or a barrier.
    if plain:
        blocks = triton.cdiv(layer.value_size, COLUMNS)
        _plain_step[blocks, layer.value_heads, rows](*arguments, COLUMNS, num_warps=1, num_stages=1)
    else:
        columns = triton.next_power_of_2(layer.value_size)
        _buffered_step[layer.value_heads, rows](*arguments, columns, LINES, num_warps=1, num_stages=1)
    return out
