"""The Llama-style family, and the pre-norm layer loop that it shares with Qwen3.5."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardgen.kernels.batch import Batch
from shardgen.kernels.fp8 import plain
from shardgen.kernels.layers import Norm, Rotation
from shardgen.models.backend import Backend, Input
from shardgen.models.blocks import ACTIVATIONS, FIXED_ROPE_TYPES, Attention, TextModel, mlp_of, norm_of, require


class Layer(NamedTuple):
    mixer_norm: Norm
    mixer: Callable[[Input, Batch, Rotation, bool], Tensor]  # as Attention is called
    mlp_norm: Norm
    mlp: Callable[[Input], Tensor]

    @classmethod
    def of(cls, module: Any, mixer: Any, activation: str, backend: Backend, norm_offset: float = 0) -> "Layer":
        mlp, before = mlp_of(module.mlp, activation, backend), norm_of(module.input_layernorm, norm_offset, mixer.fp8)
        return cls(before, mixer, norm_of(module.post_attention_layernorm, norm_offset, mlp.fp8), mlp)


class PreNormModel(TextModel):
    layers: list[Layer]
    final_norm: Norm

    def hidden(self, batch: Batch, every_token: bool = False) -> Tensor:
        backend = self.backend
        x, deeper = self.embed(batch.tokens, batch)  # x is [tokens, hidden]: the residual stream
        rotation, normed = self.rotation_of(x, batch), backend.norm(x, self.layers[0].mixer_norm)
        next_norms = [*(layer.mixer_norm for layer in self.layers[1:]), self.final_norm]
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            # Once the last layer has its keys and values, nothing reads the earlier tokens again.
            last = layer is self.layers[-1] and not every_token
            mixed = layer.mixer(normed, batch, rotation, last)
            x = batch.at_newest(x) if last else x
            update = layer.mlp(backend.norm(x, layer.mlp_norm, mixed))
            if deeper and last:
                (added := x.new_zeros(len(batch.tokens), x.shape[1]))[batch.media_indices] = deeper.pop(0)
                update += batch.at_newest(added)
            elif deeper:
                update[batch.media_indices] += deeper.pop(0)
            normed = backend.norm(x, next_norm, update)
        return plain(normed)

    def rotation_of(self, x: Tensor, batch: Batch) -> Rotation:
        has_axes = hasattr(self.backbone.rotary_emb, "mrope_section")
        return self.rotation(x, batch.positions[:, None] if has_axes else batch.positions[:1])


class LlamaModel(PreNormModel):
    def __init__(self, backbone: Any, head: nn.Linear, backend: Backend) -> None:
        config, rope = backbone.config, backbone.config.rope_parameters
        settings = {
            "hidden_act": (config.hidden_act, tuple(ACTIVATIONS)),
            "rope_type": (rope["rope_type"], FIXED_ROPE_TYPES),
            "partial_rotary_factor": (rope.get("partial_rotary_factor"), (None, 1)),
        }
        require(config, ("sliding_attention",), settings)
        super().__init__(backbone, head, backend)
        self.layers, self.final_norm = [], norm_of(backbone.norm)
        for module in backbone.layers:
            # Mistral has one window for all layers, Qwen one per layer, and Llama none whatever its config says.
            window = getattr(config if config.model_type == "mistral" else module.self_attn, "sliding_window", None)
            attention = Attention(module.self_attn, window, backend)
            self.kv_layers.append(attention.kv)
            self.layers.append(Layer.of(module, attention, config.hidden_act, backend))
