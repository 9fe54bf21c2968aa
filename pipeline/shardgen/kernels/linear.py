"""Several linear layers that read one input, as one matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardgen.kernels.machine import free_host_memory


def cpu_dtype(model: nn.Module) -> torch.dtype | None:
    """None unless all of its weights are on the CPU, in one dtype."""
    dtypes = {weight.dtype if weight.is_cpu else None for weight in model.parameters()}
    return dtypes.pop() if len(dtypes) == 1 else None


def has_room_to_copy(model: nn.Module, copies: int = 1) -> bool:
    """Whether so many more copies of its weights would leave room for the cache."""
    return (1 + copies) * sum(weight.nbytes for weight in model.parameters()) < free_host_memory()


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
