"""Gemma 4's assistant: a few layers that guess the next tokens from the target's last hidden state and its pages."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from shardgen.errors import BadJobError
from shardgen.kernels.batch import Batch
from shardgen.kernels.layers import KVLayer
from shardgen.kernels.step import Decodes
from shardgen.models.blocks import TextModel
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.gemma4 import Gemma4Model

MODEL_TYPE = "gemma4_assistant"
DEFAULT_TOKENS = 6
# It looks from the last cached token, one before the row's newest, and its window is one wider than the target's.
LOOKBACK = 2


def check_assistant(name: str, config: Any, target_config: Any) -> None:
    """Raises if the assistant does not suit the model. It needs only their configs."""
    target = target_config.get_text_config()
    if config.model_type != MODEL_TYPE:
        problem = f"it is a {config.model_type}, and a drafter is ngram, mtp or a {MODEL_TYPE}"
    elif target.model_type != "gemma4_text":
        problem = f"it drafts for Gemma 4, and the model is a {target_config.model_type}; ngram suits any"
    elif config.backbone_hidden_size != target.hidden_size:
        problem = (
            f"it is for a backbone width of {config.backbone_hidden_size}, and the model's is {target.hidden_size}"
        )
    elif (text_config := config.get_text_config()).vocab_size != target.vocab_size:
        problem = f"its vocabulary has {text_config.vocab_size} tokens, and the model's {target.vocab_size}"
    elif missing := set(text_config.layer_types) - set(
        target.layer_types[: len(target.layer_types) - target.num_kv_shared_layers]
    ):
        problem = f"the model has no donor layer of type {min(missing)} for it"
    else:
        return
    raise BadJobError(f"drafter {name} does not suit the model: {problem}")


class Assistant:
    def __init__(self, model: Any, target: TextModel) -> None:
        assert isinstance(target, Gemma4Model)
        self._model, self._target = model, target
        self._donors = {kind: copy(kv) for kind, kv in target.donors.items()}  # they read further back
        for layer in model.model.layers:
            attention = layer.self_attn
            kv = self._donors[attention.layer_type]
            heads = attention.q_proj.out_features // attention.head_dim
            if (attention.head_dim, heads) != (kv.head_size, kv.heads * attention.num_key_value_groups):
                raise BadJobError(f"the drafter's {attention.layer_type} heads do not fit the model's donor layer")
            if kv.window:
                kv.extra_reach = min(attention.sliding_window, kv.window) + 1 - kv.window
        self._clusters = model.masked_embedding if model.config.use_ordered_embeddings else None
        try:
            self._text_model = Gemma4Model(model.model, model.lm_head, target.backend, donors=self._donors)
        except UnsupportedModelError as error:
            raise BadJobError(f"the drafter cannot be run: {error}") from None
        self._project_in, self._project_out = map(target.backend.linear, (model.pre_projection, model.post_projection))

    def allocate(self, slots: int) -> None:
        """After the target's caches."""
        self.hidden: Tensor = self._model.lm_head.weight.new_zeros(slots + 1, self._model.config.backbone_hidden_size)
        for kind, kv in self._donors.items():
            donor: KVLayer = self._target.donors[kind]
            kv.keys, kv.values = donor.keys, donor.values

    def remember(self, slots: Tensor, hidden: Tensor) -> None:
        self.hidden[slots] = hidden

    @staticmethod
    def looking_back(decodes: Decodes, ahead: int) -> Decodes:
        """The newest token is not in the pages yet, so all of a draft's tokens attend from the one before."""
        return decodes._replace(starts=decodes.starts - 1)

    def advance(self, batch: Batch) -> Tensor:
        """Drafts one token per row. Its hidden state is left in the slot, for the next call."""
        scores, tokens = self.scores(batch)
        best = scores.argmax(-1, keepdim=True)
        return (best if tokens is None else tokens.gather(1, best))[:, 0].int()

    def scores(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Logits, and the tokens that they are for unless those are all."""
        slots = batch.newest.slots
        x = self._project_in(torch.cat([self._target.backbone.embed_tokens(batch.tokens), self.hidden[slots]], -1))
        hidden = self._text_model.through_layers(x, None, batch, batch.positions[:1] + 1)
        self.hidden[slots] = self._project_out(hidden)
        if self._clusters is None:
            return self._text_model.head(hidden), None
        best = self._clusters.centroids(hidden).topk(self._clusters.centroid_intermediate_top_k).indices
        tokens = self._clusters.token_ordering.view(self._clusters.num_centroids, -1)[best].flatten(1).long()
        return (self._model.lm_head.weight[tokens] @ hidden[..., None])[..., 0], tokens
