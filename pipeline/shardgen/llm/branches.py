"""Giving an engine a sequence for each of a request's samples or choices, and joining what comes back."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardgen.engine.choices import Choices
from shardgen.engine.output import SamplingParams
from shardgen.records import Branch, Completion, PreparedRequest

# A branch may hold a copy of its prompt, so those in the engine's queue are also bounded in tokens.
MAX_QUEUED_TOKENS = 2**24


class Branches:
    """A window of requests may have a thousand times as many branches, so the engine gets it in parts."""

    def __init__(self, params: SamplingParams, max_queued: int) -> None:
        self._params, self._max_queued = params, max_queued
        self.waiting: deque[PreparedRequest] = deque()
        self._expected: dict[int, tuple[int, Choices | None]] = {}  # by key: how many branches, and their choices
        self._ended: defaultdict[int, list[Completion]] = defaultdict(list)

    def take(self) -> list[PreparedRequest]:
        """All that are waiting, unless they have many branches."""
        taken, count, tokens = list[PreparedRequest](), 0, 0
        while self.waiting and count < self._max_queued and tokens < MAX_QUEUED_TOKENS:
            request = self.waiting.popleft()
            params = request.params or self._params
            if not params.choices and params.n == 1:
                taken.append(request)
                continue
            branches = params.choices.branches if params.choices else [Branch(n, params.n) for n in range(params.n)]
            self._expected[request.key] = len(branches), params.choices
            taken += [request.as_branch(branch) for branch in branches]
            count, tokens = count + len(branches), tokens + len(branches) * request.length
        return taken

    def joined(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        """Yields one for each request, with its last branch."""
        for completion in completions:
            if (key := completion.key) not in self._expected:
                yield completion
                continue
            self._ended[key].append(completion)
            if len(self._ended[key]) == self._expected[key][0]:
                ended, (_, choices) = sorted(self._ended.pop(key), key=lambda one: one.branch), self._expected.pop(key)
                yield choices.likeliest(ended) if choices else replace(ended[0], other_samples=ended[1:])
