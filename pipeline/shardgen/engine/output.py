"""One sequence's output as it grows. Both engines use it."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from shardgen.engine.loops import is_looping
from shardgen.kernels.step import NO_TOKEN
from shardgen.types.answer import Failure
from shardgen.types.prepared import NOT_FINITE, Completion, Logprobs, PreparedRequest

# A template that opens the thinking does so within this many tokens of the prompt's end.
PROMPT_TAIL = 8


class TokenCounts:
    """How often each token is in an output, as two arrays that can be uploaded without a Python loop."""

    def __init__(self) -> None:
        self._tokens, self._counts, self._index = array("i"), array("i"), dict[int, int]()

    def add(self, token: int) -> None:
        if (index := self._index.setdefault(token, len(self._tokens))) == len(self._tokens):
            self._tokens.append(token)
            self._counts.append(0)
        self._counts[index] += 1

    def after(self, draft: Sequence[int]) -> tuple["array[int]", "array[int]"]:
        """The distinct tokens and their counts, as they would be with the draft."""
        if not draft:
            return self._tokens, self._counts
        tokens, counts = self._tokens[:], self._counts[:]
        for token, count in Counter(draft).items():
            if token in self._index:
                counts[self._index[token]] += count
            else:
                tokens.append(token)
                counts.append(count)
        return tokens, counts


class SequenceOutput:
    """The tokens generated for one request. An engine adds them one at a time, until the output has ended."""

    def __init__(self, request: PreparedRequest) -> None:
        params = request.params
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
        self._follows_text = bool(
            params.grammar or params.stop or params.stop_loops or self._seen or params.penalises_output
        )

    @cached_property
    def token_counts(self) -> TokenCounts:
        return TokenCounts()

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
        """Updates the penalties' tokens and the grammar, and looks for stop strings and loops."""
        params, was_thinking = self.params, self._thinking
        if self._seen is not None and token not in self._seen:
            self._seen.add(token)
            self.distinct.append(token)
        if params.penalises_output:
            self.token_counts.add(token)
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
                may_open = self.params.thinking and not self.tokens and not place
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
