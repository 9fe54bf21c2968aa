"""Which rows the continuous engine runs next, and which pages they hold. No tensors are touched here."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardgen.engine.answers import Answer, Rules
from shardgen.engine.pages import Allocator, Holding
from shardgen.engine.planner import Limits, in_plan_order, next_group
from shardgen.records import EmbeddedMedia, Prepared, Span

# A prefill holds up every running row, so wait until this share of the batch is free.
ADMISSION_SHARE = 1 / 16


@dataclass(eq=False)
class Row:
    """A request on its way through the engine."""

    key: int
    kind: str
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    output_limit: int
    answer: Answer
    unembedded: Prepared | None  # held only until its pixels have been through the vision encoder
    media: EmbeddedMedia | None = None
    cached: int = 0  # how many of the tokens the cache has taken in
    draft: list[int] = field(default_factory=list)  # for the next step only

    @classmethod
    def of(cls, request: Prepared, rules: Rules) -> "Row":
        lengths, unembedded = (request.length, request.max_new_tokens), request if request.media else None
        return cls(request.key, request.kind, [*request.tokens], *lengths, Answer(request, rules), unembedded)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def max_new_tokens(self) -> int:
        """How many are still allowed."""
        return self.prompt_length + self.output_limit - len(self.tokens)


class Scheduler:
    """Pages are taken as rows grow, not reserved for their limits. When they run out, the newest row
    gives its pages up and is prefilled again later, so the oldest row always gets on.
    """

    def __init__(self, allocator: Allocator, limits: Limits) -> None:
        self.allocator, self._limits = allocator, limits
        self.waiting: deque[Row] = deque()
        self.running: dict[Row, Holding] = {}  # oldest first

    def span(self, row: Row) -> Span:
        holding = self.running[row]
        return Span(row.tokens[row.cached :] + row.draft, row.cached, holding.tables, holding.slot, row.media)

    def add(self, window: Sequence[Prepared], rules: Rules) -> None:
        self.waiting.extend(in_plan_order(Row.of(request, rules) for request in window))

    def take_oversized(self) -> Row | None:
        """The next waiting row, if the whole cache could not hold it."""
        if self.waiting and not self.allocator.could_hold(self.waiting[0].length):
            return self.waiting.popleft()
        return None

    def admit(self, max_group: int | None, max_running: int | None) -> list[Row]:
        """Starts the next group if there is room for it, and returns it with pages for its tokens."""
        batch_size = max_running or self._limits.batch_size
        room = batch_size - len(self.running)
        # With a fixed row count, a smaller group would be mostly filler.
        enough = max(1, batch_size * ADMISSION_SHARE, min(self._limits.fixed_batch_size or 1, batch_size))
        if not self.waiting or room < min(enough, len(self.waiting)):
            return []
        group = []
        for row in next_group(self.waiting, self._limits, min(room, max_group or room)):
            # Leave a page for each running row to grow into, or the newcomer would be put out at once.
            if not (holding := self.allocator.take(row.length, spare_pages=len(self.running))):
                break
            self.running[self.waiting.popleft()] = holding
            group.append(row)
        return group

    def grow(self) -> list[Row]:
        """The rows to decode, each with room for its newest token."""
        for row in list(self.running):
            while row in self.running and not self.allocator.extend(self.running[row], row.length):
                newest = next(reversed(self.running))
                self.release(newest)
                self.waiting.appendleft(newest)
        return list(self.running)

    def offer(self, row: Row, draft: list[int]) -> None:
        """A draft is dropped if there are no pages for it."""
        draft = draft[: row.max_new_tokens - 1]
        row.draft = draft if draft and self.allocator.extend(self.running[row], row.length, len(draft)) else []

    def release(self, row: Row) -> None:
        self.allocator.release(self.running.pop(row))
        row.cached, row.draft = 0, []
