"""FP8 matrices in plain torch. Weights and activations have one form: a scale for each row, or each block of a row."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = 128
# Stands in for the largest magnitude of zeros.
SMALLEST = 1e-12

Scaling = Literal["row", "block"]


class Fp8(NamedTuple):
    values: Tensor  # [..., rows, size]
    scales: Tensor  # [..., rows, 1 or blocks], float32: what the values are multiplied by
    dtype: torch.dtype  # of what it stands for
    plain: Tensor | None = None  # a norm's output before it was quantized, for readers that are not in FP8
    block_scales: Tensor | None = None  # [..., rows / BLOCK, blocks], where rows share their scales in blocks

    @property
    def scaling(self) -> Scaling:
        return "row" if self.scales.shape[-1] == 1 else "block"

    def select(self, expert: int) -> "Fp8":
        return Fp8(self.values[expert], self.scales[expert], self.dtype)


def blocks_of(size: int, scaling: Scaling) -> int:
    return 1 if scaling == "row" else -(-size // BLOCK)


def suits_cublas(width: int, depth: int) -> bool:
    """For a product by block. Each line of scales must be a multiple of 16 bytes."""
    return not (width % BLOCK or depth % (4 * BLOCK))


def with_block_scales(weight: Fp8) -> Fp8:
    """For a weight whose scales are the same in each BLOCK of rows."""
    return weight._replace(block_scales=weight.scales[..., ::BLOCK, :].contiguous())


def quantize(x: Tensor, scaling: Scaling) -> Fp8:
    blocks = _in_blocks(x.float(), blocks_of(x.shape[-1], scaling))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=SMALLEST) / LARGEST
    return Fp8((blocks / scales).flatten(-2)[..., : x.shape[-1]].to(E4M3).contiguous(), scales[..., 0], x.dtype)


def quantize_in_squares(weight: Tensor) -> Fp8:
    """With one scale for each BLOCK by BLOCK, as in Qwen's checkpoints."""
    rows, size = weight.shape
    blocks = _in_blocks(weight.float(), blocks_of(size, "block"))
    largest = F.pad(blocks.abs().amax(-1), (0, 0, 0, -rows % BLOCK)).unflatten(0, (-1, BLOCK)).amax(1)
    scales = largest.clamp(min=SMALLEST).repeat_interleave(BLOCK, 0)[:rows] / LARGEST
    return Fp8((blocks / scales[..., None]).flatten(-2)[:, :size].to(E4M3).contiguous(), scales, weight.dtype)


def dequantize(x: Fp8, dtype: torch.dtype = torch.float32) -> Tensor:
    blocks = _in_blocks(x.values.to(torch.float32, copy=True), x.scales.shape[-1])
    return blocks.mul_(x.scales[..., None]).flatten(-2)[..., : x.values.shape[-1]].to(dtype).contiguous()


def plain(x: Tensor | Fp8) -> Tensor:
    found = x.plain if isinstance(x, Fp8) else x
    assert found is not None
    return found


def _in_blocks(x: Tensor, blocks: int) -> Tensor:
    """[..., blocks, their size]. The last may be filled up."""
    return x[..., None, :] if blocks == 1 else F.pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (blocks, BLOCK))
