"""An `Answerer` that prepares requests as a run would, and gives them to no model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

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
        self.firsts: dict[int, tuple[GenerationRequest, PreparedRequest]] = {}  # by key. The lowest is the job's first
        self._prefetcher = prefetcher = Prefetcher(preparation, self._prepare, WINDOW)
        self.submit, self.flush, self.close = prefetcher.submit, prefetcher.flush, prefetcher.close

    def poll(self) -> Iterator[tuple[int, list[Answer]]]:
        if not (window := self._prefetcher.take(IDLE_WAIT_S)) and self._prefetcher.error:
            raise self._prefetcher.error
        for key, outcomes in window:
            self._on_prepared([outcome for outcome in outcomes if isinstance(outcome, PreparedRequest)])
            yield key, [Answer.failed(outcome) if isinstance(outcome, Failure) else UNANSWERED for outcome in outcomes]

    def _prepare(self, submission: Submission, row: RowMedia) -> Prepared:
        outcomes, key = self._preparation.prepare(submission.requests, row), cast(int, submission.key)
        if isinstance(outcomes[0], PreparedRequest) and key < min(list(self.firsts), default=math.inf):
            self.firsts[key] = submission.requests[0], replace(outcomes[0], media={})
        return outcomes
