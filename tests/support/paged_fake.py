"""A decoder whose answers depend on all of its pages and state, and a run of the real engine over it."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.sizing import CacheSizer
from shardgen.kernels.step import SCRATCH
from shardgen.models.decoder import CacheSize, CacheSpec
from shardgen.types.prepared import EmbeddedMedia, PreparedRequest
from support.families import Oracle
from support.jobs import Events

END, PAGE, WINDOW = 0, 4, 6
# A chunk reads one window and writes another.
MIN_SLIDING_PAGES = 6


def request(key, length, limit, media=False):
    return PreparedRequest(key, [100 + key] * length, limit, {"pixels": torch.zeros(1, 1)} if media else {})


def alone(request):
    context = [-token if request.media else token for token in request.tokens]
    while len(context) < request.length + request.max_new_tokens and (len(context) == request.length or context[-1]):
        context.append(hash((*context[-WINDOW:], *context, sum(context))) % 11)
    return context[request.length :]


class PagedFake:
    """Reads each sequence's context back from its pages and slot, so one that is shared or lost changes the answer.

    With `lags`, its tokens are never ready until they are waited for, as on a busy GPU.
    """

    def __init__(self, fault=lambda stage, rows: None, recurrent=True, lags=True):
        self.spec = CacheSpec(PAGE, (WINDOW, None), (1, 1), slot_bytes=int(recurrent))
        self.fault, self.lags, self.steps, self.tried, self.embedded, self.calls = fault, lags, [], [], [], []
        self.release()

    def allocate(self, size):
        self.size = size

    def release(self):
        self.cells, self.sums, self.tables, self.last_tokens, self.negated = {}, {}, {}, {}, {}

    def embed_media(self, requests):
        self.fault("vision", [request.tokens for request in requests])
        self.embedded += [request.key for request in requests]
        return [EmbeddedMedia(request.length, None) for request in requests]  # it negates the prompt

    def forget_media(self):
        pass

    def forward(self, step):
        decodes = step.decodes
        drafts = (decodes.drafts or [[]] * len(decodes.slots)) if decodes else []
        assert not (step.chunks and any(drafts))
        tokens = sum(len(chunk.tokens) for chunk in step.chunks) + sum(1 + len(draft) for draft in drafts)
        self.tried.append(tokens)
        self.fault("update", [[]] * (len(step.chunks) + len(drafts)))
        self._update(step.cache_update)
        lines, contexts = [], {"prefill": [], "decode": []}
        for chunk in step.chunks:
            negated = chunk.media.indices if chunk.media else 0
            values = [-token if place < negated else token for place, token in enumerate(chunk.tokens, chunk.start)]
            self._read(chunk.slot, chunk.start, 0, WINDOW - 1)  # what its first token attends to must be there
            self.sums[chunk.slot] = (self.sums.get(chunk.slot, 0) if chunk.start else 0) + sum(values)
            self._write(chunk.slot, chunk.start, values)
            lines.append(self._next_token(chunk.slot, chunk.start + len(values), self.sums[chunk.slot]))
            contexts["prefill"].append(self._read(chunk.slot, chunk.start + len(values), 1))
        for slot, start, draft in zip(decodes.slots, decodes.starts, drafts, strict=True) if decodes else ():
            self._write(slot, start, [self.last_tokens[slot], *draft])
            self.sums[slot] += self.last_tokens[slot]
            lines += [
                self._next_token(slot, start + 1 + n, self.sums[slot] + sum(draft[:n])) for n in range(len(draft) + 1)
            ]
            contexts["decode"].append(self._read(slot, start + 1, 1))
        for stage, seen in contexts.items():
            self.fault(stage, seen)
        self.steps.append((len(step.chunks) + len(drafts), tokens))
        self.calls.append("forward")
        for chunk in step.chunks:  # after all the others
            stop, total = chunk.start + len(chunk.tokens), self.sums[chunk.slot]
            lines += [
                self._next_token(chunk.slot, stop - back, total - sum(chunk.tokens[-back:]))
                for back in range(chunk.earlier_logits, 0, -1)
            ]
        slots = [chunk.slot for chunk in step.chunks] + (list(decodes.slots) if decodes else [])
        return SimpleNamespace(logits=lines, slots=slots, drafts=[[]] * len(step.chunks) + list(drafts))

    def commit(self, forward, tokens):
        runs, tokens = [], list(tokens)
        for slot, draft in zip(forward.slots, forward.drafts, strict=True):
            chosen, tokens = tokens[: len(draft) + 1], tokens[len(draft) + 1 :]
            runs.append(chosen[: 1 + next((n for n, token in enumerate(draft) if token != chosen[n]), len(draft))])
            self.sums[slot] += sum(runs[-1][:-1])
            self.last_tokens[slot] = runs[-1][-1]
        is_ready = not self.lags or any(forward.drafts)
        return SimpleNamespace(is_ready=lambda: is_ready, wait=lambda: self.calls.append("wait") or runs)

    def _update(self, update):
        for pool, slot, first, pages in update.tables:
            self.tables |= {(pool, slot, index): page for index, page in enumerate(pages, first)}
        self.sums |= {target: self.sums.get(source) for target, source in update.state_copies.items()}
        self.cells |= {
            (pool, target, offset): self.cells.get((pool, source, offset))
            for pool, copies in update.page_copies.items()
            for target, source in copies.items()
            for offset in range(PAGE)
        }

    def _write(self, slot, start, values):
        for place, value in enumerate(values, start):
            for pool in (0, 1):
                self.cells[pool, self.tables[pool, slot, place // PAGE], place % PAGE] = value

    def _read(self, slot, length, pool, window=10**6):
        places = range(max(0, length - window), length)
        pages = [self.tables[pool, slot, place // PAGE] for place in places]
        assert SCRATCH not in pages
        return [self.cells[pool, page, place % PAGE] for page, place in zip(pages, places, strict=True)]

    def _next_token(self, slot, length, total):
        context = self._read(slot, length, 1)
        return (
            hash((*self._read(slot, length, 0, WINDOW), *context, total if self.spec.slot_bytes else sum(context))) % 11
        )


def score(logits, tokens, pairs, top):
    """A token's log probability stands for its line, which stands for the whole context."""
    rows = [[100 * logits[line] + token] for line, token in [*enumerate(tokens or ()), *pairs]]
    return SimpleNamespace(wait=lambda: rows)


