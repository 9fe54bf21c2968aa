"""The layers of a plain vision transformer, over the packed patches of many pictures."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from shardgen.kernels.batch import Pictures
from shardgen.kernels.layers import Norm, Rotation
from shardgen.kernels.portable import Kernels
from shardgen.models.backend import Backend, Linear
from shardgen.models.blocks import ACTIVATIONS


class VisionLayer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]


def plain_mlp(up: nn.Linear, down: nn.Linear, activation: str, backend: Backend) -> Callable[[Tensor], Tensor]:
    first, second = backend.linear(up), backend.linear(down)
    return lambda x: second(backend.kernels.gate(first(x), None, ACTIVATIONS[activation]))


class VisionTransformer(NamedTuple):
    kernels: Kernels
    layers: Sequence[VisionLayer]
    final_norm: Norm
    heads: int

    def __call__(
        self,
        x: Tensor,
        pictures_by_layer: Iterable[Pictures],
        rotation: Rotation | None = None,
        after_layer: Callable[[int, Tensor], None] = lambda index, x: None,
    ) -> Tensor:
        """x: [patches, hidden], which is overwritten by each layer's output."""
        kernels, heads = self.kernels, self.heads
        normed = kernels.norm(x, self.layers[0].attention_norm)
        next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        for index, (layer, next_norm, pictures) in enumerate(
            zip(self.layers, next_norms, pictures_by_layer, strict=False)
        ):
            qk, v = layer.qkv(normed).view(len(x), 3 * heads, -1).split([2 * heads, heads], 1)
            q, k = (kernels.rotate(qk, None, rotation) if rotation else qk).split(heads, 1)
            mixed = kernels.attend_pictures(q, k, v, pictures, q.shape[-1] ** -0.5)
            normed = kernels.add_norm(x, layer.out(mixed.flatten(1)), layer.mlp_norm)
            normed = kernels.add_norm(x, layer.mlp(normed), next_norm)
            after_layer(index, x)
        return normed
