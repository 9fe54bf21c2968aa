"""Decode steps as CUDA graphs. A step is thousands of small launches, which Python cannot issue fast enough."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from shardgen.kernels.batch import Batch
from shardgen.kernels.device import Capture
from shardgen.kernels.packer import GraphShape, Packer
from shardgen.kernels.step import Decodes


def buckets_up_to(rows: int) -> list[int]:
    """The batch sizes that are captured. They are closer where filler would be a larger share."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, rows, 64))
    return [*(size for size in sizes if size < rows), rows]


class DecodeGraphs:
    """A graph for each bucket of tokens, all reading one static buffer. Filler uses the scratch page and slot."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        packer: Packer,
        capture: Capture,
        max_sequences: int,
        max_tokens: int,
        max_per_sequence: int = 1,
    ) -> None:
        self.max_tokens, self.max_per_sequence = max_tokens, max_per_sequence
        self._packer, self._buckets, buffer = packer, buckets_up_to(max_tokens), packer.static_buffer(max_tokens)
        self._graphs: dict[int, tuple[GraphShape, Callable[[], Tensor]]] = {}
        for bucket in reversed(self._buckets):  # largest first, so that the smaller ones fit in its memory
            shape = GraphShape(min(bucket, max_sequences), bucket, max_per_sequence, buffer)
            self._graphs[bucket] = shape, capture(partial(forward, packer.pack([], Decodes.of([], []), shape)))

    def load(self, decodes: Decodes) -> tuple[Callable[[], Tensor], Batch]:
        """Gives the replay and the filled-up batch. Those, and what the replay gives, are valid until the next load."""
        tokens = len(decodes.slots) + sum(map(len, decodes.drafts))
        shape, replay = self._graphs[self._buckets[bisect_left(self._buckets, tokens)]]
        return lambda: replay()[:tokens], self._packer.pack([], decodes, shape)
