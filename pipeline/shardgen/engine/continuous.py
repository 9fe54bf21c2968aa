"""The continuous engine: sequences join and leave a running batch, and the host works one step ahead of the device."""

import time
from collections import Counter, abc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shardgen.engine.drafting import Drafter
from shardgen.engine.groups import GroupLog
from shardgen.engine.logprobs import Scorer, StepLogprobs
from shardgen.engine.output import SequenceOutput
from shardgen.engine.pages import Allocator
from shardgen.engine.planner import Limits
from shardgen.engine.prefixes import Prefix, find_prefixes
from shardgen.engine.scheduler import ScheduledStep, Scheduler, in_queue_order
from shardgen.engine.sequence import Sequence
from shardgen.engine.sizing import CacheSizer
from shardgen.engine.splitting import BatchLimit, BatchSplitter, guarded, report_split
from shardgen.errors import BrokenDeviceError
from shardgen.models.decoder import Decoder, Digest, SampledTokens
from shardgen.types.answer import Failure
from shardgen.types.events import Emit
from shardgen.types.prepared import Completion, EmbeddedMedia, MediaPlaceholder, PreparedRequest

# As `sampling.choose`: the outputs, their drafts and the logits give the tokens, which stay on the device.
Sampler = Callable[[abc.Sequence[SequenceOutput], abc.Sequence[abc.Sequence[int]], Any], Any]

# A chunk that runs out of memory alone is halved, while it is longer than this.
MIN_CHUNK_TOKENS = 256
# Drafting waits for the previous step, so host and GPU no longer overlap. After two empty proposals in a row, it
# is skipped for (batch size // this) steps.
ROWS_PER_PAUSED_STEP = 32


class LaunchedStep(NamedTuple):
    scheduled: ScheduledStep
    keys: list[int]  # of its sequences
    tokens: SampledTokens
    logprobs: StepLogprobs | None  # they reach the host before the tokens
    drafting_started: float | None  # None unless the drafter was asked


