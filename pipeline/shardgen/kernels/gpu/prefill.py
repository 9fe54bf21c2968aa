"""Attention from packed prompts to their pasts and themselves.

torch's own packed kernel has neither head size 512 nor two-way pictures.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Prompts
from shardgen.kernels.gpu.paged import absorb, block_for, load_page
from shardgen.kernels.layers import PAGE_SIZE, KVLayer

# By the largest head size: queries and keys in a block, warps, and pipeline stages. They fit registers and
# Hopper's 227 KiB of shared memory, and a block of 64 queries or more is multiplied with wgmma.
BLOCKS = {128: (128, 64, 8, 3), 256: (128, 32, 8, 3), 512: (64, 32, 8, 2)}
# A program's sums are at most this wide. A wider head's values are split between programs.
MAX_VALUE_COLUMNS = 256


@triton.jit
def _attend(q, k, v, out, bounds, reach, cached_keys, cached_values, tables, table_starts, pasts,
            k_token_stride, k_head_stride, v_token_stride, v_head_stride, scale,
            HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr,
            BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr):  # fmt: skip
    """One block of one chunk's queries, for one head and one block of its values' columns."""
    block, head, chunk = tl.program_id(0), tl.program_id(1) % HEADS, tl.program_id(2)
    start = tl.load(bounds + chunk).to(tl.int64)
    length = (tl.load(bounds + chunk + 1) - start).to(tl.int32)
    if block * BLOCK_Q >= length:
        return
    place, column = block * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    v_column, kv_head = tl.program_id(1) // HEADS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :], head // GROUP
    lines, is_line = ((start + place[:, None]) * HEADS + head) * SIZE, (place < length)[:, None]
    queries = tl.load(q + lines + column, is_line & (column < SIZE), other=0.0)
    last = tl.minimum(place, length - 1)
    if reach is not None:
        last = tl.load(reach + start + last)

    best, total = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    mixed = tl.zeros([BLOCK_Q, BLOCK_V], tl.float32)
    past, table = tl.load(pasts + chunk), tables + tl.load(table_starts + chunk)
    oldest = tl.maximum(past + block * BLOCK_Q - WINDOW + 1, 0)
    for index in range(oldest // PAGE, tl.where(oldest < past, tl.cdiv(past, PAGE), 0)):
        page, earlier = tl.load(table + index), index * PAGE + tl.arange(0, PAGE)
        is_kept = (earlier >= oldest) & (earlier < past)
        old_keys = load_page(cached_keys, page, kv_head, is_kept, column, HEADS // GROUP, SIZE, PAGE)
        old_values = load_page(cached_values, page, kv_head, is_kept, v_column, HEADS // GROUP, SIZE, PAGE)
        is_seen = is_kept[None, :] & (earlier[None, :] > past + place[:, None] - WINDOW)
        best, total, mixed = absorb(queries, old_keys, old_values, is_seen, scale, best, total, mixed)
    k, v = k + kv_head * k_head_stride, v + kv_head * v_head_stride
    offset = tl.arange(0, BLOCK_K)
    for first in range(tl.maximum(block * BLOCK_Q - WINDOW + 1, 0), tl.max(last, 0) + 1, BLOCK_K):
        seen = first + offset
        there = (seen < length)[:, None]
        k_cells, v_cells = offset[:, None] * k_token_stride + column, offset[:, None] * v_token_stride + v_column
        keys = tl.load(k + (start + first) * k_token_stride + k_cells, there & (column < SIZE), other=0.0)
        values = tl.load(v + (start + first) * v_token_stride + v_cells, there & (v_column < SIZE), other=0.0)
        visible = (seen[None, :] <= last[:, None]) & (seen[None, :] > place[:, None] - WINDOW)
        best, total, mixed = absorb(queries, keys, values, visible, scale, best, total, mixed)
    tl.store(out + lines + v_column, (mixed / total[:, None]).to(out.dtype.element_ty), is_line & (v_column < SIZE))


def attend_prompts(q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, prompts: Prompts, scale: float) -> Tensor:
    (_, heads, size), window = q.shape, kv.window
    block_q, block_k, warps, stages = next(blocks for largest, blocks in BLOCKS.items() if size <= largest)
    out, block_v = q.new_empty(q.shape), min(MAX_VALUE_COLUMNS, block_for(size))
    reach = prompts.reach if prompts.two_way and window is not None else None
    _attend[triton.cdiv(max(prompts.lengths), block_q), heads * triton.cdiv(size, block_v), len(prompts.lengths)](
        *(q.contiguous(), k, v, out, prompts.bounds, reach),
        *(kv.keys, kv.values, prompts.tables[window], prompts.table_starts, prompts.pasts),
        *(*k.stride()[:2], *v.stride()[:2], float(scale)),
        *(heads, heads // k.shape[1], size, window or 2**30, PAGE_SIZE, block_q, block_k, block_for(size), block_v),
        num_warps=warps,
        num_stages=stages,
    )
    return out
