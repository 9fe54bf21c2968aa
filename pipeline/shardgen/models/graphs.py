"""Decode steps as CUDA graphs. A step is thousands of small launches, which Python cannot issue fast enough."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardgen.kernels.batch import Batch, Packer
from shardgen.records import Span

# Records a function. Each call of what it returns repeats the work on the same memory, and gives the same tensor.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def buckets_up_to(rows: int) -> list[int]:
    """The batch sizes that are captured. They are closer where filler would be a larger share."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, rows, 64))
    return [*(size for size in sizes if size < rows), rows]


def cuda_capture(device: torch.device) -> Capture:
    # Only one graph runs at a time, so they share memory, and that needs one stream.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles and tunes kernels, which cannot be done while recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class DecodeGraphs:
    """A graph for each bucket, all reading one static buffer. Filler rows use the scratch page and slot."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        packer: Packer,
        buffer: Tensor,
        filler: Span,
        rows: int,
        capture: Capture,
    ) -> None:
        self._packer, self._buffer, self._filler, self._buckets = packer, buffer, filler, buckets_up_to(rows)
        # Largest first, so that the smaller ones fit in its memory.
        self._replays = {
            bucket: capture(partial(forward, packer.pack([filler] * bucket, buffer)))
            for bucket in reversed(self._buckets)
        }

    @property
    def rows(self) -> int:
        return self._buckets[-1]

    def load(self, spans: Sequence[Span]) -> Callable[[], Tensor]:
        """Spans of one token. What the replay gives is valid until the next."""
        bucket = self._buckets[bisect_left(self._buckets, len(spans))]
        self._packer.pack([*spans, *[self._filler] * (bucket - len(spans))], self._buffer)
        return lambda: self._replays[bucket]()[: len(spans)]
