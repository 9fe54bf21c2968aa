"""The decoder's operations on a GPU. What a missing package would have done falls to the next best."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.gpu import paged, pointwise, prefill, recurrent
from shardgen.kernels.layers import Activation, DeltaLayer, KVLayer, Norm, Rotation
from shardgen.kernels.portable import Kernels


def _optional(module: str) -> Any:
    try:
        return import_module(module)
    except Exception:  # a broken binary raises far more than ImportError; `shardgen check` says what
        return None


class FusedKernels(Kernels):
    graph_safe = True

    def __init__(self, delta_rule: bool) -> None:
        """fla takes seconds to import, so it is looked for only for a model with `delta_rule` layers."""
        super().__init__()
        self._fla_rule: Any = _optional("fla.ops.gated_delta_rule") if delta_rule else None
        self._fla_conv = _optional("fla.modules.causal_conv1d.ops") if self._fla_rule else None
        self._conv1d = _optional("causal_conv1d") if delta_rule else None
        self.names = {
            "attention": "triton",
            "delta_prefill": "fla" if self._fla_conv else "torch",
            "delta_step": "triton",
            "convolution_step": "causal_conv1d" if self._conv1d else "fla" if self._fla_conv else "torch",
        }

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.norm(x, norm)

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm, scale: float = 1) -> Tensor:
        return pointwise.norm(x, norm, update, scale)

    def gate(self, gate: Tensor, x: Tensor | None, activation: Activation) -> Tensor:
        return super().gate(gate, x, activation) if x is None else pointwise.gate(gate, x, activation)

    def rotate(self, x: Tensor, norm: Norm | None, rotation: Rotation) -> Tensor:
        return pointwise.rotate(x, norm, rotation)

    def store(self, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch) -> None:
        paged.store(k, v, kv, batch)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        return prefill.attend_prompts(q, k, v, kv, batch, scale)

    def attend_newest(self, q: Tensor, kv: KVLayer, batch: Batch, scale: float) -> Tensor:
        return paged.attend_newest(q, kv, batch, scale)

    def delta_step(self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        return recurrent.delta_step(convolved, a, b, layer, batch)

    def delta_runs(
        self, convolved: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch, kept: Tensor | None = None
    ) -> Tensor:
        counts = batch.bounds.diff() if kept is None else kept
        return recurrent.delta_step(convolved, a, b, layer, batch, counts, write=kept is not None)

    def delta_prompts(self, channels: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        if not self._fla_conv:
            return super().delta_prompts(channels, a, b, layer, batch)
        # Without these borders state would run on from one prompt into the next. fla caches what it derives
        # from them by their identity, and the host copy saves it a wait for the device.
        if "borders" not in batch.memo:
            on_host = torch.tensor([0, *batch.prompt_lengths]).cumsum(0)
            batch.memo["borders"] = {"cu_seqlens": batch.bounds.long(), "cu_seqlens_cpu": on_host}
        borders = batch.memo["borders"]
        before = layer.at_start(batch.past_slots, batch.pasts) if any(batch.past_lengths) else (None, None)
        convolved, recent = self._fla_conv.causal_conv1d(
            channels[None].contiguous(),
            layer.conv_weight,
            initial_state=before[0],
            activation="silu",
            output_final_state=True,
            **borders,
        )
        g, beta = layer.gates(a[None], b[None])
        output, state = self._fla_rule.chunk_gated_delta_rule(
            *layer.split(convolved),
            g=g,
            beta=beta,
            initial_state=before[1],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **borders,
        )
        slots = batch.slots.long()
        layer.recent[slots], layer.state[slots] = recent, state
        mixed: Tensor = output[0]
        return mixed

    def convolution_step(self, channels: Tensor, layer: DeltaLayer, batch: Batch) -> Tensor:
        convolved: Tensor
        if self._conv1d:
            convolved = self._conv1d.causal_conv1d_update(
                channels, layer.recent, layer.conv_weight, activation="silu", conv_state_indices=batch.slots
            )
        elif self._fla_conv:
            slots = batch.slots.long()
            convolved, layer.recent[slots] = self._fla_conv.causal_conv1d_update(
                channels, layer.recent[slots], weight=layer.conv_weight, activation="silu"
            )
        else:
            convolved = super().convolution_step(channels, layer, batch)
        return convolved
