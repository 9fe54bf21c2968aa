"""The continuous engine: groups are prefilled packed, join the rows that are decoding, and leave one by one."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import eq
from typing import Any

from shardgen.engine.answers import Answer, Rules
from shardgen.engine.base import Observer, report_group
from shardgen.engine.drafting import Drafter
from shardgen.engine.halving import Halver
from shardgen.engine.pages import Allocator
from shardgen.engine.planner import Limits, Shape, bare_shape, padded_shape
from shardgen.engine.scheduler import Row, Scheduler
from shardgen.errors import is_out_of_memory
from shardgen.models.decoder import Decoder
from shardgen.records import Completion, EmbeddedMedia, Emit, Failure, Prepared

Sampler = Callable[[Sequence[Answer], Sequence[Sequence[int]], Any], list[int]]  # as `sampling.choose`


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
        rules: Rules,
        limits: Limits,
        emit: Emit,
        recover: Callable[[], None],
        sampler: Sampler,
        drafter: Drafter | None = None,
    ) -> None:
        self.counts, self.observer, self.rules = Counter[str](), Observer(), rules
        self.decoder, self.drafter, self._pages, self._sampler, self._recover = (
            decoder,
            drafter,
            pages,
            sampler,
            recover,
        )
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
        self.scheduler.add(window, self.rules)

    def step(self) -> list[Completion]:
        scheduler = self.scheduler
        if row := scheduler.take_oversized():
            cause = f"the KV cache cannot hold the row's {row.length} tokens even alone; use more memory"
            self._finish(row, Failure("oom", cause))
        elif group := scheduler.admit(self._prefill.ceiling.rows, self._decode.ceiling.rows):
            self._start(group)
        elif rows := scheduler.grow():
            self._decode_step(rows)
        finished, self._finished = self._finished, []
        return finished

    def _decode_step(self, rows: list[Row]) -> None:
        # While memory is short, drafts would only take more.
        drafter = self.drafter if self.rules.drafts and self._decode.ceiling.rows is None else None
        if drafter:
            self._draft(drafter, rows)
        drafted, started = sum(len(row.draft) for row in rows), time.perf_counter()
        outcomes = self._decode.run(rows, self._advance)
        if drafter:
            if sum(len(row.draft) for row in rows) == drafted and self._decode.ceiling.rows is None:
                drafter.cost.note(len(rows), drafted, time.perf_counter() - started)
            for row, outcome in zip(rows, outcomes, strict=True):
                drafter.learn(row, () if isinstance(outcome, Failure) else outcome)
        self._record(rows, outcomes)

    def _draft(self, drafter: Drafter, rows: list[Row]) -> None:
        try:
            for row, draft in zip(rows, drafter.propose(rows, self.scheduler.span), strict=True):
                self.scheduler.offer(row, draft)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._recover()

    def _start(self, group: list[Row]) -> None:
        started = time.perf_counter()
        if not (group := self._with_media_embedded(group)):
            return

        def prefill(rows: Sequence[Row], shape: Shape | None = None) -> list[list[int]]:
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

    def _advance(self, rows: Sequence[Row], pad_to: int = 0) -> list[list[int]]:
        if not all(row.cached for row in rows):  # a step is all prompts or none
            _start_over(rows)
        self.observer.starting([row.key for row in rows])
        choose = partial(self._sampler, [row.answer for row in rows], [row.draft for row in rows])
        try:
            return self.decoder.step([self.scheduler.span(row) for row in rows], choose, pad_to)
        except Exception:
            if self.decoder.spec.slot_bytes:  # some layers' state has moved on, and cannot be moved back
                _start_over(rows)
            if any(row.draft for row in rows):  # so that no row is blamed for its draft
                for row in rows:
                    row.draft = []
                if len(rows) == 1:
                    return self._advance(rows, pad_to)
            raise

    def _record(self, rows: Sequence[Row], outcomes: Sequence[list[int] | Failure]) -> None:
        for row, run in zip(rows, outcomes, strict=True):
            answer, before = row.answer, len(row.answer.tokens)
            ended = isinstance(run, Failure) or any(map(answer.add, run))  # nothing after a row's end is taken
            new = answer.tokens[before:]
            row.tokens += new
            self.counts["generated"] += len(new)
            if row.draft:
                self.counts.update(drafted=len(row.draft), accepted=sum(map(eq, row.draft, new)))
            row.cached, row.draft = row.length - 1, []
            self.observer.grew(answer)
            if ended:
                self.scheduler.release(row)
                self._finish(row, run if isinstance(run, Failure) else None)

    def _finish(self, row: Row, failure: Failure | None) -> None:
        output = row.answer.tokens
        self._finished.append(row.answer.completion(failure))
        if self.drafter and self.rules.drafts and output:
            self.drafter.retire(row)
        if log := self._logs.pop(row.key, None):
            log.generated[row.key] = len(output)
            log.unfinished -= 1
            if not log.unfinished:
                elapsed = time.perf_counter() - log.started
                report_group(self._emit, log.shape, log.output_limit, list(log.generated.values()), elapsed)


def _start_over(rows: Sequence[Row]) -> None:
    """The rows keep their pages and tokens, and their next step reads those tokens as a prompt."""
    for row in rows:
        row.cached, row.draft = 0, []
