"""Attention within packed prompts. torch's own packed kernel has neither head size 512 nor two-way pictures."""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.gpu.paged import absorb, block_for

# By the largest head size: queries and keys in a block, warps, and pipeline stages. They fit registers and
# Hopper's 227 KiB of shared memory.
BLOCKS = {128: (128, 64, 8, 3), 256: (128, 32, 8, 3), 512: (32, 32, 8, 2)}


@triton.jit
def _attend(q, k, v, out, bounds, reach, k_token_stride, k_head_stride, v_token_stride, v_head_stride, scale,
            HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
            BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """One block of one prompt's queries, for one head."""
    block, head, span = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(bounds + span)
    length = tl.load(bounds + span + 1) - start
    if block * BLOCK_Q >= length:
        return
    place, column = block * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    own = ((start + place[:, None]).to(tl.int64) * HEADS + head) * SIZE + column
    real = (place < length)[:, None] & (column < SIZE)
    queries = tl.load(q + own, real, other=0.0)
    last = tl.minimum(place, length - 1)
    if reach is not None:
        last = tl.load(reach + start + last)

    best, total = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for first in range(tl.maximum(block * BLOCK_Q - WINDOW + 1, 0), tl.max(last, 0) + 1, BLOCK_K):
        seen = first + tl.arange(0, BLOCK_K)
        token, there = (start + seen[:, None]).to(tl.int64), (seen < length)[:, None] & (column < SIZE)
        keys = tl.load(k + token * k_token_stride + head // GROUP * k_head_stride + column, there, other=0.0)
        values = tl.load(v + token * v_token_stride + head // GROUP * v_head_stride + column, there, other=0.0)
        visible = (seen[None, :] <= last[:, None]) & (seen[None, :] > place[:, None] - WINDOW)
        best, total, mixed = absorb(queries, keys, values, visible, scale, best, total, mixed)
    tl.store(out + own, (mixed / total[:, None]).to(out.dtype.element_ty), real)


def attend_prompts(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float) -> Tensor:
    _, heads, size = q.shape
    block_q, block_k, warps, stages = next(blocks for largest, blocks in BLOCKS.items() if size <= largest)
    out = q.new_empty(q.shape)
    reach = batch.reach if batch.two_way and window is not None else None
    _attend[triton.cdiv(max(batch.prompt_lengths), block_q), heads, len(batch.prompt_lengths)](
        *(q.contiguous(), k, v, out, batch.bounds, reach, *k.stride()[:2], *v.stride()[:2], float(scale)),
        *(heads, heads // k.shape[1], size, window or 2**30, block_q, block_k, block_for(size)),
        num_warps=warps,
        num_stages=stages,
    )
    return out
