"""Choosing how many tokens to draft, from measured acceptance rates and step times."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np

# Each new measurement multiplies the weight of the older ones by this.
MEMORY = 0.99
# Until measured, a step is taken to cost as much for its weights as for this many tokens.
FREE_TOKENS = {"cpu": 16, "cuda": 200}
# At this interval a step runs without drafts, to measure what they cost.
PLAIN_STEPS = 32


class AcceptanceRate:
    """How often each kind of guess is right, when all before it in its draft were."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0, 0))
        return (right + 2 * prior) / (tried + 2)

    def record(self, kind: Hashable, is_right: bool) -> None:
        right, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = right * MEMORY + is_right, tried * MEMORY + 1


class StepCost:
    """Seconds = fixed + per token * tokens + a surcharge for having drafts at all, fitted to the recent steps."""

    def __init__(self, free_tokens: float) -> None:
        self._free_tokens, self._drafted_steps = free_tokens, PLAIN_STEPS - 2
        self._moments, self._targets = np.zeros((3, 3)), np.zeros(3)
        self._fixed, self._per_token, self._surcharge = float(free_tokens), 1.0, 0.0

    def seconds(self, rows: int, drafted: int = 0) -> float:
        return self._fixed + self._per_token * (rows + drafted) + self._surcharge * bool(drafted)

    def record(self, rows: int, drafted: int, seconds: float) -> None:
        self._drafted_steps = self._drafted_steps + 1 if drafted else 0
        features = np.array([1, rows + drafted, bool(drafted)], float)
        self._moments = MEMORY * self._moments + np.outer(features, features)
        self._targets = MEMORY * self._targets + features * seconds
        weight = self._moments[0, 0]
        tokens, mean = self._moments[0, 1] / weight, self._targets[0] / weight
        # Steps of one size say nothing of the slope, which then falls back on the assumption.
        assumed, pull = mean / (tokens + self._free_tokens), np.diag([0, (1 + tokens / 4) ** 2, 1])
        _, slope, surcharge = np.linalg.solve(self._moments + pull, self._targets + pull @ [0, assumed, 0])
        self._per_token, self._surcharge = min(max(slope, assumed / 4), mean / tokens), max(0, surcharge)
        explained = self._per_token * tokens + self._surcharge * self._moments[0, 2] / weight
        self._fixed = max(0, mean - explained)

    def min_chance(self, rows: int) -> float:
        """Below this chance of being accepted, a drafted token cannot pay."""
        return self._per_token * rows / self.seconds(rows)

    def best_count(self, rows: int, chances: Sequence[float], each: int = 1, seconds_each: float = 0) -> int:
        """Returns how many of the descending `chances` are worth drafting. Each stands for `each` tokens."""
        if self._drafted_steps >= PLAIN_STEPS:
            return 0
        gains = accumulate(chances, initial=0)
        speeds = [
            (rows + each * gain) / (self.seconds(rows, each * n) + n * seconds_each) for n, gain in enumerate(gains)
        ]
        return speeds.index(max(speeds))
