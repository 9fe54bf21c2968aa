"""Gemma 4: sliding and global layers, shared keys and values, per-layer inputs and optional experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardgen.kernels.batch import Batch
from shardgen.kernels.fp8 import plain
from shardgen.kernels.layers import KVLayer, Norm
from shardgen.models.backend import Backend
from shardgen.models.blocks import (
    ACTIVATIONS,
    FIXED_ROPE_TYPES,
    Attention,
    GatedMLP,
    RoutedExperts,
    TextModel,
    norm_of,
    require,
)


class Layer:
    def __init__(self, module: Any, donors: dict[str, KVLayer], backend: Backend) -> None:
        attention, config = module.self_attn, module.config
        self.type: str = attention.layer_type
        self.shares_kv: bool = attention.is_kv_shared_layer
        donor = donors[self.type] if self.shares_kv else None
        self.attention = Attention(attention, attention.sliding_window, backend, donor=donor)
        self.input_norm, self.scale = (
            norm_of(module.input_layernorm, fp8=self.attention.fp8),
            float(module.layer_scalar),
        )
        self._module, self._backend, self._kernels = module, backend, backend.kernels
        self._norms = {name: norm_of(child) for name, child in module.named_children() if "norm" in name}
        self._mlp = GatedMLP(module.mlp, config.hidden_activation, backend)
        self._activation = ACTIVATIONS[config.hidden_activation]
        self._mlp_norm, self._experts = norm_of(module.pre_feedforward_layernorm, fp8=self._mlp.fp8), None
        if module.enable_moe_block:
            self._experts = RoutedExperts(module.experts, config.hidden_activation, backend)
            router = module.router
            self._router_norm = Norm(router.scale.detach().float() * router.scalar_root_size, router.eps)
            self._experts_norm = norm_of(module.pre_feedforward_layernorm_2, fp8=self._experts.fp8)
        if config.hidden_size_per_layer_input:
            self._input_gate, self._input_out = (
                backend.linear(module.per_layer_input_gate),
                backend.linear(module.per_layer_projection),
            )

    def feed_forward(self, x: Tensor, mixed: Tensor, layer_input: Tensor | None) -> Tensor:
        """Adds all of the layer's updates to `x` but the last, which it returns."""
        kernels, norms = self._kernels, self._norms
        mixed = kernels.norm(mixed, norms["post_attention_layernorm"])
        update = self._mlp(self._backend.norm(x, self._mlp_norm, mixed))
        if self._experts:
            router = self._module.router
            logits = router.proj(kernels.norm(x, self._router_norm))
            chosen, weights = kernels.route(logits, router.config.top_k_experts, True)
            weights = weights * router.per_expert_scale[chosen]
            sparse = self._experts(self._backend.norm(x, self._experts_norm), chosen, weights)
            update = kernels.norm(update, norms["post_feedforward_layernorm_1"])
            update += kernels.norm(sparse, norms["post_feedforward_layernorm_2"])
        update = kernels.norm(update, norms["post_feedforward_layernorm"])
        if layer_input is None:
            return update
        x += update
        gated = kernels.gate(self._input_gate(x), layer_input, self._activation)
        return kernels.norm(self._input_out(gated), norms["post_per_layer_input_norm"])


class Gemma4Model(TextModel):
    def __init__(
        self,
        backbone: Any,
        head: nn.Linear,
        backend: Backend,
        media_tokens: Sequence[int] = (),
        donors: dict[str, KVLayer] | None = None,
    ) -> None:
        """An assistant has no keys of its own, and is given its `donors`."""
        config = backbone.config
        settings: dict[str, tuple[Any, tuple[Any, ...]]] = {
            "hidden_activation": (config.hidden_activation, tuple(ACTIVATIONS)),
            "use_bidirectional_attention": (config.use_bidirectional_attention, (None, "vision")),
        }
        for name in set(config.layer_types):
            settings[f"{name} rope_type"] = (config.rope_parameters[name]["rope_type"], FIXED_ROPE_TYPES)
        require(config, ("sliding_attention",), settings)
        super().__init__(backbone, head, backend)
        self._config, self._final_norm = config, norm_of(backbone.norm)
        self._media_tokens = torch.tensor(media_tokens, dtype=torch.int32).to(head.weight.device)
        self._layers: list[Layer] = []
        self._last_with_keys: Layer | None = None
        self.donors = donors or {}  # by layer type: the latest layer with keys of its own
        for module in backbone.layers:
            self._layers.append(layer := Layer(module, self.donors, backend))
            if not layer.shares_kv:
                self.donors[layer.type], self._last_with_keys = layer.attention.kv, layer
                self.kv_layers.append(layer.attention.kv)

    def hidden(self, batch: Batch) -> Tensor:
        # Media ids may lie outside the tables, and the per-layer inputs read the pad token in their place.
        is_media = (batch.tokens[:, None] == self._media_tokens).any(1)
        tokens = batch.tokens.masked_fill(is_media, self._config.pad_token_id or 0)
        x, _ = self.embed(tokens, batch)
        layer_inputs = None  # [tokens, layers, size]
        if self._config.hidden_size_per_layer_input:
            layer_inputs = self.backbone.project_per_layer_inputs(x, self.backbone.get_per_layer_inputs(tokens, x))
        return self.through_layers(x, layer_inputs, batch, batch.positions[:1])

    def through_layers(self, x: Tensor, layer_inputs: Tensor | None, batch: Batch, positions: Tensor) -> Tensor:
        rotations = {name: self.rotation(x, positions, name) for name in set(self._config.layer_types)}
        normed = self.backend.norm(x, self._layers[0].input_norm)
        next_norms = [*(layer.input_norm for layer in self._layers[1:]), self._final_norm]
        for index, (layer, next_norm) in enumerate(zip(self._layers, next_norms, strict=True)):
            last_with_keys = layer is self._last_with_keys
            mixed = layer.attention(normed, batch, rotations[layer.type], last_with_keys)
            if last_with_keys:  # the layers that follow store nothing, so they run on the newest tokens alone
                x, layer_inputs = batch.at_newest(x), None if layer_inputs is None else batch.at_newest(layer_inputs)
                rotations = {name: rotation.select(batch.at_newest) for name, rotation in rotations.items()}
            update = layer.feed_forward(x, mixed, None if layer_inputs is None else layer_inputs[:, index])
            normed = self.backend.norm(x, next_norm, update, layer.scale)
        return plain(normed)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self._config.final_logit_softcapping
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)
