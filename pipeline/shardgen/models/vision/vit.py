"""The layers of a plain vision transformer, over the packed patches of many pictures."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardgen.kernels.batch import Pictures
from shardgen.kernels.layers import Activation, Norm, Rotation
from shardgen.kernels.portable import Kernels
from shardgen.models.blocks import Linear


class VisionLayer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class VisionTransformer(NamedTuple):
    kernels: Kernels
    layers: Sequence[VisionLayer]
    final_norm: Norm
    heads: int
    activation: Activation

    def __call__(self, x: Tensor, pictures: Pictures, rotation: Rotation | None = None) -> Tensor:
        """x: [patches, hidden], which is overwritten."""
        kernels, heads = self.kernels, self.heads
        normed = kernels.norm(x, self.layers[0].attention_norm)
        next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            qk, v = layer.qkv(normed).view(len(x), 3 * heads, -1).split([2 * heads, heads], 1)
            q, k = (kernels.rotate(qk, None, rotation) if rotation else qk).split(heads, 1)
            mixed = kernels.attend_pictures(q, k, v, pictures, q.shape[-1] ** -0.5)
            normed = kernels.add_norm(x, layer.out(mixed.flatten(1)), layer.mlp_norm)
            normed = kernels.add_norm(x, layer.down(kernels.gate(layer.up(normed), None, self.activation)), next_norm)
        return normed
