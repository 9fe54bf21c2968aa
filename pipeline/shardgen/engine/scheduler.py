"""Which rows the continuous engine runs next, and which pages they hold. No tensors are touched here."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shardgen.engine.answers import Answer, Rules
from shardgen.engine.pages import Allocator, Holding
from shardgen.engine.planner import Limits, next_group
from shardgen.engine.prefixes import Prefix, find_prefixes
from shardgen.records import EmbeddedMedia, Past, Prepared, Span

# A prefill is not replayed from a graph, so wait until this share of the batch is free.
ADMISSION_SHARE = 1 / 16
MOST_SETBACKS = 2
MOST_KEPT_PREFIXES = 64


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
    prefix: Prefix | None = None
    media: EmbeddedMedia | None = None
    cached: int = 0  # how many of the tokens the cache has taken in
    past: Past | None = None  # where those are, until the rest of its prompt has been through
    shared_pages: int = 0
    draft: list[int] = field(default_factory=list)  # for the next step only

    @classmethod
    def of(cls, request: Prepared, rules: Rules, prefix: Prefix | None) -> "Row":
        lengths, unembedded = (request.length, request.max_new_tokens), request if request.media else None
        return cls(request.key, request.kind, [*request.tokens], *lengths, Answer(request, rules), unembedded, prefix)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def max_new_tokens(self) -> int:
        """How many are still allowed."""
        return self.prompt_length + self.output_limit - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return bool(self.cached) and self.past is None

    @property
    def prefixes(self) -> list[Prefix]:
        """Those that are still worth trying, longest first."""
        return [prefix for prefix in self.prefix.chain() if prefix.setbacks < MOST_SETBACKS] if self.prefix else []

    def start_over(self) -> None:
        """It keeps its pages and tokens, and its next step reads all those tokens as a prompt."""
        self.cached, self.past, self.draft = 0, None, []


@dataclass
class Kept:
    """A prefix that is in the cache, or is about to be."""

    prefix: Prefix
    holding: Holding
    is_used: bool = False

    @property
    def past(self) -> Past:
        return Past(self.prefix.length, self.holding.tables, self.holding.slot)


class Scheduler:
    """Pages are taken as rows grow, not reserved for their limits. When they run out, kept prefixes go first. Then
    the newest row gives its pages up and is prefilled again later, so the oldest row always gets on.
    """

    def __init__(self, allocator: Allocator, limits: Limits) -> None:
        self.allocator, self._limits = allocator, limits
        self.waiting: deque[Row] = deque()
        self.running: dict[Row, Holding] = {}  # oldest first
        self.kept: dict[bytes, Kept] = {}  # by key, least recently used first

    def span(self, row: Row) -> Span:
        holding, tokens = self.running[row], row.tokens[row.cached :] + row.draft
        return Span(tokens, row.cached, holding.tables, holding.slot, row.media, row.past, row.shared_pages)

    def add(self, window: Sequence[Prepared], rules: Rules) -> None:
        """Like with like; the highest limits and the longest first, so as not to finish alone; sharers together."""

        def order(row: Row) -> tuple[str, int, int, bytes, int]:
            family = (-row.prefix.longest, row.prefix.key) if row.prefix else (-row.length, b"")
            return row.kind, -row.output_limit.bit_length(), *family, -row.length

        rows = (Row.of(request, rules, prefix) for request, prefix in zip(window, find_prefixes(window), strict=True))
        self.waiting.extend(sorted(rows, key=order))

    def take_oversized(self) -> Row | None:
        """The next waiting row, if the whole cache could not hold it."""
        if self.waiting and not self.allocator.could_hold(self.waiting[0].length):
            return self.waiting.popleft()
        return None

    def next_group(self, max_group: int | None, batch_size: int) -> list[Row]:
        """The waiting rows that would start next, if the batch has room."""
        room = batch_size - len(self.running)
        # With a fixed row count, a smaller group would be mostly filler.
        enough = max(1, batch_size * ADMISSION_SHARE, min(self._limits.fixed_batch_size or 1, batch_size))
        if not self.waiting or room < min(enough, len(self.waiting)):
            return []
        return next_group(self.waiting, self._limits, min(room, max_group or room))

    def keep_prefixes(self, group: Sequence[Row]) -> list[tuple[Prefix, Row, Span]]:
        """Makes room for the next prefixes that the group lacks. The caller must prefill each, or `drop` it."""
        needed, due = _keys_of(group), dict[bytes, tuple[Prefix, Row, Span]]()
        for row in group:
            chain = row.prefixes
            missing = next((index for index, prefix in enumerate(chain) if prefix.key in self.kept), len(chain))
            if missing and not any(prefix.key in due for prefix in chain):
                prefix, past = chain[missing - 1], self.kept[chain[missing].key].past if chain[missing:] else None
                is_full = len(self.kept) >= MOST_KEPT_PREFIXES and not self._evict(needed)
                if is_full or not (holding := self._take(prefix.length, past, needed, for_prefix=True)):
                    break
                self.kept[prefix.key], start = Kept(prefix, holding), past.length if past else 0
                span = Span(row.tokens[start : prefix.length], start, holding.tables, holding.slot, None, past)
                due[prefix.key] = prefix, row, span
        return list(due.values())

    def drop(self, prefix: Prefix) -> None:
        prefix.setbacks = MOST_SETBACKS
        self.allocator.release(self.kept.pop(prefix.key).holding)

    def admit(self, group: Sequence[Row]) -> list[Row]:
        """Starts as many of the group as have room, with pages for their tokens."""
        admitted, needed = list[Row](), _keys_of(group)
        for row in group:
            chain = row.prefixes
            kept = next((self.kept[prefix.key] for prefix in chain if prefix.key in self.kept), None)
            if admitted and chain and chain[0].key not in self.kept:  # its prefix can be made once these have gone on
                break
            holding = self._take(row.length, kept.past if kept else None, needed)
            if not holding and not self.running:  # it fits the cache alone, with no prefix beside it
                kept, holding = None, self._take(row.length, None, ())
            if not holding:
                break
            self.running[self.waiting.popleft()] = holding
            admitted.append(row)
            if kept:
                self.kept[kept.prefix.key], kept.is_used = self.kept.pop(kept.prefix.key), True
                row.cached, row.past = kept.prefix.length, kept.past
                # Decoding reads one of its prefixes together with the other rows: that which saves most.
                own = (prefix for prefix in chain if prefix.length <= kept.prefix.length)
                size = self.allocator.page_size
                row.shared_pages = max(own, key=lambda one: one.length // size * (one.rows - 1)).length // size
        return admitted

    def grow(self) -> list[Row]:
        """The rows to decode, each with room for its newest token."""
        for row in list(self.running):
            while row in self.running and not self.allocator.extend(self.running[row], row.length):
                if not self._evict(()):
                    newest = next(reversed(self.running))
                    self.release(newest)
                    self.waiting.appendleft(newest)
        return list(self.running)

    def with_room(self) -> list[Row]:
        """The rows that can decode without anything being put out."""
        rows = self.running.items()
        return [row for row, holding in rows if row.is_decoding and self.allocator.extend(holding, row.length)]

    def offer(self, row: Row, draft: list[int]) -> None:
        """A draft is dropped if there are no pages for it."""
        draft = draft[: row.max_new_tokens - 1]
        row.draft = draft if draft and self.allocator.extend(self.running[row], row.length, len(draft)) else []

    def release(self, row: Row) -> None:
        self.allocator.release(self.running.pop(row))
        row.start_over()
        row.shared_pages = 0

    def _take(
        self, tokens: int, past: Past | None, needed: Collection[bytes], for_prefix: bool = False
    ) -> Holding | None:
        # Leave a page for each running row to grow into, or the newcomer would be put out at once.
        while not (holding := self.allocator.take(tokens, len(self.running), past, for_prefix)):
            if not self._evict(needed):
                break
        return holding

    def _evict(self, needed: Collection[bytes]) -> bool:
        if (key := next((key for key in self.kept if key not in needed), None)) is None:
            return False
        kept = self.kept.pop(key)
        kept.prefix.setbacks += not kept.is_used
        self.allocator.release(kept.holding)
        return True


def _keys_of(group: Sequence[Row]) -> set[bytes]:
    return {prefix.key for row in group for prefix in row.prefixes}