class ContinuousEngine:
    """The fast `Engine`. `step` is its whole loop: admit, schedule, launch, and collect the step before."""

    def __init__(
        self,
        decoder: Decoder,
        sizer: CacheSizer,
        limits: Limits,
        emit: Emit,
        recover: Callable[[Failure], None],
        sampler: Sampler,
        scorer: Scorer,
        drafter: Drafter | None = None,
    ) -> None:
        self.counts, self.drafts = Counter[str](), True
        self.on_launch: Callable[[abc.Sequence[int]], None] = lambda keys: None
        self.decoder, self.drafter = decoder, drafter
        self._sizer, self._limits, self._sampler, self._scorer = sizer, limits, sampler, scorer
        self._emit, self._recover = emit, recover
        self._vision = BatchSplitter("vision", limits.batch_size, emit, recover)
        self._batch_limits = {stage: BatchLimit(limits.batch_size) for stage in ("prefill", "decode")}
        self._limits_before_fault: dict[str, int | None] = {}
        self.close()

    def close(self) -> None:
        self.scheduler = Scheduler(Allocator(self.decoder.spec, self._sizer.size), self._limits)
        self._groups = GroupLog(self._emit)
        self._launched: LaunchedStep | None = None
        self._finished: list[Completion] = []
        self._wants_logprobs = False
        # By a sequence, or by the prefix of a request's branches, for as long as any of them lives.
        self._embedded: WeakKeyDictionary[Sequence | Prefix, EmbeddedMedia | Failure] = WeakKeyDictionary()
        self._fruitless_drafts = self._drafting_pause = 0
        self._sizer.clear()
        self.decoder.forget_media()

    @property
    def has_waiting(self) -> bool:
        return bool(self.scheduler.waiting)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._launched)

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        return self.decoder.placeholders(request, digest)

    def add(self, window: abc.Sequence[PreparedRequest], goes_first: bool = False) -> None:
        starts = [index for index, request in enumerate(window) if not request.branch.number]
        firsts = {}
        for start, shared in zip(starts, find_prefixes([window[start] for start in starts]), strict=True):
            prefix = self.scheduler.prefix_cache.continued(window[start], shared) if goes_first else shared
            firsts[Sequence.of(window[start], prefix)] = window[start : start + window[start].branch.total]
        sequences = [one for first in in_queue_order(list(firsts)) for one in first.with_branches(firsts[first])]
        self._wants_logprobs |= any(
            one.output.params.logprobs_top is not None or one.output.branch.scored for one in firsts
        )
        if goes_first:
            self.scheduler.waiting.extendleft(reversed(sequences))
        else:
            self.scheduler.waiting.extend(sequences)
            self._sizer.add(sequences, self.scheduler.waiting)

    def forget(self, row: int) -> None:
        self.scheduler.prefix_cache.forget(row)

    def step(self) -> list[Completion]:
        """Launches a step, and returns the requests that ended in the previous one. On a CPU, also in this one."""
        self._report_in_flight([])
        if may_draft := self._may_draft():
            self._collect()
        self._admit()
        scheduled = self.scheduler.schedule(self._batch_limits["prefill"].rows, self._batch_limits["decode"].rows)
        if scheduled.prefills or scheduled.decodes:
            self._launch(scheduled, may_draft and not scheduled.prefills)
        else:
            self._collect()
        self._collect(wait=False)
        finished, self._finished = self._finished, []
        return finished

    def running_outputs(self) -> list[SequenceOutput]:
        return [sequence.output for sequence in self.scheduler.running]

    def _admit(self) -> None:
        scheduler = self.scheduler
        if self._sizer.wants_resize:
            if scheduler.running or self._launched:
                return
            started, spec = time.perf_counter(), self.decoder.spec
            scheduler.use(Allocator(spec, size := self._sizer.resize()))
            seconds = round(time.perf_counter() - started, 3)
            self._emit("cache_resized", batch_size=size.rows, cache_tokens=spec.tokens_in(size), elapsed_s=seconds)
        max_running = min(filter(None, (self._limits.batch_size, self._batch_limits["decode"].rows)))
        while True:
            while sequence := scheduler.take_oversized():
                message = f"the KV cache cannot hold the row's {sequence.length} tokens even alone; use more memory"
                self._finish(sequence, Failure("out_of_memory", message))
            group = scheduler.admit(max_running, self._batch_limits["prefill"].rows, self._sizer.expected_output)
            if not group:
                return
            self._groups.open(group)
            self._embed_media([sequence for sequence in group if sequence.unembedded])

    def _embed_media(self, sequences: list[Sequence]) -> None:
        def embed(part: abc.Sequence[Sequence]) -> list[EmbeddedMedia]:
            self._report_in_flight([sequence.key for sequence in part])
            return self.decoder.embed_media([sequence.unembedded for sequence in part if sequence.unembedded])

        new = {key: sequence for sequence in sequences if (key := sequence.fork or sequence) not in self._embedded}
        self._embedded.update(zip(new, self._vision.run(list(new.values()), embed) if new else (), strict=True))
        for sequence in sequences:
            if isinstance(outcome := self._embedded[sequence.fork or sequence], Failure):
                self._groups.remove(sequence)
                self._finish(sequence, outcome)
            elif sequence.unembedded:
                if not sequence.output.branch.number:
                    self.counts["reused_images"] += int(sequence.unembedded.visuals * outcome.reused)
                sequence.media, sequence.unembedded = outcome, None

    def _launch(self, scheduled: ScheduledStep, with_drafts: bool) -> None:
        sequences, stage = scheduled.sequences, "prefill" if scheduled.prefills else "decode"
        self._report_in_flight(keys := [sequence.key for sequence in sequences])
        if with_drafts:
            self._draft(scheduled)
        inputs, started = self.scheduler.inputs(scheduled), time.perf_counter()
        outcome: Any = guarded(stage, partial(self.decoder.forward, inputs))
        # The device now has this step to work on. Sampling it needs the tokens of the step before.
        self._collect()
        if not isinstance(outcome, Failure):
            outcome = guarded(stage, partial(self._sample, scheduled, outcome))
        if isinstance(outcome, Failure):
            self._retry(scheduled, stage, outcome)
            return
        self._batch_limits[stage].note_success()
        for sequence in scheduled.prefills.keys() - scheduled.unfinished:
            if not (sequence.output.tokens or sequence.output.branch.number):  # a request's prompt counts once
                self.counts["reused_prompt_tokens"] += sequence.reused_tokens
        self.scheduler.advance(scheduled, inputs.decodes)
        tokens, logprobs = outcome
        self._launched = LaunchedStep(scheduled, keys, tokens, logprobs, started if with_drafts else None)

    def _sample(self, scheduled: ScheduledStep, forward: Any) -> tuple[SampledTokens, StepLogprobs | None]:
        outputs, drafts, logprobs = [sequence.output for sequence in scheduled.sequences], scheduled.drafts, None
        tokens = self._sampler(
            outputs, drafts, forward.logits[: len(outputs)] if scheduled.prefills else forward.logits
        )
        if self._wants_logprobs:
            logprobs = StepLogprobs(self._scorer, outputs, drafts, scheduled.scored_lines(), forward.logits, tokens)
        return self.decoder.commit(forward, tokens), logprobs

    def _report_in_flight(self, keys: list[int]) -> None:
        """The previous step's rows are included, because CUDA errors surface late. So keys may repeat."""
        self.on_launch(self._launched.keys + keys if self._launched else keys)

    def _collect(self, wait: bool = True) -> None:
        """Records the launched step's tokens. Without `wait`, only if they have arrived."""
        if not (launched := self._launched):
            return
        try:
            if not (wait or launched.tokens.is_ready()):
                return
            tokens_by_sequence = launched.tokens.wait()
        except RuntimeError as error:
            raise BrokenDeviceError(error) from error
        scheduled, generated, self._launched = launched.scheduled, 0, None
        if launched.drafting_started is not None:
            self._learn(scheduled, tokens_by_sequence, time.perf_counter() - launched.drafting_started)
        if launched.logprobs:
            self._record_logprobs(scheduled, launched.logprobs, tokens_by_sequence)
        for sequence, new_tokens in zip(scheduled.sequences, tokens_by_sequence, strict=True):
            output = sequence.output
            # An end is seen one step late, and the token of that step is dropped.
            if output.has_ended or sequence in scheduled.unfinished:
                continue
            for token in new_tokens:
                generated += 1
                if output.add(token):
                    self._finish(sequence)
                    break
        self.counts["generated_tokens"] += generated

    def _record_logprobs(self, scheduled: ScheduledStep, logprobs: StepLogprobs, new_tokens: list[list[int]]) -> None:
        pairs = zip(scheduled.sequences, new_tokens, strict=True)
        logprobs.record([0 if sequence in scheduled.unfinished else len(tokens) for sequence, tokens in pairs])
        for sequence in scheduled.prefills:
            if sequence.output.branch.scored and sequence not in scheduled.unfinished:
                sequence.output.has_ended = True
                self._finish(sequence)

    def _finish(self, sequence: Sequence, failure: Failure | None = None) -> None:
        self.scheduler.finish(sequence)
        self._groups.finish(sequence)
        self._finished.append(sequence.output.completion(failure))
        if not failure:
            self._sizer.note_output(len(sequence.output.tokens))
        if self.drafter and self.drafts and sequence.output.tokens:
            self.drafter.retire(sequence)

    def _retry(self, scheduled: ScheduledStep, stage: str, failure: Failure) -> None:
        """Queues a failed step's sequences again, in halves. A sequence is given up only when it fails alone."""
        self._recover(failure)
        scheduler, suspects, is_oom = (
            self.scheduler,
            [*scheduled.prefills] or scheduled.decodes,
            failure.status == "oom",
        )
        if not scheduler.retries:
            self._limits_before_fault = {name: limit.rows for name, limit in self._batch_limits.items()}
        half, is_alone = (len(suspects) + 1) // 2, len(scheduled.sequences) == 1
        for sequence in scheduler.prefilling:
            self._groups.remove(sequence)
        scheduler.undo(scheduled, {sequence: half for sequence in suspects if not sequence.output.has_ended})
        if not is_alone or scheduled.drafts:
            if is_oom:
                self._batch_limits[stage].lower(half)
            report_split(self._emit, stage, len(suspects), failure)
            return
        (sequence,), chunk = suspects, scheduled.prefills.get(suspects[0])
        if is_oom:  # the sequence was too large, not the steps before
            self._batch_limits[stage].rows = self._limits_before_fault[stage]
        if is_oom and chunk and MIN_CHUNK_TOKENS < len(chunk.tokens) <= (sequence.max_chunk or len(chunk.tokens)):
            sequence.max_chunk = len(chunk.tokens) // 2
            report_split(self._emit, stage, 1, failure)
        elif not sequence.output.has_ended:
            self._finish(sequence, failure)

    def _may_draft(self) -> bool:
        """Drafting is off after an OOM, during retries, and in steps with prefills."""
        scheduler, self._drafting_pause = self.scheduler, max(0, self._drafting_pause - 1)
        is_healthy = not (self._batch_limits["decode"].rows or scheduler.retries or self._drafting_pause)
        return bool(self.drafter and self.drafts and is_healthy and not scheduler.prefilling)

    def _draft(self, scheduled: ScheduledStep) -> None:
        assert self.drafter
        drafts = guarded("decode", partial(self.drafter.propose, scheduled.decodes, self.scheduler.decodes_of))
        if not isinstance(drafts, Failure):
            self.scheduler.add_drafts(scheduled, drafts)
        elif drafts.status == "oom":
            self._recover(drafts)
        else:
            raise RuntimeError(f"the drafter's {drafts.message}")
        self._fruitless_drafts = 0 if scheduled.drafts else self._fruitless_drafts + 1
        if self._fruitless_drafts > 1:
            self._drafting_pause = len(scheduled.decodes) // ROWS_PER_PAUSED_STEP

    def _learn(self, scheduled: ScheduledStep, tokens_by_sequence: list[list[int]], seconds: float) -> None:
        assert self.drafter
        drafted = sum(map(len, scheduled.drafts))
        self.drafter.cost.record(len(tokens_by_sequence), drafted, seconds)
        self.counts.update(
            drafted_tokens=drafted, accepted_tokens=sum(map(len, tokens_by_sequence)) - len(tokens_by_sequence)
        )
        for sequence, draft, new_tokens in zip(
            scheduled.decodes, scheduled.drafts or [[]] * len(tokens_by_sequence), tokens_by_sequence, strict=True
        ):
            self.drafter.learn(sequence, draft, new_tokens)
            self.scheduler.accept(sequence, len(new_tokens) - 1)
