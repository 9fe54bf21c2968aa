"""Attention within each of a pass's packed pictures."""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Pictures
from shardgen.kernels.gpu.paged import MIN_BLOCK, block_for

BLOCK_Q, BLOCK_K = 128, 64
# With no more registers than this, two programs fit on a processor, and one's softmax overlaps the other's products.
TWO_PROGRAMS_REGISTERS = 128
# cuDNN builds a plan for each longest length, so that is rounded up to a multiple of this.
LENGTH_MULTIPLE = 1024
LOG2_E = 1.4426950408889634


@triton.jit
def _load(start, lines, is_line, STRIDE: tl.constexpr, SIZE: tl.constexpr, FIRST: tl.constexpr, COLUMNS: tl.constexpr):
    column = FIRST + tl.arange(0, COLUMNS)[None, :]
    return tl.load(start + lines[:, None] * STRIDE + column, is_line[:, None] & (column < SIZE), other=0.0)


@triton.jit
def _attend_picture(q, k, v, out, bounds, scale, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
                    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr,
                    REST: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):  # fmt: skip
    """One block of one picture's patches, for one head.

    Blocks are powers of two, and the usual head has 72 columns. So it is taken as 64 and 16, not padded to 128.
    """
    block, head, picture = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(bounds + picture).to(tl.int64)
    length = (tl.load(bounds + picture + 1) - start).to(tl.int32)
    if block * BLOCK_Q >= length:
        return
    q += start * Q_STRIDE + head * SIZE
    k += start * K_STRIDE + head // GROUP * SIZE
    v += start * V_STRIDE + head // GROUP * SIZE
    line = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q_main, main = _load(q, line, line < length, Q_STRIDE, SIZE, 0, MAIN), tl.zeros([BLOCK_Q, MAIN], tl.float32)
    if REST:
        q_rest, rest = _load(q, line, line < length, Q_STRIDE, SIZE, MAIN, REST), tl.zeros([BLOCK_Q, REST], tl.float32)

    best, total = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    for first in range(0, length, BLOCK_K):
        seen = first + tl.arange(0, BLOCK_K)
        there = seen < length
        scores = tl.dot(q_main, tl.trans(_load(k, seen, there, K_STRIDE, SIZE, 0, MAIN)), input_precision="ieee")
        if REST:
            keys = _load(k, seen, there, K_STRIDE, SIZE, MAIN, REST)
            scores = tl.dot(q_rest, tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(there[None, :], scores * scale, -1e30)
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * fade + tl.sum(weights, 1)
        rounded = weights.to(v.dtype.element_ty)
        values = _load(v, seen, there, V_STRIDE, SIZE, 0, MAIN)
        main = tl.dot(rounded, values, main * fade[:, None], input_precision="ieee")
        if REST:
            more_values = _load(v, seen, there, V_STRIDE, SIZE, MAIN, REST)
            rest = tl.dot(rounded, more_values, rest * fade[:, None], input_precision="ieee")

    out += ((start + line[:, None]) * HEADS + head) * SIZE
    column, is_line = tl.arange(0, MAIN)[None, :], (line < length)[:, None]
    tl.store(out + column, (main / total[:, None]).to(out.dtype.element_ty), is_line & (column < SIZE))
    if REST:
        more = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out + more, (rest / total[:, None]).to(out.dtype.element_ty), is_line & (more < SIZE))


def attend_pictures(
    q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float, registers: int | None = None
) -> Tensor:
    (_, heads, size), out = q.shape, q.new_empty(q.shape)
    q, k, v = (x if x.stride(1) == size else x.contiguous() for x in (q, k, v))
    main = max(MIN_BLOCK, 1 << size.bit_length() - 1)
    _attend_picture[triton.cdiv(max(pictures.lengths), BLOCK_Q), heads, len(pictures.lengths)](
        *(q, k, v, out, pictures.bounds, scale * LOG2_E, q.stride(0), k.stride(0), v.stride(0)),
        *(heads, heads // k.shape[1], size, main, block_for(size - main) if size > main else 0, BLOCK_Q, BLOCK_K),
        num_warps=8,
        num_stages=3,
        maxnreg=registers,
    )
    return out


def attend_in_torch(q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float) -> Tensor:
    """torch takes cuDNN or FlashAttention-2."""
    from torch.nn.attention.varlen import varlen_attn

    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    longest = max(pictures.lengths)
    longest += -longest % LENGTH_MULTIPLE if longest > BLOCK_Q else 0
    out = varlen_attn(q, k, v, pictures.bounds, pictures.bounds, longest, longest, scale=scale)
    assert isinstance(out, Tensor)
    return out
