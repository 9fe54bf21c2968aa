"""Layers that keep their weights in FP8, inside a transformers model.

Their own forward pass, which the canary and the padded engine use, dequantizes the weights and leaves the inputs plain.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.kernels.fp8 import E4M3, Fp8, Scaling, blocks_of, dequantize, quantize, quantize_in_squares
from shardgen.kernels.portable import mix

# The large matrices of a text model. Routers and the delta rule's gates are small, and their errors would count most.
LINEAR_LAYERS = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "out_proj"),
)
EXPERT_MATRICES = ("gate_up_proj", "down_proj")
# FP8 tensor cores came with Ada and Hopper.
LOWEST_CAPABILITY = (8, 9)


class Fp8Module(nn.Module):
    def __init__(self, dtype: torch.dtype, **matrices: Fp8) -> None:
        super().__init__()
        self.dtype = dtype
        for name, matrix in matrices.items():
            self.register_parameter(name, nn.Parameter(matrix.values.contiguous(), requires_grad=False))
            self.register_parameter(f"{name}_scale", nn.Parameter(matrix.scales.contiguous(), requires_grad=False))

    def matrix(self, name: str = "weight") -> Fp8:
        return Fp8(getattr(self, name).detach(), getattr(self, f"{name}_scale").detach(), self.dtype)


class Fp8Linear(Fp8Module):
    def __init__(self, plain: nn.Linear, weight: Fp8) -> None:
        super().__init__(plain.weight.dtype, weight=weight)
        self.in_features, self.out_features, self.bias = plain.in_features, plain.out_features, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, dequantize(self.matrix(), x.dtype), self.bias)


class Fp8Experts(Fp8Module):
    def __init__(self, plain: Any, gate_up: Fp8, down: Fp8) -> None:
        super().__init__(plain.down_proj.dtype, gate_up_proj=gate_up, down_proj=down)
        self.act_fn = plain.act_fn

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        def expert(number: int, inputs: Tensor) -> Tensor:
            gate_up, down = (dequantize(self.matrix(name).select(number), x.dtype) for name in EXPERT_MATRICES)
            gate, up = F.linear(inputs, gate_up).chunk(2, 1)
            return F.linear(self.act_fn(gate) * up, down)

        return mix(x, expert, chosen, weights)


def has_fp8(model: nn.Module) -> bool:
    return any(isinstance(module, Fp8Module) for module in model.modules())


def can_multiply_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    is_capable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= LOWEST_CAPABILITY
    return is_capable and dtype != torch.float32


def large_layers(root: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The names of the plain modules that may go into FP8, each with the names of its matrices."""
    for name, module in root.named_modules():
        if type(module) is nn.Linear and name.rpartition(".")[2] in LINEAR_LAYERS:
            yield name, ("weight",)
        elif {own for own, _ in module.named_parameters(recurse=False)} == set(EXPERT_MATRICES):
            yield name, EXPERT_MATRICES


def replace_matrices(root: nn.Module, matrix_for: Callable[[str, Tensor], Tensor | Fp8], keep_fp8: bool) -> None:
    """Gives each large layer what `matrix_for` makes of its parameters' names and values, one layer at a time.

    Without `keep_fp8` the layers stay plain, and get the FP8 weights' values.
    """
    for name, parts in list(large_layers(root)):
        module: Any = root.get_submodule(name)
        matrices = [matrix_for(f"{name}.{part}", getattr(module, part).detach()) for part in parts]
        if keep_fp8 and len(in_fp8 := [matrix for matrix in matrices if isinstance(matrix, Fp8)]) == len(parts):
            root.set_submodule(name, Fp8Experts(module, *in_fp8) if len(parts) > 1 else Fp8Linear(module, *in_fp8))
            continue
        for part, matrix in zip(parts, matrices, strict=True):
            dtype = getattr(module, part).dtype
            weight = dequantize(matrix, dtype) if isinstance(matrix, Fp8) else matrix.to(dtype)
            setattr(module, part, nn.Parameter(weight.contiguous(), requires_grad=False))


def quantize_weight(weight: Tensor, scaling: Scaling = "row") -> Fp8:
    """Experts go one by one, as a float32 copy of them all would take gigabytes."""
    if weight.ndim == 2:
        return quantize(weight, scaling) if scaling == "row" else quantize_in_squares(weight)
    values = torch.empty_like(weight, dtype=E4M3)
    scales = weight.new_empty(*weight.shape[:2], blocks_of(weight.shape[2], scaling), dtype=torch.float32)
    for number in range(0 if weight.is_meta else len(weight)):
        values[number], scales[number] = quantize_weight(weight[number], scaling)[:2]
    return Fp8(values, scales, weight.dtype)
