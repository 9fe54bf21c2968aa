"""One step of the continuous engine, as the scheduler describes it to a decoder. It holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardgen.types.prepared import EmbeddedMedia

# Stands in for a token where the logits were NaN or infinite.
NO_TOKEN = -1
# Stands for a page behind a sliding window, or for filler's pages and slot. Nothing reads what goes there.
SCRATCH = -1


class Chunk(NamedTuple):
    """Consecutive tokens of one prompt. Those before `start` are in the cache already."""

    tokens: Sequence[int]
    start: int
    slot: int  # the sequence's line in the block tables, and its recurrent state
    media: EmbeddedMedia | None = None  # of the whole prompt
    earlier_logits: int = 0  # how many of the tokens just before its last also need their logits


class Decodes(NamedTuple):
    """Sequences that each compute the token that was last sampled for their slot. That token stays on the device."""

    slots: NDArray[Any]
    starts: NDArray[Any]  # the token's place in its sequence
    position_shifts: NDArray[Any]  # its rotary position less that place
    shared_pages: NDArray[Any]  # so many of its first full-attention pages may be other sequences' too
    drafts: Sequence[Sequence[int]] = ()  # one for each sequence, or none at all
    buffered: NDArray[Any] | None = None  # as in `Queries`. The decoder counts them

    @classmethod
    def of(cls, slots: Sequence[int], starts: Sequence[int], drafts: Sequence[Sequence[int]] = ()) -> "Decodes":
        """With no pictures and no shared pages."""
        zeros = np.zeros(len(slots), int)
        return cls(np.array(slots, int), np.array(starts, int), zeros, zeros, drafts)


class TableWrite(NamedTuple):
    pool: int
    slot: int
    first: int  # the index in the block table of the first of the pages
    pages: Sequence[int]


@dataclass
class CacheUpdate:
    """What has changed in the cache since the last step. All copies read before any of them writes."""

    tables: list[TableWrite] = field(default_factory=list)
    page_copies: dict[int, dict[int, int]] = field(default_factory=dict)  # by pool and target: the source
    state_copies: dict[int, int] = field(default_factory=dict)  # by target slot: the source


class Step(NamedTuple):
    """Its logits have a line for each chunk's last token, each token of the decodes, and each `earlier_logits`."""

    chunks: Sequence[Chunk] = ()
    decodes: Decodes | None = None  # beside chunks, they have no drafts
    cache_update: CacheUpdate | None = None
