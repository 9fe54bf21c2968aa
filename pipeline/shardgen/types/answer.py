"""What a model gave for one request, and the one place where several answers are joined."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from shardgen.causes import Cause
from shardgen.errors import InvalidRowError, one_line
from shardgen.types.media import FileRead

Status = Literal["ok", "truncated", "empty", "invalid", "oom", "error", "rejected", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILED: tuple[Status, ...] = ("invalid", "oom", "error")
DONE: tuple[Status, ...] = ("ok", "skipped")  # a retry leaves these alone
# A row with several answers or samples has the status of the worst.
WORST_FIRST: tuple[Status, ...] = (*FAILED, "rejected", "truncated", "empty", "ok", "skipped")
# The status of a failure with this cause. Any other is `invalid`.
FAULTS: dict[Cause, Status] = {
    "out_of_memory": "oom",
    "model_error": "error",
    "non_finite_logits": "error",
    "json_schema": "error",
    "crash": "error",
    "where": "skipped",
    "when": "skipped",
    "needs_answer": "skipped",
    "blank": "skipped",
    "no_pages": "skipped",
}


class Failure(NamedTuple):
    """Why a request could not be made, or was given up."""

    cause: Cause
    message: str

    @classmethod
    def of(cls, error: InvalidRowError) -> "Failure":
        return cls(error.cause, one_line(str(error)))

    @property
    def status(self) -> Status:
        return FAULTS.get(self.cause, "invalid")


class Verdict(NamedTuple):
    status: Status
    cause: Cause | None = None  # None if it is ok, or was saved by a release that had no codes
    error: str | None = None


class Sample(NamedTuple):
    """One generated text. The fields mean what the result columns of the same names do."""

    status: Status
    cause: Cause | None = None
    error: str | None = None
    text: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    completion_tokens: int = 0
    token_ids: list[int] | None = None
    logprob: float | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: Any = None  # may be an Arrow scalar, which takes a tenth of the memory


class Answer(NamedTuple):
    """As vLLM's RequestOutput. It has `n` samples, or one for a choice and for a request that failed as a whole."""

    samples: Sequence[Sample]
    prompt_tokens: int = 0
    choice_probs: list[float] | None = None
    choice_mass: float | None = None
    reads: Sequence[FileRead] = ()
    attempts: int = 0  # how often the model has answered. A failure is no attempt
    earlier_attempts: Sequence[Sample] = ()  # of each, the sample that was not ok
    prompt_index: int | None = None  # in the prompt pool

    @classmethod
    def failed(cls, failure: Failure) -> "Answer":
        return cls([Sample(failure.status, failure.cause, failure.message or None)])

    @property
    def verdict(self) -> Verdict:
        if len(self.samples) == 1:
            return Verdict(*self.samples[0][:3])
        labels = [f"sample {number}" for number in range(len(self.samples))]
        return _worst(labels, [Verdict(*sample[:3]) for sample in self.samples])

    @property
    def completion_tokens(self) -> int:
        return sum(sample.completion_tokens for sample in self.samples)


Answers = Mapping[str, Answer]  # a row's, by the name of its ask. A job without asks has one, named ""


def verdict_of(answers: Answers) -> Verdict:
    """A row's. If it failed as a whole, its error names no ask."""
    first, *others = answers.values()
    is_one = all(other is first for other in others) if others else "" in answers
    return first.verdict if is_one else _worst(list(answers), [answer.verdict for answer in answers.values()])


def after_retry(old: Answer, new: Answer) -> Answer:
    """Keeps the better of each pair of samples, so that a retry never loses text."""
    old = old._replace(attempts=max(old.attempts, new.attempts))
    if len(old.samples) != len(new.samples):  # one of the two failed as a whole
        return old if any(_stays(sample, new.samples[0]) for sample in old.samples) else new
    stays = list(map(_stays, old.samples, new.samples))
    samples = [before if keep else now for keep, before, now in zip(stays, old.samples, new.samples, strict=True)]
    return old if all(stays) else new._replace(samples=samples, reads=new.reads or old.reads)


def _worst(labels: Sequence[str], verdicts: Sequence[Verdict]) -> Verdict:
    index = min(range(len(verdicts)), key=lambda index: WORST_FIRST.index(verdicts[index].status))
    status, cause, error = verdict = verdicts[index]
    return (
        Verdict(status, cause, f"{labels[index]}: {error or status}")
        if labels[index] and status not in DONE
        else verdict
    )


def _stays(old: Sample, new: Sample) -> bool:
    if old.status == new.status == "truncated":
        if old.completion_tokens:
            return old.completion_tokens > new.completion_tokens
        # An earlier release stored no count.
        return len(old.tokens or ()) > len(new.tokens or ()) or _characters(old) >= _characters(new)
    return old.status == "ok" or (old.status in ("truncated", "rejected") and new.status in FAILED)


def _characters(sample: Sample) -> int:
    return len(sample.text or "") + len(sample.reasoning or "")


@dataclass(frozen=True, kw_only=True)
class Result:
    """An answer as a Python caller gets it. The fields mean what the result columns of the same names do."""

    id: Any = None
    generated_text: str | None = None
    reasoning: str | None = None
    status: Status
    finish_reason: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    token_ids: list[int] | None = None
    cause: Cause | None = None
    logprob: float | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None
    choice_probs: list[float] | None = None
    choice_mass: float | None = None
    samples: list[dict[str, Any]] | None = None
    parsed: Any = None
    attempts: int = 0
    earlier_attempts: list[dict[str, Any]] | None = None
    parts: list[dict[str, Any]] | None = None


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
