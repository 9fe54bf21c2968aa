"""Scoring a fixed set of answers. A choice's probability is that of its spellings, each with a token that ends it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shardgen.types.prepared import NOT_FINITE, Branch, Completion

Path = tuple[int, ...]


class Choices:
    """The spellings' tokens form a tree. Each leaf is a branch, and the first branch to pass a node scores all that may
    follow it. So the first branch alone needs the prompt's logits, and a spelling that starts another costs nothing.
    """

    def __init__(
        self, spellings: Sequence[Sequence[Path]], ends: Sequence[Collection[int]], texts: Sequence[str] = ()
    ) -> None:
        """All are by choice. `ends` are the tokens that may end it."""
        self._count, self.texts = len(spellings), texts
        self._owners = [choice for choice, own in enumerate(spellings) for _ in own]
        self._paths = [path for own in spellings for path in own]
        self.limit = 1 + max(map(len, self._paths))  # the most tokens that an answer can have
        following: defaultdict[Path, set[int]] = defaultdict(set)
        for path in self._paths:
            for length, token in enumerate(path):
                following[path[:length]].add(token)
        # A token that leads on to a longer spelling ends none, so that no answer counts twice.
        self._ends = [
            sorted(set(ends[choice]) - following[path]) for choice, path in zip(self._owners, self._paths, strict=True)
        ]
        for path, own in zip(self._paths, self._ends, strict=True):
            following[path].update(own)
        self._scorers: dict[Path, int] = {}  # by node: the number of its branch
        leaves: list[tuple[Path, dict[int, list[int]]]] = []
        for path in sorted(self._paths, key=len, reverse=True):
            if nodes := [path[:length] for length in range(len(path) + 1) if path[:length] not in self._scorers]:
                self._scorers |= dict.fromkeys(nodes, len(leaves))
                leaves.append((path, {len(node): sorted(following[node]) for node in nodes}))
        self.branches = [Branch(number, len(leaves), *leaf) for number, leaf in enumerate(leaves)]

    def likeliest(self, branches: Sequence[Completion]) -> Completion:
        """Returns the best choice's best spelling as if it had been generated. `branches` are in order."""
        if failure := next((branch.failure for branch in branches if branch.failure), None):
            return Completion(branches[0].key, branches[0].prompt_tokens, [], failure)

        def score(node: Path, token: int) -> Sequence[float]:
            return branches[self._scorers[node]].scores[len(node), token]

        with np.errstate(invalid="ignore"):
            spelt = [
                sum(score(path[:length], token)[0] for length, token in enumerate(path))
                + np.logaddexp.reduce([score(path, end)[0] for end in ends])
                for path, ends in zip(self._paths, self._ends, strict=True)
            ]
            np.logaddexp.at(totals := np.full(self._count, -np.inf), self._owners, spelt)
        if not np.isfinite(totals.max()):
            return Completion(branches[0].key, branches[0].prompt_tokens, [], NOT_FINITE)
        best = int(np.where(np.equal(self._owners, totals.argmax()), spelt, -np.inf).argmax())
        path, weights = self._paths[best], np.exp(totals - totals.max())
        tokens = [*path, max(self._ends[best], key=lambda end: score(path, end)[0])]
        return replace(
            branches[0],
            tokens=tokens,
            ending="eos",
            logprobs=[score(path[:length], token) for length, token in enumerate(tokens)],
            scores={},
            choice_probs=(weights / weights.sum()).tolist(),
            choice_mass=min(1, float(np.exp(totals).sum())),
        )
