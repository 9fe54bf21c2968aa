"""Answering identical greedy requests once."""

from array import array
from collections.abc import Iterator, Sequence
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


class Repeats:
    def __init__(self) -> None:
        self._answered: Cache[Completion] = Cache(REMEMBERED_BYTES)
        self._followers: dict[bytes, list[int]] = {}  # by a request that is under way: the keys of its repeats
        self._leaders: dict[int, bytes] = {}

    def sift(self, requests: Sequence[Prepared]) -> tuple[list[Prepared], list[Prepared], list[Completion]]:
        """The new requests, the repeats, and the completions of those repeats whose answer is known already."""
        new, repeats, known = [], [], []
        for request in requests:
            if request.media and not request.marks:
                new.append(request)
                continue
            digest = xxhash.xxh3_128(array("q", [request.max_new_tokens, request.length, *request.tokens]).tobytes())
            digest.update(b"".join(mark.digest for mark in request.marks))
            if answer := self._answered.get(same := digest.digest()):
                known.append(replace(answer, key=request.key))
            elif same in self._followers:
                self._followers[same].append(request.key)
            else:
                self._followers[same], self._leaders[request.key] = [], same
                new.append(request)
                continue
            repeats.append(request)
        return new, repeats, known

    def spread(self, completion: Completion) -> Iterator[Completion]:
        """It, and the same for its repeats."""
        yield completion
        if same := self._leaders.pop(completion.key, None):
            if not completion.failure:
                self._answered.put(same, completion, 600 + 40 * len(completion.tokens))
            yield from (replace(completion, key=key) for key in self._followers.pop(same))
