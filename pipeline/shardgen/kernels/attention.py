"""Attention in plain torch: within packed prompts, and from each row's newest token to its pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.layers import PAGE_SIZE, KVLayer


def attend_prompts(q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, scale: float) -> Tensor:
    two_way = batch.two_way and window is not None
    outputs = []
    for *qkv, reach in zip(*(tensor.split(batch.prompt_lengths) for tensor in (q, k, v, batch.reach)), strict=True):
        mask = None
        if window is not None and (two_way or len(reach) > window):
            places = torch.arange(len(reach), device=q.device)
            mask = (places <= (reach if two_way else places)[:, None]) & (places > places[:, None] - window)
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in qkv)
        output = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


# Both readers attend to places `first` to `last` of each row. A page's other places hold stale data, possibly
# NaN, which a zero weight would not cancel. So those reads go to `last` instead.


def _rows(batch: Batch, kv: KVLayer) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's table start, first place and last place."""
    last = batch.newest.long()
    first = torch.zeros_like(last) if kv.reach is None else (last - kv.reach + 1).clamp(min=0)
    return batch.table_starts[kv.window].long(), first, last


class GatheringReader:
    """Copies each row's keys and values out of their pages. Works on any device and dtype."""

    def __init__(self, batch: Batch, kv: KVLayer, heads: int) -> None:
        starts, first, last = _rows(batch, kv)
        places = first[:, None] + torch.arange(int((last - first).max()) + 1, device=last.device)
        self._visible = (places <= last[:, None])[:, None, None]
        places = places.minimum(last[:, None])
        self._pages, self._offsets = batch.tables[starts[:, None] + places // PAGE_SIZE].long(), places % PAGE_SIZE
        self._group = heads // kv.heads

    def __call__(self, q: Tensor, kv: KVLayer, scale: float) -> Tensor:
        # [rows, kv heads, places, head size]
        k, v = (cache[self._pages, :, self._offsets].transpose(1, 2) for cache in (kv.keys, kv.values))
        # The heads that share a KV head act as that many queries of it.
        queries = q.unflatten(1, (-1, self._group))
        return F.scaled_dot_product_attention(queries, k, v, self._visible, scale=scale).flatten(1, 2)


class InPlaceReader:
    """Reads float32 pages where they lie. On a CPU, copying them out costs many times what the arithmetic does.

    With keys stored transposed, both products are weighted sums of rows picked by index, which is what
    `embedding_bag` computes. Work is laid out as tiles, one for each row, head and page, so nothing is padded.
    """

    def __init__(self, batch: Batch, kv: KVLayer, heads: int) -> None:
        starts, first, last = _rows(batch, kv)
        columns = torch.arange(int(last.max()) // PAGE_SIZE + 1)
        live = (columns >= first[:, None] // PAGE_SIZE) & (columns <= last[:, None] // PAGE_SIZE)
        row, head, column = live[:, None].expand(-1, heads, -1).nonzero(as_tuple=True)  # [tiles] each
        self._query = row * heads + head
        self._tiles_per_query = live.sum(1).repeat_interleave(heads)
        starts, first, last, kv_head = starts[row], first[row], last[row], head // (heads // kv.heads)

        block = (batch.tables[starts + column] * kv.heads + kv_head).int()[:, None]
        self._key_rows = (block * kv.head_size + torch.arange(kv.head_size, dtype=torch.int32)).flatten()
        self._key_bags = torch.arange(0, len(self._key_rows), kv.head_size, dtype=torch.int32)

        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32)
        places = column[:, None] * PAGE_SIZE + offsets  # [tiles, page]
        hidden = (places < first[:, None]) | (places > last[:, None])
        self._hidden = hidden.flatten().nonzero()[:, 0]
        newest = (batch.tables[starts + last // PAGE_SIZE] * kv.heads + kv_head) * PAGE_SIZE + last % PAGE_SIZE
        self._value_rows = torch.where(hidden, newest.int()[:, None], block * PAGE_SIZE + offsets).flatten()
        self._value_bags = ((self._tiles_per_query.cumsum(0) - self._tiles_per_query) * PAGE_SIZE).int()

    def __call__(self, q: Tensor, kv: KVLayer, scale: float) -> Tensor:
        queries = (q * scale).reshape(-1, kv.head_size).index_select(0, self._query)
        scores = _weighted_sums(kv.keys.mT.view(-1, PAGE_SIZE), self._key_rows, self._key_bags, queries)
        scores.view(-1).index_fill_(0, self._hidden, -torch.inf)
        best = self._per_query(scores.amax(1), "max")
        weights = scores.sub_(best.index_select(0, self._query)[:, None]).exp_()
        mixed = _weighted_sums(kv.values.view(-1, kv.head_size), self._value_rows, self._value_bags, weights)
        return mixed.div_(self._per_query(weights.sum(1), "sum")[:, None]).view(q.shape)

    def _per_query(self, per_tile: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(per_tile, reduction, lengths=self._tiles_per_query, unsafe=True)


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, bags, mode="sum", per_sample_weights=weights.view(-1))
