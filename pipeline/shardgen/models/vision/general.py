"""Any other vision tower: transformers' own forward pass, stopped where it would call the text model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardgen.kernels.device import inputs_for
from shardgen.models.backend import Backend
from shardgen.models.decoder import Digest, UnsupportedModelError
from shardgen.models.positions import PositionRule
from shardgen.models.vision.base import Vision, VisionInput, runs_of
from shardgen.types.prepared import MediaPlaceholder, PreparedRequest

USUAL_PATCH_SIZE = 14


class _Reached(Exception):  # it is no error
    """Carries the text model's arguments."""


class GeneralVision(Vision):
    """It suits a model that only replaces its placeholders' embeddings. The canary decides whether this one does."""

    names = None

    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        super().__init__(model, backend, position_rule)
        tokens = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self._tokens = tuple(token for token in tokens if token is not None)
        if not self._tokens or self.tower is model:
            raise UnsupportedModelError("it has no vision tower whose features replace a placeholder token")
        size = np.max(getattr(getattr(model.config, "vision_config", None), "patch_size", None) or USUAL_PATCH_SIZE)
        self._patch_values = 3 * int(size) ** 2

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        """Only the model knows how its tensors divide into pictures, so they all are one input."""
        pixels, tokens = max(request.media.values(), key=torch.numel), np.asarray(request.token_array)
        kinds = torch.from_numpy(tokens[np.isin(tokens, self._tokens)])
        patches = max(1, pixels.numel() // self._patch_values)
        return [VisionInput(self._tokens, patches, pixels, kinds, len(kinds), request)]

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        whole = digest([*request.media.values(), self.split(request)[0].layout])
        return [MediaPlaceholder(start, stop, whole) for start, stop in runs_of(request, self._tokens)]

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        requests, features = [item.request for item in inputs if item.request], {}
        for kind in {request.kind for request in requests}:
            indices = [index for index, request in enumerate(requests) if request.kind == kind]
            for index, embeddings in zip(indices, self._embeddings([requests[n] for n in indices]), strict=True):
                places = np.flatnonzero(np.isin(np.asarray(requests[index].token_array), self._tokens))
                features[index] = embeddings.index_select(0, self._upload(places))
        return [features[index] for index in range(len(inputs))]

    def _embeddings(self, requests: list[PreparedRequest]) -> Tensor:
        """[requests, tokens, hidden], padded on the right."""

        def padded(rows: list[Tensor], value: int = 0) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_value=value)

        def stop(module: Any, arguments: Any, named: dict[str, Any]) -> None:
            raise _Reached(named)

        tokens = [torch.tensor(request.tokens) for request in requests]
        inputs = {
            "input_ids": padded(tokens, min({0, 1, 2} - set(self._tokens))),
            "attention_mask": padded([torch.ones_like(row) for row in tokens]),
            **{name: padded([request.per_token[name][0] for request in requests]) for name in requests[0].per_token},
            **{name: torch.cat([request.media[name] for request in requests]) for name in requests[0].media},
        }
        try:
            with self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
                self._model(**inputs_for(self._model, inputs, requests[0].normalisations), use_cache=False)
        except _Reached as reached:
            return self._only_embeddings(reached.args[0], inputs)
        raise UnsupportedModelError("it does not call its text model")

    def _only_embeddings(self, named: dict[str, Any], inputs: dict[str, Tensor]) -> Tensor:
        # transformers hands on the processor's tensors that a model does not take, and the text model ignores them.
        known = {"inputs_embeds", "cache_position", *inputs, *(["position_ids"] if self._position_rule else [])}
        others = {name for name, value in named.items() if isinstance(value, Tensor | list | dict)} - known
        if not isinstance(mask := named.get("attention_mask"), Tensor | None) or (mask is not None and mask.ndim > 2):
            others.add("attention_mask")
        if others:
            raise UnsupportedModelError(f"it gives its text model more than embeddings: {', '.join(sorted(others))}")
        embeddings: Tensor = named["inputs_embeds"]
        return embeddings
