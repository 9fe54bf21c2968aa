"""Answering identical greedy requests once."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from shardgen.caches import Cache
from shardgen.records import Completion, Prepared

REMEMBERED_BYTES = 32 << 20


def digest_of(tensors: Sequence[Tensor]) -> bytes:
    """Of the pixels as the processor left them, so it covers the picture and the processor's settings alike."""
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


class Duplicates:
    """Stands between an engine and `deliver`. What it saves is added to `counts`."""

    def __init__(self, deliver: Callable[[Completion], None], counts: Counter[str]) -> None:
        self._deliver, self._counts = deliver, counts
        self._answered: Cache[Completion] = Cache(REMEMBERED_BYTES)
        self._followers: dict[bytes, list[int]] = {}  # by a request that is under way: the keys of its repeats
        self._leaders: dict[int, bytes] = {}
        self.waiting = 0  # repeats, for the first of their kind

    def is_new(self, request: Prepared) -> bool:
        """If not, it is delivered now, or together with the first of its kind."""
        if request.media and not request.placeholders:
            return True
        digest = xxhash.xxh3_128(array("q", [request.max_new_tokens, request.length]).tobytes())
        digest.update(request.token_array)
        digest.update(b"".join(placeholder.digest for placeholder in request.placeholders))
        if answer := self._answered.get(same := digest.digest()):
            self._deliver(replace(answer, key=request.key))
        elif same in self._followers:
            self._followers[same].append(request.key)
            self.waiting += 1
        else:
            self._followers[same], self._leaders[request.key] = [], same
            return True
        self._counts.update(reused_answers=1, reused_prompt_tokens=request.length, reused_images=request.visuals)
        return False

    def finish(self, completion: Completion) -> None:
        self._deliver(completion)
        if same := self._leaders.pop(completion.key, None):
            if not completion.failure:
                self._answered.put(same, completion, 600 + 40 * len(completion.tokens))
            self.waiting -= len(self._followers[same])
            for key in self._followers.pop(same):
                self._deliver(replace(completion, key=key))
