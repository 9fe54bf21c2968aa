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
from shardgen.records import Span

# Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
ALIGNMENT = 4


@dataclass(frozen=True)
class Batch:
    """All tensors are int32. Those by window are for that window's pool of pages."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]: rotary time, height and width, which are equal for text
    reach: Tensor  # [tokens]: the last place in its row that a token may see under two-way attention
    bounds: Tensor  # [spans + 1]: where each span's tokens start
    newest: Tensor  # [queries]: the place in its row of each prompt's last token, or of each token of a decode step
    slots: Tensor  # [spans]
    cells: Mapping[int | None, Tensor]  # by window, [tokens]: page * PAGE_SIZE + offset, where each is stored
    table_starts: Mapping[int | None, Tensor]  # by window, [queries]: where its row's table starts in `tables`
    tables: Tensor  # every page table, end to end
    media_indices: Tensor  # [media tokens]
    media: Sequence[Tensor]  # their embeddings, in pieces
    prompt_lengths: list[int]  # empty in a decode step
    two_way: bool
    # What moves recurrent state on, once it is known how many tokens of each span are kept.
    commits: list[Callable[[Tensor], None]] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)  # for what kernels work out once a step

    @property
    def has_drafts(self) -> bool:
        return not self.prompt_lengths and len(self.tokens) > len(self.slots)

    def at_newest(self, per_token: Tensor) -> Tensor:
        return per_token.index_select(0, self.bounds[1:] - 1) if self.prompt_lengths else per_token


class Packer:
    def __init__(self, pools: Mapping[int | None, int], slots: int, device: torch.device) -> None:
        """`pools` gives the number of pages for each window."""
        self._pools, self._slots, self._device = pools, slots, device

    def static_buffer(self, rows: int, context_length: int) -> Tensor:
        """Room for any decode step of up to `rows`."""
        per_row = 8 + len(self._pools) * (3 + context_length // PAGE_SIZE)
        return torch.zeros(rows * per_row + 16 * ALIGNMENT, dtype=torch.int32, device=self._device)

    def pack(self, spans: Sequence[Span], buffer: Tensor | None = None) -> Batch:
        """In a `buffer`, decode steps with the same number of spans have every tensor at the same address."""
        prompts = [span for span in spans if not span.start]
        if 0 < len(prompts) < len(spans):
            raise ValueError("a step takes whole prompts, or rows that are decoding")
        sections = self._sections(spans)
        sizes = [-(-section.size // ALIGNMENT) * ALIGNMENT for section in sections.values()]
        starts = dict(zip(sections, np.cumsum([0, *sizes]).tolist(), strict=False))
        host = np.zeros(sum(sizes), np.int32)
        for name, section in sections.items():
            host[starts[name] : starts[name] + section.size] = section.ravel()
        if buffer is None:
            buffer = upload(torch.from_numpy(host), self._device)
        else:
            buffer[: len(host)].copy_(staged(torch.from_numpy(host), self._device), non_blocking=True)

        def view(name: Any) -> Tensor:
            return buffer[starts[name] : starts[name] + sections[name].size].view(sections[name].shape)

        return Batch(
            tokens=view("tokens"),
            positions=view("positions"),
            reach=view("reach"),
            bounds=view("bounds"),
            newest=view("newest"),
            slots=view("slots"),
            cells={window: view(("cells", window)) for window in self._pools},
            table_starts={window: view(("table_starts", window)) for window in self._pools},
            tables=buffer[starts["tables"] :],
            media_indices=view("media_indices"),
            media=[span.media.embeddings for span in prompts if span.media],
            prompt_lengths=[len(span.tokens) for span in prompts],
            two_way=any(span.media.two_way for span in prompts if span.media),
        )

    def _sections(self, spans: Sequence[Span]) -> dict[Any, NDArray[Any]]:
        lengths = np.array([len(span.tokens) for span in spans])
        bounds = np.concatenate([[0], lengths.cumsum()])
        owner = np.repeat(np.arange(len(spans)), lengths)
        places = np.arange(bounds[-1]) + (np.array([span.start for span in spans]) - bounds[:-1])[owner]
        queries = np.arange(bounds[-1]) if spans[0].start else bounds[1:] - 1
        shifts = np.array([span.media.position_shift if span.media else 0 for span in spans])
        positions, reach, media_indices = np.tile(places + shifts[owner], (3, 1)), places.copy(), [places[:0]]
        for first, span in zip(bounds, spans, strict=False):
            if span.media and not span.start:
                media_indices.append(first + span.media.indices)
                if span.media.positions is not None:
                    positions[:, first : first + span.media.positions.shape[1]] = span.media.positions
                if span.media.two_way:
                    reach[media_indices[-1]] = _ends_of_runs(span.media.indices)
        sections: dict[Any, NDArray[Any]] = {
            "tokens": np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32),
            "positions": positions,
            "reach": reach,
            "bounds": bounds,
            "newest": places[queries],
            "slots": np.array([span.slot for span in spans]) % (self._slots + 1),  # SCRATCH wraps to the last
            "media_indices": np.concatenate(media_indices),
        }
        tables = places[:0]
        for pool, (window, pages) in enumerate(self._pools.items()):
            own = [span.pages[pool] for span in spans]
            table_starts = len(tables) + np.cumsum([0, *map(len, own[:-1])])
            tables = np.concatenate([tables, np.fromiter(chain.from_iterable(own), np.int64) % (pages + 1)])
            sections["table_starts", window] = table_starts[owner[queries]]
            sections["cells", window] = (
                tables[table_starts[owner] + places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
            )
        return sections | {"tables": tables}  # last, as only its size varies between decode steps


def _ends_of_runs(indices: NDArray[Any]) -> NDArray[Any]:
    """For each number, the last of the consecutive run that it is in."""
    ends: NDArray[Any] = np.setdiff1d(indices, indices - 1)
    return ends[np.searchsorted(ends, indices)]
