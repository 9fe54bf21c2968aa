"""The per-layer tensors that kernels work on. Each cache has one place more than was asked for: the scratch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 32

Activation = Literal["silu", "gelu_tanh", "sigmoid"]


class Norm(NamedTuple):
    """RMS normalisation over the last dimension. With a bias it is layer normalisation, which subtracts the mean."""

    weight: Tensor | None  # float32, as is the bias
    epsilon: float
    bias: Tensor | None = None


class Rotation(NamedTuple):
    """Rotary embedding of a head's first `rotary size` values, half against half."""

    cos: Tensor  # [tokens, rotary size]
    sin: Tensor
    sections: int = 1  # equal parts of the rotary size, each with two halves of its own

    def select(self, pick: Callable[[Tensor], Tensor]) -> "Rotation":
        return Rotation(pick(self.cos), pick(self.sin), self.sections)


class Experts(NamedTuple):
    """A layer's mixture of gated MLPs."""

    gate_up: Tensor  # [experts, 2 * width, hidden]
    down: Tensor  # [experts, hidden, width]
    activation: Activation


@dataclass(eq=False)
class KVLayer:
    """One attention layer's pages. They start uninitialised, so on a CPU they cost nothing until used."""

    heads: int
    head_size: int
    window: int | None
    extra_reach: int = 0  # tokens beyond the window that its queries see
    keys: Tensor = field(init=False)  # [pages + 1, heads, PAGE_SIZE, head size]
    values: Tensor = field(init=False)

    @property
    def reach(self) -> int | None:
        return self.window and self.window + self.extra_reach

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        self.keys[targets], self.values[targets] = self.keys[sources], self.values[sources]

    def page_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.heads * PAGE_SIZE * self.head_size * dtype.itemsize

    def allocate(self, pages: int, like: Tensor, transposed_keys: bool) -> None:
        self.values = like.new_empty(pages + 1, self.heads, PAGE_SIZE, self.head_size)
        self.keys = torch.empty_like(self.values)
        if transposed_keys:
            self.keys = self.keys.view(pages + 1, self.heads, self.head_size, PAGE_SIZE).mT
        self.keys[-1] = self.values[-1] = 0


@dataclass(eq=False)
class DeltaLayer:
    """One gated delta-rule layer: its small weights, and a slot of state for each row."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_weight: Tensor  # [channels, width]; the channels are the queries, keys and values side by side
    decay_rate: Tensor  # [value heads], float32, negative
    decay_bias: Tensor  # [value heads], float32
    recent: Tensor = field(init=False)  # [slots + 1, channels, width]: the convolution's latest inputs
    state: Tensor = field(init=False)  # [slots + 1, value heads, key size, value size], float32

    @property
    def slot_bytes(self) -> int:
        return self.conv_weight.nbytes + 4 * self.value_heads * self.key_size * self.value_size

    def allocate(self, slots: int) -> None:
        self.recent = self.conv_weight.new_empty(slots + 1, *self.conv_weight.shape)
        self.state = self.decay_rate.new_empty(slots + 1, self.value_heads, self.key_size, self.value_size)
        self.recent[-1] = self.state[-1] = 0

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        self.recent[targets], self.state[targets] = self.recent[sources], self.state[sources]

    def at_start(self, slots: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The slots' `recent` and `state`, or zeros for a sequence that has computed no token yet."""
        is_new = (lengths == 0)[:, None, None]
        return self.recent[slots].masked_fill_(is_new, 0), self.state[slots].masked_fill_(is_new[..., None], 0)

    def split(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[..., channels] as queries, keys and values, each [..., heads, size]."""
        keys = self.key_heads * self.key_size
        q, k, v = channels.split([keys, keys, self.value_heads * self.value_size], dim=-1)
        return (
            q.unflatten(-1, (-1, self.key_size)),
            k.unflatten(-1, (-1, self.key_size)),
            v.unflatten(-1, (-1, self.value_size)),
        )

    def gates(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The log of each token's decay, and how strongly it writes."""
        return self.decay_rate * torch.nn.functional.softplus(a.float() + self.decay_bias), b.sigmoid()
