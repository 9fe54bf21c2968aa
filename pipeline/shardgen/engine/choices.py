"""Scoring a fixed set of answers. A choice's probability is that of its tokens, and then of any end token."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shardgen.records import NOT_FINITE, Branch, Completion

Path = tuple[int, ...]


class Choices:
    """The choices' tokens form a tree. Each leaf is a branch, and the first branch to pass a node scores all that may
    follow it. So the first branch alone needs the prompt's logits, and a choice that starts another costs nothing.
    """

    def __init__(self, tokens: Sequence[Sequence[int]], end_tokens: Collection[int]) -> None:
        self._paths, self._ends = list(map(tuple, tokens)), sorted(end_tokens)
        following: defaultdict[Path, set[int]] = defaultdict(set)
        for path in self._paths:
            following[path].update(self._ends)
            for length, token in enumerate(path):
                following[path[:length]].add(token)
        self._scorers: dict[Path, int] = {}  # by node: the number of its branch
        leaves: list[tuple[Path, dict[int, list[int]]]] = []
        for path in sorted(self._paths, key=len, reverse=True):
            if nodes := [path[:length] for length in range(len(path) + 1) if path[:length] not in self._scorers]:
                self._scorers |= dict.fromkeys(nodes, len(leaves))
                leaves.append((path, {len(node): sorted(following[node]) for node in nodes}))
        self.branches = [Branch(number, len(leaves), *leaf) for number, leaf in enumerate(leaves)]
        # By choice: the branch and the key of each token's score, and then of each end token's.
        self._places = [
            [
                (self._scorers[path[:length]], (length, token))
                for length, token in [*enumerate(path), *((len(path), end) for end in self._ends)]
            ]
            for path in self._paths
        ]

    def likeliest(self, branches: Sequence[Completion]) -> Completion:
        """Returns the best choice as if it had been generated. `branches` are in order."""
        if failure := next((branch.failure for branch in branches if branch.failure), None):
            return Completion(branches[0].key, branches[0].prompt_tokens, [], failure)
        ends = len(self._ends)
        scores = [[branches[number].scores[key] for number, key in places] for places in self._places]
        logprobs = [[score[0] for score in own] for own in scores]
        with np.errstate(invalid="ignore"):
            totals = np.logaddexp.reduce([own[-ends:] for own in logprobs], 1) + [sum(own[:-ends]) for own in logprobs]
        if not np.isfinite(totals.max()):
            return Completion(branches[0].key, branches[0].prompt_tokens, [], NOT_FINITE)
        best, weights = int(totals.argmax()), np.exp(totals - totals.max())
        end = int(np.argmax(logprobs[best][-ends:]))
        return replace(
            branches[0],
            tokens=[*self._paths[best], self._ends[end]],
            ending="eos",
            logprobs=[*scores[best][:-ends], scores[best][end - ends]],
            scores={},
            choice_probs=(weights / weights.sum()).tolist(),
        )
