"""A step as the kernels take it: int32 index tensors on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

# On a GPU, queries that share their first pages attend to them in tiles of this many.
TILE = 16

Tables = Mapping[int | None, Tensor]  # by window: that pool's block tables, one line a slot, flattened


@dataclass(frozen=True)
class Prompts:
    """A step's chunks of prompts, packed end to end."""

    lengths: list[int]
    past_lengths: list[int]  # the tokens before each, which are in the cache
    two_way: bool  # whether any has a picture whose tokens see each other both ways
    tables: Tables
    bounds: Tensor  # [chunks + 1]: where each one's tokens start
    pasts: Tensor  # [chunks]: `past_lengths`
    slots: Tensor  # [chunks]
    table_starts: Tensor  # [chunks]: where its line starts in the tables
    reach: Tensor  # [tokens]: the last place in its chunk that a token may see under two-way attention
    memo: dict[Any, Any] = field(default_factory=dict)  # for what kernels work out once a step


@dataclass(frozen=True)
class Queries:
    """Tokens that attend to their sequences' pages alone: a decode, and each token of its draft."""

    max_per_sequence: int
    may_share: bool  # whether `shared` can be other than zero, also in a replay
    tables: Tables
    bounds: Tensor  # [sequences + 1]: where each one's queries start. In a graph, filler may have none
    slots: Tensor  # [sequences]
    table_starts: Tensor  # [queries]: where its sequence's line starts in the tables
    places: Tensor  # [queries]: in its sequence
    shared: Tensor  # [queries]: how many of its first full-attention pages it reads together with others
    tiles: Tensor  # [queries // 2, TILE]: those that do so together, filled up with -1
    buffered: Tensor | None = None  # [sequences] of decodes: the earlier tokens that are not in the recurrent state yet
    memo: dict[Any, Any] = field(default_factory=dict)


class Previous(NamedTuple):
    """For each of a batch's tokens, the one before it in its sequence."""

    indices: Tensor  # among the batch's tokens. If it is not one of them: their count, plus the sequence's slot
    cells: Tensor  # in the full-attention pool


@dataclass(frozen=True)
class Batch:
    """The tokens of the prompts come first, and then those of the decodes."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]: rotary time, height and width, which are equal for text
    cells: Mapping[int | None, Tensor]  # by window, [tokens]: page * PAGE_SIZE + offset, where each is stored
    prompts: Prompts | None
    decodes: Queries | None
    newest: Queries  # the tokens whose logits are wanted: each chunk's last, the decodes, and any earlier ones
    newest_indices: Tensor | None = None  # where those are among the tokens, unless they are all of them
    media_indices: Tensor | None = None  # [media tokens]
    media: Sequence[Tensor] = ()  # their embeddings, in pieces
    previous: Previous | None = None  # if the packer was asked for it

    def at_newest(self, per_token: Tensor) -> Tensor:
        return per_token if self.newest_indices is None else per_token.index_select(0, self.newest_indices)

    def by_part(self, prefill: Callable[..., Tensor], decode: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
        """Calls `prefill` with the prompts and `decode` with the decodes, each with its share of the tensors."""
        if not (self.prompts and self.decodes):
            return prefill(self.prompts, *per_token) if self.prompts else decode(self.decodes, *per_token)
        border = len(self.prompts.reach)
        prefilled = prefill(self.prompts, *(tensor[:border] for tensor in per_token))
        return torch.cat([prefilled, decode(self.decodes, *(tensor[border:] for tensor in per_token))])


class Pictures(NamedTuple):
    """The patches of a vision tower's pass, packed end to end. Each attends to all of its own picture."""

    lengths: list[int]
    bounds: Tensor  # [pictures + 1]
