"""What Qwen's towers share: pictures of any size, rotary positions, and patches that merge two by two at the end."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from shardgen.kernels.layers import Rotation
from shardgen.models.backend import Backend
from shardgen.models.blocks import ACTIVATIONS, norm_of, require
from shardgen.models.positions import PositionRule
from shardgen.models.vision.base import Vision, VisionInput
from shardgen.models.vision.vit import VisionLayer, VisionTransformer
from shardgen.types.prepared import PreparedRequest


class QwenVision(Vision):
    names = frozenset({"pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"})

    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        super().__init__(model, backend, position_rule)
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
                self._mlp(block.mlp, config.hidden_act, backend),
            )
            for block in tower.blocks
        ]
        final_norm = norm_of(next(tower.merger.children()))
        self._layers = VisionTransformer(backend.kernels, layers, final_norm, config.num_heads)
        # The convolution's stride is its size, which makes it a linear layer over each patch.
        bias = None if patch_embed.bias is None else patch_embed.bias.detach()
        self._patch_embed = backend.product(patch_embed.weight.detach().flatten(1), bias)
        self._merge = merger_of(tower.merger, backend)
        self._frequencies: Tensor = next(child.inv_freq for child in tower.children() if hasattr(child, "inv_freq"))
        self._merge_size: int = config.spatial_merge_size

    @abstractmethod
    def _mlp(self, module: Any, activation: str, backend: Backend) -> Callable[[Tensor], Tensor]: ...

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        """A layout is a height and a width, and the microseconds to the next frames where positions follow time."""
        media, inputs = request.media, []
        for token, pixels, name in (
            (self._config.image_token_id, "pixel_values", "image_grid_thw"),
            (self._config.video_token_id, "pixel_values_videos", "video_grid_thw"),
        ):
            if pixels not in media:
                continue
            grids = media[name]
            if name == "video_grid_thw" and "second_per_grid_ts" in media:
                grids = torch.column_stack([grids, (media["second_per_grid_ts"].double() * 1e6).long()])
            # The tower attends within a pair of frames, so a long video need not go through it whole.
            layouts = grids[:, 1:].repeat_interleave(grids[:, 0], 0)
            parts = zip(media[pixels].split(layouts[:, :2].prod(1).tolist()), layouts, strict=True)
            how, merged = request.normalisations.get(pixels), self._merge_size**2
            inputs += [VisionInput(token, len(x), x, layout, len(x) // merged, None, how) for x, layout in parts]
        return inputs

    def _rotation(self, places: Tensor) -> Rotation:
        angles = (places[..., None] * self._frequencies.float()).flatten(1).repeat(1, 2)
        return Rotation(angles.cos(), angles.sin())

    def _by_input(self, tokens: Tensor, inputs: list[VisionInput]) -> list[Tensor]:
        return list(tokens.split([item.patches // self._merge_size**2 for item in inputs]))


def merger_of(module: Any, backend: Backend) -> Callable[[Tensor], Tensor]:
    """Its two linear layers, without its norm."""
    layers = [child for child in module.modules() if isinstance(child, nn.Linear)]
    (first, second), width = map(backend.linear, layers), layers[0].in_features
    return lambda x: second(F.gelu(first(x.view(-1, width))))


def patch_places(height: int, width: int, merge: int) -> NDArray[Any]:
    """[patches, 2]: each one's row and column. The patches that merge into one token are neighbours."""
    grid = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
