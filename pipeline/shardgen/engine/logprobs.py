"""A step's log probabilities: which are wanted, and whose they are when they reach the host."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from shardgen.engine.output import SequenceOutput
from shardgen.types.prepared import Logprobs

# As `sampling.logprobs`, which starts their copy to the host.
Scorer = Callable[[Any, Any, Sequence[tuple[int, int]], int], Any]


class Scored(NamedTuple):
    """A line of logits at which a choice's next tokens are scored."""

    line: int
    output: SequenceOutput
    length: int  # of the choice so far


class StepLogprobs:
    """Launches their computation without waiting. `tokens` are those that were sampled from the first lines."""

    def __init__(
        self,
        scorer: Scorer,
        outputs: Sequence[SequenceOutput],
        drafts: Sequence[Sequence[int]],
        scored: Sequence[Scored],
        logits: Any,
        tokens: Any,
    ) -> None:
        starts = accumulate((1 + len(draft) for draft in drafts), initial=0) if drafts else range(len(outputs))
        self._sampled = [
            (index, start, output)
            for index, (start, output) in enumerate(zip(starts, outputs, strict=False))
            if output.params.logprobs_top is not None and not output.branch.scored
        ]
        self._scored = [(one, token) for one in scored for token in one.output.branch.scored[one.length]]
        self._top = max(output.params.logprobs_top or 0 for output in outputs)
        pairs = [(one.line, token) for one, token in self._scored]
        is_wanted = self._sampled or pairs
        self._download = scorer(logits, tokens if self._sampled else None, pairs, self._top) if is_wanted else None

    def record(self, kept: Sequence[int]) -> None:
        """Gives each output its own. `kept` is the number of new tokens that each takes from this step."""
        rows = self._download.wait() if self._download else []
        for index, start, output in self._sampled:
            output.logprobs += [self._cut(row, output) for row in rows[start : start + kept[index]]]
        for (one, token), row in zip(self._scored, rows[len(rows) - len(self._scored) :], strict=True):
            one.output.scores[one.length, token] = self._cut(row, one.output)

    def _cut(self, row: list[float], output: SequenceOutput) -> Logprobs:
        top, values = output.params.logprobs_top or 0, 1 + self._top
        return row if top == self._top else row[: 1 + top] + row[values : values + top]
