"""Feeding transformers' vision towers: tiles, pictures and frames of many rows, in passes of bounded size."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardgen.caches import Cache
from shardgen.kernels.device import upload
from shardgen.models.decoder import Digest
from shardgen.records import EmbeddedMedia, Mark, Prepared

# Patches in one pass of a tower; a larger piece goes alone. A CPU gains nothing from more, and loses its caches.
PATCHES_AT_ONCE = {"cpu": 1024, "cuda": 65536}
# For the features of pieces that later rows may use again.
ENCODED_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


class Piece(NamedTuple):
    """The least that a tower encodes by itself."""

    token: int  # the placeholder whose embeddings it supplies
    patches: int
    tensors: tuple[Tensor, ...]  # the tower's arguments, which are joined along dimension 0


class Vision(ABC):
    inputs: frozenset[str]  # the processor's tensors that it understands

    def __init__(self, model: Any) -> None:
        self._model, self._config, self._device = model, model.config, model.device
        self.budget = PATCHES_AT_ONCE.get(model.device.type, PATCHES_AT_ONCE["cpu"])
        self.encoded: Cache[Tensor] = Cache(ENCODED_BYTES.get(model.device.type, 0))  # by a mark's digest
        self.tower = model.get_encoder("image")
        self.weights: int = sum(weight.numel() for weight in self.tower.parameters())

    @abstractmethod
    def pieces(self, media: Mapping[str, Tensor]) -> list[Piece]: ...

    def patches(self, media: Mapping[str, Tensor]) -> int:
        return sum(piece.patches for piece in self.pieces(media))

    def encode(self, *tensors: Tensor) -> Sequence[Tensor]:
        """[tokens, hidden] for each piece."""
        features: Sequence[Tensor] = self._model.get_image_features(*tensors, return_dict=True).pooler_output
        return features

    def complete(self, request: Prepared, media: EmbeddedMedia) -> EmbeddedMedia:
        """Adds what else the family's decoder needs to know of a row's pictures."""
        return media

    def embed(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]:
        if unknown := {name for request in requests for name in request.media} - self.inputs:
            raise ValueError(f"the decoder takes no {', '.join(sorted(unknown))}")
        owned = [self.pieces(request.media) for request in requests]
        keys = [_keys(request, pieces) for request, pieces in zip(requests, owned, strict=True)]
        features: dict[Hashable, Tensor] = {}
        new: dict[Hashable, Piece] = {}
        reused = [0] * len(requests)
        for number, pieces in enumerate(owned):
            for key, piece in zip(keys[number], pieces, strict=True):
                if (known := self.encoded.get(key)) is not None:
                    features[key] = known
                reused[number] += key in features or key in new
                new |= {} if key in features else {key: piece}
        encoded: list[Tensor] = []
        for batch in self._batches(list(new.values())) if new else ():
            arguments = zip(*(piece.tensors for piece in batch), strict=True)
            encoded += self.encode(*(torch.cat([upload(part, self._device) for part in parts]) for parts in arguments))
        for key, own in zip(new, encoded, strict=True):
            features[key] = own
            if isinstance(key, bytes):
                self.encoded.put(key, own.clone(), own.nbytes)  # a view would keep its whole pass alive
        placed = (
            _placed(request, [(piece.token, features[key]) for key, piece in zip(own, pieces, strict=True)])
            for request, own, pieces in zip(requests, keys, owned, strict=True)
        )
        return [
            self.complete(request, media._replace(reused=count / len(pieces)))
            for request, media, count, pieces in zip(requests, placed, reused, owned, strict=True)
        ]

    def marks(self, request: Prepared, digest: Digest) -> list[Mark]:
        """One for each piece, in their order. None where the pieces do not each have a run of tokens."""
        if request.media.keys() - self.inputs:
            return []
        tokens, pieces, marks = np.array(request.tokens), self.pieces(request.media), []
        for token in dict.fromkeys(piece.token for piece in pieces):
            runs = np.flatnonzero(np.diff(tokens == token, prepend=False, append=False)).reshape(-1, 2).tolist()
            own = [piece for piece in pieces if piece.token == token]
            if len(runs) != len(own):
                return []
            marks += [Mark(start, stop, digest(piece.tensors)) for (start, stop), piece in zip(runs, own, strict=True)]
        return marks

    def _batches(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        batch: list[Piece] = []
        patches = 0
        for piece in pieces:
            if batch and (
                patches + piece.patches > self.budget or piece.tensors[0].shape[1:] != batch[0].tensors[0].shape[1:]
            ):
                yield batch
                batch, patches = [], 0
            batch.append(piece)
            patches += piece.patches
        yield batch


def _keys(request: Prepared, pieces: list[Piece]) -> list[Hashable]:
    return [mark.digest for mark in request.marks] if request.marks else [object() for _ in pieces]


def _placed(request: Prepared, features: list[tuple[int, Tensor]]) -> EmbeddedMedia:
    """Each placeholder token takes its own kind's features in order, however images and videos alternate."""
    tokens, indices, embeddings = np.array(request.tokens), [], []
    for token in dict(features):
        indices.append(np.flatnonzero(tokens == token))
        own = [feature for kind, feature in features if kind == token]
        if len(indices[-1]) != sum(map(len, own)):
            raise ValueError(f"the prompt has {len(indices[-1])} media tokens for {sum(map(len, own))} features")
        embeddings += own
    # `cat` copies, so a long row does not keep its whole group's features alive.
    return EmbeddedMedia(np.concatenate(indices), torch.cat(embeddings))


