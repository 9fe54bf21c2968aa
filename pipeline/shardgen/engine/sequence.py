"""A request on its way through the continuous engine."""

from array import array
from collections import abc
from dataclasses import dataclass
from typing import Any

from shardgen.engine.output import SequenceOutput
from shardgen.engine.prefixes import Prefix, fork_prefix, identity
from shardgen.types.prepared import EmbeddedMedia, PreparedRequest


@dataclass(eq=False)
class Sequence:
    """A request while it is in the continuous engine: its prompt, its output so far, and its prefill position."""

    key: int
    kind: str
    prompt: "array[int]"  # with the tokens of a choice that it scores
    output_limit: int
    output: SequenceOutput
    unembedded: PreparedRequest | None  # held only until its pixels have been through the vision encoder
    prefixes: list[Prefix]  # that it shares with other requests, longest first
    fork: Prefix | None = None  # the first of those, if it shares that with its request's other branches
    media: EmbeddedMedia | None = None
    prefilled: int = 0  # how many of its tokens are in the cache, until it decodes
    shared_length: int = 0  # of those, how many lie in the pages of a cached prefix
    reused_tokens: int = 0  # of those, how many another sequence computed
    max_chunk: int | None = None  # set when a longer chunk has run out of memory alone
    row: tuple[int, Any] | None = None  # if its cache is to be kept: `PreparedRequest.row`, and its prompt's `identity`

    @classmethod
    def of(cls, request: PreparedRequest, prefix: Prefix | None = None) -> "Sequence":
        output, unembedded = SequenceOutput(request), request if request.media else None
        prompt, limit = request.token_array, request.max_new_tokens
        if request.branch.scored:
            prompt, limit = prompt + array("i", request.branch.tokens), 1
        sequence = cls(request.key, request.kind, prompt, limit, output, unembedded, prefix.chain() if prefix else [])
        if request.row is not None and not request.branch.number and (request.placeholders or not request.media):
            sequence.row = request.row, identity(request)
        return sequence

    def with_branches(self, requests: abc.Sequence[PreparedRequest]) -> list["Sequence"]:
        """Returns a sequence for each of a request's branches, of which this is the first."""
        if len(requests) == 1:
            return [self]
        parent = self.prefixes[0] if self.prefixes else None
        fork = fork_prefix(requests[0], parent)
        branches = [Sequence.of(request, fork or parent) for request in requests]
        for branch in branches:
            branch.fork = fork
        return branches

    @property
    def length(self) -> int:
        """Its prompt and its output so far. A token that is still on the device does not count."""
        return len(self.prompt) + len(self.output.tokens)

    @property
    def max_new_tokens(self) -> int:
        """How many are still allowed."""
        return self.output_limit - len(self.output.tokens)

    @property
    def prefix_length(self) -> int:
        return self.prefixes[0].length if self.prefixes else 0

    @property
    def own_length(self) -> int:
        """The tokens that it adds to the cache, with its share of what its request's branches have in common."""
        if not (fork := self.fork):
            return self.length - self.prefix_length
        return self.length - fork.length + (fork.length - (fork.parent.length if fork.parent else 0)) // fork.rows

    @property
    def choice_start(self) -> int:
        """Where the tokens of the choice that it scores begin."""
        return len(self.prompt) - len(self.output.branch.tokens)

    def can_start_from(self, prefix: Prefix) -> bool:
        """It has to compute the prompt's last token itself, if it scores what follows that."""
        return prefix.length < self.choice_start or 0 not in self.output.branch.scored

    @property
    def media_prefix(self) -> Prefix | None:
        """The shortest of its shared prefixes that holds all of its media."""
        if not (self.prefixes and self.unembedded and self.unembedded.placeholders):
            return None
        end = max(placeholder.stop for placeholder in self.unembedded.placeholders)
        return next((prefix for prefix in reversed(self.prefixes) if prefix.length >= end), None)

    def tokens(self, start: int, stop: int | None = None) -> "array[int]":
        """A slice of the prompt and the output together."""
        prompt_length, stop = len(self.prompt), self.length if stop is None else stop
        generated = self.output.tokens[max(0, start - prompt_length) : max(0, stop - prompt_length)]
        return self.prompt[start:stop] + array("i", generated)
