"""Several linear layers that read one input, as one matrix product."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardgen.kernels.machine import free_host_memory
from shardgen.kernels.portable import Kernels

CACHED_SHAPES = 64

Pack = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]  # as `Kernels.packed`


def limit_shape_caches() -> None:
    """oneDNN keeps code for its last 1,024 shapes, a gigabyte of it, and nearly every prefill has a new shape."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at first use; the second by torch
        os.environ.setdefault(name, str(CACHED_SHAPES))


def is_float32_on_cpu(model: nn.Module) -> bool:
    return all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())


def should_pack(model: nn.Module) -> bool:
    """Packed weights are a second copy, so they are made only where that leaves room for the cache."""
    has_room = 2 * sum(weight.nbytes for weight in model.parameters()) < free_host_memory()
    return has_room and is_float32_on_cpu(model) and bool(torch.backends.mkldnn.is_available())


class FusedLinear:
    """Gives the outputs of `layers` side by side."""

    def __init__(self, layers: Sequence[nn.Linear], pack: Pack | None) -> None:
        weight = _joined([layer.weight.detach() for layer in layers])
        bias = None if layers[0].bias is None else _joined([layer.bias.detach() for layer in layers])
        self._product = pack(weight, bias) if pack else partial(F.linear, weight=weight, bias=bias)
        if not pack:
            # The layers become views of the fused weight: the model is held once, and its own forward still works.
            for layer, part in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
                layer.weight.data = part

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)


class TowerMode(TorchFunctionMode):
    """Inside it, a vision tower on a CPU runs on our kernels and on packed copies of its weights. It is not changed."""

    def __init__(self, kernels: Kernels, tower: nn.Module) -> None:
        super().__init__()
        layers = (layer for layer in tower.modules() if type(layer) is nn.Linear)
        self._kernels, self._products = kernels, {own.weight: FusedLinear([own], kernels.packed) for own in layers}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.linear and len(arguments) == 3 and (product := self._products.get(arguments[1])):
            return product(arguments[0])
        if function is F.gelu and options == {"approximate": "tanh"}:
            return self._kernels.gate(arguments[0], None, "gelu_tanh")
        output = function(*arguments, **(options or {}))
        # Patches become tokens by a transpose. Left so, every later sum and norm would run against the grain.
        return output.contiguous(memory_format=torch.channels_last) if function is F.conv2d else output


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
