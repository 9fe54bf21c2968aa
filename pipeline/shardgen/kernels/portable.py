"""Every operation that a decoder needs, in plain torch. This class is the contract that the GPU's kernels keep."""

from collections.abc import Callable, Mapping
from functools import partial
from math import log
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels import attention, delta, fp8, sampling
from shardgen.kernels.batch import Pictures, Prompts, Queries
from shardgen.kernels.fp8 import Fp8, Scaling
from shardgen.kernels.layers import (
    BUFFERED_UPDATES,
    PAGE_SIZE,
    Activation,
    DeltaLayer,
    Experts,
    KVLayer,
    Norm,
    Rotation,
)

# oneDNN chooses a weight layout for a row count. This one serves a few rows and thousands alike.
PACKED_FOR_ROWS = 64
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
FP8_OPERATIONS = ("quantize", "norm_fp8", "gate_fp8", "linear_fp8", "mix_experts_fp8")
# The plain form of these takes over if a faster one fails its trial. For the others, the padded engine does.
REPLACEABLE = ("delta_step", "convolution_step", *FP8_OPERATIONS)
# An operation's name in `model_loaded` is that of its method, but for these.
METHODS = {
    "linear": "packed",
    "vision_attention": "attend_pictures",
    "vision_stream": "launch_beside",
    "experts": "mix_experts",
    "router": "route",
    "delta_prefill": "delta_prompts",
}

# These run only beside prompts, and so never inside a CUDA graph.
EAGER = ("vision_attention", "vision_stream", "delta_prefill")

T = TypeVar("T")
Candidates = dict[str, dict[str, Callable[..., Any]]]  # by operation, and then by name