class SmolVLMVision(Vision):
    inputs = frozenset({"pixel_values", "pixel_attention_mask"})

    def pieces(self, media: Mapping[str, Tensor]) -> list[Piece]:
        pixels = media["pixel_values"][0]  # [tiles or frames, 3, height, width]
        mask = media["pixel_attention_mask"][0] if "pixel_attention_mask" in media else torch.ones_like(pixels[:, 0])
        patches = mask[0].numel() // self._config.vision_config.patch_size**2
        tiles = zip(pixels.split(1), mask.bool().split(1), strict=True)
        return [Piece(self._config.image_token_id, patches, tile) for tile in tiles]

    def encode(self, *tensors: Tensor) -> Sequence[Tensor]:
        return super().encode(*(tensor[:, None] for tensor in tensors))  # each tile as a row of its own


class Qwen35Vision(Vision):
    inputs = frozenset({"pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"})

    def pieces(self, media: Mapping[str, Tensor]) -> list[Piece]:
        pieces = []
        for token, pixels, grids in (
            (self._config.image_token_id, "pixel_values", "image_grid_thw"),
            (self._config.video_token_id, "pixel_values_videos", "video_grid_thw"),
        ):
            if pixels in media:
                # The tower attends within a pair of frames, so a long video need not go through it whole.
                steps = [(1, height, width) for count, height, width in media[grids].tolist() for _ in range(count)]
                parts = media[pixels].split([height * width for _, height, width in steps])
                pieces += [
                    Piece(token, len(part), (part, torch.tensor([grid])))
                    for part, grid in zip(parts, steps, strict=True)
                ]
        return pieces

    def complete(self, request: Prepared, media: EmbeddedMedia) -> EmbeddedMedia:
        # Asked for each request: the model's own `rope_deltas` is shared state, left by whichever batch ran last.
        tokens = torch.tensor([request.tokens])
        kinds = (tokens == self._config.image_token_id) + 2 * (tokens == self._config.video_token_id)
        grids = {name: grid for name, grid in request.media.items() if name.endswith("grid_thw")}
        positions = self._model.model.get_rope_index(tokens, mm_token_type_ids=kinds, **grids)[0][:, 0].numpy()
        return media._replace(positions=positions, position_shift=int(positions.max()) + 1 - request.length)


class Gemma4Vision(Vision):
    inputs = frozenset(
        {"pixel_values", "image_position_ids", "pixel_values_videos", "video_position_ids", "num_frames_per_video"}
    )

    def pieces(self, media: Mapping[str, Tensor]) -> list[Piece]:
        pieces = []
        for token, names in (
            (self._config.image_token_id, ("pixel_values", "image_position_ids")),
            (self._config.video_token_id, ("pixel_values_videos", "video_position_ids")),
        ):
            if names[0] in media:
                # A frame is just a smaller picture. Some transformers releases put a dimension for the video first.
                pictures = zip(*(media[name].flatten(0, -3).split(1) for name in names), strict=True)
                pieces += [Piece(token, picture[0].shape[1], picture) for picture in pictures]
        return pieces

    def complete(self, request: Prepared, media: EmbeddedMedia) -> EmbeddedMedia:
        return media._replace(two_way=self._config.text_config.use_bidirectional_attention == "vision")
