"""Qwen3.5, dense and MoE: gated delta-rule layers between gated full-attention ones."""

from typing import Any

from torch import Tensor, nn

from shardgen.kernels.batch import Batch, Prompts, Queries
from shardgen.kernels.layers import DeltaLayer, Rotation
from shardgen.models.blocks import FIXED_ROPE_TYPES, Attention, Backend, mlp_of, norm_of, require
from shardgen.models.llama import Layer, PreNormModel

# The norms store their weights less one, all but the delta layers' own.
NORM_OFFSET = 1


class DeltaMixer:
    def __init__(self, module: Any, backend: Backend) -> None:
        inputs = (module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
        self._project, self._widths = backend.linear(*inputs), [layer.out_features for layer in inputs]
        self._kernels, self._norm, self._out = backend.kernels, norm_of(module.norm), backend.linear(module.out_proj)
        self.layer = DeltaLayer(
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
            value_heads=module.num_v_heads,
            value_size=module.head_v_dim,
            conv_weight=module.conv1d.weight.detach()[:, 0],
            decay_rate=-module.A_log.detach().float().exp(),
            decay_bias=module.dt_bias.detach().float(),
        )

    def __call__(self, x: Tensor, batch: Batch, _: Rotation, newest_only: bool) -> Tensor:
        kernels = self._kernels
        channels, gate, a, b = self._project(x).split(self._widths, dim=1)
        mixed = batch.by_part(self._prefill, self._decode, channels, a, b)
        if newest_only:
            mixed, gate = batch.at_newest(mixed), batch.at_newest(gate)
        return self._out(kernels.gate(gate.view(mixed.shape), kernels.norm(mixed, self._norm), "silu").flatten(1))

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
            mlp = mlp_of(module.mlp, config.hidden_act, backend)
            before, after = (
                norm_of(norm, NORM_OFFSET) for norm in (module.input_layernorm, module.post_attention_layernorm)
            )
            self.layers.append(Layer(before, mixer, after, mlp))
