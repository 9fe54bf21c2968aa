"""Several linear layers that read one input, as one matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardgen.kernels.machine import free_host_memory


def is_float32_on_cpu(model: nn.Module) -> bool:
    return all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())


def should_pack(model: nn.Module) -> bool:
    """Packed weights are a second copy, so they are made only where that leaves room for the cache."""
    has_room = 2 * sum(weight.nbytes for weight in model.parameters()) < free_host_memory()
    return has_room and is_float32_on_cpu(model) and bool(torch.backends.mkldnn.is_available())


def joined(layers: Sequence[nn.Linear], as_views: bool) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that give the outputs of `layers` side by side.

    With `as_views` the layers become views of that weight: the model is held once, and its own forward still works.
    """
    weight = _joined([layer.weight.detach() for layer in layers])
    if as_views:
        for layer, part in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
            layer.weight.data = part
    return weight, None if layers[0].bias is None else _joined([layer.bias.detach() for layer in layers])


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
