"""Qwen3-VL's tower, which also has learned positions. Qwen3.5's is the same without DeepStack."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardgen.models.backend import Backend
from shardgen.models.blocks import norm_of
from shardgen.models.positions import PositionRule
from shardgen.models.vision.base import VisionInput
from shardgen.models.vision.qwen import QwenVision, merger_of, patch_places
from shardgen.models.vision.vit import plain_mlp


class Qwen3VLVision(QwenVision):
    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        super().__init__(model, backend, position_rule)
        self._position_table: Tensor = self.tower.pos_embed.weight.detach().float()
        # DeepStack: some layers' outputs are merged too, each by a merger of its own.
        indices, mergers = (getattr(self.tower, f"deepstack_{name}", ()) for name in ("visual_indexes", "merger_list"))
        self._deepstack = {
            index: (norm_of(merger.norm), merger_of(merger, backend))
            for index, merger in zip(indices, mergers, strict=True)
            if index < len(self.tower.blocks)
        }
        self.levels = 1 + len(self._deepstack)

    def _mlp(self, module: Any, activation: str, backend: Backend) -> Callable[[Tensor], Tensor]:
        return plain_mlp(module.linear_fc1, module.linear_fc2, activation, backend)

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        side, deeper = round(len(self._position_table) ** 0.5), list[Tensor]()

        def after_layer(index: int, x: Tensor) -> None:
            if index in self._deepstack:
                norm, merge = self._deepstack[index]
                deeper.append(merge(self._kernels.norm(x.view(len(x) // self._merge_size**2, -1), norm)))

        layouts = (_patch_layout(*item.layout[:2].tolist(), self._merge_size, side) for item in inputs)
        places, corners, weights = (self._upload(np.concatenate(parts)) for parts in zip(*layouts, strict=True))
        x = self._patch_embed(self._pixels(inputs))
        x += F.embedding_bag(corners, self._position_table, mode="sum", per_sample_weights=weights)
        pictures = repeat(self._pictures([item.patches for item in inputs]))
        tokens = self._merge(self._layers(x, pictures, self._rotation(places), after_layer))
        return self._by_input(torch.cat([tokens, *deeper], 1) if deeper else tokens, inputs)


@lru_cache(maxsize=256)
def _patch_layout(height: int, width: int, merge: int, side: int) -> tuple[NDArray[Any], ...]:
    """For each patch: its row and column, and the four learned positions around it with their bilinear weights.

    The learned positions form a square of this `side`.
    """
    places = patch_places(height, width, merge)
    exact = places * (side - 1) / np.maximum([height - 1, width - 1], 1)
    low = exact.astype(int)
    lines = np.stack([low, np.minimum(low + 1, side - 1)], -1)  # [patches, row or column, 2]
    shares = np.stack([1 - (exact - low), exact - low], -1)
    corners = (lines[:, 0, :, None] * side + lines[:, 1, None, :]).reshape(-1, 4)
    weights = (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(-1, 4)
    return places.astype(np.float32), corners.astype(np.int32), weights.astype(np.float32)
