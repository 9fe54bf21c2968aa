"""The data types that packages pass to each other."""

from __future__ import annotations

import ast
import json
import os
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, cast, get_args

from shardgen.causes import Cause
from shardgen.errors import InvalidRowError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor

Status = Literal["ok", "truncated", "empty", "invalid", "oom", "error"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILED: tuple[Status, ...] = ("invalid", "oom", "error")
# A row with several answers or samples has the status of the worst.
WORST_FIRST: tuple[Status, ...] = (*FAILED, "truncated", "empty", "ok")
METADATA_FOLDER = "_shardgen"  # in an output folder, for all that is not a result
# Counters of work that was not done again.
SAVINGS = ("drafted_tokens", "accepted_tokens", "reused_prompt_tokens", "reused_images", "reused_answers")

MAX_ASKS, ANSWER_SHIFT = 64, 34
# The fields of a Request that replace a setting of the same name. The last two replace `json_schema`.
REQUEST_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"),
    *("n", "logprobs", "top_logprobs", "response_format", "structured_outputs"),
)
ANSWER_ROLES = (
    "assistant",
    "gpt",
    "chatgpt",
    "model",
    "bot",
    "bing",
    "bard",
    "function_call",
)  # what data sets call the model's turns

Media: TypeAlias = "bytes | str | os.PathLike[str] | Mapping[str, Any] | Image"
MEDIA_FIELDS = ("image", "images", "video", "videos")  # of a Request


def is_missing(value: Any) -> bool:
    """pandas marks a missing cell with NaN, whatever its column holds."""
    return value is None or (not isinstance(value, str) and isinstance(value, Real) and value != value)


def media_values(cell: Any) -> list[Any]:
    """The pictures or clips in a cell, which holds one, a list, or either as JSON text."""
    if is_missing(cell):
        return []
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        try:
            cell = from_literal(cell)
        except ValueError:  # a file's name may start so too
            return [cell]
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def from_json(text: str | bytes) -> Any:
    """NaN, as pandas' missing cells are written, becomes None. Raises only ValueError."""
    try:
        return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def from_literal(text: str) -> Any:
    """JSON, or a list of strings as pandas writes it to a CSV file. Raises only ValueError."""
    if not re.fullmatch(r"\[+\s*'[^(){}]*'\s*\]+", text):
        return from_json(text)
    try:
        return ast.literal_eval(re.sub(r"'\s+'", "', '", text))  # NumPy writes no commas
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("it is not a list") from None


def token_text(data: bytes) -> str:
    """A token that is only part of a character is written as OpenAI's API writes it."""
    try:
        return data.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_bytes(text: str) -> bytes:
    return (
        bytes.fromhex(text[6:].replace("\\x", "")) if re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", text) else text.encode()
    )


class RawPrompt(str):
    """A prompt that goes to the model as with `--raw`."""


@dataclass(frozen=True)
class InputFolder:
    """Where the relative paths of a job's row start, and the folders that its paths may reach without --media-root."""

    path: str
    roots: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.path


class FileRead(NamedTuple):
    """A file that an answer was made from. Output folders store these."""

    kind: str  # image, video or sidecar
    path: str  # from the row's folder, if it lies there
    stamp: str  # as `Entry` has it; empty for a sidecar that was not there
    digest: str
    blocks: Sequence[int] = ()  # that were read, if it was not read whole


class FilledTemplate(str):
    """A prompt from a template. Its `pieces` are the template's own text and the row's values, by turns."""

    pieces: Sequence[str]


@dataclass(frozen=True)
class Request:
    """One thing to answer. Media is bytes, a path, a `{bytes, path}` mapping or, for pictures, a PIL image."""

    prompt: str | None = None
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] | str | None = None
    system: str | None = None
    image: Media | None = None
    images: Sequence[Media] | None = None
    video: Media | None = None
    videos: Sequence[Media | Sequence[Media]] | None = None
    video_start: float | str | None = None  # seconds, or [HH:]MM:SS
    video_end: float | str | None = None
    max_new_tokens: int | None = None
    id: Any = None
    folder: str | os.PathLike[str] = "."  # where relative media paths start
    tensors: Mapping[str, Any] | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    n: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None  # as OpenAI's API takes it
    structured_outputs: Mapping[str, Any] | None = None  # as vLLM takes it: one of json, json_object, choice and regex
    continue_final_message: bool = False  # go on with the assistant's turn that ends `messages`

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], *, max_new_tokens: int | None = None, id: Any = None) -> Request:
        """A request from a processor's output for one conversation, used as it is."""
        return cls(tensors=tensors, max_new_tokens=max_new_tokens, id=id)


def options_of(request: Request) -> dict[str, Any]:
    return {name: value for name in REQUEST_OPTIONS if not is_missing(value := getattr(request, name))}


