"""Answering identical greedy requests once."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from shardgen.caches import Cache
from shardgen.engine.output import SamplingParams
from shardgen.records import Completion, PreparedRequest

REMEMBERED_BYTES = 32 << 20


def digest_of(tensors: Sequence[Tensor]) -> bytes:
    """Hashes processed pixels, so the digest covers both the picture and the processor's settings."""
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


class Duplicates:
    """Keeps the `LLM` from giving an engine the same request twice. What that saves is added to `counts`."""

    def __init__(self, counts: Counter[str], params: SamplingParams) -> None:
        self._counts, self._params = counts, params
        self._cache: Cache[Completion] = Cache(REMEMBERED_BYTES)
        self._digests: dict[int, bytes] = {}  # by key, for the requests that are in the engine
        self._waiting_keys: dict[bytes, list[int]] = {}  # by digest: the duplicates of such a request
        self._answered: list[Completion] = []
        self.waiting = 0

    def filter(self, requests: Iterable[PreparedRequest]) -> list[PreparedRequest]:
        """Returns the new ones. The others come back from `take_answered` or `with_duplicates`."""
        return list(filter(self._is_new, requests))

    def take_answered(self) -> list[Completion]:
        answered, self._answered = self._answered, []
        return answered

    def with_duplicates(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        for completion in completions:
            yield completion
            if digest := self._digests.pop(completion.key, None):
                if not completion.failure:
                    numbers = sum(map(len, [completion.tokens, completion.choice_probs or (), *completion.logprobs]))
                    self._cache.put(digest, completion, 600 + 40 * numbers)
                self.waiting -= len(self._waiting_keys[digest])
                yield from (replace(completion, key=key) for key in self._waiting_keys.pop(digest))

    def _is_new(self, request: PreparedRequest) -> bool:
        if (params := request.params or self._params).temperature or (request.media and not request.placeholders):
            return True
        hasher = xxhash.xxh3_128(array("q", [request.max_new_tokens, request.length, len(params.label)]).tobytes())
        hasher.update(params.label.encode())
        hasher.update(request.token_array)
        hasher.update(b"".join(placeholder.digest for placeholder in request.placeholders))
        if answer := self._cache.get(digest := hasher.digest()):
            self._answered.append(replace(answer, key=request.key))
        elif digest in self._waiting_keys:
            self._waiting_keys[digest].append(request.key)
            self.waiting += 1
        else:
            self._waiting_keys[digest], self._digests[request.key] = [], digest
            return True
        self._counts.update(reused_answers=1, reused_prompt_tokens=request.length, reused_images=request.visuals)
        return False
