"""Gemma 4's tower: Gemma's own layers with a rotation for each axis, and average pooling at the end.

The two small models also hear.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardgen.kernels.batch import Pictures
from shardgen.kernels.layers import Rotation
from shardgen.models.backend import Backend
from shardgen.models.blocks import ACTIVATIONS, norm_of, require
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.positions import PositionRule
from shardgen.models.vision.base import Vision, VisionInput
from shardgen.models.vision.sound import SOUND_NAMES, Sounds
from shardgen.types.prepared import PreparedRequest


class Layer:
    """Its projections stay transformers' own modules, which in the small models clip their inputs and outputs."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self._attention, self._mlp, self._kernels = module.self_attn, module.mlp, backend.kernels
        children = [*module.named_children(), *module.self_attn.named_children()]
        self.norms = {name: norm_of(child) for name, child in children if name.endswith("norm")}
        self._activation = ACTIVATIONS[module.config.hidden_activation]

    def __call__(self, x: Tensor, pictures: Pictures, rotation: Rotation) -> None:
        """Updates x: [patches, hidden]."""
        kernels, norms, attention, mlp = self._kernels, self.norms, self._attention, self._mlp
        normed = kernels.norm(x, norms["input_layernorm"])
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(normed).view(len(x), -1, attention.head_dim) for project in projections)
        q, k = kernels.rotate(q, norms["q_norm"], rotation), kernels.rotate(k, norms["k_norm"], rotation)
        mixed = kernels.attend_pictures(q, k, kernels.norm(v, norms["v_norm"]), pictures, attention.scaling)
        update = kernels.norm(attention.o_proj(mixed.flatten(1)), norms["post_attention_layernorm"])
        normed = kernels.add_norm(x, update, norms["pre_feedforward_layernorm"])
        update = mlp.down_proj(kernels.gate(mlp.gate_proj(normed), mlp.up_proj(normed), self._activation))
        x += kernels.norm(update, norms["post_feedforward_layernorm"])


class Gemma4Vision(Vision):
    names = SOUND_NAMES | frozenset(
        {"pixel_values", "image_position_ids", "pixel_values_videos", "video_position_ids", "num_frames_per_video"}
    )

    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        super().__init__(model, backend, position_rule)
        config = self._config.vision_config
        require(config, (), {"the vision tower's hidden_activation": (config.hidden_activation, tuple(ACTIVATIONS))})
        self._layers = [Layer(module, backend) for module in self.tower.encoder.layers]
        self._pool_size: int = config.pooling_kernel_size
        self._sounds = Sounds(model, has_frames_last=False) if self._config.audio_config else None
        if self._sounds and self._config.text_config.use_bidirectional_attention:
            raise UnsupportedModelError("its pictures' tokens see each other both ways, and its sounds' do not")

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        media = request.media
        inputs = []
        for token, names in (
            (self._config.image_token_id, ("pixel_values", "image_position_ids")),
            (self._config.video_token_id, ("pixel_values_videos", "video_position_ids")),
        ):
            if names[0] in media:
                # A frame is just a smaller picture. Some transformers releases put a dimension for the video first.
                pictures = zip(*(media[name].flatten(0, -3) for name in names), strict=True)
                how = request.normalisations.get(names[0])
                inputs += [VisionInput(token, len(x), x, places, normalisation=how) for x, places in pictures]
        return inputs + (self._sounds.split(request) if self._sounds else [])

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        if self._sounds and inputs[0].token == self._sounds.token:
            return self._sounds.encode(inputs)
        tower, pooled, orders, first = self.tower, self._pool_size**2, [], 0
        for item in inputs:
            orders.append(first + self._pooling_order(item.layout.numpy()))
            first += item.patches
        order, lengths = np.concatenate(orders), list(map(len, orders))
        places = self._upload(np.concatenate([item.layout.numpy() for item in inputs])[order])[None]
        pixels = self._pixels(inputs).index_select(0, self._upload(order))[None]
        x = tower.patch_embedder(pixels, places, torch.zeros_like(places[..., 0], dtype=torch.bool))
        cos, sin = tower.encoder.rotary_emb(x, places)
        pictures, rotation = self._pictures(lengths), Rotation(cos[0], sin[0], sections=2)
        for layer in self._layers:
            layer(x[0], pictures, rotation)
        # In float32, as the scaled values overflow float16.
        hidden = x.view(-1, pooled, x.shape[-1]).mean(1, dtype=torch.float32) * x.shape[-1] ** 0.5
        if tower.config.standardize:
            hidden = (hidden - tower.std_bias) * tower.std_scale
        tokens: Tensor = self._model.model.embed_vision(hidden.to(x.dtype))
        return list(tokens.split([length // pooled for length in lengths]))

    def _pooling_order(self, places: Any) -> Any:
        """A picture's patches without its padding, in an order that puts those of each pooled token side by side."""
        real = np.flatnonzero((places != -1).any(1))
        return real[np.lexsort((places[real] // self._pool_size).T)]
