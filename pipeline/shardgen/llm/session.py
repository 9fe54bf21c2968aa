"""One stream of requests through a loaded model. It is the `Answerer` that the driver submits to and polls."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shardgen.llm.duplicates import Duplicates, digest_of
from shardgen.llm.prefetch import Prefetcher, Prepared, has_media
from shardgen.llm.preparation import Tokenize
from shardgen.media.opening import NOTHING_READY, RowMedia
from shardgen.prepare.preparer import MediaNeededError
from shardgen.types.answer import Answer, Failure, Sample
from shardgen.types.media import FileRead
from shardgen.types.prepared import Completion, PreparedRequest, SamplingParams
from shardgen.types.request import GenerationRequest, Submission

if TYPE_CHECKING:
    from shardgen.llm.llm import LLM

IDLE_WAIT_S = 0.05
# Duplicates of running requests take no room in the engine, but their input columns wait in memory.
DUPLICATE_WINDOWS = 16
# A branch may hold a copy of its prompt, so those in the engine's queue are also bounded in tokens.
MAX_QUEUED_TOKENS = 2**24
# Rows keep their pixels for their later steps, up to the bytes of so many windows.
KEPT_WINDOWS = 3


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
        self._follow_ups: list[PreparedRequest] = []
        # By key, the rows that may make more requests: each with a prepared one that has its media, if there was room.
        self._followed: dict[int, tuple[GenerationRequest, PreparedRequest] | None] = {}
        self._media_bytes, self._lock = 0, threading.Lock()
        self._has_answers: set[int] = set()
        self._finished: list[tuple[int, list[Answer]]] = []
        self._engine.on_launch = self._note_running
        self.prefetcher = Prefetcher(llm.preparation.access, self._prepare, llm.window, self._in_flight)
        self.submit, self.split, self.flush = self.prefetcher.submit, self.prefetcher.split, self.prefetcher.flush

    def poll(self) -> list[tuple[int, list[Answer]]]:
        """Takes the next window if the engine has room, and runs one step."""
        engine = self._engine
        self._llm.clock.stop()
        if not (engine.has_waiting or self._waiting) and self._duplicates.waiting < self._max_duplicates:
            self._take_window()
        if self._waiting and not engine.has_waiting:
            engine.add(self._next_branches())
        if self._follow_ups:
            engine.add([one for request in self._follow_ups for one in _branches(request)], goes_first=True)
            self._follow_ups.clear()
        if engine.busy:
            self._llm.clock.start()
            for completion in engine.step():
                self._complete(completion)
            self._in_flight.set_running([])
        elif self.prefetcher.error and not self._finished:
            raise self.prefetcher.error
        finished, self._finished = self._finished, []
        return finished

    def follow_up(self, submission: Submission) -> bool:
        key, preparer = cast(int, submission.key), self._llm.preparation.preparer
        self._has_answers.add(key)
        if any(request.condition for request in submission.requests):
            return False
        tokenize = partial(preparer.outcomes, processed=preparer.at_hand(self._followed.get(key)))
        try:
            self._accept(key, self._prepare(submission, NOTHING_READY, tokenize))
        except MediaNeededError:
            return False
        return True

    def release(self, key: int) -> None:
        self._has_answers.discard(key)
        if key in self._followed:
            with self._lock:
                self._media_bytes -= _media_bytes(self._followed.pop(key))
            self._engine.forget(key)

    def partial_samples(self) -> list[Sample]:
        """The text so far of each sequence that is running."""
        outputs = self._engine.running_outputs()
        return [self._llm.output_processor.partial(output.completion(), output.params) for output in outputs]

    def close(self) -> None:
        self._llm.clock.stop()
        self._engine.close()
        self.prefetcher.close()

    def _prepare(self, submission: Submission, row: RowMedia, tokenize: Tokenize | None = None) -> Prepared:
        """This mostly runs on the prefetcher's threads, and so does all that it can for the engine."""
        key, requests = cast(int, submission.key), submission.requests
        if not tokenize and self._llm.processes and has_media(submission):
            tokenize = self._llm.processes.outcomes
        with self._in_flight.preparing(key):
            outcomes = self._llm.preparation.prepare(requests, row, tokenize)
        is_followed = key in self._followed or any(request.may_be_followed for request in requests)
        for index, prepared in enumerate(outcomes):
            if isinstance(prepared, PreparedRequest):
                if prepared.media and not prepared.placeholders:
                    with suppress(LookupError, RuntimeError, ValueError):  # for wrong tensors, the engine says how
                        prepared = replace(prepared, placeholders=self._engine.placeholders(prepared, digest_of))
                if is_followed:
                    self._keep_media(key, requests[index], prepared := replace(prepared, row=key))
                outcomes[index], _ = prepared, prepared.token_array
        return outcomes

    def _keep_media(self, key: int, request: GenerationRequest, prepared: PreparedRequest) -> None:
        """A row for which there is no room opens its media again for its next step."""
        with self._lock:
            nbytes = _media_bytes(pair := (request, prepared))
            has_room = self._media_bytes + nbytes <= KEPT_WINDOWS * self._llm.window.nbytes
            if not self._followed.setdefault(key, None) and nbytes and has_room:
                self._followed[key], self._media_bytes = pair, self._media_bytes + nbytes

    def _take_window(self) -> None:
        if window := self.prefetcher.take(
            0 if self._engine.busy or self._follow_ups or self._finished else IDLE_WAIT_S
        ):
            self._max_duplicates = DUPLICATE_WINDOWS * len(window)
            for key, outcomes in window:
                self._accept(key, outcomes)

    def _accept(self, key: int, outcomes: Prepared) -> None:
        answers = [Answer.failed(one) if isinstance(one, Failure) else None for one in outcomes]
        submitted = _Submitted(key, answers, answers.count(None))
        if not submitted.awaited:
            self._finished.append((key, submitted.answers))
        for index, request in enumerate(outcomes):
            if isinstance(request, PreparedRequest):
                self._pending[request.key] = _Pending(submitted, index, request.params, request.reads)
                if self._duplicates.is_new(request):
                    (self._follow_ups if key in self._has_answers else self._waiting).append(request)
        for duplicate, answer in self._duplicates.take_answered():
            self._deliver(duplicate, answer)

    def _next_branches(self) -> list[PreparedRequest]:
        """A sequence for each sample or choice. A window may have a thousand times as many, so they go in parts."""
        taken, count, tokens = list[PreparedRequest](), 0, 0
        while self._waiting and count < self._llm.window.rows and tokens < MAX_QUEUED_TOKENS:
            taken += (branches := _branches(self._waiting.popleft()))
            if len(branches) > 1:
                count, tokens = count + len(branches), tokens + len(branches) * branches[0].length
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


def _branches(request: PreparedRequest) -> list[PreparedRequest]:
    params = request.params
    return list(map(request.as_branch, params.branches)) if params.choices or params.n > 1 else [request]


def _media_bytes(kept: tuple[GenerationRequest, PreparedRequest] | None) -> int:
    return sum(tensor.nbytes for tensor in kept[1].media.values()) if kept else 0
