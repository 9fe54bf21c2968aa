"""What a plan learns from prepared rows: their faults, their lengths and the groups that they would form."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from shardgen.causes import Cause
from shardgen.engine.planner import Limits, in_plan_order, next_group, padded_shape
from shardgen.types.answer import DONE, Verdict
from shardgen.types.parts import Part, Split
from shardgen.types.prepared import PreparedRequest

EXAMPLES = 3


@dataclass
class BadRows:
    rows: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)  # source, row and error


@dataclass(frozen=True)
class Lengths:
    min: int
    median: int
    p95: int
    max: int
    mean: float
    visual_mean: float


@dataclass(frozen=True)
class Bin:
    low: int
    high: int
    rows: int
    tokens: int
    visual_tokens: int


@dataclass(frozen=True)
class Groups:
    count: int
    largest: int  # rows
    tokens: int
    padded_tokens: int  # as rectangles, which the padded engine computes
    padding_waste: float  # the share of those that is padding
    packed: bool  # whether this engine leaves the padding out


class _Row(NamedTuple):
    length: int
    max_new_tokens: int
    kind: str


class PromptStats:
    """Collects `shardgen plan`'s statistics of prepared rows, in constant memory."""

    def __init__(self, most_parts: int | None) -> None:
        self.most_parts, self.parts, self.parts_read, self._split_rows = most_parts, 0, 0, 0
        self.rows = self.bad_rows = self.skipped_rows = 0
        self.at_limit: Counter[int] = Counter()  # rows, by their length with all the new tokens that they may have
        self._places: dict[int, tuple[str, int]] = {}  # by key, until the row comes back
        self._causes: dict[Cause | None, BadRows] = {}
        self._lengths: Counter[int] = Counter()
        self._visual: Counter[int] = Counter()  # tokens, by their rows' length
        self._window: list[_Row] = []
        self._groups = self._largest = self._padded = 0

    def begin(self, limits: Limits, window_rows: int, packs: bool, visual_tokens: Collection[int | None]) -> None:
        self._limits, self._window_rows, self._visual_tokens = (
            limits.without_padding() if packs else limits,
            window_rows,
            visual_tokens,
        )
        self._packed = packs

    def expect(self, source: str, row: int) -> None:
        """That row's key is the number of rows before it."""
        self._places[self.rows] = source, row
        self.rows += 1

    def add_split(self, key: int, parts: Sequence[Part], split: Split) -> None:
        self._split_rows, self.parts = self._split_rows + 1, self.parts + len(parts)
        self.parts_read += min(len(parts), self.most_parts or len(parts))

    @property
    def share_read(self) -> float:
        """Of the work in the rows that were read."""
        whole_rows = self.rows - self._split_rows
        return (whole_rows + self.parts_read) / (whole_rows + self.parts)

    def place_of(self, key: int) -> tuple[str, int]:
        return self._places[key]

    def finish(self, key: int, verdict: Verdict) -> None:
        source, row = self._places.pop(key)
        self.skipped_rows += verdict.status == "skipped"
        if verdict.status not in DONE:
            cause = self._causes.setdefault(verdict.cause, BadRows())
            cause.rows, self.bad_rows = cause.rows + 1, self.bad_rows + 1
            if cause.rows <= EXAMPLES:
                cause.examples.append({"source": source, "row": row, "error": verdict.error})

    def add(self, requests: Iterable[PreparedRequest]) -> None:
        for request in requests:
            self._lengths[request.length] += 1
            self._visual[request.length] += sum(token in self._visual_tokens for token in request.tokens)
            self.at_limit[request.length + request.max_new_tokens] += 1
            self._window.append(_Row(request.length, request.max_new_tokens, request.kind))
            if len(self._window) == self._window_rows:
                self._group_window()

    def causes(self) -> list[BadRows]:
        return sorted(self._causes.values(), key=lambda cause: -cause.rows)

    def lengths(self) -> Lengths | None:
        if not (rows := self._lengths.total()):
            return None
        ordered = sorted(self._lengths)
        below = list(zip(ordered, accumulate(map(self._lengths.__getitem__, ordered)), strict=True))
        median, p95 = (next(length for length, count in below if count >= share * rows) for share in (0.5, 0.95))
        means = (round(total / rows, 1) for total in (self._tokens(ordered), self._visual.total()))
        return Lengths(ordered[0], median, p95, ordered[-1], *means)

    def histogram(self) -> list[Bin]:
        """By powers of two."""
        powers = [length.bit_length() for length in self._lengths]
        bins = []
        for power in range(min(powers, default=1), max(powers, default=0) + 1):
            lengths = [length for length in self._lengths if length.bit_length() == power]
            rows, visual = (sum(map(counts.__getitem__, lengths)) for counts in (self._lengths, self._visual))
            bins.append(Bin(2 ** (power - 1), 2**power - 1, rows, self._tokens(lengths), visual))
        return bins

    def groups(self) -> Groups:
        self._group_window()
        tokens = self._tokens(self._lengths)
        waste = round(1 - tokens / self._padded, 4) if tokens else 0
        return Groups(self._groups, self._largest, tokens, self._padded, waste, self._packed)

    def _tokens(self, lengths: Collection[int]) -> int:
        return sum(length * self._lengths[length] for length in lengths)

    def _group_window(self) -> None:
        ordered, self._window = in_plan_order(self._window), []
        while group := next_group(ordered, self._limits):
            del ordered[: len(group)]
            shape = padded_shape(group, self._limits)
            self._groups, self._largest = self._groups + 1, max(self._largest, len(group))
            self._padded += shape.rows * shape.width
