"""Attention in plain torch: within packed prompts, and from each row's newest token to its pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels.batch import Pictures, Prompts, Queries
from shardgen.kernels.layers import PAGE_SIZE, KVLayer


def attend_pictures(q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float) -> Tensor:
    by_picture = zip(*(x.transpose(0, 1)[None].split(pictures.lengths, 2) for x in (q, k, v)), strict=True)
    outputs = (F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True) for q, k, v in by_picture)
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def attend_prompts(q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, prompts: Prompts, scale: float) -> Tensor:
    window, outputs = kv.window, []
    two_way = prompts.two_way and window is not None
    chunks = zip(*(tensor.split(prompts.lengths) for tensor in (q, k, v, prompts.reach)), strict=True)
    for number, ((*qkv, reach), past) in enumerate(zip(chunks, prompts.past_lengths, strict=True)):
        queries, keys, values = (tensor.transpose(0, 1) for tensor in qkv)
        seen, mask = min(past, window - 1 if window else past), None  # of the tokens before the chunk
        if seen:
            columns = torch.arange((past - seen) // PAGE_SIZE, -(-past // PAGE_SIZE), device=q.device)
            table, first = prompts.tables[window][prompts.table_starts[number] + columns], (past - seen) % PAGE_SIZE
            keys, values = (
                torch.cat([cache[table].transpose(0, 1).flatten(1, 2)[:, first : first + seen].to(new.dtype), new], 1)
                for cache, new in ((kv.keys, keys), (kv.values, values))
            )
        if seen or two_way or (window is not None and len(reach) > window):
            places = torch.arange(-seen, len(reach), device=q.device)
            mask = places <= (reach if two_way else places[seen:])[:, None]
            mask = mask if window is None else mask & (places > places[seen:, None] - window)
        output = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


# Both readers attend to places `first` to `last` of each row. A page's other places hold stale data, possibly
# NaN, which a zero weight would not cancel. So those reads go to `last` instead.


def _rows(batch: Queries, kv: KVLayer) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's table start, first place and last place."""
    last = batch.places.long()
    first = torch.zeros_like(last) if kv.reach is None else (last - kv.reach + 1).clamp(min=0)
    return batch.table_starts.long(), first, last


