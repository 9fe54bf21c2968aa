"""Storing keys and values in pages, and attending to them from each row's newest token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Batch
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
def _attend_split(q, keys, values, tables, table_starts, newest, parts, log_totals, scale,
                  KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
                  PAGE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """One row, one KV head with all the query heads that share it, and one share of the row's pages."""
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    last = tl.load(newest + row)
    first = tl.maximum(last - WINDOW + 1, 0)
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
        cell = ((tl.load(table + index).to(tl.int64) * KV_HEADS + kv_head) * PAGE + offset[:, None]) * SIZE + column
        # Masked, not just weighted by zero: the rest of a page may hold NaN.
        k = tl.load(keys + cell, visible[:, None] & (column < SIZE), other=0.0)
        v = tl.load(values + cell, visible[:, None] & (column < SIZE), other=0.0)
        best, total, mixed = absorb(queries, k, v, visible[None, :], scale, best, total, mixed)

    total = tl.maximum(total, 1.0)  # only an empty share has less
    part = query * splits + split
    tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], real)
    tl.store(log_totals + part, best + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(parts, log_totals, out, splits, SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr):
    query, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = query * splits + split
    logs = tl.load(log_totals + part, split < splits, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    real = (split < splits)[:, None] & (column < SIZE)[None, :]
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
    parts = q.new_empty(rows, heads, splits, size, dtype=torch.float32)
    log_totals, out = parts.new_empty(rows, heads, splits), q.new_empty(q.shape)
    group = heads // kv.heads
    _attend_split[rows, kv.heads, splits](
        *(q.contiguous(), kv.keys, kv.values, batch.tables, batch.table_starts[kv.window], batch.newest),
        *(parts, log_totals, float(scale)),
        *(kv.heads, group, size, kv.reach or 2**30, PAGE_SIZE, block_for(group), block_for(size)),
        num_warps=8 if size > 256 else 4,
        num_stages=3,
    )
    _merge_splits[(rows * heads,)](parts, log_totals, out, splits, size, MAX_SPLITS, block_for(size))
    return out
