"""The padded engine: left-padded `model.generate`, for any transformers decoder."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from shardgen.engine.base import report_group
from shardgen.engine.logprobs import Scored, StepLogprobs
from shardgen.engine.output import SequenceOutput
from shardgen.engine.planner import Limits, Shape, bare_shape, in_plan_order, next_group, padded_shape
from shardgen.engine.sampling import choose, logprobs
from shardgen.engine.splitting import BatchSplitter
from shardgen.kernels.device import inputs_for, recover
from shardgen.kernels.portable import Kernels
from shardgen.models.decoder import Digest
from shardgen.models.loading import LoadedModel
from shardgen.types.answer import Failure
from shardgen.types.events import Emit
from shardgen.types.prepared import Completion, MediaPlaceholder, PreparedRequest


class PaddedEngine:
    """The reference `Engine`, for any decoder-only model. It runs one padded group at a time."""

    def __init__(self, loaded: LoadedModel, limits: Limits, emit: Emit) -> None:
        self.counts, self.drafts = Counter[str](), False
        self.on_launch: Callable[[Sequence[int]], None] = lambda keys: None
        self._loaded, self._limits, self._emit = loaded, limits, emit
        self._splitter = BatchSplitter("generate", limits.batch_size, emit, lambda _: recover(loaded.model.device))
        self._waiting: deque[PreparedRequest] = deque()
        self._first: list[PreparedRequest] = []  # gathered while a group runs, so that they form groups too
        self._kernels = Kernels()  # plain torch, as this engine has to work where the fast kernels do not
        self._coroutine: Any = None  # true while a group is running
        self._running: dict[int, SequenceOutput] = {}  # by index in the group
        # Keys and branches. A group that is tried again in halves ends some rows twice.
        self._returned: set[tuple[int, int]] = set()

    @property
    def has_waiting(self) -> bool:
        return bool(
            self._waiting or self._first or self._coroutine
        )  # no request can join a running group, so none is needed yet

    busy = has_waiting

    def placeholders(self, request: PreparedRequest, digest: Digest) -> list[MediaPlaceholder]:
        return [MediaPlaceholder(0, request.length, digest([*request.media.values(), *request.per_token.values()]))]

    def add(self, window: Sequence[PreparedRequest], goes_first: bool = False) -> None:
        if goes_first:
            self._first += window
        else:
            self._waiting.extend(in_plan_order(window))

    def forget(self, row: int) -> None:
        """It keeps nothing between groups."""

    def step(self) -> list[Completion]:
        """`model.generate` has a loop of its own. It runs as a coroutine, which is suspended after each token."""
        from greenlet import greenlet

        self._coroutine = self._coroutine or greenlet(self._run_group)
        completions = [done for done in self._coroutine.switch() if (done.key, done.branch) not in self._returned]
        self._returned = (
            self._returned | {(done.key, done.branch) for done in completions} if self._coroutine else set()
        )
        return completions

    def running_outputs(self) -> list[SequenceOutput]:
        return list(self._running.values()) if self._coroutine else []

    def close(self) -> None:
        if self._coroutine:
            self._coroutine.throw()
        self._waiting.clear()
        self._first, self._running, self._returned = [], {}, set()

    def _run_group(self) -> list[Completion]:
        self._waiting.extendleft(reversed(in_plan_order(self._first)))
        self._first = []
        group = next_group(self._waiting, self._limits, self._splitter.limit.rows)
        for _ in group:
            self._waiting.popleft()
        reports = []

        def attempt(rows: Sequence[PreparedRequest], shape: Shape | None = None) -> list[Completion]:
            started, shape = time.perf_counter(), shape or bare_shape(rows)
            completions = self._generate(rows, shape)
            counts = [len(completion.tokens) for completion in completions]
            reports.append((shape, max(row.max_new_tokens for row in rows), counts, time.perf_counter() - started))
            return completions

        shape = padded_shape(group, self._limits)
        padded = partial(attempt, shape=shape) if shape != bare_shape(group) else None
        outcomes = self._splitter.run(group, attempt, padded, shape.rows)
        for report in reports:  # outside the attempts, where a closed log would be blamed on a row
            report_group(self._emit, *report)
        return [
            SequenceOutput(request).completion(outcome) if isinstance(outcome, Failure) else outcome
            for request, outcome in zip(group, outcomes, strict=True)
        ]

    @torch.inference_mode()
    def _generate(self, rows: Sequence[PreparedRequest], shape: Shape) -> list[Completion]:
        loaded, model = self._loaded, self._loaded.model
        # Filler repeats a real row, so that it suits any model's media inputs.
        filler = shape.rows - len(rows)
        collated = _collate([*rows, *[rows[-1]] * filler], shape.width, loaded.pad_token)
        inputs = inputs_for(model, collated, rows[0].normalisations)
        outputs = [SequenceOutput(row) for row in rows]
        running, ended, keys = dict(enumerate(outputs)), list[Completion](), [row.key for row in rows]
        self._running = running

        def pick(so_far: Tensor, scores: Tensor) -> Tensor:
            """Returns scores that leave `generate` only the token that we have chosen, or a choice's next one."""
            tokens, length, live = [loaded.pad_token] * len(scores), so_far.shape[1] - shape.width, [*running.values()]
            logits = scores if len(running) == len(scores) else scores[list(running)]
            chosen = choose(self._kernels, live, (), logits)
            scored = [Scored(line, one, length) for line, one in enumerate(live) if length in one.branch.scored]
            StepLogprobs(logprobs, live, (), scored, logits, chosen).record([1] * len(live))
            self.counts["generated_tokens"] += sum(not output.branch.scored for output in live)
            for (index, output), token in zip(list(running.items()), chosen.tolist(), strict=True):
                choice = output.branch.tokens
                if length == len(choice) if choice else output.add(token):
                    ended.append(running.pop(index).completion())
                else:
                    tokens[index] = choice[length] if choice else token
            return torch.zeros_like(scores).scatter_(1, torch.tensor(tokens, device=scores.device)[:, None], 1)

        def end_step(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            if running:  # the last step goes on to the group's end, as the caller may ask for no other
                self._coroutine.parent.switch(ended)  # `step` returns these, and its next call goes on from here
                ended.clear()
                self.on_launch(keys)
            return tokens.new_full((len(tokens),), not running, dtype=torch.bool)

        self.on_launch(keys)
        with _greedy(loaded, max(row.max_new_tokens for row in rows)):
            model.generate(**inputs, logits_processor=[pick], stopping_criteria=[end_step])
        return [output.completion() for output in outputs]


def _collate(rows: Sequence[PreparedRequest], width: int, pad_token: int) -> dict[str, Tensor]:
    def left_padded(tensors: list[Tensor], value: int = 0) -> Tensor:  # [1, length, ...] each
        return torch.cat([F.pad(t, (0, 0) * (t.ndim - 2) + (width - t.shape[1], 0), value=value) for t in tensors])

    tokens = [torch.tensor([row.tokens]) for row in rows]
    return {
        "input_ids": left_padded(tokens, pad_token),
        "attention_mask": left_padded([torch.ones_like(row) for row in tokens]),
        **{name: left_padded([row.per_token[name] for row in rows]) for name in rows[0].per_token},
        **{name: torch.cat([row.media[name] for row in rows]) for name in rows[0].media},
    }


@contextmanager
def _greedy(loaded: LoadedModel, max_new_tokens: int) -> Iterator[None]:
    """`generate` fills whatever it is not told from the model's own config, penalties included. So swap that."""
    model: Any = loaded.model
    original = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        pad_token_id=loaded.pad_token,
    )
    try:
        yield
    finally:
        model.generation_config = original
