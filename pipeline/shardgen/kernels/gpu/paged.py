"""Storing keys and values in pages, and attending to them from each row's newest token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import TILE, Batch
from shardgen.kernels.layers import PAGE_SIZE, KVLayer

# A small batch's pages are split over about this many programs, which is four for each of an H200's processors.
PROGRAMS = 528
MAX_SPLITS = 16
# The least that `tl.dot` takes in any dimension.
MIN_BLOCK = 16


def block_for(size: int) -> int:
    return max(MIN_BLOCK, int(triton.next_power_of_2(size)))


@triton.jit
def _store(k, v, keys, values, cells, k_token_stride, k_head_stride, v_token_stride, v_head_stride,
           HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    cell, real = tl.load(cells + token).to(tl.int64), column < SIZE
    target = ((cell // PAGE * HEADS + head) * PAGE + cell % PAGE) * SIZE + column
    tl.store(keys + target, tl.load(k + token * k_token_stride + head * k_head_stride + column, real), real)
    tl.store(values + target, tl.load(v + token * v_token_stride + head * v_head_stride + column, real), real)


@triton.jit
def absorb(q, k, v, visible, scale, best, total, mixed):
    """One block of an online softmax. A query that has seen nothing yet gathers junk, which its first key wipes."""
    scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -1e30)
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return new_best, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def load_page(keys, values, page, kv_head, visible,
              KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """Masked, not just weighted by zero later: the rest of a page may hold NaN."""
    column = tl.arange(0, BLOCK_D)[None, :]
    cell = ((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + tl.arange(0, PAGE)[:, None]) * SIZE + column
    real = visible[:, None] & (column < SIZE)
    return tl.load(keys + cell, real, other=0.0), tl.load(values + cell, real, other=0.0)


@triton.jit(do_not_specialize=["splits"])
def _attend_shared(q, keys, values, tables, table_starts, shared, tiles, parts, log_totals, scale, splits,
                   KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
                   PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """A block of a tile's queries and heads, one KV head, and one share of the pages that they have in common."""
    tile, kv_head, split, block = (
        tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2) % splits,
        tl.program_id(2) // splits,
    )
    leader = tl.load(tiles + tile * TILE + block * BLOCK_M // GROUP)
    if leader < 0:
        return
    line, column = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    row = tl.load(tiles + tile * TILE + line // GROUP, line < TILE * GROUP, other=-1)
    query = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + line % GROUP
    real = (row >= 0)[:, None] & (column < SIZE)
    queries = tl.load(q + query[:, None] * SIZE + column, real, other=0.0)
    pages, table = tl.load(shared + leader), tables + tl.load(table_starts + leader)
    share, visible = tl.cdiv(pages, splits), tl.arange(0, PAGE) >= 0

    best, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for index in range(split * share, tl.minimum((split + 1) * share, pages)):
        k, v = load_page(keys, values, tl.load(table + index), kv_head, visible, KV_HEADS, SIZE, PAGE, BLOCK_D)
        best, total, mixed = absorb(queries, k, v, visible[None, :], scale, best, total, mixed)

    total = tl.maximum(total, 1.0)
    part = (2 * query + 1) * splits + split  # after those of the query's own pages
    tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], real)
    tl.store(log_totals + part, best + tl.log(total), row >= 0)


@triton.jit
def _attend_split(q, keys, values, tables, table_starts, newest, shared, parts, log_totals, scale,
                  KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
                  PAGE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """One row, one KV head with all the query heads that share it, and one share of the row's pages."""
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    last = tl.load(newest + row)
    first = tl.maximum(last - WINDOW + 1, 0)
    if shared is not None:
        first = tl.load(shared + row) * PAGE
    share = tl.cdiv(last // PAGE + 1 - first // PAGE, splits)
    begin = first // PAGE + split * share
    end = tl.minimum(begin + share, last // PAGE + 1)

    member, column, offset = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, PAGE)
    query = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    real = (member < GROUP)[:, None] & (column < SIZE)
    queries = tl.load(q + query[:, None] * SIZE + column, real, other=0.0)
    table = tables + tl.load(table_starts + row)

    best, total = tl.full([BLOCK_G], -1e30, tl.float32), tl.zeros([BLOCK_G], tl.float32)
    mixed = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for index in range(begin, end):
        place = index * PAGE + offset
        visible = (place >= first) & (place <= last)
        k, v = load_page(keys, values, tl.load(table + index), kv_head, visible, KV_HEADS, SIZE, PAGE, BLOCK_D)
        best, total, mixed = absorb(queries, k, v, visible[None, :], scale, best, total, mixed)

    total = tl.maximum(total, 1.0)  # only an empty share has less
    part = query * splits + split
    if shared is not None:
        part += query * splits
    tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], real)
    tl.store(log_totals + part, best + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(parts, log_totals, out, splits, SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr):
    query, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = query * splits + split
    logs = tl.load(log_totals + part, split < splits, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    real = (logs > -1e29)[:, None] & (column < SIZE)[None, :]
    mixed = tl.sum(tl.load(parts + part[:, None] * SIZE + column[None, :], real, other=0.0) * weights[:, None], 0)
    tl.store(out + query * SIZE + column, (mixed / tl.sum(weights, 0)).to(out.dtype.element_ty), column < SIZE)


def store(k: Tensor, v: Tensor, kv: KVLayer, batch: Batch) -> None:
    _store[len(k), kv.heads](
        *(k, v, kv.keys, kv.values, batch.cells[kv.window], *k.stride()[:2], *v.stride()[:2]),
        *(kv.heads, kv.head_size, PAGE_SIZE, block_for(kv.head_size)),
        num_warps=1,
    )


def attend_newest(q: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
    rows, heads, size = q.shape
    # From the shapes alone, so that a captured graph serves rows of any length.
    splits = min(MAX_SPLITS, triton.cdiv(PROGRAMS, rows * kv.heads))
    shared = batch.shared if batch.may_share and kv.window is None and rows > 1 else None
    columns, group = splits if shared is None else 2 * splits, heads // kv.heads
    parts, out = q.new_empty(rows, heads, columns, size, dtype=torch.float32), q.new_empty(q.shape)
    log_totals = parts.new_empty(parts.shape[:3]) if shared is None else parts.new_full(parts.shape[:3], -1e30)
    pages = (q.contiguous(), kv.keys, kv.values, batch.tables, batch.table_starts[kv.window])
    _attend_split[rows, kv.heads, splits](
        *(*pages, batch.newest, shared, parts, log_totals, float(scale)),
        *(kv.heads, group, size, kv.reach or 2**30, PAGE_SIZE, block_for(group), block_for(size)),
        num_warps=8 if size > 256 else 4,
        num_stages=3,
    )
    if shared is not None:
        block = 32 if size > 256 else min(64, block_for(TILE * group))
        _attend_shared[len(batch.tiles), kv.heads, splits * triton.cdiv(TILE * group, block)](
            *(*pages, shared, batch.tiles, parts, log_totals, float(scale), splits),
            *(kv.heads, group, size, TILE, PAGE_SIZE, block, block_for(size)),
            num_warps=8 if size > 128 else 4,
            num_stages=2,
        )
    _merge_splits[(rows * heads,)](parts, log_totals, out, columns, size, 2 * MAX_SPLITS, block_for(size))
    return out
