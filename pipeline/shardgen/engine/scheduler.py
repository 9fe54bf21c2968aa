"""Which tokens the continuous engine computes in its next step. It needs counts only, so it can run a step ahead."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from shardgen.engine.logprobs import Scored
from shardgen.engine.pages import Allocator, BlockTable
from shardgen.engine.planner import Limits, next_group
from shardgen.engine.prefix_cache import PrefixCache
from shardgen.engine.prefixes import Prefix
from shardgen.engine.sequence import Sequence
from shardgen.kernels.step import Chunk, Decodes, Step

# Each chunk works on a copy of its recurrent state, which is far larger than a short prompt's activations.
MAX_CHUNKS_WITH_STATE = 256


@dataclass
class ScheduledStep:
    """The sequences of one step, and what each computes."""

    prefills: dict[Sequence, Chunk] = field(default_factory=dict)
    decodes: list[Sequence] = field(default_factory=list)
    drafts: list[list[int]] = field(default_factory=list)  # one for each decode, or none at all
    unfinished: set[Sequence] = field(default_factory=set)  # prefills whose chunk does not end their prompt

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.prefills, *self.decodes]

    def scored_lines(self) -> list[Scored]:
        """The lines of its logits at which choices are scored."""
        found, line = list[Scored](), len(self.prefills) + len(self.decodes)
        for last_line, (sequence, chunk) in enumerate(self.prefills.items()):
            if wanted := sequence.output.branch.scored:
                lines = [*range(line, line := line + chunk.earlier_logits), last_line]
                first = chunk.start + len(chunk.tokens) - chunk.earlier_logits - sequence.choice_start
                found += [Scored(one, sequence.output, n) for n, one in enumerate(lines, first) if n in wanted]
        return found


def in_queue_order(sequences: list[Sequence]) -> list[Sequence]:
    """Long requests go first, so that they do not finish alone, and those with a shared prefix go together."""
    # Requests about the same media stay together whatever their limits, or its pages would be evicted between them.
    media, limits = {sequence: sequence.media_prefix for sequence in sequences}, dict[Prefix | None, int]()
    for sequence, prefix in media.items():
        limits[prefix] = max(limits.get(prefix, 0), sequence.output_limit)

    def order(sequence: Sequence) -> tuple[str, int, int, bytes, int, bytes, int]:
        own, length = sequence.prefixes[0] if sequence.prefixes else None, sequence.length
        limit = limits[media[sequence]] if media[sequence] else sequence.output_limit
        outer, inner = ((-one.longest, one.key) if one else (-length, b"") for one in (media[sequence] or own, own))
        return sequence.kind, -limit.bit_length(), *outer, *inner, -length

    return sorted(sequences, key=order)


class Scheduler:
    """A sequence waits, is admitted, is prefilled in chunks, and then decodes.

    Each step has one token budget. Decodes come first, and chunks of prompts fill the rest. A sequence is admitted
    when there are free pages for the length that it is expected to reach. If they run out all the same, cached
    prefixes go first. Then the newest sequence is preempted and prefilled again later, so the oldest always advances.
    """

    def __init__(self, allocator: Allocator, limits: Limits) -> None:
        self._limits, self._budget = limits, min(limits.max_padded_tokens, limits.step_tokens or 2**63)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, BlockTable] = {}  # oldest first
        self.prefilling: dict[Sequence, None] = {}  # oldest first
        self.decoding: dict[Sequence, int] = {}  # with its slot
        # The sequences of a step that failed, each with the most sequences that its next try may have.
        self.retries: dict[Sequence, int] = {}
        self.use(allocator)

    def use(self, allocator: Allocator) -> None:
        """Changes the cache, while nothing is running."""
        self.allocator, self.prefix_cache = allocator, PrefixCache(allocator)
        self._full_at = allocator.rows  # how many were running when memory last had no room for more
        # Per decoding slot: the next token's position, the maximum length, the rotary offset, and the shared pages.
        self._starts, self._max_lengths, self._shifts, self._shared_pages = np.zeros((4, allocator.rows), int)

    def take_oversized(self) -> Sequence | None:
        """The next waiting sequence, if the whole cache could not hold it."""
        if self.waiting and not self.allocator.could_hold(self.waiting[0].length):
            return self.waiting.popleft()
        return None

    def admit(self, max_running: int, max_group: int | None, expected_output: int) -> list[Sequence]:
        """Starts the next group, or as much of it as there is room for. Nothing, if the next step is full already."""
        max_running = min(max_running, self.allocator.rows, self._budget)
        room, max_group = max_running - len(self.running), min(self.retries.values(), default=max_group)
        if not self.waiting or not self._wants_group(max_running, one_at_a_time=max_group is not None):
            return []
        admitted, self._full_at = list[Sequence](), self.allocator.rows
        coming = {prefix.key for sequence in self.prefilling for prefix in sequence.prefixes}
        for sequence in next_group(self.waiting, self._limits, min(room, max_group or room)):
            if not self.allocator.could_hold(sequence.length):
                break
            if not (table := self._reserve(sequence, expected_output, coming)):
                self._full_at = len(self.running)
                break
            self.running[sequence], self.prefilling[sequence] = table, None
            coming.update(prefix.key for prefix in sequence.prefixes)
            admitted.append(self.waiting.popleft())
        return admitted

    def schedule(self, max_prefills: int | None = None, max_decodes: int | None = None) -> ScheduledStep:
        """Chooses the next step's chunks and decodes, and allocates their pages. After a failure, only one kind."""
        self._grow()
        step, retry_size = ScheduledStep(), min(self.retries.values(), default=None)
        if retry_size and (suspects := [other for other in self.retries if other in self.decoding]):
            suspects.sort(key=self.retries.__getitem__)
            step.decodes = suspects[: min(self.retries[suspects[0]], max_decodes or len(suspects))]
            return step
        is_mixed = not (retry_size or max_prefills or max_decodes)
        max_prefills = retry_size or max_prefills or self.allocator.rows
        max_prefills = min(max_prefills, MAX_CHUNKS_WITH_STATE) if self.allocator.has_state else max_prefills
        self._add_prefills(step, self._budget - len(self.decoding) * is_mixed, max_prefills)
        if is_mixed or not step.prefills:
            step.decodes = list(islice(self.decoding, max_decodes))
        return step

    def add_drafts(self, step: ScheduledStep, drafts: list[list[int]]) -> None:
        """A draft is cut to its sequence's limit and the step's budget, and dropped if there are no pages for it."""
        budget, kept = self._budget - len(step.decodes), []
        for sequence, draft in zip(step.decodes, drafts, strict=True):
            draft, length = draft[: min(budget, sequence.max_new_tokens - 1)], sequence.length
            has_pages = draft and self.allocator.extend(self.running[sequence], length - 1, length, len(draft))
            kept.append(draft if has_pages else [])
            budget -= len(kept[-1])
        step.drafts = kept if any(kept) else []

    def decodes_of(self, sequences: list[Sequence]) -> Decodes:
        slots = np.fromiter(map(self.decoding.__getitem__, sequences), int, len(sequences))
        return Decodes(slots, self._starts[slots], self._shifts[slots], self._shared_pages[slots])

    def inputs(self, step: ScheduledStep) -> Step:
        decodes = self.decodes_of(step.decodes)._replace(drafts=step.drafts) if step.decodes else None
        return Step(list(step.prefills.values()), decodes, self.allocator.take_update())

    def advance(self, step: ScheduledStep, decodes: Decodes | None) -> None:
        """Moves positions on as soon as a step is launched, and frees the sequences that reach their limit in it."""
        if decodes:
            self._starts[decodes.slots] += 1
            # The 2 are this step's input token and the token that it samples.
            for index in np.flatnonzero(decodes.starts + 2 >= self._max_lengths[decodes.slots]).tolist():
                self.release(step.decodes[index], has_ended=True)
        for sequence, chunk in step.prefills.items():
            sequence.prefilled = chunk.start + len(chunk.tokens)
            self.prefix_cache.keep(sequence, self.running[sequence])
            self.allocator.release_behind(self.running[sequence], sequence.prefilled)
            if sequence not in step.unfinished:
                self._start_decoding(sequence)
        for sequence in step.sequences if self.retries else ():
            if sequence not in step.unfinished:
                self.retries.pop(sequence, None)

    def accept(self, sequence: Sequence, drafted_tokens: int) -> None:
        if sequence in self.decoding:
            self._starts[self.decoding[sequence]] += drafted_tokens

    def undo(self, step: ScheduledStep, retries: dict[Sequence, int]) -> None:
        """Rolls back a failed step. KV writes can be repeated, but sequences with recurrent state are preempted."""
        invalid = set(step.decodes if self.allocator.has_state else ()).union(self.prefilling)
        for sequence in [sequence for sequence in reversed(self.running) if sequence in invalid]:
            self._preempt(sequence)
        while self.prefix_cache.evict():
            pass
        for table in self.running.values():
            self.allocator.resend(table)
        self.retries |= retries
        # Retries go first, so that a second failure spoils as little as can be.
        self.waiting = deque(sorted(self.waiting, key=lambda sequence: sequence not in self.retries))

    def release(self, sequence: Sequence, has_ended: bool = False) -> None:
        """Frees a sequence's pages and slot, if it has any. Its row's later requests may keep the pages."""
        if table := self.running.pop(sequence, None):
            if has_ended and sequence.row:
                computed = int(self._starts[table.slot]) if sequence in self.decoding else sequence.prefilled
                self.prefix_cache.keep_ended(sequence, table, computed)
            else:
                self.allocator.release(table)
            self.prefix_cache.drop_claim(sequence)
            self.prefilling.pop(sequence, None)
            self.decoding.pop(sequence, None)

    def finish(self, sequence: Sequence) -> None:
        self.retries.pop(sequence, None)
        if sequence in self.running:
            self.release(sequence, has_ended=sequence.output.has_ended)
        elif not sequence.prefilled and sequence in self.waiting:  # preempted while its last token was on the device
            self.waiting.remove(sequence)

    def _wants_group(self, max_running: int, one_at_a_time: bool) -> bool:
        if self.prefilling:
            due = sum(other.length - max(other.prefilled, other.prefix_length) for other in self.prefilling)
            return not one_at_a_time and due < self._budget - len(self.decoding)
        full = min(max_running, self._full_at)
        least = max(full * self._limits.admission_share, 1 if self.running else 0)
        return full - len(self.running) >= min(least, len(self.waiting))

    def _reserve(self, sequence: Sequence, expected_output: int, coming: set[bytes]) -> BlockTable | None:
        """`coming` are the keys of the prefixes that other sequences will have computed first."""
        cached = self.prefix_cache.tables
        shared = next(
            (prefix.length for prefix in sequence.prefixes if prefix.key in cached or prefix.key in coming), 0
        )
        expected = max(sequence.length, len(sequence.prompt) + min(sequence.output_limit - 1, expected_output))
        while not (table := self.allocator.reserve(expected, shared)):
            if not self.prefix_cache.evict(sparing=chain(self.prefilling, [sequence])):
                break
        return table

    def _grow(self) -> None:
        """Gives a new page to each decoding sequence that has filled its last one."""
        sequences = list(self.decoding)
        starts = self._starts[np.fromiter(self.decoding.values(), int, len(sequences))]
        due = np.flatnonzero(starts % self.allocator.page_size == 0)
        for index, start in zip(due.tolist(), starts[due].tolist(), strict=True):
            while (table := self.running.get(sequences[index])) and not self.allocator.extend(table, start, start + 1):
                self._free_pages()

    def _free_pages(self) -> None:
        if not self.prefix_cache.evict():
            self._preempt(next(reversed(self.running)))
            self._full_at = len(self.running)

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.prefilled = sequence.shared_length = sequence.reused_tokens = 0
        self.waiting.appendleft(sequence)

    def _add_prefills(self, step: ScheduledStep, budget: int, max_prefills: int) -> None:
        # A step's logits may take twice the room of a full batch's.
        cache, spare_lines = self.prefix_cache, max(self.allocator.rows, self.allocator.page_size)
        for sequence in list(self.prefilling):
            if budget <= 0 or len(step.prefills) == max_prefills:
                return
            if self.decoding and sequence.media and sequence.media.ready and not sequence.media.ready.query():
                return  # the others decode while the vision tower works beside them
            if sequence not in self.running or (not sequence.prefilled and cache.is_coming(sequence)):
                continue
            if sequence.prefixes and not cache.make_room(sequence, self.prefilling) and step.prefills:
                continue  # the prefixes that are in the way will have been used by the next step
            table = self.running[sequence]
            if not sequence.prefilled:
                cache.resume(sequence, table)
            start, is_alone = sequence.prefilled, not (step.prefills or self.decoding)
            stop = min(cache.claim(sequence) or sequence.length, start + min(budget, sequence.max_chunk or budget))
            earlier = 0
            if start >= sequence.choice_start and sequence.output.branch.scored:
                # Each of these tokens reads its own window, and a page more than one window always fits.
                stop = min(stop, start + min(self.allocator.page_size, 1 + spare_lines))
                spare_lines -= (earlier := stop - start - 1)
            elif sequence.output.branch.scored:
                stop = min(stop, sequence.choice_start)
            if (stop := _outside_pictures(sequence, start, stop, is_alone)) == start:
                return
            while not self.allocator.extend(table, start, stop - earlier, earlier):
                if is_alone:
                    self._free_pages()
                if sequence not in self.running or not (is_alone or cache.evict(sparing=self.prefilling)):
                    return
            step.prefills[sequence] = Chunk(sequence.tokens(start, stop), start, table.slot, sequence.media, earlier)
            step.unfinished |= {sequence} if stop < sequence.length else set()
            budget -= stop - start

    def _start_decoding(self, sequence: Sequence) -> None:
        if sequence.max_new_tokens == 1:
            return self.release(sequence, has_ended=True)
        del self.prefilling[sequence]
        slot = self.decoding[sequence] = self.running[sequence].slot
        self._starts[slot], self._max_lengths[slot] = sequence.prefilled, len(sequence.prompt) + sequence.output_limit
        self._shifts[slot] = sequence.media.position_shift if sequence.media else 0
        # Decoding reads one of its prefixes together with the other sequences: the one that saves most.
        size = self.allocator.page_size
        shared = [
            (prefix.length // size, prefix.rows)
            for prefix in sequence.prefixes
            if prefix.length <= sequence.shared_length
        ]
        self._shared_pages[slot] = max(shared, key=lambda pair: pair[0] * (pair[1] - 1), default=(0, 0))[0]
        return None


def _outside_pictures(sequence: Sequence, start: int, stop: int, is_alone: bool) -> int:
    """Keeps a chunk from ending inside a picture with bidirectional attention.

    If the chunk starts with that picture, it waits for a later step, or exceeds the budget if it is alone in this one.
    """
    if not (sequence.media and sequence.media.two_way):
        return stop
    indices = sequence.media.indices
    for picture in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
        if picture[0] < stop <= picture[-1]:
            return int(picture[-1]) + 1 if picture[0] == start and is_alone else int(picture[0])
    return stop