class GatheringReader:
    """Copies each row's keys and values out of their pages. Works on any device and dtype."""

    def __init__(self, batch: Queries, kv: KVLayer, heads: int) -> None:
        starts, first, last = _rows(batch, kv)
        places = first[:, None] + torch.arange(int((last - first).max()) + 1, device=last.device)
        self._visible = (places <= last[:, None])[:, None, None]
        places = places.minimum(last[:, None])
        self._pages, self._offsets = (
            batch.tables[kv.window][starts[:, None] + places // PAGE_SIZE].long(),
            places % PAGE_SIZE,
        )
        self._group = heads // kv.heads

    def __call__(self, q: Tensor, kv: KVLayer, scale: float) -> Tensor:
        # [rows, kv heads, places, head size]
        k, v = (cache[self._pages, :, self._offsets].transpose(1, 2).to(q.dtype) for cache in (kv.keys, kv.values))
        # The heads that share a KV head act as that many queries of it.
        queries = q.unflatten(1, (-1, self._group))
        return F.scaled_dot_product_attention(queries, k, v, self._visible, scale=scale).flatten(1, 2)


class InPlaceReader:
    """Reads float32 pages where they lie. On a CPU, copying them out costs many times what the arithmetic does.

    With keys stored transposed, both products are weighted sums of rows picked by index, which is what
    `embedding_bag` computes. Work is laid out as tiles, one for each row, head and page, so nothing is padded.
    """

    def __init__(self, batch: Queries, kv: KVLayer, heads: int) -> None:
        starts, first, last = _rows(batch, kv)
        self._shared = [] if kv.window else _shared_reads(batch, kv, heads)
        first = first if kv.window else batch.shared.long() * PAGE_SIZE
        columns = torch.arange(int(last.max()) // PAGE_SIZE + 1)
        live = (columns >= first[:, None] // PAGE_SIZE) & (columns <= last[:, None] // PAGE_SIZE)
        row, head, column = live[:, None].expand(-1, heads, -1).nonzero(as_tuple=True)  # [tiles] each
        self._query = row * heads + head
        self._tiles_per_query = live.sum(1).repeat_interleave(heads)
        starts, first, last, kv_head = starts[row], first[row], last[row], head // (heads // kv.heads)

        block = (batch.tables[kv.window][starts + column] * kv.heads + kv_head).int()[:, None]
        self._key_rows = (block * kv.head_size + torch.arange(kv.head_size, dtype=torch.int32)).flatten()
        self._key_bags = torch.arange(0, len(self._key_rows), kv.head_size, dtype=torch.int32)

        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32)
        places = column[:, None] * PAGE_SIZE + offsets  # [tiles, page]
        hidden = (places < first[:, None]) | (places > last[:, None])
        self._hidden = hidden.flatten().nonzero()[:, 0]
        newest = (
            batch.tables[kv.window][starts + last // PAGE_SIZE] * kv.heads + kv_head
        ) * PAGE_SIZE + last % PAGE_SIZE
        self._value_rows = torch.where(hidden, newest.int()[:, None], block * PAGE_SIZE + offsets).flatten()
        self._value_bags = ((self._tiles_per_query.cumsum(0) - self._tiles_per_query) * PAGE_SIZE).int()

    def __call__(self, q: Tensor, kv: KVLayer, scale: float) -> Tensor:
        scaled = (q * scale).reshape(-1, kv.head_size)  # a line for each query and head
        queries = scaled.index_select(0, self._query)
        scores = _weighted_sums(kv.keys.mT.view(-1, PAGE_SIZE), self._key_rows, self._key_bags, queries)
        scores.view(-1).index_fill_(0, self._hidden, -torch.inf)
        best = self._per_query(scores.amax(1), "max")
        weights = scores.sub_(best.index_select(0, self._query)[:, None]).exp_()
        mixed = _weighted_sums(kv.values.view(-1, kv.head_size), self._value_rows, self._value_bags, weights)
        totals = self._per_query(weights.sum(1), "sum")
        for lines, pages in self._shared:  # [groups, kv heads, queries], [groups, pages]
            keys = kv.keys.mT[pages].permute(0, 2, 3, 1, 4).flatten(3)
            scores = scaled[lines] @ keys
            new_best = torch.maximum(best[lines], scores.amax(-1))
            weights, fade = scores.sub_(new_best[..., None]).exp_(), (best[lines] - new_best).exp_()
            # A line that fills a group up is there twice, and gets the same value twice.
            mixed[lines] = (weights @ kv.values[pages].transpose(1, 2).flatten(2, 3)).addcmul_(
                mixed[lines], fade[..., None]
            )
            totals[lines] = weights.sum(-1).addcmul_(totals[lines], fade)
        return mixed.div_(totals[:, None]).view(q.shape)

    def _per_query(self, per_tile: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(per_tile, reduction, lengths=self._tiles_per_query, unsafe=True)


def _shared_reads(batch: Queries, kv: KVLayer, heads: int) -> list[tuple[Tensor, Tensor]]:
    """Queries that share their first pages meet them in one matrix product. Groups of like size go together."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for query, (start, count) in enumerate(zip(batch.table_starts.tolist(), batch.shared.tolist(), strict=True)):
        if count:
            groups.setdefault(tuple(batch.tables[kv.window][start : start + count].tolist()), []).append(query)
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = {}
    for pages, members in groups.items():
        alike.setdefault((len(pages), len(members).bit_length()), []).append(pages)
    reads = []
    for tables in alike.values():
        size = max(len(groups[pages]) for pages in tables)
        queries = torch.tensor([(groups[pages] * 2)[:size] for pages in tables])
        lines = queries[:, None, :, None] * heads + torch.arange(heads).view(kv.heads, 1, -1)
        reads.append((lines.flatten(2), torch.tensor(tables)))
    return reads


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, bags, mode="sum", per_sample_weights=weights.view(-1))
