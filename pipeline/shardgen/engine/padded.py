"""The padded engine: left-padded `model.generate`, for any transformers decoder."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from shardgen.engine.base import Observer, report_group
from shardgen.engine.halving import BatchSplitter
from shardgen.engine.output import SamplingParams, SequenceOutput
from shardgen.engine.planner import Limits, Shape, bare_shape, in_plan_order, next_group, padded_shape
from shardgen.engine.sampling import choose
from shardgen.kernels.device import inputs_for, recover
from shardgen.kernels.portable import Kernels
from shardgen.models.decoder import Digest
from shardgen.models.loading import LoadedModel
from shardgen.records import Completion, Emit, Failure, MediaPlaceholder, Prepared


class PaddedEngine:
    def __init__(self, loaded: LoadedModel, params: SamplingParams, limits: Limits, emit: Emit) -> None:
        self.counts, self.observer, self.params = Counter[str](), Observer(), params
        self._loaded, self._limits, self._emit = loaded, limits, emit
        self._splitter = BatchSplitter("generate", limits.batch_size, emit, partial(recover, loaded.model.device))
        self._waiting: deque[Prepared] = deque()
        self._kernels = Kernels()  # plain torch, as this engine has to work where the fast kernels do not

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    busy = has_waiting  # a step finishes all that it starts

    def placeholders(self, request: Prepared, digest: Digest) -> list[MediaPlaceholder]:
        return [MediaPlaceholder(0, request.length, digest([*request.media.values(), *request.per_token.values()]))]

    def add(self, window: Sequence[Prepared]) -> None:
        self._waiting.extend(in_plan_order(window))

    def clear(self) -> None:
        self._waiting.clear()

    def step(self) -> list[Completion]:
        group = next_group(self._waiting, self._limits, self._splitter.ceiling.rows)
        for _ in group:
            self._waiting.popleft()
        reports = []

        def attempt(rows: Sequence[Prepared], shape: Shape | None = None) -> list[Completion]:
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
            Completion(request.key, request.length, [], outcome) if isinstance(outcome, Failure) else outcome
            for request, outcome in zip(group, outcomes, strict=True)
        ]

    @torch.inference_mode()
    def _generate(self, rows: Sequence[Prepared], shape: Shape) -> list[Completion]:
        loaded, model = self._loaded, self._loaded.model
        # Filler repeats a real row, so that it suits any model's media inputs.
        filler = shape.rows - len(rows)
        inputs = inputs_for(model, _collate([*rows, *[rows[-1]] * filler], shape.width, loaded.pad_token))
        outputs = [SequenceOutput(row, self.params) for row in rows]
        active = list(range(len(rows)))

        def pick(_: Tensor, scores: Tensor) -> Tensor:
            """Leaves `generate` only our own choice. Each row is handed over as it ends, to be saved at once."""
            tokens = [loaded.pad_token] * len(scores)
            logits = scores if len(active) == len(scores) else scores[active]
            chosen = choose(self._kernels, [outputs[index] for index in active], (), logits).tolist()
            for index, token in zip(list(active), chosen, strict=True):
                ended = outputs[index].add(token)
                self.counts["generated_tokens"] += 1
                if self.observer.grew:
                    self.observer.grew(outputs[index])
                if ended:
                    active.remove(index)
                    self.observer.finished(outputs[index].completion())
                else:
                    tokens[index] = token
            return torch.zeros_like(scores).scatter_(1, torch.tensor(tokens, device=scores.device)[:, None], 1)

        def all_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            self.observer.may_stop()
            return tokens.new_full((len(tokens),), not active, dtype=torch.bool)

        self.observer.starting([row.key for row in rows])
        with _greedy(loaded, max(row.max_new_tokens for row in rows)):
            model.generate(**inputs, logits_processor=[pick], stopping_criteria=[all_ended])
        return [output.completion() for output in outputs]


def _collate(rows: Sequence[Prepared], width: int, pad_token: int) -> dict[str, Tensor]:
    def left_padded(tensors: list[Tensor], value: int = 0) -> Tensor:  # [1, length, ...] each
        return torch.cat([F.pad(t, (0, 0) * (t.ndim - 2) + (width - t.shape[1], 0), value=value) for t in tensors])

    tokens = [torch.tensor([row.tokens]) for row in rows]
    return {
        "input_ids": left_padded(tokens, pad_token),
        "attention_mask": left_padded([torch.ones_like(own) for own in tokens]),
        **{name: left_padded([row.per_token[name] for row in rows]) for name in rows[0].per_token},
        **{name: torch.cat([row.media[name] for row in rows]) for name in rows[0].media},
    }


@contextmanager
def _greedy(loaded: LoadedModel, max_new_tokens: int) -> Iterator[None]:
    """`generate` fills whatever it is not told from the model's own config, penalties included. So swap that."""
    model: Any = loaded.model
    own = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        pad_token_id=loaded.pad_token,
    )
    try:
        yield
    finally:
        model.generation_config = own
