"""SmolVLM: transformers' vision tower in front of the Llama-style decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardgen.models.llama import LlamaDecoder
from shardgen.records import EmbeddedMedia, Prepared

# Tiles in one pass of the tower. A CPU gains nothing from more, and loses its caches.
TILES_AT_ONCE = {"cpu": 1, "cuda": 64}


class SmolVLMDecoder(LlamaDecoder):
    def __init__(self, model: Any, pack: bool) -> None:
        super().__init__(model.model.text_model, model.lm_head, pack)
        self._model = model

    @torch.inference_mode()
    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]:
        """The requests are of one kind: the same number of tiles each, of one size."""
        names = list(requests[0].media)
        if unknown := set(names) - {"pixel_values", "pixel_attention_mask"}:
            raise ValueError(f"SmolVLM takes no {', '.join(sorted(unknown))}")
        tiles = [
            {name: request.media[name][:, index] for name in names}
            for request in requests
            for index in range(request.media["pixel_values"].shape[1])
        ]
        step = TILES_AT_ONCE.get(self._model.device.type, 1)
        features = torch.cat([self._encode(tiles[first : first + step]) for first in range(0, len(tiles), step)])

        embedded = []
        for request, own in zip(requests, features.chunk(len(requests)), strict=True):
            positions = (torch.tensor(request.tokens) == self._model.config.image_token_id).nonzero()[:, 0]
            if len(positions) != len(own):
                raise ValueError(f"the prompt has {len(positions)} image tokens for {len(own)} image features")
            # A copy, so that a long row does not keep its whole group's features alive.
            embedded.append(EmbeddedMedia(positions.to(own.device), own.clone()))
        return embedded

    def _encode(self, tiles: list[dict[str, Tensor]]) -> Tensor:
        """[image tokens, hidden]"""
        inputs = {name: torch.stack([tile[name] for tile in tiles], 1).to(self._model.device) for name in tiles[0]}
        pooled = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat(list(pooled))  # a list by row or a tensor by tile, by transformers' version
