"""Qwen2.5-VL's tower, in which most layers attend only within small windows of a picture."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardgen.models.backend import Backend
from shardgen.models.blocks import GatedMLP
from shardgen.models.vision.base import VisionInput
from shardgen.models.vision.qwen import QwenVision, patch_places


class Qwen25VLVision(QwenVision):
    def _mlp(self, module: Any, activation: str, backend: Backend) -> Callable[[Tensor], Tensor]:
        return GatedMLP(module, activation, backend)

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        config, merge, lengths = self._config.vision_config, self._merge_size, [item.patches for item in inputs]
        side = config.window_size // merge // config.patch_size * merge
        orders, places, windows = zip(
            *(_windows(*item.layout[:2].tolist(), merge, side) for item in inputs), strict=True
        )
        order = np.concatenate(
            [first + own for first, own in zip(accumulate(lengths, initial=0), orders, strict=False)]
        )
        x = self._patch_embed(self._pixels(inputs).index_select(0, self._upload(order)))
        whole, windowed = self._pictures(lengths), self._pictures(np.concatenate(windows).tolist())
        pictures = (whole if index in config.fullatt_block_indexes else windowed for index in range(config.depth))
        tokens = self._merge(self._layers(x, pictures, self._rotation(self._upload(np.concatenate(places)))))
        return self._by_input(tokens.index_select(0, self._upload(order[:: merge**2].argsort())), inputs)


@lru_cache(maxsize=256)
def _windows(height: int, width: int, merge: int, side: int) -> tuple[NDArray[Any], ...]:
    """An order of the patches that keeps each window together, their places in that order, and the windows' sizes."""
    places = patch_places(height, width, merge)
    window = places[:, 0] // side * width + places[:, 1] // side
    order = window.argsort(kind="stable")
    return order, places[order].astype(np.float32), np.unique(window, return_counts=True)[1]
