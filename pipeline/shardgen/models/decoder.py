"""The border between the continuous engine and a model family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shardgen.records import EmbeddedMedia, Mark, Prepared, Span

# Stands in for a token where the logits were NaN or infinite.
NO_TOKEN = -1

Choose = Callable[[Any], list[int]]  # a token for each line of logits
Digest = Callable[[Sequence[Any]], bytes]  # of tensors


class UnsupportedModelError(Exception):
    """The model has a feature that no decoder implements. The message names it."""


@dataclass(frozen=True)
class CacheSpec:
    """What rows cost a decoder. Layers with the same attention window share a pool of pages."""

    page_size: int  # tokens
    windows: tuple[int | None, ...]  # one a pool; None, for full attention, comes last
    page_bytes: tuple[int, ...]  # one a pool
    slot_bytes: int = 0  # a row's recurrent state
    lookback: int = 0  # tokens behind a window that are still read

    def prefix_slots(self, rows: int) -> int:
        """Beside those of so many rows: slots for the recurrent state at the end of shared prefixes."""
        return 2 + rows // 16 if self.slot_bytes else 0


class Decoder(Protocol):
    spec: CacheSpec

    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]: ...

    def marks(self, request: Prepared, digest: Digest) -> list[Mark]:
        """Safe on any thread."""

    def media_work(self, request: Prepared) -> int:
        """The vision tower's, in tokens of the text model. The request has marks."""

    def forget_media(self) -> None: ...

    def step(self, spans: Sequence[Span], choose: Choose, pad_to: int = 0) -> list[list[int]]:
        """Each span's next tokens: those of its draft that were chosen too, and one more. The rest leave no trace.

        Prompts come first. Beside them, the rows that are decoding have no drafts.
        Filler brings prompts to `pad_to` tokens. A step that raised leaves pages fit for another try, but
        may have advanced recurrent state, which only a prompt sets right.
        """
