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


def joined(layers: Sequence[nn.Module], name: str, as_views: bool) -> Tensor:
    """The layers' parameters of this name, one below the other.

    With `as_views` the layers become views of it: the model is held once, and its own forward still works.
    """
    parts = [getattr(layer, name) for layer in layers]
    whole = parts[0].detach() if len(parts) == 1 else torch.cat([part.detach() for part in parts])
    if as_views:
        for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = view
    return whole
