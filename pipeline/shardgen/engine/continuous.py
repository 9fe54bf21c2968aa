"""The continuous engine: groups are prefilled packed, join the rows that are decoding, and leave one by one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from shardgen.engine.base import NOT_FINITE, Observer, report_group
from shardgen.engine.halving import Halver
from shardgen.engine.pages import Allocator
from shardgen.engine.planner import Limits, Shape, bare_shape, padded_shape
from shardgen.engine.scheduler import Row, Scheduler
from shardgen.models.decoder import NO_TOKEN, Decoder
from shardgen.records import Completion, EmbeddedMedia, Emit, Failure, Prepared


@dataclass
class GroupLog:
    """Rows that were first prefilled together, kept until the last of them leaves."""

    shape: Shape
    output_limit: int
    started: float
    generated: dict[int, int]  # by row key
    unfinished: int


class ContinuousEngine:
    def __init__(
        self,
        decoder: Decoder,
        pages: Sequence[int],
        end_tokens: frozenset[int],
        limits: Limits,
        emit: Emit,
        recover: Callable[[], None],
    ) -> None:
        self.generated_tokens, self.observer = 0, Observer()
        self.decoder, self._pages, self._end_tokens = decoder, pages, end_tokens
        self._limits, self._emit = limits, emit
        self._vision, self._prefill, self._decode = (
            Halver(stage, limits.batch_size, emit, recover) for stage in ("vision", "prefill", "decode")
        )
        self.clear()

    def clear(self) -> None:
        allocator = Allocator(self.decoder.spec, self._pages, self._limits.batch_size)
        self.scheduler = Scheduler(allocator, self._limits)
        self._logs: dict[int, GroupLog] = {}  # by row key
        self._finished: list[Completion] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self.scheduler.waiting)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def add(self, window: Sequence[Prepared]) -> None:
        self.scheduler.add(window)

    def step(self) -> list[Completion]:
        scheduler = self.scheduler
        if row := scheduler.take_oversized():
            cause = f"the KV cache cannot hold the row's {row.length} tokens even alone; use more memory"
            self._finish(row, Failure("oom", cause))
        elif group := scheduler.admit(self._prefill.ceiling.rows, self._decode.ceiling.rows):
            self._start(group)
        elif rows := scheduler.grow():
            self._record(rows, self._decode.run(rows, self._advance))
        finished, self._finished = self._finished, []
        return finished

    def _start(self, group: list[Row]) -> None:
        started = time.perf_counter()
        if not (group := self._with_media_embedded(group)):
            return

        def prefill(rows: Sequence[Row], shape: Shape | None = None) -> list[int]:
            tokens = self._advance(rows, shape.rows * shape.width if shape else 0)
            # A row that was put out for lack of pages still belongs to its first group.
            if new := {row.key: 0 for row in rows if row.key not in self._logs}:
                limit = max(row.output_limit for row in rows)
                log = GroupLog(shape or bare_shape(rows), limit, started, new, len(new))
                self._logs |= dict.fromkeys(new, log)
            return tokens

        # Packed prompts need no padding. Where shapes are asked for, filler fixes the step's token count.
        shape = padded_shape(group, self._limits)
        padded = partial(prefill, shape=shape) if self._limits.pads_shapes else None
        self._record(group, self._prefill.run(group, prefill, padded, shape.rows))

    def _with_media_embedded(self, group: list[Row]) -> list[Row]:
        def embed(rows: Sequence[Row]) -> list[EmbeddedMedia]:
            self.observer.starting([row.key for row in rows])
            return self.decoder.embed_media([row.unembedded for row in rows if row.unembedded])

        if rows := [row for row in group if row.unembedded]:
            for row, outcome in zip(rows, self._vision.run(rows, embed), strict=True):
                if isinstance(outcome, Failure):
                    group.remove(row)
                    self.scheduler.release(row)
                    self._finish(row, outcome)
                else:
                    row.media, row.unembedded = outcome, None
        return group

    def _advance(self, rows: Sequence[Row], pad_to: int = 0) -> list[int]:
        if not all(row.cached for row in rows):  # a step is all prompts or none
            _start_over(rows)
        self.observer.starting([row.key for row in rows])
        try:
            return self.decoder.step([self.scheduler.span(row) for row in rows], pad_to)
        except Exception:
            if self.decoder.spec.slot_bytes:  # some layers' state has moved on, and cannot be moved back
                _start_over(rows)
            raise

    def _record(self, rows: Sequence[Row], outcomes: Sequence[int | Failure]) -> None:
        for row, outcome in zip(rows, outcomes, strict=True):
            failure = None
            if isinstance(outcome, Failure):
                failure = outcome
            elif outcome == NO_TOKEN:
                failure = NOT_FINITE
            else:
                row.cached = row.length
                row.tokens.append(outcome)
                self.generated_tokens += 1
            if failure or outcome in self._end_tokens or not row.max_new_tokens:
                self.scheduler.release(row)
                self._finish(row, failure)

    def _finish(self, row: Row, failure: Failure | None) -> None:
        output = row.tokens[row.prompt_length :]
        self._finished.append(Completion(row.key, row.prompt_length, output, failure))
        if log := self._logs.pop(row.key, None):
            log.generated[row.key] = len(output)
            log.unfinished -= 1
            if not log.unfinished:
                elapsed = time.perf_counter() - log.started
                report_group(self._emit, log.shape, log.output_limit, list(log.generated.values()), elapsed)


def _start_over(rows: Sequence[Row]) -> None:
    """The rows keep their pages and tokens, and their next step reads those tokens as a prompt."""
    for row in rows:
        row.cached = 0
