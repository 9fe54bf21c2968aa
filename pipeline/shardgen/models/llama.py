"""The Llama-style family: a short layer loop over the weights that transformers loaded."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardgen.kernels.attention import PAGE_SIZE, PagedCache, StepAttention
from shardgen.kernels.linear import FusedLinear
from shardgen.models.decoder import NO_TOKEN, UnsupportedModelError
from shardgen.records import EmbeddedMedia, Prepared, Span

LLAMA_STYLE = ("Llama", "Mistral", "Qwen2", "Qwen3")
# The others choose their frequencies by the longest row in the batch.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Norm:
    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon = module.weight.detach(), module.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self._weight.shape, self._weight, self._epsilon)


class Layer:
    def __init__(self, module: Any, pack: bool) -> None:
        attention, mlp = module.self_attn, module.mlp
        self.attention_norm, self.mlp_norm = Norm(module.input_layernorm), Norm(module.post_attention_layernorm)
        self.qkv = FusedLinear([attention.q_proj, attention.k_proj, attention.v_proj], pack)
        self.head_norms = (Norm(attention.q_norm), Norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self.out = FusedLinear([attention.o_proj], pack)
        self.gate_up = FusedLinear([mlp.gate_proj, mlp.up_proj], pack)
        self.down = FusedLinear([mlp.down_proj], pack)
        # Mistral has one window for all layers, Qwen one a layer, and Llama none whatever its config says.
        holder = attention.config if attention.config.model_type == "mistral" else attention
        self.window: int | None = getattr(holder, "sliding_window", None)


class LlamaDecoder:
    page_size = PAGE_SIZE

    def __init__(self, backbone: Any, head: nn.Linear, pack: bool) -> None:
        _refuse_unimplemented(backbone, head)
        config = backbone.config
        self.packed = pack
        self._embeddings: Tensor = backbone.embed_tokens.weight.detach()
        self._rotary = backbone.rotary_emb
        self._layers = [Layer(module, pack) for module in backbone.layers]
        self._norm, self._head = Norm(backbone.norm), FusedLinear([head], pack)
        self._heads: int = config.num_attention_heads
        self._kv_heads: int = config.num_key_value_heads
        self._head_size: int = backbone.layers[0].self_attn.head_dim
        per_token = 2 * len(self._layers) * self._kv_heads * self._head_size
        self.page_bytes = PAGE_SIZE * per_token * self._embeddings.element_size()

    def allocate(self, pages: int) -> None:
        self._cache = PagedCache(len(self._layers), pages, self._kv_heads, self._head_size, self._embeddings)

    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]:
        raise ValueError(f"this model takes only tokens, not {', '.join(requests[0].media)}")

    @torch.inference_mode()
    def step(self, spans: Sequence[Span], pad_to: int = 0) -> list[int]:
        best, tokens = self.logits(spans, pad_to).max(-1)
        return torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span], pad_to: int = 0) -> Tensor:
        """[spans, vocabulary], at each span's last token."""
        x, positions = self._embed(spans, pad_to)  # [tokens, hidden], [tokens]
        cos, sin = (table[0, :, None] for table in self._rotary(x, positions[None]))  # [tokens, 1, head size]
        half = self._head_size // 2
        sin[..., :half].neg_()  # with this sign, rotating the halves is a roll
        attend = StepAttention(self._cache, spans, self._heads)
        heads = [self._heads, self._kv_heads]

        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(layer.attention_norm(x)).unflatten(1, (-1, self._head_size))
            qk, v = qkv.split([sum(heads), self._kv_heads], dim=1)
            if layer.head_norms:
                qk = torch.cat([norm(t) for norm, t in zip(layer.head_norms, qk.split(heads, 1), strict=True)], 1)
            q, k = qk.roll(half, -1).mul_(sin).addcmul_(qk, cos).split(heads, dim=1)
            mixed = attend(index, q, k, v, layer.window).flatten(1)
            if layer is self._layers[-1] and len(x) > len(spans):
                # The cache is complete, and nothing reads the other positions from here on.
                last = torch.tensor(list(accumulate(len(span.tokens) for span in spans)), device=x.device) - 1
                x, mixed = x[last], mixed[last]
            x += layer.out(mixed)
            gate, up = layer.gate_up(layer.mlp_norm(x)).chunk(2, dim=1)
            x += layer.down(F.silu(gate).mul_(up))
        return self._head(self._norm(x))

    def _embed(self, spans: Sequence[Span], pad_to: int) -> tuple[Tensor, Tensor]:
        tokens = [token for span in spans for token in span.tokens]
        positions = [span.start + offset for span in spans for offset in range(len(span.tokens))]
        filler = [0] * (pad_to - len(tokens))
        packed = torch.tensor([tokens + filler, positions + filler], device=self._embeddings.device)
        x = F.embedding(packed[0], self._embeddings)
        first = 0
        for span in spans:
            if span.media is not None:
                x[first + span.media.positions] = span.media.embeddings
            first += len(span.tokens)
        return x, packed[1]


def _refuse_unimplemented(backbone: Any, head: nn.Module) -> None:
    config = backbone.config
    if type(backbone).__name__.removesuffix("Model") not in LLAMA_STYLE:
        raise UnsupportedModelError(f"there is no decoder for its text model, {type(backbone).__name__}")
    rope = config.rope_parameters
    layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    settings = {
        "hidden_act": (config.hidden_act, ("silu", "swish")),
        "rope_type": (rope["rope_type"], FIXED_ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor"), (None, 1)),
        "is_causal": (getattr(config, "is_causal", True), (True,)),
        "layer_types": (min(layer_types, default=None), (None,)),
    }
    for name, (value, implemented) in settings.items():
        if value not in implemented:
            raise UnsupportedModelError(f"the decoder does not implement {name} = {value!r}")
    plain = {"_proj": nn.Linear, "lm_head": nn.Linear, "embed_tokens": nn.Embedding}
    for name, module in [*backbone.named_modules(), ("lm_head", head)]:
        if any(name.endswith(ending) and type(module) is not kind for ending, kind in plain.items()):
            raise UnsupportedModelError(f"{name} is a {type(module).__name__}, not a plain layer")
