"""SmolVLM's and Idefics3's tower: square tiles through SigLIP, and then transformers' connector."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from shardgen.models.backend import Backend
from shardgen.models.blocks import ACTIVATIONS, norm_of, require
from shardgen.models.positions import PositionRule
from shardgen.models.vision.base import Vision, VisionInput
from shardgen.models.vision.vit import VisionLayer, VisionTransformer, plain_mlp
from shardgen.types.prepared import PreparedRequest


class SmolVLMVision(Vision):
    names = frozenset({"pixel_values", "pixel_attention_mask"})

    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        super().__init__(model, backend, position_rule)
        config = self._config.vision_config
        require(config, (), {"the vision tower's hidden_act": (config.hidden_act, tuple(ACTIVATIONS))})
        layers = [
            VisionLayer(
                norm_of(layer.layer_norm1),
                backend.linear(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                backend.linear(layer.self_attn.out_proj),
                norm_of(layer.layer_norm2),
                plain_mlp(layer.mlp.fc1, layer.mlp.fc2, config.hidden_act, backend),
            )
            for layer in self.tower.encoder.layers
        ]
        final_norm = norm_of(self.tower.post_layernorm)
        self._layers = VisionTransformer(backend.kernels, layers, final_norm, config.num_attention_heads)
        self._patch_size: int = config.patch_size

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        media = request.media
        pixels = media["pixel_values"][0]  # [tiles or frames, 3, height, width]
        mask = media["pixel_attention_mask"][0] if "pixel_attention_mask" in media else torch.ones_like(pixels[:, 0])
        tiles = zip(pixels.split(1), mask.bool().split(1), strict=True)
        patches, how = mask[0].numel() // self._patch_size**2, request.normalisations.get("pixel_values")
        return [VisionInput(self._config.image_token_id, patches, *tile, normalisation=how) for tile in tiles]

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        pixels = self._pixels(inputs)
        if not all(item.layout.all() for item in inputs):  # the processor pads tiles only when it may not resize
            masks = self._upload(torch.cat([item.layout for item in inputs]))
            return list(self._model.get_image_features(pixels[:, None], masks[:, None], return_dict=True).pooler_output)
        grid = len(inputs), pixels.shape[2] // self._patch_size, pixels.shape[3] // self._patch_size
        x = self.tower.embeddings(pixel_values=pixels, patch_attention_mask=pixels.new_ones(grid, dtype=torch.bool))
        hidden = self._layers(x.flatten(0, 1).contiguous(), repeat(self._pictures([x.shape[1]] * len(inputs))))
        return list(self._model.model.connector(hidden.view(x.shape)))
