"""The parts that the families' layer loops share. All read the weights that transformers loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.kernels.batch import Batch, Prompts, Queries
from shardgen.kernels.fp8 import BLOCK, Scaling, plain, with_block_scales
from shardgen.kernels.layers import Activation, DeltaLayer, Experts, KVLayer, Norm, Rotation
from shardgen.models.backend import Backend, Input, Linear
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.quantized import EXPERT_MATRICES, Fp8Experts, Fp8Linear

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# Other types choose their frequencies by the batch's longest row, so answers would depend on the batch.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


class TextModel(ABC):
    """A family's text model, from packed tokens to logits."""

    def __init__(self, backbone: Any, head: nn.Linear, backend: Backend) -> None:
        _require_plain_layers(backbone, head)
        self.backbone, self.backend = backbone, backend
        self.kv_layers: list[KVLayer] = []
        self.delta_layers: list[DeltaLayer] = []
        self._head_layer = head
        self._rotations: dict[tuple[str, ...], Rotation] = {}  # by layer type, for each position from 0

    @cached_property
    def head(self) -> Linear:
        return self.backend.linear(self._head_layer)

    @abstractmethod
    def hidden(self, batch: Batch) -> Tensor:
        """[queries, hidden]: the final hidden state at each of the batch's newest tokens. Also fills the caches."""

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def embed(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Also returns what DeepStack adds to each of the first layers' outputs, at the media's tokens."""
        x, deeper = self.backbone.embed_tokens(tokens), list[Tensor]()
        if batch.media:
            x[batch.media_indices], *deeper = torch.cat(list(batch.media)).to(x.dtype).split(x.shape[1], 1)
        return x, deeper

    def rotation(self, x: Tensor, positions: Tensor, *layer_type: str) -> Rotation:
        if not x.is_cpu or positions.ndim > 2:
            return self._computed_rotation(x, positions, *layer_type)
        # On a CPU, cosines cost a small model a fifth of its step, so they are looked up.
        table, needed = self._rotations.get(layer_type), int(positions.max()) + 1
        if table is None or len(table.cos) < needed:
            table = self._rotations[layer_type] = self._computed_rotation(
                x, torch.arange(2 * needed)[None], *layer_type
            )
        return Rotation(table.cos.index_select(0, positions[0]), table.sin.index_select(0, positions[0]))

    def _computed_rotation(self, x: Tensor, positions: Tensor, *layer_type: str) -> Rotation:
        cos, sin = self.backbone.rotary_emb(x, positions, *layer_type)
        return Rotation(cos[0], sin[0])


def norm_of(module: Any, weight_offset: float = 0, fp8: Scaling | None = None) -> Norm:
    weight = module.weight.detach().float() + weight_offset if hasattr(module, "weight") else None
    bias = module.bias.detach().float() if isinstance(module, nn.LayerNorm) else None
    return Norm(weight, module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps, bias, fp8)


class GatedMLP:
    def __init__(self, module: Any, activation: str, backend: Backend) -> None:
        self._backend, self._activation = backend, ACTIVATIONS[activation]
        self._gate_up, self._down = backend.linear(module.gate_proj, module.up_proj), backend.linear(module.down_proj)
        self.fp8 = self._gate_up.fp8

    def __call__(self, x: Input) -> Tensor:
        gate, up = self._gate_up.apart(x)
        return self._down(self._backend.gate(gate, up, self._activation, self._down))


def experts_of(config: Any) -> tuple[int, int]:
    """How many a layer has, and how many of them a token takes. Zeros for a dense model."""
    text = config.get_text_config()
    count = getattr(text, "num_experts", None) or 0
    return (count, getattr(text, "num_experts_per_tok", None) or text.top_k_experts) if count else (0, 0)


class RoutedExperts:
    def __init__(self, module: Any, activation: str, backend: Backend) -> None:
        self._backend, self.fp8 = backend, None
        if isinstance(module, Fp8Experts):
            matrices: list[Any] = [module.matrix(name) for name in EXPERT_MATRICES]
            self.fp8 = matrices[0].scaling
            if self.fp8 == "block" and not matrices[1].values.shape[-1] % BLOCK:  # so `up` starts with a block
                matrices = [with_block_scales(one) if one.scaling == "block" else one for one in matrices]
        elif {name for name, _ in module.named_parameters()} == set(EXPERT_MATRICES):
            matrices = [getattr(module, name).detach() for name in EXPERT_MATRICES]
        else:
            raise UnsupportedModelError(
                f"its experts are a {type(module).__name__}, with other weights than plain ones"
            )
        self._experts: Experts[Any] = Experts(matrices[0], matrices[1], ACTIVATIONS[activation])

    def __call__(self, x: Input, chosen: Tensor, weights: Tensor) -> Tensor:
        kernels = self._backend.kernels
        if self.fp8:
            return kernels.mix_experts_fp8(self._backend.quantized(x, self.fp8), self._experts, chosen, weights)
        return kernels.mix_experts(plain(x), self._experts, chosen, weights)


class SparseMLP:
    """The routed experts, and any shared one with a gate of its own."""

    def __init__(self, module: Any, activation: str, backend: Backend) -> None:
        if [name for name, _ in module.gate.named_parameters()] != ["weight"]:
            raise UnsupportedModelError(f"its router is a {type(module.gate).__name__}, with more than one weight")
        self._module, self._experts = module, RoutedExperts(module.experts, activation, backend)
        self._shared = GatedMLP(module.shared_expert, activation, backend) if hasattr(module, "shared_expert") else None
        self.fp8, self._kernels = self._experts.fp8, backend.kernels

    def __call__(self, x: Input) -> Tensor:
        router = self._module.gate
        normalise = getattr(router, "norm_topk_prob", True)
        chosen, weights = self._kernels.route(F.linear(plain(x), router.weight), router.top_k, normalise)
        routed = self._experts(x, chosen, weights)
        if not self._shared:
            return routed
        return routed.addcmul_(self._shared(x), self._module.shared_expert_gate(plain(x)).sigmoid())


def mlp_of(module: Any, activation: str, backend: Backend) -> GatedMLP | SparseMLP:
    if hasattr(module, "experts"):
        return SparseMLP(module, activation, backend)
    return GatedMLP(module, activation, backend)


class Attention:
    """Takes its form from the parts that `module` has: head norms, an output gate, values that are its keys,
    or no keys at all, in which case it reads the `donor` layer's.
    """

    def __init__(
        self, module: Any, window: int | None, backend: Backend, norm_offset: float = 0, donor: KVLayer | None = None
    ) -> None:
        self._backend, self._kernels, self._size, self._scale = (
            backend,
            backend.kernels,
            module.head_dim,
            module.scaling,
        )
        projections = [getattr(module, f"{name}_proj", None) for name in "qkv"]
        present = [projection for projection in projections if projection is not None]
        self._project, self._out = backend.linear(*present), backend.linear(module.o_proj)
        self.fp8 = self._project.fp8
        self._heads_of_each = [projection.out_features // self._size for projection in present]
        self._gated = module.q_proj.out_features == 2 * module.o_proj.in_features
        self._q_norm, self._k_norm, self._v_norm = (
            norm_of(getattr(module, name), norm_offset) if hasattr(module, name) else None
            for name in ("q_norm", "k_norm", "v_norm")
        )
        self.kv = donor or KVLayer(self._heads_of_each[1], self._size, window)

    def __call__(self, x: Input, batch: Batch, rotation: Rotation, newest_only: bool) -> Tensor:
        """With `newest_only`, keys and values are stored for all tokens, but only the batch's newest have an output.

        A layer with a donor always gets just those tokens.
        """
        kernels, gate = self._kernels, None
        q, *new_kv = self.project_and_store(x, batch.cells[self.kv.window], rotation)
        if new_kv and newest_only:
            q, rotation = batch.at_newest(q), rotation.select(batch.at_newest)
        if self._gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        q = kernels.rotate(q, self._q_norm, rotation)
        if new_kv and not newest_only:
            mixed = batch.by_part(self._prefill, self._decode, q, *new_kv)
        else:
            mixed = kernels.attend_pages(q, self.kv, batch.newest, self._scale)
        return self._out(mixed.flatten(1) if gate is None else self._backend.gate(gate, mixed, "sigmoid", self._out))

    def project_and_store(self, x: Input, cells: Tensor, rotation: Rotation) -> list[Tensor]:
        """Returns the queries as projected, and any keys and values as stored."""
        q, *new_kv = self._project(x).unflatten(1, (-1, self._size)).split_with_sizes(self._heads_of_each, 1)
        if not new_kv:
            return [q]
        k = self._kernels.rotate(new_kv[0], self._k_norm, rotation)
        v = self._kernels.norm(new_kv[-1], self._v_norm) if self._v_norm else new_kv[-1]
        self._kernels.store(k, v, self.kv, cells)
        return [q, k, v]

    def _prefill(self, prompts: Prompts, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._kernels.attend_prompts(q, k, v, self.kv, prompts, self._scale)

    def _decode(self, decodes: Queries, q: Tensor, *_: Tensor) -> Tensor:
        return self._kernels.attend_pages(q, self.kv, decodes, self._scale)


def require(config: Any, layer_types: tuple[str, ...], settings: Mapping[str, tuple[Any, tuple[Any, ...]]]) -> None:
    """Refuses a config that the decoder would compute wrongly. `settings` gives values with those implemented."""
    unknown_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", *layer_types}
    common = {
        "is_causal": (getattr(config, "is_causal", True), (True,)),
        "layer_types": (min(unknown_layers, default=None), (None,)),
    }
    for name, (value, implemented) in {**settings, **common}.items():
        if value not in implemented:
            raise UnsupportedModelError(f"the decoder does not implement {name} = {value!r}")


def _require_plain_layers(backbone: Any, head: nn.Module) -> None:
    """An adapter or another library's quantized layer has a `weight` too, but is not just that."""
    for name, module in [*backbone.named_modules(), ("lm_head", head)]:
        own_name = name.rpartition(".")[2]
        is_linear = "_proj" in own_name or own_name in ("lm_head", "per_layer_input_gate")
        if is_linear and not own_name.endswith("norm") and type(module) not in (nn.Linear, Fp8Linear):
            raise UnsupportedModelError(f"{name} is a {type(module).__name__}, not a plain linear layer")
