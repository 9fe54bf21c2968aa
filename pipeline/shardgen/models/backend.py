"""How a model's layers call the kernels: plain, packed for a CPU, or in FP8 with the quantizing done a step earlier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.kernels.fp8 import BLOCK, Fp8, Scaling, plain, with_block_scales
from shardgen.kernels.layers import Activation, Norm
from shardgen.kernels.linear import joined
from shardgen.kernels.portable import Kernels
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.quantized import Fp8Linear

Input = Tensor | Fp8


@dataclass(frozen=True)
class Backend:
    """The kernels that a model's layers run on."""

    kernels: Kernels
    pack: bool  # whether to keep a second copy of the weights, laid out for the CPU

    def linear(self, *layers: Any) -> "Linear":
        for layer in layers:
            if type(layer) not in (nn.Linear, Fp8Linear):  # an adapter has a `weight` too, but is not just that
                raise UnsupportedModelError(f"it has a {type(layer).__name__} in place of a plain linear layer")
        return Linear(layers, self)

    def product(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return self.kernels.packed(weight, bias) if self.pack else partial(F.linear, weight=weight, bias=bias)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None, scale: float = 1) -> Input:
        """With an update, it first sets x to (x + update) * scale."""
        if norm.fp8:
            return self.kernels.norm_fp8(x, update, norm, scale)
        return self.kernels.norm(x, norm) if update is None else self.kernels.add_norm(x, update, norm, scale)

    def gate(self, gate: Tensor, x: Tensor, activation: Activation, reader: "Linear") -> Input:
        if reader.fp8:
            return self.kernels.gate_fp8(gate, x, activation, reader.fp8)
        return self.kernels.gate(gate, x, activation).flatten(1)

    def quantized(self, x: Input, scaling: Scaling) -> Fp8:
        return x if isinstance(x, Fp8) and x.scaling == scaling else self.kernels.quantize(plain(x), scaling)


class Linear:
    """Layers that read one input. Neighbours that are quantized alike are one matrix product."""

    def __init__(self, layers: Sequence[Any], backend: Backend) -> None:
        runs = [list(run) for _, run in groupby(layers, _scaling_of)]
        self.fp8 = _scaling_of(layers[0])  # how it wants its input
        self._products = [_product(run, backend) for run in runs]
        self._widths = [[layer.out_features for layer in run] for run in runs]

    def __call__(self, x: Input) -> Tensor:
        """The outputs side by side."""
        if len(self._products) == 1:
            return self._products[0](x)
        return torch.cat([product(x) for product in self._products], -1)

    def apart(self, x: Input) -> list[Tensor]:
        pairs = zip(self._products, self._widths, strict=True)
        return [output for product, widths in pairs for output in product(x).split(widths, -1)]


def _scaling_of(layer: Any) -> Scaling | None:
    return layer.matrix().scaling if isinstance(layer, Fp8Linear) else None


def _product(layers: list[Any], backend: Backend) -> Callable[[Input], Tensor]:
    bias = None if layers[0].bias is None else joined(layers, "bias", as_views=False)
    if not (scaling := _scaling_of(layers[0])):
        product = backend.product(joined(layers, "weight", as_views=not backend.pack), bias)
        return lambda x: product(plain(x))
    weight = Fp8(
        joined(layers, "weight", as_views=True), joined(layers, "weight_scale", as_views=True), layers[0].dtype
    )
    if scaling == "block" and not any(layer.out_features % BLOCK for layer in layers[:-1]):
        weight = with_block_scales(weight)
    return lambda x: backend.kernels.linear_fp8(backend.quantized(x, scaling), weight, bias)
