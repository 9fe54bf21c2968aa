"""The decoder's operations on a GPU, and the candidates among which start-up chooses for some of them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels import fla
from shardgen.kernels.batch import Pictures, Prompts, Queries
from shardgen.kernels.fp8 import Fp8, Scaling
from shardgen.kernels.gpu import delta_prefill, linear_fp8, moe, paged, pointwise, prefill, recurrent, sampling, vision
from shardgen.kernels.layers import BUFFERED_UPDATES, Activation, DeltaLayer, Experts, KVLayer, Norm, Rotation
from shardgen.kernels.portable import REPLACEABLE, Candidates, Kernels
from shardgen.kernels.sampling import Filters

T = TypeVar("T")


class FusedKernels(Kernels):
    """`Kernels` in Triton, for 16-bit dtypes on a GPU."""

    graph_safe = True

    def __init__(self, delta_rule: bool) -> None:
        """fla takes seconds to import, so it is looked for only for a model with `delta_rule` layers."""
        super().__init__()
        self._has_fla = False
        if delta_rule:
            with suppress(Exception):  # a broken binary raises far more than ImportError; `shardgen check` says what
                self._has_fla = bool(import_module("fla.ops.gated_delta_rule"))
            fla.pin_configs()
        self.names |= {
            **dict.fromkeys(("attention", "vision_attention", "sampling", "experts", "router", *REPLACEABLE), "triton"),
            "linear_fp8": "tensor_cores",
            "delta_step": "triton_buffered",
            "delta_prefill": "fla" if self._has_fla else "torch",
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._has_fla,)

    def candidates(self) -> Candidates:
        rules = {"flashinfer": delta_prefill.flashinfer_rule} if find_spec("flashinfer") else {}
        rules |= {"fla": delta_prefill.fla_rule} if self._has_fla else {}
        return {
            "linear_fp8": {"cublaslt": linear_fp8.linear_in_cublas, "triton": linear_fp8.linear},
            "delta_step": {
                "triton_plain": partial(recurrent.delta_step, plain=True),
                "triton_buffered": recurrent.delta_step,
            },
            "delta_prefill": {name: partial(delta_prefill.delta_prompts, rule=rule) for name, rule in rules.items()},
            "vision_attention": {
                "torch_varlen": vision.attend_in_torch,
                "triton_capped": partial(vision.attend_pictures, registers=vision.TWO_PROGRAMS_REGISTERS),
                "triton": vision.attend_pictures,
            },
            "experts": {"triton": moe.mix_experts}
            | {f"triton_{name}": partial(moe.mix_experts, tiles=own) for name, own in moe.OTHER_TILES.items()},
            "mix_experts_fp8": {"triton": moe.mix_experts_fp8}
            | {f"triton_{name}": partial(moe.mix_experts_fp8, tiles=own) for name, own in moe.OTHER_FP8_TILES.items()},
            "router": {"torch": super().route, "triton": moe.route},
            "vision_stream": {"same_stream": super().launch_beside, "second_stream": self._on_second_stream},
        }

    @property
    def write_interval(self) -> int:
        return 1 if self.names["delta_step"] == "triton_plain" else BUFFERED_UPDATES

    @cached_property
    def _second_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _on_second_stream(self, work: Callable[[], T]) -> tuple[T, Any]:
        # Memory that this stream's earlier results have given back may still be read by the main one.
        self._second_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._second_stream):
            return work(), self._second_stream.record_event()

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

    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        return moe.route(logits, top_k, normalise)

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
        if not self._has_fla:
            return super().delta_prompts(channels, a, b, layer, prompts)
        return delta_prefill.delta_prompts(channels, a, b, layer, prompts, delta_prefill.fla_rule)

    def convolution_step(self, channels: Tensor, layer: DeltaLayer, decodes: Queries) -> Tensor:
        return recurrent.convolution_step(channels, layer, decodes)