def check_books(scheduler):
    """Every page and slot is held or free, and never both."""
    allocator, tables = scheduler.allocator, [*scheduler.running.values(), *scheduler.prefix_cache.tables.values()]
    tables += [one.table for row in scheduler.prefix_cache._ended.values() for one in row if one.table]
    for index, pool in enumerate(allocator.pools):
        held = {page for table in tables for page in table.pages[index]} - {SCRATCH}
        assert len(held) == pool.total - pool.free and held <= set(range(pool.total))
        assert pool.reserved == sum(table.reserved[index] for table in tables)
    assert all(len(set(table.pages[0]) - {SCRATCH}) <= MIN_SLIDING_PAGES for table in tables)
    slots = (
        [table.slot for table in tables if table.slot != SCRATCH] + allocator.free_slots + allocator.free_prefix_slots
    )
    assert sorted(slots) == list(range(len(slots))) and len(slots) >= allocator.rows


def run(requests, limits, pages, decoder, window=1000, sliding_pages=100, drafts=False, memory=None, later=()):
    """The completions by key, and the events. `window` requests are added at a time.

    `later` has, by a request's key, the one of its row that is added when it ends.
    """
    events, completions, waiting, later = Events(), [], list(requests), dict(later)
    requests = sorted([*requests, *later.values()], key=lambda request: request.key)
    truths = {request.key: alone(request) + [1] * 9 for request in requests} if drafts else None
    drafter = Oracle(lambda row, place: truths[row.key][place]) if drafts else None
    sizer = CacheSizer(decoder.spec, CacheSize(limits.batch_size, (sliding_pages, pages)), memory)
    by_key = {one.key: replace(one, params=replace(one.params, end_tokens=frozenset([END]))) for one in requests}
    waiting = [replace(one, params=by_key[one.key].params) for one in waiting]
    engine = ContinuousEngine(decoder, sizer, limits, events, lambda _: None, lambda *given: given[2], score, drafter)
    for _ in range(20_000):
        if not engine.has_waiting:
            engine.add(waiting[:window])
            del waiting[:window]
        if not engine.busy:
            break
        completions += (ended := engine.step())
        engine.add([by_key[later[one.key].key] for one in ended if one.key in later], goes_first=True)
        for one in ended:
            if one.key not in later:
                engine.forget(by_key[one.key].row)
        check_books(engine.scheduler)
    assert not engine.busy and max(decoder.tried, default=0) <= limits.max_padded_tokens
    assert sorted(completion.key for completion in completions) == [request.key for request in requests]
    return sorted(completions, key=lambda completion: (completion.key, completion.branch)), events
