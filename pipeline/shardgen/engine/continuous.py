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
from shardgen.engine.opening import opening_rows
from shardgen.engine.pages import Allocator
from shardgen.engine.planner import Limits, Shape, bare_shape, padded_shape
from shardgen.engine.prefixes import Prefix
from shardgen.engine.scheduler import Row, Scheduler
from shardgen.errors import is_out_of_memory
from shardgen.models.decoder import Decoder, Digest
from shardgen.records import Completion, EmbeddedMedia, Emit, Failure, Mark, Prepared, Span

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
        self.decoder, self.drafter = decoder, drafter
        self._pages, self._limits, self._sampler = pages, limits, sampler
        self._emit, self._recover = emit, recover
        self._vision, self._prefill, self._decode = (
            Halver(stage, limits.batch_size, emit, recover) for stage in ("vision", "prefill", "decode")
        )
        self.clear()

    def clear(self) -> None:
        allocator = Allocator(self.decoder.spec, self._pages, self._limits.batch_size)
        self.scheduler = Scheduler(allocator, self._limits)
        self._logs: dict[int, GroupLog] = {}  # by row key
        self._finished: list[Completion] = []
        self._is_new = True
        self._opening_rows: int | None = None  # the batch size until a row has ended
        self.decoder.forget_media()

    @property
    def has_waiting(self) -> bool:
        return bool(self.scheduler.waiting)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def marks(self, request: Prepared, digest: Digest) -> list[Mark]:
        return self.decoder.marks(request, digest)

    def add(self, window: Sequence[Prepared]) -> None:
        self.scheduler.add(window, self.rules)
        if self._is_new and window and (tokens := self._limits.opening_tokens):
            # The queue's end has the lowest limits and the shortest prompts.
            self._is_new, waiting = False, self.scheduler.waiting
            self._opening_rows = opening_rows(list(reversed(waiting)), tokens, self.decoder.media_work)
            waiting.rotate(self._opening_rows or 0)

    def step(self) -> list[Completion]:
        scheduler = self.scheduler
        while row := scheduler.take_oversized():
            cause = f"the KV cache cannot hold the row's {row.length} tokens even alone; use more memory"
            self._finish(row, Failure("oom", cause))
        most_running = min(filter(None, (self._limits.batch_size, self._decode.ceiling.rows, self._opening_rows)))
        group = scheduler.next_group(self._prefill.ceiling.rows, most_running)
        if due := scheduler.keep_prefixes(group):
            self._prefill_prefixes(due)
        elif admitted := scheduler.admit(group):
            self._start(admitted)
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

    def _prefill_prefixes(self, due: list[tuple[Prefix, Row, Span]]) -> None:
        """Each with one of its rows' tokens and media. If that fails, its rows go without, and meet the fault alone."""

        def prefill(some: Sequence[tuple[Prefix, Row, Span]]) -> list[list[int]]:
            self.observer.starting([row.key for _, row, _ in some])
            return self.decoder.step(
                [span._replace(media=row.media) for _, row, span in some], lambda logits: [0] * len(some)
            )

        failures = self._embed_media([row for _, row, _ in due])
        sound = [entry for entry in due if entry[1] not in failures]
        outcomes = zip(sound, self._prefill.run(sound, prefill) if sound else (), strict=True)
        done = {prefix: span for (prefix, _, span), outcome in outcomes if not isinstance(outcome, Failure)}
        self.counts["reused_prompt_tokens"] -= sum(len(span.tokens) for span in done.values())
        for prefix, _, _ in due:
            if prefix not in done:
                self.scheduler.drop(prefix)

    def _start(self, group: list[Row]) -> None:
        started = time.perf_counter()
        for row, failure in self._embed_media(group).items():
            group.remove(row)
            self.scheduler.release(row)
            self._finish(row, failure)
        if not group:
            return
        # Rows that are decoding ride along, and so read the weights for nothing.
        is_calm = not (self._limits.pads_shapes or self._prefill.ceiling.rows or self._decode.ceiling.rows)
        riders = self.scheduler.with_room() if is_calm else []

        def prefill(rows: Sequence[Row], shape: Shape | None = None, beside: Sequence[Row] = ()) -> list[list[int]]:
            reused = sum(row.cached for row in rows if not row.answer.tokens)
            runs = self._advance([*rows, *beside], shape.rows * shape.width if shape else 0)
            self.counts["reused_prompt_tokens"] += reused
            # A row that was put out for lack of pages still belongs to its first group.
            if new := {row.key: 0 for row in rows if row.key not in self._logs}:
                limit = max(row.output_limit for row in rows)
                log = GroupLog(shape or bare_shape(rows), limit, started, new, len(new))
                self._logs |= dict.fromkeys(new, log)
            return runs

        # Packed prompts need no padding. Where shapes are asked for, filler fixes the step's token count.
        shape = padded_shape(group, self._limits) if self._limits.pads_shapes else None
        enlarged = partial(prefill, shape=shape, beside=riders) if shape or riders else None
        outcomes = self._prefill.run(group, prefill, enlarged, shape.rows if shape else 0)
        self._record([*group, *riders][: len(outcomes)], outcomes)

    def _embed_media(self, rows: Sequence[Row]) -> dict[Row, Failure]:
        def embed(some: Sequence[Row]) -> list[EmbeddedMedia]:
            self.observer.starting([row.key for row in some])
            return self.decoder.embed_media([row.unembedded for row in some if row.unembedded])

        failures, rows = {}, [row for row in rows if row.unembedded]
        for row, outcome in zip(rows, self._vision.run(rows, embed) if rows else (), strict=True):
            if isinstance(outcome, Failure):
                failures[row] = outcome
            elif row.unembedded:
                self.counts["reused_images"] += int(row.unembedded.visuals * outcome.reused)
                row.media, row.unembedded = outcome, None
        return failures

    def _advance(self, rows: Sequence[Row], pad_to: int = 0) -> list[list[int]]:
        """One run of tokens a row, in their order."""
        ordered = sorted(rows, key=lambda row: row.is_decoding)
        if not ordered[0].is_decoding:
            _drop_drafts(rows)
        self.observer.starting([row.key for row in rows])
        choose = partial(self._sampler, [row.answer for row in ordered], [row.draft for row in ordered])
        try:
            runs = self.decoder.step([self.scheduler.span(row) for row in ordered], choose, pad_to)
        except Exception:
            had_drafts = _drop_drafts(rows)  # so that no row is blamed for its draft
            for row in rows if self.decoder.spec.slot_bytes else ():
                if row.is_decoding:  # some layers' state has moved on, and cannot be moved back
                    row.start_over()
            if had_drafts and len(rows) == 1:
                return self._advance(rows, pad_to)
            raise
        return list(map(dict(zip(ordered, runs, strict=True)).__getitem__, rows))

    def _record(self, rows: Sequence[Row], outcomes: Sequence[list[int] | Failure]) -> None:
        for row, run in zip(rows, outcomes, strict=True):
            answer, before = row.answer, len(row.answer.tokens)
            ended = isinstance(run, Failure) or any(map(answer.add, run))  # nothing after a row's end is taken
            new = answer.tokens[before:]
            row.tokens += new
            self.counts["generated_tokens"] += len(new)
            if row.draft:
                self.counts.update(drafted_tokens=len(row.draft), accepted_tokens=sum(map(eq, row.draft, new)))
            row.cached, row.past, row.draft = row.length - 1, None, []
            self.observer.grew(answer)
            if ended:
                self.scheduler.release(row)
                self._finish(row, run if isinstance(run, Failure) else None)

    def _finish(self, row: Row, failure: Failure | None) -> None:
        output = row.answer.tokens
        if not failure:
            self._opening_rows = None
        self._finished.append(row.answer.completion(failure))
        if self.drafter and self.rules.drafts and output:
            self.drafter.retire(row)
        if log := self._logs.pop(row.key, None):
            log.generated[row.key] = len(output)
            log.unfinished -= 1
            if not log.unfinished:
                elapsed = time.perf_counter() - log.started
                report_group(self._emit, log.shape, log.output_limit, list(log.generated.values()), elapsed)


def _drop_drafts(rows: Sequence[Row]) -> bool:
    """Returns whether there were any."""
    drafted = [row for row in rows if row.draft]
    for row in drafted:
        row.draft = []
    return bool(drafted)
