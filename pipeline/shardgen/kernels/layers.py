"""The per-layer tensors that kernels work on. Each cache has one place more than was asked for: the scratch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardgen.kernels.batch import Prompts
from shardgen.kernels.fp8 import Fp8, Scaling

PAGE_SIZE = 32
# The usual `write_interval`. Fewer would write the state more often, and more would make the buffer longer to read.
BUFFERED_UPDATES = 12

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
Matrix = TypeVar("Matrix", Tensor, Fp8)


class Norm(NamedTuple):
    """RMS normalisation over the last dimension. With a bias it is layer normalisation, which subtracts the mean."""

    weight: Tensor | None  # float32, as is the bias
    epsilon: float
    bias: Tensor | None = None
    fp8: Scaling | None = None  # how the layer that reads its output wants that quantized


class Rotation(NamedTuple):
    """Rotary embedding of a head's first `rotary size` values, half against half."""

    cos: Tensor  # [tokens, rotary size]
    sin: Tensor
    sections: int = 1  # equal parts of the rotary size, each with two halves of its own

    def select(self, pick: Callable[[Tensor], Tensor]) -> "Rotation":
        return Rotation(pick(self.cos), pick(self.sin), self.sections)


class Experts(NamedTuple, Generic[Matrix]):
    """A layer's mixture of gated MLPs."""

    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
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
    """One gated delta-rule layer: its small weights, and a slot of state for each row.

    As in ReplaySSM, a decoded token's update goes to a short buffer, and is replayed onto the state as that is read.
    The buffers are rings, indexed by a token's place. So a rejected draft is just overwritten.
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_weight: Tensor  # [channels, width]; the channels are the queries, keys and values side by side
    decay_rate: Tensor  # [value heads], float32, negative
    decay_bias: Tensor  # [value heads], float32
    write_interval: int = BUFFERED_UPDATES  # decoding writes a state once so many updates are buffered
    draft_tokens: int = 0  # the most that a step may have for a sequence
    recent: Tensor = field(init=False)  # [slots + 1, ring, channels]: the convolution's latest inputs
    state: Tensor = field(init=False)  # [slots + 1, value heads, key size, value size], float32
    # A buffered update is: state = state * exp(decay) + outer(key / |key|, write).
    keys: Tensor = field(init=False)  # [slots + 1, ring, key heads, key size]
    writes: Tensor = field(init=False)  # [slots + 1, ring, value heads, value size], float32
    decays: Tensor = field(init=False)  # [slots + 1, ring, value heads], float32

    @property
    def slot_bytes(self) -> int:
        return sum(math.prod(shape) * like.itemsize for like, shape in self._layout().values())

    @property
    def decode_bytes(self) -> float:
        """What a row's decode step reads and writes of its slot, on average."""
        sizes = {name: math.prod(shape[1:]) * like.itemsize for name, (like, shape) in self._layout().items()}
        state, update = sizes["state"] * self.value_heads, sizes["keys"] + sizes["writes"] + sizes["decays"]
        interval = self.write_interval
        return state * (1 + 1 / interval) + update * (interval + 3) / 2 + self.conv_weight.nbytes

    @property
    def caches(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._layout()}

    def _layout(self) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
        """The rings are so long that a step writes no entry that it reads."""
        channels, width = self.conv_weight.shape
        ring = self.write_interval + 1 + 2 * self.draft_tokens
        return {
            "recent": (self.conv_weight, (width + self.draft_tokens, channels)),
            "state": (self.decay_rate, (self.value_heads, self.key_size, self.value_size)),
            "keys": (self.conv_weight, (ring, self.key_heads, self.key_size)),
            "writes": (self.decay_rate, (ring, self.value_heads, self.value_size)),
            "decays": (self.decay_rate, (ring, self.value_heads)),
        }

    def allocate(self, slots: int) -> None:
        for name, (like, shape) in self._layout().items():
            setattr(self, name, cache := like.new_empty(slots + 1, *shape))
            cache[-1] = 0

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        """Only a prefill's state is ever copied or prefilled further, and it has nothing buffered."""
        self.recent[targets], self.state[targets] = self.recent[sources], self.state[sources]

    def inputs_before(self, slots: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The index in `recent` of the `width` inputs before each place."""
        lags = torch.arange(-self.conv_weight.shape[1], 0, device=places.device)
        return slots[:, None].long(), (places[:, None] + lags) % self.recent.shape[1]

    def at_start(self, prompts: Prompts) -> tuple[Tensor, Tensor]:
        """Each chunk's latest inputs, [chunks, channels, width], and its state. Zeros if it has no past."""
        if "rings" not in prompts.memo:
            places = prompts.pasts, prompts.pasts + prompts.bounds.diff()
            prompts.memo["rings"] = [self.inputs_before(prompts.slots, one) for one in places], prompts.pasts == 0
        (before, _), is_new = prompts.memo["rings"]
        recent, state = self.recent[before].mT, self.state[prompts.slots]
        return recent.masked_fill_(is_new[:, None, None], 0), state.masked_fill_(is_new[:, None, None, None], 0)

    def at_end(self, prompts: Prompts, recent: Tensor, state: Tensor) -> None:
        """Stores what `at_start` gave, as it is after the chunks."""
        (_, after), _ = prompts.memo["rings"]
        self.recent[after], self.state[prompts.slots] = recent.mT, state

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
