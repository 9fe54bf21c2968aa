"""What all vision encoders share: passes of bounded size over many requests' media, and reuse of their features."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from shardgen.caches import Cache
from shardgen.kernels.batch import Pictures
from shardgen.kernels.device import normalised, upload
from shardgen.models.backend import Backend
from shardgen.models.decoder import Digest
from shardgen.models.positions import PositionRule
from shardgen.types.prepared import EmbeddedMedia, MediaPlaceholder, Normalisation, PreparedRequest

# Patches in one pass of a tower; a larger input goes alone. A CPU gains nothing from more, and loses its caches.
PATCHES_AT_ONCE = {"cpu": 1024, "cuda": 65536}
# For the features of inputs that later requests may use again.
ENCODED_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}


class VisionInput(NamedTuple):
    """The smallest input of a vision encoder: a picture, a tile, a frame or two, or a sound."""

    token: int | tuple[int, ...]  # the placeholder whose embeddings it supplies, or any of several
    patches: int
    pixels: Tensor  # on the host, as is the next
    layout: Tensor  # where its patches lie, in the form that the family's processor gives
    tokens: int = 0  # how many placeholders it fills, where they may run on into the next input's
    request: PreparedRequest | None = None  # where it is all of a request's media
    normalisation: Normalisation | None = None  # where the pixels are bytes


class Vision(ABC):
    """A model's vision encoder. `PagedDecoder` calls `embed` when a request is admitted."""

    names: frozenset[str] | None  # the processor's tensors that it understands; None for any
    levels = 1  # embeddings for each token, side by side. Those after the first go to the text layers' outputs

    def __init__(self, model: Any, backend: Backend, position_rule: PositionRule | None) -> None:
        self._position_rule = position_rule
        self._model, self._config, self._device, self._kernels = model, model.config, model.device, backend.kernels
        self.budget = PATCHES_AT_ONCE.get(model.device.type, PATCHES_AT_ONCE["cpu"])
        self.encoded: Cache[Tensor] = Cache(ENCODED_BYTES.get(model.device.type, 0))  # by a placeholder's digest
        self._in_use: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self.tower = model.get_encoder("image")

    @abstractmethod
    def split(self, request: PreparedRequest) -> list[VisionInput]: ...

    @abstractmethod
    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        """[tokens, levels * hidden] for each input, in one pass that does not wait for the device."""

    def complete(self, request: PreparedRequest, media: EmbeddedMedia) -> EmbeddedMedia:
        return self._position_rule(self._model, request, media) if self._position_rule else media

    def patches(self, request: PreparedRequest) -> int:
        return sum(item.patches for item in self.split(request))

    def embed(self, requests: Sequence[PreparedRequest]) -> list[EmbeddedMedia]:
        if self.names and (unknown := {name for request in requests for name in request.media} - self.names):
            raise ValueError(f"the decoder takes no {', '.join(sorted(unknown))}")
        keyed = [_keyed(request, self.split(request)) for request in requests]
        names = [tuple((item.token, key) for key, item in inputs) for inputs in keyed]
        in_use = [self._in_use.get(name) for name in names]
        features: dict[Hashable, Tensor] = {}
        new: dict[Hashable, VisionInput] = {}
        reused = [0] * len(requests)
        for number, inputs in enumerate(keyed):
            for key, item in inputs if in_use[number] is None else ():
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
        for request, inputs, name, shared, count in zip(requests, keyed, names, in_use, reused, strict=True):
            if shared is None:
                media = _placed(request, [(item.token, features[key]) for key, item in inputs])
                # Rows with the same media share one tensor, as they share the pages that its memory is budgeted with.
                media = media._replace(
                    embeddings=self._in_use.setdefault(name, media.embeddings), reused=count / len(inputs)
                )
            else:
                media = EmbeddedMedia(
                    _indices(request, [item.token for _, item in inputs], len(shared)), shared, reused=1
                )
            embedded.append(self.complete(request, media))
        return embedded

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        """One for each input, in their order. None where the inputs do not each have a run of tokens."""
        if request.media.keys() - (self.names or ()):
            return []
        inputs, placeholders = self.split(request), []
        for token in dict.fromkeys(item.token for item in inputs):
            runs, own = runs_of(request, token), [item for item in inputs if item.token == token]
            for item in own:
                if not runs or runs[0][0] + item.tokens > runs[0][1]:
                    return []
                start, stop = runs[0][0], runs[0][0] + item.tokens if item.tokens else runs[0][1]
                placeholders.append(MediaPlaceholder(start, stop, digest((item.pixels, item.layout))))
                runs[:1] = [[stop, runs[0][1]]] if stop < runs[0][1] else []
            if runs:
                return []
        return placeholders

    def _upload(self, array: Any) -> Tensor:
        return upload(torch.as_tensor(array), self._device)

    def _pixels(self, inputs: list[VisionInput]) -> Tensor:
        """Joined on the device, as each lies in pinned memory of its own."""
        pixels = torch.cat([self._upload(item.pixels) for item in inputs])
        return normalised(pixels, inputs[0].normalisation, self.tower.dtype).to(self.tower.dtype)

    def _pictures(self, lengths: list[int]) -> Pictures:
        return Pictures(lengths, self._upload(np.fromiter(accumulate(lengths, initial=0), np.int32)))

    def _passes(self, inputs: list[VisionInput]) -> Iterator[list[VisionInput]]:
        batch: list[VisionInput] = []
        patches = 0
        for item in inputs:
            if batch and (patches + item.patches > self.budget or _form(item) != _form(batch[0])):
                yield batch
                batch, patches = [], 0
            batch.append(item)
            patches += item.patches
        if batch:
            yield batch


