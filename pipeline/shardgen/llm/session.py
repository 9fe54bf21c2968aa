"""One stream of requests through a loaded model. It is the `Answerer` that the driver submits to and polls."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from shardgen.llm.duplicates import Duplicates, digest_of
from shardgen.llm.prefetch import Prefetcher, has_media
from shardgen.media.opening import RowMedia
from shardgen.types.answer import Answer, Failure, Sample
from shardgen.types.media import FileRead
from shardgen.types.prepared import Completion, PreparedRequest, SamplingParams
from shardgen.types.request import Submission

if TYPE_CHECKING:
    from shardgen.llm.llm import LLM

IDLE_WAIT_S = 0.05
# Duplicates of running requests take no room in the engine, but their input columns wait in memory.
DUPLICATE_WINDOWS = 16
# A branch may hold a copy of its prompt, so those in the engine's queue are also bounded in tokens.
MAX_QUEUED_TOKENS = 2**24


@dataclass(slots=True)
class _Submitted:
    key: int
    answers: list[Any]  # None where it is still awaited
    awaited: int


@dataclass(slots=True)
class _Pending:
    """A request that has no answer yet."""

    submitted: _Submitted
    index: int
    params: SamplingParams
    reads: Sequence[FileRead]
    completions: list[Completion] = field(default_factory=list)  # of the branches that have ended


class Session:
    def __init__(self, llm: "LLM") -> None:
        self._llm, self._engine, self._in_flight = llm, llm.built.engine, llm.hooks.in_flight
        self._duplicates, self._max_duplicates = Duplicates(self._engine.counts), 1
        self._pending: dict[int, _Pending] = {}  # by the key of the `PreparedRequest`
        self._waiting: deque[PreparedRequest] = deque()
        self._finished: list[tuple[int, list[Answer]]] = []
        self._engine.on_launch = self._note_running
        self.prefetcher = Prefetcher(llm.preparation, self._prepare, llm.window)
        self.submit, self.flush = self.prefetcher.submit, self.prefetcher.flush

    def poll(self) -> list[tuple[int, list[Answer]]]:
        """Takes the next window if the engine has room, and runs one step."""
        engine = self._engine
        self._llm.clock.stop()
        if not (engine.has_waiting or self._waiting) and self._duplicates.waiting < self._max_duplicates:
            self._take_window()
        if self._waiting and not engine.has_waiting:
            engine.add(self._next_branches())
        if engine.busy:
            self._llm.clock.start()
            for completion in engine.step():
                self._complete(completion)
            self._in_flight.set_running([])
        elif self.prefetcher.error and not self._finished:
            raise self.prefetcher.error
        finished, self._finished = self._finished, []
        return finished

    def partial_samples(self) -> list[Sample]:
        """The text so far of each sequence that is running."""
        outputs = self._engine.running_outputs()
        return [self._llm.output_processor.partial(output.completion(), output.params) for output in outputs]

    def close(self) -> None:
        self._llm.clock.stop()
        self._engine.close()
        self.prefetcher.close()

    def _prepare(self, submission: Submission, row: RowMedia) -> list[PreparedRequest | Failure]:
        """This runs on the prefetcher's threads, and so does all that it can for the engine."""
        processes = self._llm.processes if has_media(submission) else None
        with self._in_flight.preparing(cast(int, submission.key)):
            outcomes = self._llm.preparation.prepare(
                submission.requests, row, processes.outcomes if processes else None
            )
        for index, prepared in enumerate(outcomes):
            if isinstance(prepared, PreparedRequest):
                if prepared.media:
                    with suppress(LookupError, RuntimeError, ValueError):  # for wrong tensors, the engine says how
                        prepared = replace(prepared, placeholders=self._engine.placeholders(prepared, digest_of))
                outcomes[index], _ = prepared, prepared.token_array
        return outcomes

    def _take_window(self) -> None:
        if not (window := self.prefetcher.take(0 if self._engine.busy else IDLE_WAIT_S)):
            return
        self._max_duplicates = DUPLICATE_WINDOWS * len(window)
        for key, outcomes in window:
            answers = [Answer.failed(one) if isinstance(one, Failure) else None for one in outcomes]
            submitted = _Submitted(key, answers, answers.count(None))
            if not submitted.awaited:
                self._finished.append((key, submitted.answers))
            for index, request in enumerate(outcomes):
                if isinstance(request, PreparedRequest):
                    self._pending[request.key] = _Pending(submitted, index, request.params, request.reads)
                    if self._duplicates.is_new(request):
                        self._waiting.append(request)
        for key, answer in self._duplicates.take_answered():
            self._deliver(key, answer)

    def _next_branches(self) -> list[PreparedRequest]:
        """A sequence for each sample or choice. A window may have a thousand times as many, so they go in parts."""
        taken, count, tokens = list[PreparedRequest](), 0, 0
        while self._waiting and count < self._llm.window.rows and tokens < MAX_QUEUED_TOKENS:
            request = self._waiting.popleft()
            if request.params.choices or request.params.n > 1:
                taken += map(request.as_branch, branches := request.params.branches)
                count, tokens = count + len(branches), tokens + len(branches) * request.length
            else:
                taken.append(request)
        return taken

    def _complete(self, completion: Completion) -> None:
        pending = self._pending[completion.key]
        pending.completions.append(completion)
        if len(pending.completions) == len(pending.params.branches):
            # A row's schema can make the check of its answer hang, which the watchdog must see.
            self._in_flight.set_running([pending.submitted.key])
            answer = self._llm.output_processor(pending.completions, pending.params)
            for key in self._duplicates.answered_by(completion.key, answer):
                self._deliver(key, answer)

    def _deliver(self, key: int, answer: Answer) -> None:
        pending = self._pending.pop(key)
        submitted = pending.submitted
        submitted.answers[pending.index] = answer._replace(reads=pending.reads) if pending.reads else answer
        submitted.awaited -= 1
        if not submitted.awaited:
            self._finished.append((submitted.key, submitted.answers))

    def _note_running(self, keys: Sequence[int]) -> None:
        """A request's end is seen one step late, so the engine may name one that is answered."""
        self._in_flight.set_running([pending.submitted.key for pending in map(self._pending.get, keys) if pending])
