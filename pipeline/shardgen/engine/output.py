"""One sequence's output as it grows, and the settings that steer and end it. Both engines use these."""

import hashlib
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardgen.engine.choices import Choices
from shardgen.engine.loops import is_looping
from shardgen.kernels.step import NO_TOKEN
from shardgen.records import NOT_FINITE, Completion, Failure, Logprobs, PreparedRequest

# A template that opens the thinking does so within this many tokens of the prompt's end.
PROMPT_TAIL = 8


class ThinkingMarkers(NamedTuple):
    """The tokens around a model's thinking."""

    opening: int
    closing: int
    label: str = ""  # text after the opening, which is not yet thought

    def thinks_after(self, token: int, thinking: bool) -> bool:
        return token == self.opening or (thinking and token != self.closing)


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen, and what ends an output."""

    end_tokens: frozenset[int]
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int = 0
    decode: Callable[[Sequence[int]], str] = str  # special tokens included
    stop: Sequence[str] = ()
    stop_loops: bool = False
    markers: ThinkingMarkers | None = None
    may_think: bool = False  # whether a grammar lets the model open its thinking first
    grammar: Any = None  # an llguidance matcher at its start
    drafts: bool = True
    n: int = 1
    choices: Choices | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to give beside each; None for no log probabilities
    strips: bool = True  # whether white space is taken from the text's ends
    label: str = ""  # differs between parameters that are in use together

    @cached_property
    def sampler_key(self) -> Hashable:
        """Equal for parameters whose tokens can be chosen together."""
        return bool(self.temperature), self.repetition_penalty != 1, bool(self.grammar)

    @cached_property
    def filters(self) -> tuple[float, int, float, float]:
        return self.temperature, self.top_k, self.top_p, self.min_p


class SequenceOutput:
    """The tokens generated for one request. An engine adds them one at a time, until the output has ended."""

    def __init__(self, request: PreparedRequest, params: SamplingParams) -> None:
        params = request.params or params
        self.params, self.tokens, self.has_ended = params, list[int](), False
        self.key, self._prompt_length, self._limit = request.key, request.length, request.max_new_tokens
        self.branch = branch = request.branch
        self.logprobs: list[Logprobs] = []  # may run ahead of the tokens, by drafts that come after the end
        self.scores: dict[tuple[int, int], Logprobs] = {}
        self._failure: Failure | None = None
        self._ending: str | None = None
        self._thinking = False
        for token in request.tokens[-PROMPT_TAIL:] if params.markers else ():
            self._thinking = self._thinks_after(token, self._thinking)
        self._began_thinking, self._text_start = self._thinking, 0
        self._matcher = params.grammar and params.grammar.deep_copy()
        # A token has a byte or more.
        self._stop_tokens = max((len(text.encode()) + 1 for text in params.stop), default=0)
        seed = f"{params.seed} {request.identity}".encode(errors="replace")
        seed += b"\xff%d" % branch.number if branch.number else b""  # no UTF-8 text has that byte
        self.seed = int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest())
        self._seen = set(request.tokens) if params.repetition_penalty != 1 else None
        self.distinct = array("i", self._seen or ())  # of the prompt and the output, where they are penalised
        self._follows_text = bool(params.grammar or params.stop or params.stop_loops or self._seen)

    def add(self, token: int) -> bool:
        """Returns whether the output has ended. This runs for every token of the job, so the usual case is short."""
        if token == NO_TOKEN:
            self._failure = NOT_FINITE
        else:
            self.tokens.append(token)
            if token in self.params.end_tokens:
                self._ending = "eos"
            elif not (self._follows_text and self._text_ends_with(token)):
                if len(self.tokens) < self._limit:
                    return False
                self._ending = "length"
        self.has_ended = True
        return True

    def _text_ends_with(self, token: int) -> bool:
        """Updates the penalty's tokens and the grammar, and looks for stop strings and loops."""
        params, was_thinking = self.params, self._thinking
        if self._seen is not None and token not in self._seen:
            self._seen.add(token)
            self.distinct.append(token)
        self._thinking = self._thinks_after(token, was_thinking)
        is_text = not (was_thinking or self._thinking)
        # The blank lines between the thinking and the text are no part of either.
        if not is_text or (len(self.tokens) - 1 == self._text_start > 0 and params.decode([token]).isspace()):
            self._text_start = len(self.tokens)
        if is_text and self._matcher and not self._matcher.consume_token(token):
            self._failure = Failure(
                "json_schema", f"the answer's grammar could not be followed: {self._matcher.get_error():.200}"
            )
        elif params.stop and self._has_stop():
            self._ending = "stop"
        elif params.stop_loops and is_looping(self.tokens, params.decode):
            self._ending = "loop"
        return bool(self._ending or self._failure)

    def completion(self, failure: Failure | None = None) -> Completion:
        ending = failure or self._failure, self._ending, self._began_thinking
        scores = self.branch.number, self.logprobs[: len(self.tokens)], self.scores
        return Completion(self.key, self._prompt_length, self.tokens, *ending, *scores)

    def masks(self, draft: Sequence[int]) -> Iterator[bytearray | None]:
        """The grammar's allowed tokens as bits, now and after each token of the draft. None allows all."""
        matcher, thinking = self._matcher.deep_copy() if draft else self._matcher, self._thinking
        for place in range(len(draft) + 1):
            mask = None if thinking or not matcher or self.has_ended else bytearray(matcher.compute_bitmask())
            if mask and (markers := self.params.markers):
                may_open = self.params.may_think and not self.tokens and not place
                byte, bit = divmod(markers.opening, 8)
                mask[byte] = mask[byte] & ~(1 << bit) | may_open << bit
            yield mask
            if place < len(draft):
                was_thinking, thinking = thinking, self._thinks_after(draft[place], thinking)
                if matcher and not (was_thinking or thinking) and not matcher.try_consume_tokens([draft[place]]):
                    matcher = None  # that token will not be drawn, so nothing after it counts

    def _thinks_after(self, token: int, thinking: bool) -> bool:
        return self.params.markers is not None and self.params.markers.thinks_after(token, thinking)

    def _has_stop(self) -> bool:
        tail = self.params.decode(self.tokens[max(self._text_start, len(self.tokens) - self._stop_tokens) :])
        return any(text in tail for text in self.params.stop)
