"""Several linear layers that read one input, as one matrix product."""

import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.kernels.machine import free_host_memory

# oneDNN chooses a weight layout for a row count. This one serves a few rows and thousands alike.
PACKED_FOR_ROWS = 64
CACHED_SHAPES = 64


def limit_shape_caches() -> None:
    """oneDNN keeps code for its last 1,024 shapes, a gigabyte of it, and nearly every prefill has a new shape."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at first use; the second by torch
        os.environ.setdefault(name, str(CACHED_SHAPES))


def should_pack(model: nn.Module) -> bool:
    """Packed weights are a second copy, so they are made only where that leaves room for the cache."""
    weights = list(model.parameters())
    if weights[0].device.type != "cpu" or weights[0].dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    return 2 * sum(weight.nbytes for weight in weights) < free_host_memory()


class FusedLinear:
    """Gives the outputs of `layers` side by side."""

    def __init__(self, layers: Sequence[nn.Linear], pack: bool) -> None:
        self._packed = pack
        self._weight = _joined([layer.weight.detach() for layer in layers])
        self._bias = None if layers[0].bias is None else _joined([layer.bias.detach() for layer in layers])
        if pack:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, PACKED_FOR_ROWS)
        else:
            # The layers become views of the fused weight: the model is held once, and its own forward still works.
            parts = self._weight.split([layer.out_features for layer in layers])
            for layer, part in zip(layers, parts, strict=True):
                layer.weight.data = part

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
            return product
        return F.linear(x, self._weight, self._bias)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
