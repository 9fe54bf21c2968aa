"""The program of every job: each ask is made when what it needs is there, checked, and made again if it fails."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from shardgen.causes import Cause
from shardgen.errors import InvalidRowError
from shardgen.inputs.content import Content
from shardgen.inputs.expressions import Expression
from shardgen.inputs.operations import is_found
from shardgen.inputs.rows import Row
from shardgen.inputs.steps import MEDIA, PART, Reference, Step, StepGraph
from shardgen.programs.conversation import build_conversation
from shardgen.programs.driver import Asking
from shardgen.programs.precedence import Precedence
from shardgen.programs.row_values import RowMediaSizes, UnmeasuredError, expression_values, filled_template
from shardgen.types.answer import DONE, FAILED, WORST_FIRST, Answer, Answers, Failure, Sample, after_retry
from shardgen.types.conversation import AnswerText, Conversation, Turn
from shardgen.types.media import FileRead, MediaSize
from shardgen.types.params import RequestParams
from shardgen.types.request import Condition, GenerationRequest

REDRAWN = ("rejected", "truncated", "empty")


class StepProgram:
    def __init__(self, graph: StepGraph, precedence: Precedence, takes_media: bool, is_dry: bool = False) -> None:
        """With `is_dry` no model answers, so each step is taken once, whatever its conditions on other answers."""
        self.graph, self.precedence, self.takes_media, self.is_dry = graph, precedence, takes_media, is_dry

    def __call__(self, row: Row) -> Asking:
        return _RowSteps(self, row).run()

    def refusal(self, row: Row) -> Failure | None:
        """Why nothing is asked about a row, as far as that is known before it is split."""
        return _RowSteps(self, row).refusal(knows_part=False)


class _RowSteps:
    """One row's way through the steps."""

    def __init__(self, program: StepProgram, row: Row) -> None:
        self._program, self._graph, self._row = program, program.graph, row
        self._id = str(row.key if row.id is None else row.id)
        self._answers: dict[str, Answer] = {}  # those that stand
        self._previous: dict[str, Answer] = {}  # the latest of each ask that is to be made again
        self._redrawn: set[str] = set()  # the asks that would give the same again without new draws
        self._failures: Counter[str] = Counter()
        self._media = RowMediaSizes(len(row.media))
        self._reads: Sequence[FileRead] = ()  # for measuring

    def refusal(self, knows_part: bool = True) -> Failure | None:
        row, graph, failure = self._row, self._graph, None
        is_known = knows_part or not (graph.of_part and graph.where and PART in graph.where.names)
        with suppress(UnmeasuredError):  # a row whose cells could not be read is not filtered
            failure = self._unless(graph.where, "where") if is_known and len(row.values) == len(graph.named) else None
        if isinstance(row.content, Failure) and not (failure and failure.status == "skipped"):
            return row.content
        return failure

    def run(self) -> Asking:
        row, graph = self._row, self._graph
        if failure := self.refusal():
            yield []
            return dict.fromkeys(graph.steps, Answer.failed(failure))
        if row.earlier:
            self._keep_earlier()
        requests = self._ready()
        while True:
            answers = yield list(requests.values())
            for answer in answers:
                if answer.samples[0].cause in ("where", "blank"):
                    return dict.fromkeys(graph.steps, answer._replace(reads=self._reads))
            for name, answer in zip(requests, answers, strict=True):
                self._take(graph.steps[name], answer)
            for name in requests:
                self._again_if_due(graph.steps[name])
            if not (requests := self._ready()):
                return {name: self._answers[name] for name in graph.steps}

    def _keep_earlier(self) -> None:
        """In a retry. What failed gets as many attempts again, and what was made from it is made anew."""
        self._answers = dict(self._row.earlier)
        for step in self._graph.in_order:
            if not (earlier := self._answers.get(step.name)):
                continue
            with suppress(InvalidRowError):
                if _is_settled(earlier, self._params(step)):
                    continue
            status = earlier.verdict.status
            if status in FAILED:  # it goes on with the attempts that it had left
                self._failures[step.name] = earlier.attempts % step.attempts
            start = step.redo if step.redo and status == "rejected" else step.name
            # A first attempt that was only cut off goes on as it began, if it now has more room.
            is_cut = earlier.verdict.cause == "token_limit" and earlier.attempts == 1
            has_room = is_cut and earlier.samples[0].completion_tokens < self._params(step).max_new_tokens
            self._start_again(self._graph.steps[start], bool(self._row.earlier[start].attempts) and not has_room)

    def _ready(self) -> dict[str, GenerationRequest]:
        """The requests that can be made now. A step that needs none gets its answer here."""
        requests = {}
        for step in self._graph.in_order:
            if step.name not in self._answers and self._answers.keys() >= step.after:
                try:
                    made = self._request(step)
                except InvalidRowError as error:
                    made = Failure.of(error)
                if isinstance(made, Failure):
                    self._take(step, Answer.failed(made))
                else:
                    requests[step.name] = made
        return requests

    def _request(self, step: Step) -> GenerationRequest | Failure:
        for name in sorted(step.needs):
            if (status := self._answers[name].verdict.status) != "ok":
                return Failure("needs_answer", "" if status == "skipped" else f"it needs {name}, which is {status}")
        try:
            if failure := self._reason_to_skip(step):
                return failure
            must_measure = self._media.sizes is None and step.require and MEDIA in step.require.names
        except UnmeasuredError:
            must_measure = True
        condition = Condition(self._row.media, partial(self._decide, step)) if must_measure else None
        id = f"{self._id} {step.name}" if step.name else self._id  # so that two asks with one prompt are two samples
        if (previous := self._previous.get(step.name)) and previous.attempts:
            id += f" attempt {previous.attempts + 1}"
        params, tensors = self._params(step), cast(Content, self._row.content).tensors
        conversation = Conversation([]) if tensors is not None else self._conversation(step)
        may_be_followed = bool(step.later or step.attempts > 1)
        return GenerationRequest(id, conversation, params, tensors, condition, may_be_followed, step.name)

    def _params(self, step: Step) -> RequestParams:
        return self._program.precedence.of(step.name, self._row.options, step.name in self._redrawn)

    def _conversation(self, step: Step) -> Conversation:
        program, params = self._program, self._params(step)
        prompt = filled_template(
            step, self._row, self._prompt_index(step) or 0, None if program.is_dry else self._answers
        )
        if not step.follows:
            content = cast(Content, self._row.content)
            content = content if step.has_media else content._replace(turns=(), loose=())
            return build_conversation(content, params, prompt, program.takes_media and step.has_media)
        text = f"{{generated_{step.follows}}}" if program.is_dry else self._answers[step.follows].samples[0].text
        earlier = self._conversation(self._graph.steps[step.follows]).turns
        return Conversation([*earlier, Turn("assistant", [AnswerText(text)]), Turn("user", [prompt or ""])])

    def _prompt_index(self, step: Step) -> int | None:
        if len(step.templates) < 2:
            return 0 if step.templates else None
        seed = f"{self._program.precedence.defaults[step.name].seed} {self._id} prompt".encode(errors="replace")
        return int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest()) % len(step.templates)

    def _reason_to_skip(self, step: Step) -> Failure | None:
        """Raises UnmeasuredError."""
        where = self._graph.where
        failure = self._unless(where, "where") if where and MEDIA in where.names else None
        if failure or not step.when or (self._program.is_dry and step.references.keys() & step.when.names):
            return failure
        return self._unless(step.when, "when", step.references)

    def _decide(self, step: Step, sizes: Sequence[MediaSize], reads: Sequence[FileRead]) -> Failure | None:
        self._media.sizes, self._reads = sizes, reads
        return self._reason_to_skip(step)

    def _unless(
        self, expression: Expression | None, cause: Cause, references: Mapping[str, Reference] = {}
    ) -> Failure | None:
        try:
            if expression and not expression.is_true(
                expression_values(expression, self._row, references, self._answers, self._media)
            ):
                return Failure(cause, "")
        except InvalidRowError as error:
            return Failure.of(error)
        return None

    def _take(self, step: Step, answer: Answer) -> None:
        previous = self._previous.pop(step.name, None)
        attempts, earlier = (previous.attempts, list(previous.earlier_attempts)) if previous else (0, [])
        if previous and previous.samples[0].text is not None:
            earlier.append(min(previous.samples, key=lambda sample: WORST_FIRST.index(sample.status)))
        attempts += answer.samples[0].status not in (*FAILED, "skipped")
        answer = answer._replace(
            reads=answer.reads or self._reads,
            attempts=attempts,
            earlier_attempts=earlier,
            prompt_index=self._prompt_index(step),
        )
        if (step.require or step.reject) and not self._program.is_dry:
            answer = answer._replace(samples=[self._checked(step, answer, sample) for sample in answer.samples])
        # Of several samples, only those that were not ok are replaced.
        if previous and len(previous.samples) == len(answer.samples) > 1 and previous.verdict.status != "ok":
            pairs = zip(previous.samples, answer.samples, strict=True)
            kept = [old if old.status == "ok" and step.name in self._redrawn else new for old, new in pairs]
            answer = answer._replace(samples=kept)
        self._answers[step.name] = answer

    def _checked(self, step: Step, answer: Answer, sample: Sample) -> Sample:
        if sample.status != "ok":
            return sample
        for pattern in step.reject:
            try:
                if is_found(pattern, sample.text or ""):
                    return sample._replace(
                        status="rejected", cause="reject", error=f"it matches {pattern.pattern:.200}"
                    )
            except TimeoutError:
                error = f"reject {pattern.pattern:.200} takes too long on this answer"
                return sample._replace(status="invalid", cause="expression", error=error)
        self._answers[step.name] = answer._replace(samples=[sample])
        if not (step.require and (failure := self._unless(step.require, "require", step.checked))):
            return sample
        if failure.cause == "require":
            return sample._replace(status="rejected", cause="require", error=f"it fails {step.require.text:.200}")
        return sample._replace(status="invalid", cause=failure.cause, error=failure.message)

    def _again_if_due(self, step: Step) -> None:
        if step.attempts == 1 or not (answer := self._answers.get(step.name)):
            return
        if (status := answer.verdict.status) not in REDRAWN:
            return
        start = self._graph.steps[step.redo] if step.redo and status == "rejected" else step
        self._failures[step.name] += 1
        if self._failures[step.name] < step.attempts and not self._params(start).choice:
            self._start_again(start, redraws=True)

    def _start_again(self, step: Step, redraws: bool) -> None:
        """The later steps get another input, so they go back to their first attempt's settings."""
        self._redrawn = (self._redrawn | {step.name} if redraws else self._redrawn) - step.later
        for name in self._answers.keys() & {step.name, *step.later}:
            self._previous[name] = self._answers.pop(name)


def _is_settled(earlier: Answer, params: RequestParams) -> bool:
    """A retry cannot improve a sample that is ok or was skipped, or one that was cut off at a higher limit."""
    return all(
        sample.status in DONE or (sample.status == "truncated" and sample.completion_tokens > params.max_new_tokens)
        for sample in earlier.samples
    )


def after_retrying(graph: StepGraph, old: Answers, new: Answers) -> Answers:
    """A retry never loses text. Answers that were made from each other stay or go together."""
    chained = [name for name, step in graph.steps.items() if step.after or step.later]
    is_worse = any(new[name].verdict.status in FAILED and old[name].samples[0].text is not None for name in chained)
    chain = old if is_worse else new
    return {name: chain[name] if name in chained else after_retry(old[name], new[name]) for name in new}
