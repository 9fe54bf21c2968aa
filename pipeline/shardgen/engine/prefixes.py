"""Finding the prefixes that a window's prompts share, so that each is prefilled only once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardgen.types.prepared import PreparedRequest

# A prefix costs a step of its own. So it must be this much longer than the one that it extends, and save this much.
MIN_TOKENS = 16
MIN_SAVED_TOKENS = 32


@dataclass(eq=False)
class Prefix:
    key: bytes  # equal only for the same tokens and media
    length: int
    rows: int  # that start with it
    longest: int = 0  # of those for which it is the longest prefix
    parent: "Prefix | None" = None

    def chain(self) -> list["Prefix"]:
        """Itself and those that it extends, longest first."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain


def identity(request: PreparedRequest) -> NDArray[Any]:
    """Its tokens, with each picture's placeholders replaced by negative numbers made of its digest."""
    tokens = np.array(request.token_array, np.int32)
    for start, stop, digest in request.placeholders:
        tokens[start:stop] = np.resize(np.frombuffer(digest, np.int32) | -(2**31), stop - start)
    return tokens


def find_prefixes(requests: Sequence[PreparedRequest]) -> list[Prefix | None]:
    """For each request, the longest prefix worth sharing. The last token is never shared: it gives the logits."""
    identities = [identity(request)[: _shareable(request)] for request in requests]
    order = sorted(range(len(requests)), key=lambda index: identities[index].tobytes())
    common = [_common_length(identities[a], identities[b]) for a, b in pairwise(order)]
    found: list[Prefix | None] = [None] * len(requests)
    # In sorted order, the rows that share a beginning are neighbours.
    ranges: list[tuple[int, int, Prefix | None]] = [(0, len(order), None)] if order else []
    while ranges:
        first, stop, prefix = ranges.pop()
        known = prefix.length if prefix else 0
        length = min(common[first : stop - 1], default=0)
        if length - known >= MIN_TOKENS and (length - known) * (stop - first - 1) >= MIN_SAVED_TOKENS:
            key = _key(identities[order[first]][:length])
            prefix, known = Prefix(key, length, stop - first, parent=prefix), length
        if stop - first == 1:
            found[order[first]] = prefix
            if prefix:
                prefix.longest = max(prefix.longest, requests[order[first]].length)
            continue
        floor = max(length, known + MIN_TOKENS - 1)
        cuts = [first, *(place + 1 for place in range(first, stop - 1) if common[place] <= floor), stop]
        ranges += [(low, high, prefix) for low, high in pairwise(cuts)]
    return found


def fork_prefix(request: PreparedRequest, parent: Prefix | None) -> Prefix | None:
    """What a request's branches share beyond `parent`, however short. Only samples each need the prompt's logits."""
    if request.branch.total == 1 or not (length := _shareable(request)):
        return None
    length = request.length if request.branch.scored else length
    if parent and parent.length == length:
        return None
    return Prefix(_key(identity(request)[:length]), length, request.branch.total, request.length, parent)


def prefix_in_common(request: PreparedRequest, tokens: NDArray[Any]) -> Prefix:
    """Its longest prefix that an earlier sequence has computed. `tokens` are that one's, as `identity` gives them."""
    own = identity(request)[: _shareable(request)]
    length = _common_length(own, tokens)
    length = min([length, *(start for start, stop, _ in request.placeholders if start < length < stop)])
    return Prefix(_key(own[:length]), length, 1, request.length)


def _key(tokens: NDArray[Any]) -> bytes:
    return hashlib.blake2b(tokens.tobytes(), digest_size=16).digest()


def _shareable(request: PreparedRequest) -> int:
    """A picture is never cut, as its tokens may see each other both ways. Unmarked media could be anything."""
    if request.media and not request.placeholders:
        return 0
    return min(
        [
            request.length - 1,
            *(placeholder.start for placeholder in request.placeholders if placeholder.stop == request.length),
        ]
    )


def _common_length(a: NDArray[Any], b: NDArray[Any]) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
