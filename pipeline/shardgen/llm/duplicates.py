"""Answering identical greedy requests once."""

from array import array
from collections import Counter
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from shardgen.caches import Cache
from shardgen.types.answer import FAILED, Answer
from shardgen.types.prepared import PreparedRequest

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

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._cache: Cache[Answer] = Cache(REMEMBERED_BYTES)
        self._digests: dict[int, bytes] = {}  # by key, for the requests that are in the engine
        self._waiting_keys: dict[bytes, list[int]] = {}  # by digest: the duplicates of such a request
        self._answered: list[tuple[int, Answer]] = []
        self.waiting = 0

    def is_new(self, request: PreparedRequest) -> bool:
        """A request that is not comes back from `take_answered` or `answered_by`."""
        if request.params.temperature or (request.media and not request.placeholders):
            return True
        hasher = xxhash.xxh3_128(request.params.digest + array("q", [request.max_new_tokens, request.length]).tobytes())
        hasher.update(request.token_array)
        hasher.update(b"".join(placeholder.digest for placeholder in request.placeholders))
        if answer := self._cache.get(digest := hasher.digest()):
            self._answered.append((request.key, answer))
        elif digest in self._waiting_keys:
            self._waiting_keys[digest].append(request.key)
            self.waiting += 1
        else:
            self._waiting_keys[digest], self._digests[request.key] = [], digest
            return True
        self._counts.update(reused_answers=1, reused_prompt_tokens=request.length, reused_images=request.visuals)
        return False

    def take_answered(self) -> list[tuple[int, Answer]]:
        answered, self._answered = self._answered, []
        return answered

    def answered_by(self, key: int, answer: Answer) -> list[int]:
        """Returns the keys of a request and of its duplicates."""
        if not (digest := self._digests.pop(key, None)):
            return [key]
        (sample,) = answer.samples
        if sample.status not in FAILED:
            tops = len(sample.top_logprobs[0]) if sample.top_logprobs else 0
            numbers = sample.completion_tokens * (2 + 2 * bool(sample.tokens) + tops) + len(answer.choice_probs or ())
            self._cache.put(digest, answer, 600 + 40 * numbers)
        self.waiting -= len(self._waiting_keys[digest])
        return [key, *self._waiting_keys.pop(digest)]
