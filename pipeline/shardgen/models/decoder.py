"""The interface between the continuous engine and a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardgen.kernels.step import Step
from shardgen.types.prepared import EmbeddedMedia, MediaPlaceholder, PreparedRequest

Digest = Callable[[Sequence[Any]], bytes]  # of tensors


class UnsupportedModelError(Exception):
    """The model has a feature that no decoder implements. The message names it."""


class CacheSize(NamedTuple):
    rows: int  # slots for running sequences
    pages: tuple[int, ...]  # one count per pool


@dataclass(frozen=True)
class CacheSpec:
    """The memory that a sequence needs in a decoder. Layers with the same attention window share a pool of pages."""

    page_size: int  # tokens
    windows: tuple[int | None, ...]  # one per pool; None, for full attention, comes last
    page_bytes: tuple[int, ...]  # one per pool
    slot_bytes: int = 0  # a sequence's recurrent state
    lookback: int = 0  # tokens behind a window that are still read
    slot_traffic: float = 0  # the bytes of its slot that a sequence's decode step reads and writes

    def prefix_slots(self, rows: int) -> int:
        """Beside those of so many rows: slots for the recurrent state at the end of shared prefixes."""
        return 2 + rows // 16 if self.slot_bytes else 0

    def mean_pages(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """For each pool, the pages that a decoding sequence of these lengths holds on average."""
        pages = -(-lengths // self.page_size)
        return np.array([np.minimum(pages, self._window_pages(window)).mean() for window in self.windows])

    def pages_alone(self, tokens: int) -> list[int]:
        """For each pool, the most that one sequence needs. A chunk reads one window of pages, and writes another."""
        return [min(-(-tokens // self.page_size), 2 * self._window_pages(window)) for window in self.windows]

    def tokens_in(self, size: CacheSize) -> int:
        """The room in the pool with the widest window."""
        return size.pages[-1] * self.page_size if size.pages else 0

    def holds(self, size: CacheSize, tokens: int) -> bool:
        return all(needed <= pages for needed, pages in zip(self.pages_alone(tokens), size.pages, strict=True))

    def _window_pages(self, window: int | None) -> int:
        """One more than its length, as a window straddles page borders."""
        return -(-(window + self.lookback) // self.page_size) + 1 if window else 2**31


class SampledTokens(Protocol):
    """A step's tokens on their way to the host."""

    def is_ready(self) -> bool: ...

    def wait(self) -> list[list[int]]:
        """For each chunk and decode, its next token. With a draft: the tokens of it that were chosen, and one more."""


class Decoder(Protocol):
    """What the continuous engine needs of a model. `PagedDecoder` is the real one, and tests have a fake."""

    spec: CacheSpec

    def allocate(self, size: CacheSize) -> None: ...

    def release(self) -> None: ...

    def embed_media(self, requests: Sequence[PreparedRequest]) -> list[EmbeddedMedia]: ...

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        """Safe on any thread."""

    def forget_media(self) -> None: ...

    def forward(self, step: Step) -> Any:
        """Launches a step without waiting for the device. What it returns has the `logits`, and goes to `commit`.

        A step that raised leaves the pages fit for another try, but may have advanced recurrent state.
        """

    def commit(self, forward: Any, tokens: Any) -> SampledTokens:
        """Takes the tokens that were sampled as their sequences' next. Only a step with drafts waits for them."""
