"""The decoder's operations on a GPU. What a missing package would have done falls to the next best."""

from importlib import import_module
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.batch import Pictures, Prompts, Queries
from shardgen.kernels.delta import fla_borders
from shardgen.kernels.fp8 import Fp8, Scaling
from shardgen.kernels.gpu import linear_fp8, moe, paged, pointwise, prefill, recurrent, sampling, vision
from shardgen.kernels.layers import Activation, DeltaLayer, Experts, KVLayer, Norm, Rotation
from shardgen.kernels.portable import REPLACEABLE, Kernels
from shardgen.kernels.sampling import Filters


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except Exception:  # a broken binary raises far more than ImportError; `shardgen check` says what
        return None


class FusedKernels(Kernels):
    """`Kernels` in Triton, for 16-bit dtypes on a GPU."""

    graph_safe = True

    def __init__(self, delta_rule: bool) -> None:
        """fla takes seconds to import, so it is looked for only for a model with `delta_rule` layers."""
        super().__init__()
        self._fla_rule: Any = _optional("fla.ops.gated_delta_rule") if delta_rule else None
        self._fla_conv = _optional("fla.modules.causal_conv1d.ops") if self._fla_rule else None
        self.names = {
            **dict.fromkeys(("attention", "sampling", "experts", *REPLACEABLE), "triton"),
            "linear_fp8": "tensor_cores",
            "delta_prefill": "fla" if self._fla_conv else "torch",
        }

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.norm(x, norm)

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1) -> Tensor:
        return pointwise.norm(x, norm, update, scale)

    def gate(self, gate: Tensor, x: Tensor | None, activation: Activation) -> Tensor:
        return super().gate(gate, x, activation) if x is None else pointwise.gate(gate, x, activation)

    def rotate(self, x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
        return pointwise.rotate(x, norm, rotation)

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, cells: Tensor) -> None:
        paged.store(k, v, kv, cells)

    def attend_pictures(self, q: Tensor, k: Tensor, v: Tensor, pictures: Pictures, scale: float) -> Tensor:
        return vision.attend_pictures(q, k, v, pictures, scale)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, prompts: Prompts, scale: float) -> Tensor:
        return prefill.attend_prompts(q, k, v, kv, prompts, scale)

    def attend_pages(self, q: Tensor, kv: KVLayer, queries: Queries, scale: float) -> Tensor:
        return paged.attend_pages(q, kv, queries, scale)

    def mix_experts(self, x: Tensor, experts: Experts[Tensor], chosen: Tensor, weights: Tensor) -> Tensor:
        return moe.mix_experts(x, experts, chosen, weights)

    def quantize(self, x: Tensor, scaling: Scaling) -> Fp8:
        return pointwise.gate_fp8(x, x, None, scaling)

    def norm_fp8(self, x: Tensor, update: Tensor | None, norm: Norm, scale: float = 1) -> Fp8:
        assert norm.fp8
        out = pointwise.empty_fp8(x, len(x), x.shape[1], norm.fp8)
        return out._replace(plain=pointwise.norm(x, norm, update, scale, out))

    def gate_fp8(self, gate: Tensor, x: Tensor, activation: Activation, scaling: Scaling) -> Fp8:
        return pointwise.gate_fp8(gate, x, activation, scaling)

    def linear_fp8(self, x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
        return linear_fp8.linear(x, weight, bias)

    def mix_experts_fp8(self, x: Fp8, experts: Experts[Fp8], chosen: Tensor, weights: Tensor) -> Tensor:
        return moe.mix_experts_fp8(x, experts, chosen, weights)

    def sample(self, logits: Tensor, filters: Filters, places: NDArray[Any]) -> Tensor:
        return sampling.sample(logits, filters, places)

    def delta_step(self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
        return recurrent.delta_step(convolved, a, b, layer, decodes)

    def delta_prompts(self, channels: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, prompts: Prompts) -> Tensor:
        if not self._fla_conv:
            return super().delta_prompts(channels, a, b, layer, prompts)
        if "borders" not in prompts.memo:
            prompts.memo["borders"] = fla_borders(prompts.lengths, channels.device)
        borders = prompts.memo["borders"]
        # Also where no chunk has a past: without a state, fla would compile and tune its kernels a second time.
        recent, state = layer.at_start(prompts)
        convolved, recent = self._fla_conv.causal_conv1d(
            channels[None],
            layer.conv_weight,
            initial_state=recent.contiguous(),
            activation="silu",
            output_final_state=True,
            **borders,
        )
        g, beta = layer.gates(a[None], b[None])
        output, state = self._fla_rule.chunk_gated_delta_rule(
            *layer.split(convolved),
            g=g,
            beta=beta,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **borders,
        )
        layer.at_end(prompts, recent, state)
        mixed: Tensor = output[0]
        return mixed

    def convolution_step(self, channels: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
        return recurrent.convolution_step(channels, layer, decodes)
