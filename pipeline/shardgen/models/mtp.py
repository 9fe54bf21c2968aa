"""Qwen3.5's MTP head: one more layer, which guesses the next token from a token and the hidden state before it.

It has keys and values of its own. Those of the token at place p are stored at p - 1, as the first token has none.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardgen.errors import BadJobError
from shardgen.kernels.batch import Batch
from shardgen.kernels.fp8 import plain
from shardgen.kernels.layers import PAGE_SIZE
from shardgen.kernels.step import Decodes
from shardgen.models.blocks import Attention, TextModel, norm_of
from shardgen.models.checkpoint import MTP_PREFIX, Checkpoint
from shardgen.models.llama import Layer
from shardgen.models.quantized import has_fp8, large_layers, replace_matrices
from shardgen.models.qwen3_5 import NORM_OFFSET, Qwen35Model

DEFAULT_TOKENS = 3


class MtpHead(nn.Module):
    """Its parameters have the checkpoint's names."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        config, size = backbone.config, backbone.config.hidden_size
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(backbone.norm)(size, config.rms_norm_eps) for _ in range(3)
        )
        self.layers = nn.ModuleList([type(backbone.layers[0])(config, config.layer_types.index("full_attention"))])


def empty_head(model: Any) -> MtpHead:
    """Its weights have only shapes."""
    with torch.device("meta"):
        return MtpHead(model.get_decoder()).to(model.dtype)


def check_mtp(config: Any) -> None:
    text = config.get_text_config()
    if not (text.model_type.startswith("qwen3_5") and "full_attention" in text.layer_types):
        raise BadJobError(f"drafter mtp is Qwen3.5's own head, and the model is a {config.model_type}; ngram suits any")


def read_mtp_head(checkpoint: Checkpoint, model: Any) -> MtpHead:
    if not any(name.startswith(MTP_PREFIX) for name in checkpoint.names):
        raise BadJobError(
            f"drafter mtp needs the checkpoint's {MTP_PREFIX}* tensors, and it has none. transformers leaves them "
            "out when it saves a model, so most fine-tunes lack them; ngram suits any model"
        )
    head = empty_head(model).to_empty(device=model.device).requires_grad_(False)
    large = {f"{layer}.{part}" for layer, parts in large_layers(head) for part in parts}
    head.load_state_dict(
        {name: checkpoint.plain(MTP_PREFIX + name, model.dtype) for name in head.state_dict() if name not in large},
        strict=False,
    )
    replace_matrices(head, lambda name, like: checkpoint.weight(MTP_PREFIX + name, like), has_fp8(model))
    return head.eval()


class Mtp:
    """Runs the head beside its target, whose caches it joins."""

    def __init__(self, head: Any, target: TextModel) -> None:
        assert isinstance(target, Qwen35Model)
        self._target, self._backend, (module,) = target, target.backend, head.layers
        self._attention = Attention(module.self_attn, None, target.backend, NORM_OFFSET)
        self._layer = Layer.of(module, self._attention, target.backbone.config.hidden_act, target.backend, NORM_OFFSET)
        self._fc, self._like = target.backend.linear(head.fc), target.backbone.embed_tokens.weight[0].detach()
        self._embedding_norm, self._hidden_norm, self._final_norm = (
            norm_of(norm, NORM_OFFSET) for norm in (head.pre_fc_norm_embedding, head.pre_fc_norm_hidden, head.norm)
        )
        target.kv_layers.append(self._attention.kv)
        self.slot_bytes = 2 * self._like.nbytes

    def allocate(self, slots: int) -> None:
        # By slot: the target's state after its final norm, at the last cached token; and where a draft has got to.
        self._hidden, self._drafting = self._like.new_zeros(2, slots + 1, len(self._like))

    def remember(self, slots: Tensor, hidden: Tensor) -> None:
        self._hidden[slots] = self._drafting[slots] = hidden

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        self._hidden[targets] = self._hidden[sources]

    def hidden(self, batch: Batch) -> Tensor:
        """The target's. The head's keys and values depend only on its input, so its layer need not run here.

        Where a shared prefix ends with a page, its rows share one cell that differs. That can only spoil a guess.
        """
        assert batch.previous
        hidden = self._target.hidden(batch, every_token=True)
        x = self._joined(batch, torch.cat([hidden, self._hidden])[batch.previous.indices])
        normed = self._backend.norm(x, self._layer.mixer_norm)
        self._attention.project_and_store(normed, batch.previous.cells, self._target.rotation_of(x, batch))
        return batch.at_newest(hidden)

    @staticmethod
    def looking_back(decodes: Decodes, ahead: int) -> Decodes:
        """For a draft's token. The next page may not be there yet, so a draft stays on the last cell of this one."""
        places = np.minimum(decodes.starts - 1 + ahead, (decodes.starts - 1) // PAGE_SIZE * PAGE_SIZE + PAGE_SIZE - 1)
        return decodes._replace(
            starts=places, position_shifts=decodes.position_shifts + decodes.starts + ahead - places
        )

    def advance(self, batch: Batch) -> Tensor:
        """Drafts one token per row."""
        return self.scores(batch).argmax(-1).int()

    def scores(self, batch: Batch) -> Tensor:
        backend, layer, slots = self._backend, self._layer, batch.newest.slots
        x = self._joined(batch, self._drafting[slots])
        mixed = layer.mixer(backend.norm(x, layer.mixer_norm), batch, self._target.rotation_of(x, batch), True)
        update = layer.mlp(backend.norm(x, layer.mlp_norm, mixed))
        self._drafting[slots] = hidden = plain(backend.norm(x, self._final_norm, update))
        return self._target.head(hidden)

    def _joined(self, batch: Batch, previous: Tensor) -> Tensor:
        norm, (embedded, _) = self._backend.kernels.norm, self._target.embed(batch.tokens, batch)
        return self._fc(torch.cat([norm(embedded, self._embedding_norm), norm(previous, self._hidden_norm)], 1))
