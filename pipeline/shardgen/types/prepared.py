"""A request as tokens, and what an engine makes of it. Nothing here needs pydantic."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shardgen.types.answer import Failure
from shardgen.types.media import FileRead

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from shardgen.engine.choices import Choices

NOT_FINITE = Failure(
    "non_finite_logits", "the model's logits were NaN or infinite; try a wider dtype, and check the weights"
)
# A token's log probability, then the ids of the K likeliest tokens at its place, and then their log probabilities.
Logprobs: TypeAlias = Sequence[float]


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

    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = 0
    decode: Callable[[Sequence[int]], str] = str  # special tokens included
    stop: Sequence[str] = ()
    stop_loops: bool = False
    markers: ThinkingMarkers | None = None
    thinking: bool = False  # whether a grammar lets the model open its thinking first
    grammar: Any = None  # an llguidance matcher at its start
    fault: Callable[[str], str | None] | None = None  # says how a finished text breaks the grammar, if it does
    prefix: str = ""  # the start of the answer, which is in the prompt
    n: int = 1
    choices: Choices | None = None
    logprobs_top: int | None = None  # as `GenerationParams` has it
    strips: bool = True  # whether white space is taken from the text's ends
    digest: bytes = b""  # equal for parameters that give one prompt the same answer

    @cached_property
    def sampler_key(self) -> Hashable:
        """Equal for parameters whose tokens can be chosen together."""
        return bool(self.temperature), self.repetition_penalty != 1, self.penalises_output, bool(self.grammar)

    @cached_property
    def penalises_output(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @cached_property
    def branches(self) -> Sequence[Branch]:
        return self.choices.branches if self.choices else [Branch(number, self.n) for number in range(self.n)]

    @cached_property
    def filters(self) -> tuple[float, int, float, float]:
        return self.temperature, self.top_k, self.top_p, self.min_p


class MediaPlaceholder(NamedTuple):
    """The tokens that stand for one picture, tile or frame, and a digest of its pixels."""

    start: int
    stop: int
    digest: bytes


class Branch(NamedTuple):
    """One of the sequences that go on from a request's prompt: a sample, or a choice that is scored."""

    number: int = 0
    total: int = 1
    tokens: Sequence[int] = ()  # of the choice, which follow the prompt
    # Maps a position in the choice to the token ids to score there. Empty for a sample.
    scored: Mapping[int, Sequence[int]] = {}


class Normalisation(NamedTuple):
    """From a tensor's bytes to the model's input: (byte * factor - mean) / std, by channel."""

    run: int  # so many values in a row belong to one channel
    factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class PreparedRequest:
    """A request as tokens and pixels, ready for an engine."""

    key: int  # comes back on its Completion
    tokens: list[int]
    max_new_tokens: int
    media: Mapping[str, Tensor] = field(default_factory=dict)  # rows are joined along dimension 0
    per_token: Mapping[str, Tensor] = field(default_factory=dict)  # [1, len(tokens), ...]
    identity: str = ""  # seeds its random draws
    visuals: int = 0  # its number of pictures and clips
    placeholders: Sequence[MediaPlaceholder] = ()
    reads: Sequence[FileRead] = ()
    params: SamplingParams = SamplingParams()
    branch: Branch = Branch()  # noqa: RUF009  # an engine gets a request's branches together, in order
    normalisations: Mapping[str, Normalisation] = field(default_factory=dict)  # for the media that is still bytes
    row: int | None = None  # requests with the same one may go on from each other's cache, until the engine forgets it

    @property
    def length(self) -> int:
        return len(self.tokens)

    @cached_property
    def token_array(self) -> array[int]:
        """The tokens as 32-bit numbers, which can be hashed and sliced without a Python loop."""
        return array("i", self.tokens)

    def as_branch(self, branch: Branch) -> PreparedRequest:
        limit = len(branch.tokens) + 1 if branch.scored else self.max_new_tokens
        request = replace(self, branch=branch, max_new_tokens=limit)
        request.__dict__["token_array"] = self.token_array
        return request

    @property
    def kind(self) -> str:
        """Equal for requests whose tensors can be collated."""
        if not self.media and not self.per_token:
            return "[]"
        shapes = [(name, tuple(tensor.shape[1:])) for name, tensor in self.media.items()]
        shapes += [(name, tuple(tensor.shape[2:])) for name, tensor in self.per_token.items()]
        return repr([*sorted(shapes), *sorted(self.normalisations)])


@dataclass(frozen=True)
class Completion:
    """What an engine made of one request, before it is decoded to text."""

    key: int
    prompt_tokens: int
    tokens: list[int]
    failure: Failure | None = None
    ending: str | None = None  # as `finish_reason`
    began_thinking: bool = False  # whether the prompt left the thinking open
    branch: int = 0
    logprobs: Sequence[Logprobs] = ()  # for each token, if they were asked for
    scores: Mapping[tuple[int, int], Logprobs] = field(default_factory=dict)  # for each pair of `Branch.scored`
    # These are set when the branches of a request's choices are joined.
    choice_probs: list[float] | None = None
    choice_mass: float | None = None


class EmbeddedMedia(NamedTuple):
    """What a row's pictures add to its tokens."""

    indices: NDArray[Any]  # [n] prompt tokens, whose embeddings are replaced
    embeddings: Tensor  # [n, hidden]
    positions: NDArray[Any] | None = None  # [3, prompt tokens], where rotary positions are not 0, 1, 2, ...
    position_shift: int = 0  # of the tokens after the prompt
    two_way: bool = False  # whether a picture's tokens see each other both ways
    reused: float = 0  # the share of them that had been encoded before
    ready: Any = None  # a CUDA event, if the embeddings are being computed on another stream
