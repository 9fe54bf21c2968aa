"""Every operation that a decoder needs, in plain torch. This class is the contract that the GPU's kernels keep."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels import attention, delta
from shardgen.kernels.batch import Batch
from shardgen.kernels.layers import PAGE_SIZE, Activation, DeltaLayer, KVLayer, Norm, Rotation

# oneDNN chooses a weight layout for a row count. This one serves a few rows and thousands alike.
PACKED_FOR_ROWS = 64
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class Kernels:
    """Inputs are [tokens, size] or [tokens, heads, size], and may be slices if their last dimension is dense."""

    graph_safe = False  # whether a decode step neither waits for the device nor depends on its tensors' values

    def __init__(self, in_place_attention: bool = False) -> None:
        self.transposed_keys = in_place_attention
        self._reader = attention.InPlaceReader if in_place_attention else attention.GatheringReader
        self.names = {
            "attention": "in_place" if in_place_attention else "gathered",
            "linear": "onednn_packed",
            **dict.fromkeys(("delta_prefill", "delta_step", "convolution_step"), "torch"),
        }

    def packed(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """A linear layer over a copy of its float32 weight, laid out for the CPU."""
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon).to(x.dtype)

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1) -> Tensor:
        """Sets x to (x + update) * scale, and returns that normalised."""
        x += update
        if scale != 1:
            x *= scale
        return self.norm(x, norm)

    def gate(self, gate: Tensor, x: Tensor | None, activation: Activation) -> Tensor:
        activated = ACTIVATIONS[activation](gate)
        return activated if x is None else activated.mul_(x)

    def rotate(self, x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
        """Each head normalised, if there is a norm, and then rotated."""
        x = self.norm(x, norm) if norm else x
        size = rotation.cos.shape[-1]
        turned = x[..., :size].roll(size // 2, -1)
        turned[..., : size // 2].neg_()
        turned.mul_(rotation.sin[:, None]).addcmul_(x[..., :size], rotation.cos[:, None])
        return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch) -> None:
        cells = batch.cells[kv.window].long()
        pages, offsets = cells // PAGE_SIZE, cells % PAGE_SIZE
        kv.keys[pages, :, offsets], kv.values[pages, :, offsets] = k, v

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        """Each prompt to its past and itself, causally. Under a window, a two-way picture sees all of itself."""
        return attention.attend_prompts(q, k, v, kv, batch, scale)

    def attend_newest(self, q: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        """Each of the batch's queries to its row's pages, up to its own key and value, which are already stored."""
        shape = (kv.window, kv.reach, kv.heads, q.shape)
        if shape not in batch.memo:
            batch.memo[shape] = self._reader(batch, kv, q.shape[1])
        output: Tensor = batch.memo[shape](q, kv, scale)
        return output

    def delta_prompts(self, channels: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        """Convolution and delta rule for each prompt from its past's state, leaving its own in its slot."""
        outputs, width = [], layer.conv_weight.shape[1]
        parts = (tensor.split(batch.prompt_lengths) for tensor in (channels, *layer.gates(a, b)))
        for slot, recent, state, own, g, beta in zip(
            batch.slots.long().split(1), *layer.at_start(batch.past_slots, batch.pasts), *parts, strict=True
        ):
            own = torch.cat([recent.T, own])
            convolved = delta.convolve(own, layer.conv_weight)[width:]
            output, layer.state[slot] = delta.delta_rule(*layer.split(convolved), g, beta, state)
            layer.recent[slot] = own[-width:].T
            outputs.append(output)
        return torch.cat(outputs).to(channels.dtype)

    def convolution_step(self, channels: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        slots = batch.slots.long()
        layer.recent[slots] = recent = torch.cat([layer.recent[slots][..., 1:], channels[..., None]], -1)
        return F.silu((recent.float() * layer.conv_weight).sum(-1)).to(channels.dtype)

    def delta_step(self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        slots = batch.slots.long()
        state = layer.state[slots]
        output = delta.delta_step(*layer.split(convolved), *layer.gates(a, b), state)
        layer.state[slots] = state
        return output.to(convolved.dtype)

    def convolution_runs(self, channels: Tensor, layer: DeltaLayer, batch: Batch) -> tuple[Tensor, Tensor]:
        """Several tokens a row, leaving the slots alone. Also gives what `recent` would be after each token."""
        width, places = layer.conv_weight.shape[1], torch.arange(len(channels), device=channels.device)
        owner = torch.bucketize(places, batch.bounds[1:], right=True)
        offsets, slots = places - batch.bounds[owner], batch.slots[owner].long()
        taps = [
            torch.where(
                (offsets >= lag)[:, None],
                channels.roll(lag, 0),
                layer.recent[slots, :, (width + offsets - lag).clamp(max=width - 1)],
            )
            for lag in reversed(range(width))
        ]
        recent = torch.stack(taps, -1)
        return F.silu((recent.float() * layer.conv_weight).sum(-1)).to(channels.dtype), recent

    def delta_runs(
        self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch, kept: Tensor | None = None
    ) -> Tensor:
        """Several tokens a row, leaving the slots alone. With `kept`, it advances each by so many instead."""
        slots, starts = batch.slots.long(), batch.bounds[:-1].long()
        counts = batch.bounds.diff() if kept is None else kept
        inputs, state = (*layer.split(convolved), *layer.gates(a, b)), layer.state[slots]
        output = convolved.new_zeros(len(convolved), layer.value_heads, layer.value_size)
        for offset in range(int(counts.max())):
            rows = (counts > offset).nonzero()[:, 0]
            tokens, own = starts[rows] + offset, state[rows]
            q, k, v, g, beta = (tensor[tokens] for tensor in inputs)
            output[tokens] = delta.delta_step(q, k, v, g, beta, own).to(output.dtype)
            state[rows] = own
        if kept is not None:
            layer.state[slots] = state
        return output
