"""Qwen3.5, dense and MoE: gated delta-rule layers between gated full-attention ones."""

from typing import Any

from torch import Tensor, nn

from shardgen.kernels.batch import Batch, Prompts, Queries
from shardgen.kernels.layers import DeltaLayer, Rotation
from shardgen.models.backend import Backend, Input
from shardgen.models.blocks import FIXED_ROPE_TYPES, Attention, norm_of, require
from shardgen.models.llama import Layer, PreNormModel

# The norms store their weights less one, all but the delta layers' own.
NORM_OFFSET = 1


class DeltaMixer:
    def __init__(self, module: Any, backend: Backend) -> None:
        inputs = (module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
        self._backend, self._project = backend, backend.linear(*inputs)
        self.fp8 = self._project.fp8
        self._kernels, self._norm, self._out = backend.kernels, norm_of(module.norm), backend.linear(module.out_proj)
        self.layer = DeltaLayer(
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
            value_heads=module.num_v_heads,
            value_size=module.head_v_dim,
            conv_weight=module.conv1d.weight.detach()[:, 0],
            decay_rate=-module.A_log.detach().float().exp(),
            decay_bias=module.dt_bias.detach().float(),
            write_interval=backend.kernels.write_interval,
        )

    def __call__(self, x: Input, batch: Batch, _: Rotation, newest_only: bool) -> Tensor:
        channels, gate, a, b = self._project.apart(x)
        mixed = batch.by_part(self._prefill, self._decode, channels, a, b)
        if newest_only:
            mixed, gate = batch.at_newest(mixed), batch.at_newest(gate)
        normed = self._kernels.norm(mixed, self._norm)
        return self._out(self._backend.gate(gate.view(mixed.shape), normed, "silu", self._out))

    def _prefill(self, prompts: Prompts, channels: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._kernels.delta_prompts(channels, a, b, self.layer, prompts)

    def _decode(self, decodes: Queries, channels: Tensor, a: Tensor, b: Tensor) -> Tensor:
        kernels, layer = self._kernels, self.layer
        return kernels.delta_step(kernels.convolution_step(channels, layer, decodes), a, b, layer, decodes)


class Qwen35Model(PreNormModel):
    def __init__(self, backbone: Any, head: nn.Linear, backend: Backend) -> None:
        config = backbone.config
        settings = {
            "hidden_act": (config.hidden_act, ("silu", "swish")),
            "rope_type": (config.rope_parameters["rope_type"], FIXED_ROPE_TYPES),
        }
        require(config, ("linear_attention",), settings)
        super().__init__(backbone, head, backend)
        self.layers, self.final_norm = [], norm_of(backbone.norm, NORM_OFFSET)
        for module in backbone.layers:
            mixer: DeltaMixer | Attention
            if hasattr(module, "linear_attn"):
                mixer = DeltaMixer(module.linear_attn, backend)
                self.delta_layers.append(mixer.layer)
            else:
                mixer = Attention(module.self_attn, None, backend, NORM_OFFSET)
                self.kv_layers.append(mixer.kv)
            self.layers.append(Layer.of(module, mixer, config.hidden_act, backend, NORM_OFFSET))
