"""The border between the continuous engine and a model family."""

from collections.abc import Sequence
from typing import Protocol

from shardgen.records import EmbeddedMedia, Prepared, Span

# Stands in for a token where the logits were NaN or infinite.
NO_TOKEN = -1


class UnsupportedModelError(Exception):
    """The model has a feature that no decoder implements. The message names it."""


class Decoder(Protocol):
    page_size: int  # tokens
    page_bytes: int

    def allocate(self, pages: int) -> None:
        """Makes the KV cache, with pages numbered from 0."""

    def embed_media(self, requests: Sequence[Prepared]) -> list[EmbeddedMedia]: ...

    def step(self, spans: Sequence[Span], pad_to: int = 0) -> list[int]:
        """Each span's greedy next token. Filler brings the step to `pad_to` tokens.

        A step that raised may be tried again with any part of its spans.
        """