class Kernels:
    """Inputs are [tokens, size] or [tokens, heads, size], and may be slices if their last dimension is dense."""

    graph_safe = False  # whether a decode step neither waits for the device nor depends on its tensors' values

    def __init__(self, in_place_attention: bool = False) -> None:
        self.transposed_keys = in_place_attention
        self._reader = attention.InPlaceReader if in_place_attention else attention.GatheringReader
        self.names = {
            "attention": "in_place" if in_place_attention else "gathered",
            "linear": "onednn_packed",
            "vision_stream": "same_stream",
            **dict.fromkeys(("vision_attention", "sampling", "experts", "router", "delta_prefill"), "torch"),
            **dict.fromkeys(REPLACEABLE, "torch"),
        }
        self._fallen_back: set[str] = set()

    @property
    def write_interval(self) -> int:
        """For the `DeltaLayer`s that these kernels will run."""
        return BUFFERED_UPDATES

    def candidates(self) -> Candidates:
        """The kernels that start-up may choose among. The best proven one comes first, and keeps a near tie."""
        return {}

    def use(self, operation: str, names: Mapping[int, str]) -> None:
        """`names` are candidates, by a number of tokens. Each call goes to the one whose number is nearest its own."""
        kernels = {tokens: self.candidates()[operation][name] for tokens, name in names.items()}

        def nearest(x: Tensor | Fp8, *others: Any) -> Any:
            own = max(1, len(x.values if isinstance(x, Fp8) else x))
            return kernels[min(kernels, key=lambda tokens: abs(log(tokens / own)))](x, *others)

        method, (first, *others) = METHODS.get(operation, operation), dict.fromkeys(names.values())
        setattr(self, method, nearest if others else kernels[min(kernels)])
        self.names[operation] = ", ".join(f"{names[n]} near {n} tokens" for n in sorted(names)) if others else first

    def fall_back(self, operation: str) -> bool:
        """Replaces it by its plain form, which may wait for the device. False if that has been done before."""
        if operation in self._fallen_back:
            return False
        self._fallen_back.add(operation)
        method = METHODS.get(operation, operation)
        setattr(self, method, partial(getattr(Kernels, method), self))
        self.names[operation] = Kernels().names[operation]
        self.graph_safe &= operation in EAGER
        return True

    def launch_beside(self, work: Callable[[], T]) -> tuple[T, Any]:
        """Work that decoding need not wait for. If it is on another stream, the event of its end comes with it."""
        return work(), None

    def packed(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """A linear layer over a copy of its weight, laid out for the CPU."""
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return F.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.epsilon).to(x.dtype)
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
        low, high = x[..., :size].unflatten(-1, (rotation.sections, 2, -1)).unbind(-2)
        partners = torch.stack([-high, low], -2).flatten(-3)
        turned = (partners * rotation.sin[:, None]).addcmul_(x[..., :size], rotation.cos[:, None]).to(x.dtype)
        return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, cells: Tensor) -> None:
        pages, offsets = cells // PAGE_SIZE, cells % PAGE_SIZE
        kv.keys[pages, :, offsets], kv.values[pages, :, offsets] = k, v

    def attend_pictures(self, q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float) -> Tensor:
        return attention.attend_pictures(q, k, v, pictures, scale)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, prompts: Prompts, scale: float) -> Tensor:
        """Each chunk to its past and itself, causally. Under a window, a two-way picture sees all of itself."""
        return attention.attend_prompts(q, k, v, kv, prompts, scale)

    def attend_pages(self, q: Tensor, kv: KVLayer, queries: Queries, scale: float) -> Tensor:
        """Each query to its sequence's pages, up to its own key and value, which are already stored."""
        shape = (kv.window, kv.reach, kv.heads, q.shape)
        if shape not in queries.memo:
            queries.memo[shape] = self._reader(queries, kv, q.shape[1])
        output: Tensor = queries.memo[shape](q, kv, scale)
        return output

    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        """Each token's likeliest experts, best first, and their probabilities. Both are [tokens, top k]."""
        weights, chosen = logits.softmax(-1, dtype=torch.float32).topk(top_k)
        return chosen, (weights / weights.sum(-1, keepdim=True) if normalise else weights).to(logits.dtype)

    def mix_experts(self, x: Tensor, experts: Experts[Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its chosen experts' outputs. chosen, weights: [tokens, top k]."""

        def expert(number: int, inputs: Tensor) -> Tensor:
            gate, up = F.linear(inputs, experts.gate_up[number].to(x.dtype)).chunk(2, 1)
            return F.linear(ACTIVATIONS[experts.activation](gate) * up, experts.down[number].to(x.dtype))

        return mix(x, expert, chosen, weights)

    def quantize(self, x: Tensor, scaling: Scaling) -> Fp8:
        return fp8.quantize(x, scaling)

    def norm_fp8(self, x: Tensor, update: Tensor | None, norm: Norm, scale: float = 1) -> Fp8:
        """`norm`, or with an update `add_norm`, and then `quantize`."""
        assert norm.fp8
        normed = self.norm(x, norm) if update is None else self.add_norm(x, update, norm, scale)
        return fp8.quantize(normed, norm.fp8)._replace(plain=normed)

    def gate_fp8(self, gate: Tensor, x: Tensor, activation: Activation, scaling: Scaling) -> Fp8:
        """`gate`, and then `quantize` over all of a token's heads."""
        return fp8.quantize(self.gate(gate, x, activation).flatten(1), scaling)

    def linear_fp8(self, x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
        """Both have the same scaling."""
        return F.linear(fp8.dequantize(x), fp8.dequantize(weight), None if bias is None else bias.float()).to(x.dtype)

    def mix_experts_fp8(self, x: Fp8, experts: Experts[Fp8], chosen: Tensor, weights: Tensor) -> Tensor:
        """What lies between an expert's two products is quantized by block."""

        def expert(number: int, inputs: Tensor) -> Tensor:
            gate, up = F.linear(inputs, fp8.dequantize(experts.gate_up.select(number))).chunk(2, 1)
            inner = fp8.quantize(ACTIVATIONS[experts.activation](gate) * up, "block")
            return F.linear(fp8.dequantize(inner), fp8.dequantize(experts.down.select(number)))

        return mix(fp8.dequantize(x), expert, chosen, weights).to(x.dtype)

    def greedy(self, logits: Tensor) -> Tensor:
        """Each line's best token as int32, or NO_TOKEN where that logit is not finite."""
        return sampling.greedy(logits)

    def sample(self, logits: Tensor, filters: sampling.Filters, places: NDArray[Any]) -> Tensor:
        """As `greedy`, but drawn. places: uint64 [2, lines], each line's seed and its position in the output."""
        return sampling.sample(logits, filters, places)

    def delta_prompts(self, channels: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, prompts: Prompts) -> Tensor:
        """Convolution and delta rule for each chunk, from the state in its slot, which it advances."""
        outputs, width, (recents, states) = [], layer.conv_weight.shape[1], layer.at_start(prompts)
        parts = (tensor.split(prompts.lengths) for tensor in (channels, *layer.gates(a, b)))
        for chunk, (inputs, g, beta) in enumerate(zip(*parts, strict=True)):
            inputs = torch.cat([recents[chunk].T, inputs])
            convolved = delta.convolve(inputs, layer.conv_weight)[width:]
            output, states[chunk] = delta.delta_rule(*layer.split(convolved), g, beta, states[chunk])
            recents[chunk] = inputs[-width:].T
            outputs.append(output)
        layer.at_end(prompts, recents, states)
        return torch.cat(outputs).to(channels.dtype)

    def convolution_step(self, channels: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
        """For each decode, and each token of its draft."""
        tokens = torch.arange(len(channels), device=channels.device)
        owners = torch.bucketize(tokens, decodes.bounds[1:], right=True)
        slots = F.pad(decodes.slots, (0, 1), value=-1)[owners]  # a graph's filler may belong to no sequence
        layer.recent[slots, decodes.places % layer.recent.shape[1]] = channels
        inputs = layer.recent[layer.inputs_before(slots, decodes.places + 1)]
        return F.silu((inputs.float() * layer.conv_weight.T).sum(1)).to(channels.dtype)

    def delta_step(self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
        """Buffers those tokens' updates. The earlier ones go into the state if there are `write_interval` of them."""
        assert decodes.buffered is not None
        slots, firsts, ring = decodes.slots.long(), decodes.bounds[:-1].long(), layer.keys.shape[1]
        state, counts = layer.state[slots], decodes.bounds.diff()
        if most := int(decodes.buffered.max()):
            lags = torch.arange(-most, 0, device=slots.device)
            entries = slots[:, None], (decodes.places[firsts.clamp(max=len(convolved) - 1), None] + lags) % ring
            updates = layer.keys[entries], layer.writes[entries], layer.decays[entries]
            for update in updates:
                update[lags < -decodes.buffered[:, None]] = 0
            delta.replay(*updates, state)
            full = decodes.buffered >= layer.write_interval
            layer.state[slots[full]] = state[full]
        inputs = (*layer.split(convolved), *layer.gates(a, b))
        output = convolved.new_zeros(len(convolved), layer.value_heads, layer.value_size)
        for offset in range(int(counts.max())):
            if not (going_on := counts > offset).all():
                slots, firsts, counts, state = (tensor[going_on] for tensor in (slots, firsts, counts, state))
            q, k, v, g, beta = (tensor[firsts + offset] for tensor in inputs)
            entries = slots, decodes.places[firsts + offset] % ring
            mixed, layer.writes[entries] = delta.delta_step(q, k, v, g, beta, state)
            output[firsts + offset], layer.keys[entries], layer.decays[entries] = mixed.to(output.dtype), k, g
        return output


def mix(x: Tensor, expert: Callable[[int, Tensor], Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
    """Calls `expert` with each one's number and tokens, and adds up the weighted outputs."""
    output, order = torch.zeros_like(x, dtype=torch.float32), chosen.flatten().argsort()
    for number, pairs in enumerate(order.split(chosen.flatten().bincount().tolist())):
        if len(tokens := pairs // chosen.shape[1]):
            output.index_add_(0, tokens, expert(number, x[tokens]).float() * weights.flatten()[pairs, None])
    return output.to(x.dtype)
