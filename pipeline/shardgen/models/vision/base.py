"""What all vision encoders share: passes of bounded size over many requests' media, and reuse of their features."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from shardgen.caches import Cache
from shardgen.kernels.batch import Pictures
from shardgen.kernels.device import upload
from shardgen.models.blocks import Backend
from shardgen.models.decoder import Digest
from shardgen.records import EmbeddedMedia, MediaPlaceholder, PreparedRequest

# Patches in one pass of a tower; a larger input goes alone. A CPU gains nothing from more, and loses its caches.
PATCHES_AT_ONCE = {"cpu": 1024, "cuda": 65536}
# For the features of inputs that later requests may use again.
ENCODED_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


class VisionInput(NamedTuple):
    """The smallest input of a vision encoder: a picture, a tile, or a frame or two."""

    token: int  # the placeholder whose embeddings it supplies
    patches: int
    pixels: Tensor  # on the host, as is the next
    layout: Tensor  # where its patches lie, in the form that the family's processor gives


class Vision(ABC):
    """A model family's vision encoder. `PagedDecoder` calls `embed` when a request is admitted."""

    names: frozenset[str]  # the processor's tensors that it understands

    def __init__(self, model: Any, backend: Backend) -> None:
        self._model, self._config, self._device, self._kernels = model, model.config, model.device, backend.kernels
        self.budget = PATCHES_AT_ONCE.get(model.device.type, PATCHES_AT_ONCE["cpu"])
        self.encoded: Cache[Tensor] = Cache(ENCODED_BYTES.get(model.device.type, 0))  # by a placeholder's digest
        self._in_use: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self.tower = model.get_encoder("image")
        self.weights: int = sum(weight.numel() for weight in self.tower.parameters())

    @abstractmethod
    def split(self, media: Mapping[str, Tensor]) -> list[VisionInput]: ...

    @abstractmethod
    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        """[tokens, hidden] for each input, in one pass that does not wait for the device."""

    def complete(self, request: PreparedRequest, media: EmbeddedMedia) -> EmbeddedMedia:
        """Adds what else the family's decoder needs to know of a request's pictures."""
        return media

    def patches(self, media: Mapping[str, Tensor]) -> int:
        return sum(item.patches for item in self.split(media))

    def embed(self, requests: Sequence[PreparedRequest]) -> list[EmbeddedMedia]:
        if unknown := {name for request in requests for name in request.media} - self.names:
            raise ValueError(f"the decoder takes no {', '.join(sorted(unknown))}")
        keyed = [_keyed(request, self.split(request.media)) for request in requests]
        features: dict[Hashable, Tensor] = {}
        new: dict[Hashable, VisionInput] = {}
        reused = [0] * len(requests)
        for number, inputs in enumerate(keyed):
            for key, item in inputs:
                if (known := self.encoded.get(key)) is not None:
                    features[key] = known
                reused[number] += key in features or key in new
                new |= {} if key in features else {key: item}
        encoded = [tokens for inputs in self._passes(list(new.values())) for tokens in self.encode(inputs)]
        for key, tokens in zip(new, encoded, strict=True):
            features[key] = tokens
            if isinstance(key, bytes):
                self.encoded.put(key, tokens.clone(), tokens.nbytes)  # a view would keep its whole pass alive
        embedded = []
        for request, inputs, count in zip(requests, keyed, reused, strict=True):
            media = _placed(request, [(item.token, features[key]) for key, item in inputs])
            # Rows with the same media share one tensor, as they share the pages that its memory is budgeted with.
            shared = self._in_use.setdefault(tuple((item.token, key) for key, item in inputs), media.embeddings)
            embedded.append(self.complete(request, media._replace(embeddings=shared, reused=count / len(inputs))))
        return embedded

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        """One for each input, in their order. None where the inputs do not each have a run of tokens."""
        if request.media.keys() - self.names:
            return []
        tokens, inputs, placeholders = np.asarray(request.token_array), self.split(request.media), []
        for token in dict.fromkeys(item.token for item in inputs):
            runs = np.flatnonzero(np.diff(tokens == token, prepend=False, append=False)).reshape(-1, 2).tolist()
            digests = [digest((item.pixels, item.layout)) for item in inputs if item.token == token]
            if len(runs) != len(digests):
                return []
            placeholders += [MediaPlaceholder(start, stop, digests[index]) for index, (start, stop) in enumerate(runs)]
        return placeholders

    def _upload(self, array: Any) -> Tensor:
        return upload(torch.as_tensor(array), self._device)

    def _pixels(self, inputs: list[VisionInput]) -> Tensor:
        """Joined on the device, as each lies in pinned memory of its own."""
        return torch.cat([self._upload(item.pixels) for item in inputs]).to(self.tower.dtype)

    def _pictures(self, lengths: list[int]) -> Pictures:
        return Pictures(lengths, self._upload(np.fromiter(accumulate(lengths, initial=0), np.int32)))

    def _passes(self, inputs: list[VisionInput]) -> Iterator[list[VisionInput]]:
        batch: list[VisionInput] = []
        patches = 0
        for item in inputs:
            if batch and (patches + item.patches > self.budget or item.pixels.shape[1:] != batch[0].pixels.shape[1:]):
                yield batch
                batch, patches = [], 0
            batch.append(item)
            patches += item.patches
        if batch:
            yield batch


def _keyed(request: PreparedRequest, inputs: list[VisionInput]) -> list[tuple[Hashable, VisionInput]]:
    """An input without a digest gets a key that matches nothing else."""
    keys: list[Hashable] = [placeholder.digest for placeholder in request.placeholders] or [object() for _ in inputs]
    return list(zip(keys, inputs, strict=True))


def _placed(request: PreparedRequest, features: list[tuple[int, Tensor]]) -> EmbeddedMedia:
    """Each placeholder token takes its own kind's features in order, however images and videos alternate."""
    tokens, indices, embeddings = np.asarray(request.token_array), [], []
    for token in dict(features):
        indices.append(np.flatnonzero(tokens == token))
        of_kind = [feature for kind, feature in features if kind == token]
        if len(indices[-1]) != sum(map(len, of_kind)):
            raise ValueError(f"the prompt has {len(indices[-1])} media tokens for {sum(map(len, of_kind))} features")
        embeddings += of_kind
    # `cat` copies, so a long sequence does not keep its whole group's features alive.
    return EmbeddedMedia(np.concatenate(indices), torch.cat(embeddings))
