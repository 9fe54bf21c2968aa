"""Storing keys and values in pages, and attending to them from each sequence's newest tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import TILE, Queries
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
def load_page(cache, page, kv_head, visible, column, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    """Masked, not just weighted by zero later: the rest of a page may hold NaN."""
    start = cache + (page.to(tl.int64) * KV_HEADS + kv_head) * (PAGE * SIZE)
    return tl.load(start + tl.arange(0, PAGE)[:, None] * SIZE + column, visible[:, None] & (column < SIZE), other=0.0)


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
        page = tl.load(table + index)
        k = load_page(keys, page, kv_head, visible, column, KV_HEADS, SIZE, PAGE)
        v = load_page(values, page, kv_head, visible, column, KV_HEADS, SIZE, PAGE)
        best, total, mixed = absorb(queries, k, v, visible[None, :], scale, best, total, mixed)

    total = tl.maximum(total, 1.0)
    part = (2 * query + 1) * splits + split  # after those of the query's own pages
    tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], real)
    tl.store(log_totals + part, best + tl.log(total), row >= 0)


@triton.jit(do_not_specialize=["splits"])
def _attend_split(q, keys, values, tables, table_starts, bounds, places, shared, parts, log_totals, out, scale, splits,
                  KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
                  PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """One sequence, one KV head, and one share of the sequence's pages.

    A line is one query head of one of its tokens. So a token and its draft read the pages once, together.
    With `out` there is one share. It goes on from what the shared pages gave, and needs no merge.
    """
    sequence, kv_head = tl.program_id(0), tl.program_id(1)
    split, block = tl.program_id(2) % splits, tl.program_id(2) // splits
    leader = tl.load(bounds + sequence)
    count = tl.load(bounds + sequence + 1) - leader
    if block * BLOCK_M >= count * GROUP:
        return
    start = tl.load(places + leader)
    first, last = tl.maximum(start - WINDOW + 1, 0), start + count - 1
    if shared is not None:
        first = tl.load(shared + leader) * PAGE
    share = tl.cdiv(last // PAGE + 1 - first // PAGE, splits)
    begin = first // PAGE + split * share
    end = tl.minimum(begin + share, last // PAGE + 1)

    line, column = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    query = ((leader + line // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + line % GROUP
    place, real = (start + line // GROUP)[:, None], (line < count * GROUP)[:, None] & (column < SIZE)
    queries = tl.load(q + query[:, None] * SIZE + column, real, other=0.0)
    table = tables + tl.load(table_starts + leader)

    best, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if shared is not None and out is not None:  # noqa: SIM102  # only the outer condition is known to the compiler
        if first > 0:
            best, total = tl.load(log_totals + 2 * query + 1, line < count * GROUP, other=0.0), total + 1.0
            mixed = tl.load(parts + (2 * query + 1)[:, None] * SIZE + column, real, other=0.0)
    for index in range(begin, end):
        page, seen = tl.load(table + index), index * PAGE + tl.arange(0, PAGE)
        stored = (seen >= first) & (seen <= last)
        k = load_page(keys, page, kv_head, stored, column, KV_HEADS, SIZE, PAGE)
        v = load_page(values, page, kv_head, stored, column, KV_HEADS, SIZE, PAGE)
        visible = stored[None, :] & (seen[None, :] <= place) & (seen[None, :] > place - WINDOW)
        best, total, mixed = absorb(queries, k, v, visible, scale, best, total, mixed)

    total = tl.maximum(total, 1.0)  # only an empty share has less
    if out is not None:
        tl.store(out + query[:, None] * SIZE + column, (mixed / total[:, None]).to(out.dtype.element_ty), real)
    else:
        part = query * splits + split
        if shared is not None:
            part += query * splits
        tl.store(parts + part[:, None] * SIZE + column, mixed / total[:, None], real)
        tl.store(log_totals + part, best + tl.log(total), line < count * GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(parts, log_totals, out, splits, SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr):
    query, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    part = query * splits + split
    logs = tl.load(log_totals + part, split < splits, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    real = (logs > -1e29)[:, None] & (column < SIZE)[None, :]
    mixed = tl.sum(tl.load(parts + part[:, None] * SIZE + column[None, :], real, other=0.0) * weights[:, None], 0)
    tl.store(out + query * SIZE + column, (mixed / tl.sum(weights, 0)).to(out.dtype.element_ty), column < SIZE)


def store(k: Tensor, v: Tensor, kv: KVLayer, cells: Tensor) -> None:
    _store[len(k), kv.heads](
        *(k, v, kv.keys, kv.values, cells, *k.stride()[:2], *v.stride()[:2]),
        *(kv.heads, kv.head_size, PAGE_SIZE, block_for(kv.head_size)),
        num_warps=1,
    )


def attend_pages(q: Tensor, kv: KVLayer, queries: Queries, scale: float) -> Tensor:
    (tokens, heads, size), sequences = q.shape, len(queries.slots)
    # From the shapes alone, so that a captured graph serves sequences of any length.
    splits = min(MAX_SPLITS, triton.cdiv(PROGRAMS, sequences * kv.heads))
    shared = queries.shared if queries.may_share and kv.window is None and tokens > 1 else None
    columns, group, merges = splits if shared is None else 2 * splits, heads // kv.heads, splits > 1
    # A graph with drafts may have filler that belongs to no sequence. It must not be NaN when it reaches a router.
    out = (q.new_zeros if queries.max_per_sequence > 1 and not merges else q.new_empty)(q.shape)
    parts = log_totals = None
    if merges or shared is not None:
        parts = q.new_empty(tokens, heads, columns, size, dtype=torch.float32)
        is_sparse = merges and shared is not None
        log_totals = parts.new_full(parts.shape[:3], -1e30) if is_sparse else parts.new_empty(parts.shape[:3])
    pages = (q.contiguous(), kv.keys, kv.values, queries.tables[kv.window], queries.table_starts)
    if shared is not None:
        blocks, block, options = _blocks(TILE * group, size)
        _attend_shared[len(queries.tiles), kv.heads, splits * blocks](
            *(*pages, shared, queries.tiles, parts, log_totals, float(scale), splits),
            *(kv.heads, group, size, TILE, PAGE_SIZE, block, block_for(size)),
            **options,
        )
    blocks, block, options = _blocks(queries.max_per_sequence * group, size)
    _attend_split[sequences, kv.heads, splits * blocks](
        *(*pages, queries.bounds, queries.places, shared, parts, log_totals, None if merges else out),
        *(float(scale), splits, kv.heads, group, size, kv.reach or 2**30, PAGE_SIZE, block, block_for(size)),
        **options,
    )
    if merges:
        _merge_splits[(tokens * heads,)](parts, log_totals, out, columns, size, 2 * MAX_SPLITS, block_for(size))
    return out


def _blocks(lines: int, size: int) -> tuple[int, int, dict[str, int]]:
    """The number of blocks, the lines in each, and launch options. A block's sums must fit in registers."""
    block = min(32 if size > 256 else 64, block_for(lines))
    warps = 8 if size > 256 or block * size > 64 * 128 else 4
    # A page's number takes pipeline stages of its own. With fewer than five, keys and values get only one buffer.
    return triton.cdiv(lines, block), block, {"num_warps": warps, "num_stages": 5}
