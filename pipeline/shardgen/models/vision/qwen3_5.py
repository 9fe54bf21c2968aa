"""Qwen3.5's tower: pictures of any size, with learned and rotary positions, merged two by two at the end."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from shardgen.kernels.layers import Rotation
from shardgen.models.blocks import ACTIVATIONS, Backend, norm_of, require
from shardgen.models.vision.base import Vision, VisionInput
from shardgen.models.vision.vit import VisionLayer, VisionTransformer
from shardgen.records import EmbeddedMedia, PreparedRequest


class Qwen35Vision(Vision):
    names = frozenset({"pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"})

    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        tower, config, patch_embed = self.tower, self._config.vision_config, self.tower.patch_embed.proj
        settings: dict[str, tuple[Any, tuple[Any, ...]]] = {
            "the vision tower's hidden_act": (config.hidden_act, tuple(ACTIVATIONS)),
            "the patch embedding": (type(patch_embed).__name__, (nn.Conv3d.__name__,)),
        }
        require(config, (), settings)
        layers = [
            VisionLayer(
                norm_of(block.norm1),
                backend.linear(block.attn.qkv),
                backend.linear(block.attn.proj),
                norm_of(block.norm2),
                backend.linear(block.mlp.linear_fc1),
                backend.linear(block.mlp.linear_fc2),
            )
            for block in tower.blocks
        ]
        final_norm, activation = norm_of(tower.merger.norm), ACTIVATIONS[config.hidden_act]
        self._layers = VisionTransformer(backend.kernels, layers, final_norm, config.num_heads, activation)
        # The convolution's stride is its size, which makes it a linear layer over each patch.
        self._patch_embed = backend.product(patch_embed.weight.detach().flatten(1), patch_embed.bias.detach())
        self._merge_in, self._merge_out = map(backend.linear, (tower.merger.linear_fc1, tower.merger.linear_fc2))
        self._position_table: Tensor = tower.pos_embed.weight.detach().float()
        self._frequencies: Tensor = next(child.inv_freq for child in tower.children() if hasattr(child, "inv_freq"))
        self._merge_size: int = config.spatial_merge_size

    def split(self, media: Mapping[str, Tensor]) -> list[VisionInput]:
        inputs = []
        for token, pixels, grids in (
            (self._config.image_token_id, "pixel_values", "image_grid_thw"),
            (self._config.video_token_id, "pixel_values_videos", "video_grid_thw"),
        ):
            if pixels in media:
                # The tower attends within a pair of frames, so a long video need not go through it whole.
                sizes = [(height, width) for count, height, width in media[grids].tolist() for _ in range(count)]
                parts = zip(media[pixels].split([height * width for height, width in sizes]), sizes, strict=True)
                inputs += [VisionInput(token, len(part), part, torch.tensor(size)) for part, size in parts]
        return inputs

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        side, merged = round(len(self._position_table) ** 0.5), self._merge_size**2
        layouts = (_patch_layout(*item.layout.tolist(), self._merge_size, side) for item in inputs)
        places, corners, weights = (self._upload(np.concatenate(parts)) for parts in zip(*layouts, strict=True))
        x = self._patch_embed(self._pixels(inputs))
        x += F.embedding_bag(corners, self._position_table, mode="sum", per_sample_weights=weights)
        angles = (places[..., None] * self._frequencies.float()).flatten(1).repeat(1, 2)
        hidden = self._layers(
            x, self._pictures([item.patches for item in inputs]), Rotation(angles.cos(), angles.sin())
        )
        tokens = self._merge_out(F.gelu(self._merge_in(hidden.view(len(hidden) // merged, -1))))
        return list(tokens.split([item.patches // merged for item in inputs]))

    def complete(self, request: PreparedRequest, media: EmbeddedMedia) -> EmbeddedMedia:
        # Asked for each request: the model's own `rope_deltas` is shared state, left by whichever batch ran last.
        tokens = torch.from_numpy(np.array([request.token_array], np.int64))
        kinds = (tokens == self._config.image_token_id) + 2 * (tokens == self._config.video_token_id)
        grids = {name: grid for name, grid in request.media.items() if name.endswith("grid_thw")}
        positions = self._model.model.get_rope_index(tokens, mm_token_type_ids=kinds, **grids)[0][:, 0].numpy()
        return media._replace(positions=positions, position_shift=int(positions.max()) + 1 - request.length)


@lru_cache(maxsize=256)
def _patch_layout(height: int, width: int, merge: int, side: int) -> tuple[NDArray[Any], ...]:
    """For each patch: its row and column, and the four learned positions around it with their bilinear weights.

    The patches that merge into one token are neighbours. The learned positions form a square of this `side`.
    """
    grid = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    places = grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    exact = places * (side - 1) / np.maximum([height - 1, width - 1], 1)
    low = exact.astype(int)
    lines = np.stack([low, np.minimum(low + 1, side - 1)], -1)  # [patches, row or column, 2]
    shares = np.stack([1 - (exact - low), exact - low], -1)
    corners = (lines[:, 0, :, None] * side + lines[:, 1, None, :]).reshape(-1, 4)
    weights = (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(-1, 4)
    return places.astype(np.float32), corners.astype(np.int32), weights.astype(np.float32)