def _form(item: VisionInput) -> Hashable:
    return item.pixels.shape[1:], item.layout.ndim, item.normalisation


def runs_of(request: PreparedRequest, token: int | tuple[int, ...]) -> list[list[int]]:
    """The start and stop of each stretch of that placeholder."""
    is_placeholder = np.isin(np.asarray(request.token_array), token)
    runs: list[list[int]] = np.flatnonzero(np.diff(is_placeholder, prepend=False, append=False)).reshape(-1, 2).tolist()
    return runs


def _keyed(request: PreparedRequest, inputs: list[VisionInput]) -> list[tuple[Hashable, VisionInput]]:
    """An input without a digest gets a key that matches nothing else."""
    keys: list[Hashable] = [placeholder.digest for placeholder in request.placeholders] or [object() for _ in inputs]
    return list(zip(keys[: 1 if inputs[0].request else None], inputs, strict=True))


def _indices(request: PreparedRequest, kinds: Sequence[Any], count: int) -> Any:
    """As `_placed` has them."""
    tokens = np.asarray(request.token_array)
    indices = np.concatenate([np.flatnonzero(np.isin(tokens, token)) for token in dict.fromkeys(kinds)])
    if len(indices) != count:
        raise ValueError(f"the prompt has {len(indices)} media tokens for {count} features")
    return indices


def _placed(request: PreparedRequest, features: list[tuple[Any, Tensor]]) -> EmbeddedMedia:
    """Each placeholder token takes its own kind's features in order, however images and videos alternate."""
    tokens, indices, embeddings = np.asarray(request.token_array), [], []
    for token in dict(features):
        indices.append(np.flatnonzero(np.isin(tokens, token)))
        of_kind = [feature for kind, feature in features if kind == token]
        if len(indices[-1]) != sum(map(len, of_kind)):
            raise ValueError(f"the prompt has {len(indices[-1])} media tokens for {sum(map(len, of_kind))} features")
        embeddings += of_kind
    # `cat` copies, so a long sequence does not keep its whole group's features alive.
    return EmbeddedMedia(np.concatenate(indices), torch.cat(embeddings))