@dataclass(frozen=True, kw_only=True)
class AskedRequest(Request):
    """A row of a job with `--ask`: its media, and a prompt for each answer that it needs."""

    prompts: Mapping[str, str | Failure]  # by the answer's name. A failure says why its template cannot be filled

    def single(self, prompt: str, name: str = "") -> Request:
        values = {field.name: getattr(self, field.name) for field in fields(Request)}
        values.update(prompt=prompt, id=None if self.id is None else f"{self.id} {name}")
        return Request(**values)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The answer to one request. The fields mean what the result columns of the same names do."""

    id: Any = None
    generated_text: str | None = None
    reasoning: str | None = None
    status: Status
    finish_reason: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    token_ids: list[int] | None = None

    # Fields only in a `DetailedResult`, so that `asdict` of a plain result keeps its released keys.
    logprob = tokens = token_logprobs = top_logprobs = choice_probs = choice_mass = samples = cast(Any, None)


@dataclass(frozen=True, kw_only=True)
class DetailedResult(Result):
    """A result with choices, samples or log probabilities."""

    logprob: float | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None
    choice_probs: list[float] | None = None
    choice_mass: float | None = None
    samples: list[dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class RowResult(DetailedResult):
    """A result inside the package. `cause` is None if it is `ok`, or was saved by a release that had no codes."""

    cause: Cause | None = None
    top_logprobs: Any = None  # may be an Arrow scalar, which takes a tenth of the memory
    answers: Mapping[str, RowResult] = field(default_factory=dict)  # by name, with `--ask`
    spent: tuple[int, int] | None = None  # the prompt and completion tokens of all answers that this run gave
    reads: Sequence[FileRead] = ()

    @property
    def tokens_spent(self) -> tuple[int, int]:
        sampled = sum(sample["completion_tokens"] for sample in self.samples or ())
        return self.spent or (self.prompt_tokens, sampled or self.completion_tokens)


# What each of a result's `samples` has, and the field of a result that it is.
SAMPLE_FIELDS = {"text": "generated_text"} | {
    name: name for name in ("status", "finish_reason", "completion_tokens", "logprob")
}


def logprob_lists(top: int | None) -> list[str]:
    """The fields of a result that have an entry for each token. `top` is None without log probabilities."""
    return [] if top is None else ["tokens", "token_logprobs", *["top_logprobs"] * bool(top)]


class Item(NamedTuple):
    """A request on its way into the `LLM`."""

    key: int  # comes back with its result
    request: Request | InvalidRowError | None  # None only to count `held_bytes`
    held_bytes: int = 0  # what the caller keeps until the item has its result


FLUSH = Item(-1, None)  # closes the current window; reading goes on when the engine has taken it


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
    # By how many of those come before: the next tokens whose log probabilities are wanted. Empty for a sample.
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
    params: Any = None  # its own `SamplingParams`, in place of the engine's
    branch: Branch = Branch()  # noqa: RUF009  # an engine gets a request's branches together, in order
    normalisations: Mapping[str, Normalisation] = field(default_factory=dict)  # for the media that is still bytes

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

    @property
    def nbytes(self) -> int:
        # A Python int in a list takes about 40 bytes, and 4 more in `token_array`.
        return 44 * self.length + sum(tensor.nbytes for tensor in self.media.values())


class PreparedAsks(NamedTuple):
    """The outcomes of an `AskedRequest`, by their keys from `answer_key`. They share their media's tensors."""

    outcomes: dict[int, PreparedRequest | RowResult]

    @property
    def nbytes(self) -> int:
        requests = [outcome for outcome in self.outcomes.values() if isinstance(outcome, PreparedRequest)]
        tensors = {id(tensor): tensor.nbytes for request in requests for tensor in request.media.values()}
        return sum(44 * request.length for request in requests) + sum(tensors.values())


Prepared: TypeAlias = PreparedRequest | PreparedAsks | RowResult


def answer_key(key: int, index: int) -> int:
    """The engine's key for one of a row's answers. The index takes bits that no row number reaches."""
    return key | index << ANSWER_SHIFT


def row_and_answer(key: int) -> tuple[int, int]:
    index = (key >> ANSWER_SHIFT) % MAX_ASKS
    return key ^ index << ANSWER_SHIFT, index


class Failure(NamedTuple):
    """Why an engine gave a request up, or a part of it could not be made."""

    cause: Cause
    message: str

    @property
    def status(self) -> Status:
        return "oom" if self.cause == "out_of_memory" else "error"


NOT_FINITE = Failure(
    "non_finite_logits", "the model's logits were NaN or infinite; try a wider dtype, and check the weights"
)
# A token's log probability, then the ids of the K likeliest tokens at its place, and then their log probabilities.
Logprobs: TypeAlias = Sequence[float]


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
    # These are set when a request's branches are joined.
    other_samples: Sequence[Completion] = ()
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


class Emit(Protocol):
    def __call__(self, event: str, level: str = "info", **fields: Any) -> None: ...
