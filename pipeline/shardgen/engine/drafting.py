"""Speculative decoding: the drafter interface, and drafts from a small model. A wrong draft costs only time."""

import time
from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import Protocol

from shardgen.engine.pacing import AcceptanceRate, StepCost
from shardgen.engine.sequence import Sequence
from shardgen.kernels.step import Decodes

ASSUMED_ACCEPTANCE = 0.7
# At this interval, draft one token more than seems worthwhile, to notice when acceptance improves.
PROBE_STEPS = 64

DecodesOf = Callable[[list[Sequence]], Decodes]


class Drafter(Protocol):
    """Guesses each sequence's next tokens, which the continuous engine then verifies in one step."""

    cost: StepCost

    def propose(self, rows: list[Sequence], decodes_of: DecodesOf) -> list[list[int]]:
        """Returns a draft for each sequence."""

    def learn(self, row: Sequence, draft: list[int], new_tokens: list[int]) -> None:
        """`new_tokens` holds the draft's accepted tokens, and the token sampled after them."""

    def retire(self, row: Sequence) -> None: ...


class AssistantDrafter:
    def __init__(self, draft: Callable[[Decodes, int], list[list[int]]], most: int, cost: StepCost) -> None:
        self._draft, self._most, self.cost = draft, most, cost
        self._acceptance, self._steps, self._seconds_a_token = AcceptanceRate(), 0, 0.0

    def propose(self, rows: list[Sequence], decodes_of: DecodesOf) -> list[list[int]]:
        able = [row for row in rows if row.length > 2 and row.max_new_tokens > 1]
        most = min(self._most, max((row.max_new_tokens - 1 for row in able), default=0))
        chances = list(accumulate((self._acceptance.of(depth, ASSUMED_ACCEPTANCE) for depth in range(most)), mul))
        depth = self.cost.best_count(len(rows), chances, len(able), self._seconds_a_token)
        is_probe = self._steps % PROBE_STEPS == 0 or all(len(row.output.tokens) == 1 for row in rows)
        depth, self._steps = min(most, depth + is_probe), self._steps + 1
        if not depth:
            return [[] for _ in rows]
        started = time.perf_counter()
        drafts = dict(zip(able, self._draft(decodes_of(able), depth), strict=True))
        seconds = (time.perf_counter() - started) / depth
        # Quick to fall, as a first call may have compiled a kernel.
        self._seconds_a_token = min(seconds, 0.8 * (self._seconds_a_token or seconds) + 0.2 * seconds)
        return [drafts.get(row, []) for row in rows]

    def learn(self, row: Sequence, draft: list[int], new_tokens: list[int]) -> None:
        for depth, (guess, token) in enumerate(zip(draft, new_tokens, strict=False)):
            self._acceptance.record(depth, guess == token)

    def retire(self, row: Sequence) -> None:
        pass
