"""An `Answerer` that prepares requests as a run would, and gives them to no model."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.llm import window_rows
from shardgen.llm.prefetch import Prefetcher, Prepared, WindowSize
from shardgen.llm.preparation import Preparation
from shardgen.llm.session import IDLE_WAIT_S
from shardgen.media.opening import RowMedia
from shardgen.types.answer import Answer, Failure, Sample
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import GenerationRequest, Submission

WINDOW = WindowSize(window_rows(1), 64 << 20, 1 << 30)
UNANSWERED = Answer([Sample("ok")])


class DryRun:
    def __init__(self, preparation: Preparation, on_prepared: Callable[[list[PreparedRequest]], None]) -> None:
        """`on_prepared` gets the requests of each submission that could be made."""
        self._preparation, self._on_prepared = preparation, on_prepared
        # By ask: its request for the row with the lowest key.
        self.firsts: dict[str, tuple[int, GenerationRequest, PreparedRequest]] = {}
        self._lock = threading.Lock()
        self._prefetcher = prefetcher = Prefetcher(preparation.access, self._prepare, WINDOW, InFlightRows())
        self.split = prefetcher.split
        self.submit, self.flush, self.close = prefetcher.submit, prefetcher.flush, prefetcher.close

    def follow_up(self, submission: Submission) -> bool:
        return False

    def release(self, key: int) -> None:
        """It keeps nothing for a row."""

    def poll(self) -> Iterator[tuple[int, list[Answer]]]:
        if not (window := self._prefetcher.take(IDLE_WAIT_S)) and self._prefetcher.error:
            raise self._prefetcher.error
        for key, outcomes in window:
            self._on_prepared([outcome for outcome in outcomes if isinstance(outcome, PreparedRequest)])
            yield key, [Answer.failed(outcome) if isinstance(outcome, Failure) else UNANSWERED for outcome in outcomes]

    def _prepare(self, submission: Submission, row: RowMedia) -> Prepared:
        outcomes, key = self._preparation.prepare(submission.requests, row), cast(int, submission.key)
        with self._lock:
            for request, outcome in zip(submission.requests, outcomes, strict=True):
                if isinstance(outcome, PreparedRequest) and key < self.firsts.get(request.ask, [math.inf])[0]:
                    self.firsts[request.ask] = key, request, replace(outcome, media={})
        return outcomes
