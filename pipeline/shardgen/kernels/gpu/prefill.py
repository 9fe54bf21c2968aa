"""Attention from packed prompts to their pasts and themselves.

torch's own packed kernel has neither head size 512 nor two-way pictures.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.gpu.paged import absorb, block_for, load_page
from shardgen.kernels.layers import PAGE_SIZE, KVLayer

# By the largest head size: queries and keys in a block, warps, and pipeline stages. They fit registers and
# Hopper's 227 KiB of shared memory.
BLOCKS = {128: (128, 64, 8, 3), 256: (128, 32, 8, 3), 512: (32, 32, 8, 2)}


@triton.jit
def _attend(q, k, v, out, bounds, reach, cached_keys, cached_values, tables, past_starts, pasts,
            k_token_stride, k_head_stride, v_token_stride, v_head_stride, scale,
            HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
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
    past, table = tl.load(pasts + span), tables + tl.load(past_starts + span)
    oldest = tl.maximum(past + block * BLOCK_Q - WINDOW + 1, 0)
    for index in range(oldest // PAGE, tl.where(oldest < past, tl.cdiv(past, PAGE), 0)):
        earlier = index * PAGE + tl.arange(0, PAGE)
        is_kept = (earlier >= oldest) & (earlier < past)
        old_keys, old_values = load_page(cached_keys, cached_values, tl.load(table + index), head // GROUP, is_kept,
                                         HEADS // GROUP, SIZE, PAGE, BLOCK_D)  # fmt: skip
        is_seen = is_kept[None, :] & (earlier[None, :] > past + place[:, None] - WINDOW)
        best, total, mixed = absorb(queries, old_keys, old_values, is_seen, scale, best, total, mixed)
    for first in range(tl.maximum(block * BLOCK_Q - WINDOW + 1, 0), tl.max(last, 0) + 1, BLOCK_K):
        seen = first + tl.arange(0, BLOCK_K)
        token, there = (start + seen[:, None]).to(tl.int64), (seen < length)[:, None] & (column < SIZE)
        keys = tl.load(k + token * k_token_stride + head // GROUP * k_head_stride + column, there, other=0.0)
        values = tl.load(v + token * v_token_stride + head // GROUP * v_head_stride + column, there, other=0.0)
        visible = (seen[None, :] <= last[:, None]) & (seen[None, :] > place[:, None] - WINDOW)
        best, total, mixed = absorb(queries, keys, values, visible, scale, best, total, mixed)
    tl.store(out + own, (mixed / total[:, None]).to(out.dtype.element_ty), real)


def attend_prompts(q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
    (_, heads, size), window = q.shape, kv.window
    block_q, block_k, warps, stages = next(blocks for largest, blocks in BLOCKS.items() if size <= largest)
    out = q.new_empty(q.shape)
    reach = batch.reach if batch.two_way and window is not None else None
    _attend[triton.cdiv(max(batch.prompt_lengths), block_q), heads, len(batch.prompt_lengths)](
        *(q.contiguous(), k, v, out, batch.bounds, reach),
        *(kv.keys, kv.values, batch.tables, batch.past_starts[window], batch.pasts),
        *(*k.stride()[:2], *v.stride()[:2], float(scale)),
        *(heads, heads // k.shape[1], size, window or 2**30, PAGE_SIZE, block_q, block_k, block_for(size)),
        num_warps=warps,
        num_stages=stages,
    )
    return out
