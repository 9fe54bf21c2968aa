"""Causal attention for one packed step, over a paged KV cache."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.records import Span

PAGE_SIZE = 32


class PagedCache:
    """Keys and values for every layer. Left uninitialised, so on a CPU a page costs nothing until it is used."""

    def __init__(self, layers: int, pages: int, kv_heads: int, head_size: int, like: Tensor) -> None:
        # Keys are stored transposed, so that a page's scores are a weighted sum of contiguous rows.
        self.keys = like.new_empty(layers, pages, kv_heads, head_size, PAGE_SIZE)
        self.values = like.new_empty(layers, pages, kv_heads, PAGE_SIZE, head_size)


def reads_in_place(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32


class StepAttention:
    """The indices for one step's spans, built once and used by every layer.

    Spans that continue a row come first, one token each. The others are whole prompts.
    """

    def __init__(self, cache: PagedCache, spans: Sequence[Span], heads: int) -> None:
        self._cache, self._heads = cache, heads
        self._continuing = list(takewhile(lambda span: span.start > 0, spans))
        prompts = spans[len(self._continuing) :]
        if any(span.start for span in prompts) or any(len(span.tokens) != 1 for span in self._continuing):
            raise ValueError("a step takes one-token spans, then whole prompts")
        self._prompt_lengths = [len(span.tokens) for span in prompts]
        self._readers: dict[int | None, InPlaceReader | GatheringReader] = {}

        places = [
            (span.pages[position // PAGE_SIZE], position % PAGE_SIZE)
            for span in spans
            for position in range(span.start, span.start + len(span.tokens))
        ]
        self._pages, self._offsets = torch.from_numpy(np.array(places)).to(cache.keys.device).unbind(1)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """[tokens, heads, head size] in and out. Tokens past the spans are filler: not stored, and zero out."""
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        real = len(self._pages)
        keys[self._pages, :, :, self._offsets] = k[:real]
        values[self._pages, :, self._offsets] = v[:real]

        first = len(self._continuing)
        parts = [self._reader(window)(q[:first], keys, values)] if first else []
        for length in self._prompt_lengths:
            own = slice(first, first + length)
            parts.append(_attend_within_prompt(q[own], k[own], v[own], window))
            first += length
        if real < len(q):
            parts.append(torch.zeros_like(q[real:]))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _reader(self, window: int | None) -> "InPlaceReader | GatheringReader":
        if window not in self._readers:
            keys = self._cache.keys
            table = np.zeros((len(self._continuing), max(len(span.pages) for span in self._continuing)), np.int64)
            for row, span in zip(table, self._continuing, strict=True):
                row[: len(span.pages)] = span.pages
            last = torch.tensor([span.start for span in self._continuing], device=keys.device)
            first = torch.zeros_like(last) if window is None else (last - window + 1).clamp(min=0)
            pages = torch.from_numpy(table).to(keys.device)
            self._readers[window] = (
                InPlaceReader(pages, first, last, self._heads, *keys.shape[2:4])
                if reads_in_place(keys.device, keys.dtype)
                else GatheringReader(pages, first, last)
            )
        return self._readers[window]


def _attend_within_prompt(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    mask = None
    if window is not None and len(q) > window:
        mask = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril().triu(1 - window)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)[0].transpose(0, 1)


# Both readers attend one query a row to positions `first` to `last` of its page table. A page's other places
# hold stale data, possibly NaN, which a zero weight would not cancel. So those reads go to `last` instead.


class GatheringReader:
    """Copies each row's keys and values out of their pages. Works on any device and dtype."""

    def __init__(self, table: Tensor, first: Tensor, last: Tensor) -> None:
        positions = first[:, None] + torch.arange(int((last - first).max()) + 1, device=table.device)
        self._visible = (positions <= last[:, None])[:, None, None]
        positions = positions.minimum(last[:, None])
        self._pages, self._offsets = table.gather(1, positions // PAGE_SIZE), positions % PAGE_SIZE

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        k = keys[self._pages, :, :, self._offsets].transpose(1, 2)  # [rows, kv heads, positions, head size]
        v = values[self._pages, :, self._offsets].transpose(1, 2)
        # The heads that share a KV head act as that many queries of it.
        return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, self._visible).flatten(1, 2)


class InPlaceReader:
    """Reads pages where they lie. On a CPU, copying them out costs many times what the arithmetic does.

    Both products are weighted sums of rows picked by index, which is what `embedding_bag` computes.
    Work is laid out as tiles, one for each row, head and page, so short rows are not padded to long ones.
    """

    def __init__(self, table: Tensor, first: Tensor, last: Tensor, heads: int, kv_heads: int, head_size: int):
        columns = torch.arange(table.shape[1])
        live = (columns >= first[:, None] // PAGE_SIZE) & (columns <= last[:, None] // PAGE_SIZE)
        row, head, column = live[:, None].expand(-1, heads, -1).nonzero(as_tuple=True)  # [tiles] each
        self._query = row * heads + head
        self._tiles_per_query = live.sum(1).repeat_interleave(heads)

        kv_head = head // (heads // kv_heads)
        block = (table[row, column] * kv_heads + kv_head).int()[:, None]
        self._key_rows = (block * head_size + torch.arange(head_size, dtype=torch.int32)).flatten()
        self._key_bags = torch.arange(0, len(self._key_rows), head_size, dtype=torch.int32)

        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32)
        positions = column[:, None] * PAGE_SIZE + offsets  # [tiles, page]
        first, last = first[row], last[row]
        hidden = (positions < first[:, None]) | (positions > last[:, None])
        self._hidden = hidden.flatten().nonzero()[:, 0]
        newest = (table[row, last // PAGE_SIZE] * kv_heads + kv_head) * PAGE_SIZE + last % PAGE_SIZE
        self._value_rows = torch.where(hidden, newest.int()[:, None], block * PAGE_SIZE + offsets).flatten()
        self._value_bags = ((self._tiles_per_query.cumsum(0) - self._tiles_per_query) * PAGE_SIZE).int()

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        head_size = q.shape[-1]
        queries = (q * head_size**-0.5).reshape(-1, head_size).index_select(0, self._query)
        scores = _weighted_sums(keys.view(-1, PAGE_SIZE), self._key_rows, self._key_bags, queries)
        scores.view(-1).index_fill_(0, self._hidden, -torch.inf)
        best = self._per_query(scores.amax(1), "max")
        weights = scores.sub_(best.index_select(0, self._query)[:, None]).exp_()
        mixed = _weighted_sums(values.view(-1, head_size), self._value_rows, self._value_bags, weights)
        return mixed.div_(self._per_query(weights.sum(1), "sum")[:, None]).view(q.shape)

    def _per_query(self, per_tile: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(per_tile, reduction, lengths=self._tiles_per_query, unsafe=True)


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, bags, mode="sum", per_sample_weights=weights.view(-1))
