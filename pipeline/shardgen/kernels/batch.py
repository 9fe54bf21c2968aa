"""A step's spans as index tensors. They travel to the device together, in one copy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.device import staged, upload
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.records import SCRATCH, Past, Span

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
ALIGNMENT = 4
# On a GPU, queries that share their first pages attend to them in tiles of this many.
TILE = 16
# That is a pass of its own, which must save reading this many pages.
LEAST_SAVED_PAGES = 16


@dataclass(frozen=True)
class Batch:
    """All tensors are int32. Those by window are for that window's pool of pages.

    A query is a token whose logits are wanted: a prompt's last, and each of a row that is decoding.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]: rotary time, height and width, which are equal for text
    reach: Tensor  # [tokens]: the last place in its span that a token may see under two-way attention
    bounds: Tensor  # [spans + 1]: where each span's tokens start
    slots: Tensor  # [spans]
    queries: Tensor  # [queries]: their tokens
    newest: Tensor  # [queries]: their places in their rows
    shared: Tensor  # [queries]: how many of its first full-attention pages each reads together with others
    tiles: Tensor  # [queries // 2, TILE]: those that do so together, filled up with -1
    cells: Mapping[int | None, Tensor]  # by window, [tokens]: page * PAGE_SIZE + offset, where each is stored
    table_starts: Mapping[int | None, Tensor]  # by window, [queries]: where its row's table starts in `tables`
    pasts: Tensor  # [prompts]: the length of each one's past
    past_slots: Tensor  # [prompts]
    past_starts: Mapping[int | None, Tensor]  # by window, [prompts]: where its past's table starts
    page_copies: Mapping[int | None, Tensor]  # by window, [2, copies]: pasts' last, partly filled pages, and where to
    tables: Tensor  # every page table, end to end
    media_indices: Tensor  # [media tokens]
    media: Sequence[Tensor]  # their embeddings, in pieces
    prompt_lengths: list[int]  # empty in a decode step
    past_lengths: list[int]
    two_way: bool
    may_share: bool  # whether `shared` can be other than zero, also in a replay
    parts: "tuple[Batch, Batch] | None" = None  # of a mixed step: its prompts, and its rows that are decoding
    # What moves recurrent state on, once it is known how many tokens of each span are kept.
    commits: list[Callable[[Tensor], None]] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)  # for what kernels work out once a step

    @property
    def has_drafts(self) -> bool:
        return not self.prompt_lengths and len(self.tokens) > len(self.slots)

    def at_newest(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self.queries) if self.prompt_lengths else per_token

    def by_part(self, work: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
        """`work` gets a batch of prompts alone or of decoding rows alone, and its share of the tensors."""
        if not self.parts:
            return work(self, *per_token)
        shares = zip(*(tensor.split([len(part.tokens) for part in self.parts]) for tensor in per_token), strict=True)
        return torch.cat([work(part, *own) for part, own in zip(self.parts, shares, strict=True)])


class Packer:
    def __init__(self, pools: Mapping[int | None, int], slots: int, device: torch.device) -> None:
        """`pools` gives the number of pages for each window."""
        self._pools, self._slots, self._device = pools, slots, device

    def static_buffer(self, rows: int, context_length: int) -> Tensor:
        """Room for any decode step of up to `rows`."""
        per_row = 10 + TILE // 2 + len(self._pools) * (3 + context_length // PAGE_SIZE)
        return torch.zeros(rows * per_row + 24 * ALIGNMENT, dtype=torch.int32, device=self._device)

    def pack(self, spans: Sequence[Span], buffer: Tensor | None = None) -> Batch:
        """Prompts come first. In a `buffer`, decode steps of one size have every tensor at the same address."""
        prompts = [span for span in spans if span.is_prompt]
        sections, media = self._sections(spans, prompts)
        sizes = [-(-section.size // ALIGNMENT) * ALIGNMENT for section in sections.values()]
        starts = dict(zip(sections, np.cumsum([0, *sizes]).tolist(), strict=False))
        host = np.zeros(sum(sizes), np.int32)
        for name, section in sections.items():
            host[starts[name] : starts[name] + section.size] = section.ravel()
        may_share, is_mixed = buffer is not None or bool(sections["shared"].any()), 0 < len(prompts) < len(spans)
        if buffer is None:
            buffer = upload(torch.from_numpy(host), self._device)
        else:
            buffer[: len(host)].copy_(staged(torch.from_numpy(host), self._device), non_blocking=True)

        def view(name: Any) -> Tensor:
            return buffer[starts[name] : starts[name] + sections[name].size].view(sections[name].shape)

        tensors: dict[str, Any] = {name: view(name) for name in sections if isinstance(name, str)}
        for name in ("cells", "table_starts", "past_starts", "page_copies"):
            tensors[name] = {window: view((name, window)) for window in self._pools}
        tensors["tables"] = buffer[starts["tables"] :]
        return Batch(
            **tensors,
            media=media,
            prompt_lengths=[len(span.tokens) for span in prompts],
            past_lengths=[span.start for span in prompts],
            two_way=any(span.media.two_way for span in prompts if span.media),
            may_share=may_share,
            parts=(self.pack(prompts), self.pack(spans[len(prompts) :])) if is_mixed else None,
        )

    def _sections(self, spans: Sequence[Span], prompts: Sequence[Span]) -> tuple[dict[Any, NDArray[Any]], list[Tensor]]:
        lengths, starts = np.array([(len(span.tokens), span.start) for span in spans]).T
        bounds = np.concatenate([[0], lengths.cumsum()])
        owner = np.repeat(np.arange(len(spans)), lengths)
        reach = np.arange(bounds[-1]) - bounds[owner]
        places = reach + starts[owner]
        queries = np.concatenate([bounds[1 : len(prompts) + 1] - 1, np.arange(bounds[len(prompts)], bounds[-1])])
        shifts = np.array([span.media.position_shift if span.media else 0 for span in spans])
        positions, media_indices, media = np.tile(places + shifts[owner], (3, 1)), [places[:0]], []
        for first, span in zip(bounds, prompts, strict=False):
            if own := span.media:
                inside = np.flatnonzero((own.indices >= span.start) & (own.indices < span.start + len(span.tokens)))
                media_indices.append(first + (indices := own.indices[inside] - span.start))
                runs = np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1)
                media += [own.embeddings[run[0] : run[-1] + 1] for run in runs if len(run)]
                if own.positions is not None:
                    known = own.positions[:, span.start : span.start + len(span.tokens)]
                    positions[:, first : first + known.shape[1]] = known
                if own.two_way:
                    reach[media_indices[-1]] = _ends_of_runs(indices)
        pasts = [span.past or Past(0, [()] * len(self._pools), SCRATCH) for span in prompts]
        sections: dict[Any, NDArray[Any]] = {
            "tokens": np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32),
            "positions": positions,
            "reach": reach,
            "bounds": bounds,
            "slots": np.array([span.slot for span in spans]) % (self._slots + 1),  # SCRATCH wraps to the last
            "queries": queries,
            "newest": places[queries],
            **self._sharing([spans[index] for index in owner[queries].tolist()]),
            "pasts": starts[: len(prompts)],
            "past_slots": np.array([past.slot for past in pasts], int) % (self._slots + 1),
            "media_indices": np.concatenate(media_indices),
        }
        tables = places[:0]
        for pool, (window, pages) in enumerate(self._pools.items()):
            lists = [holder.pages[pool] for holder in chain[Span | Past](spans, pasts)]
            table_starts = len(tables) + np.cumsum([0, *map(len, lists[:-1])])
            tables = np.concatenate([tables, np.fromiter(chain.from_iterable(lists), np.int64) % (pages + 1)])
            sections["table_starts", window] = table_starts[owner[queries]]
            sections["past_starts", window] = table_starts[len(spans) :]
            sections["cells", window] = (
                tables[table_starts[owner] + places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
            )
            cut = np.flatnonzero(sections["pasts"] % PAGE_SIZE)
            sections["page_copies", window] = tables[
                table_starts[np.stack([len(spans) + cut, cut])] + starts[cut] // PAGE_SIZE
            ]
        return sections | {"tables": tables}, media  # last, as only its size varies between decode steps

    def _sharing(self, askers: Sequence[Span]) -> dict[str, NDArray[Any]]:
        """`askers` has each query's span. Rows that have one page in common have all before it in common too."""
        groups: dict[int, list[int]] = {}
        for query, span in enumerate(askers if None in self._pools else ()):
            if span.shared_pages:
                groups.setdefault(span.pages[-1][span.shared_pages - 1], []).append(query)
        shared, tiles, used = np.zeros(len(askers), int), np.full((len(askers) // 2, TILE), -1), 0
        for members in groups.values():
            if (pages := askers[members[0]].shared_pages) * (len(members) - 1) >= LEAST_SAVED_PAGES:
                shared[members] = pages
                for first in range(0, len(members), TILE):
                    tiles[used, : len(members) - first], used = members[first : first + TILE], used + 1
        return {"shared": shared, "tiles": tiles}


def _ends_of_runs(indices: NDArray[Any]) -> NDArray[Any]:
    """For each number, the last of the consecutive run that it is in."""
    ends: NDArray[Any] = np.setdiff1d(indices, indices - 1)
    return ends[np.searchsorted(ends, indices)]
