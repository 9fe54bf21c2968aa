"""The engine's bookkeeping, on thousands of schedules, with a decoder whose answers depend on its pages."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine.answers import Rules
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.opening import opening_rows
from shardgen.engine.planner import Limits
from shardgen.engine.scheduler import Scheduler
from shardgen.models.decoder import CacheSpec
from shardgen.records import SCRATCH, EmbeddedMedia, Mark, Prepared
from support.families import Oracle
from support.jobs import Events

END, PAGE, WINDOW = 0, 4, 6


def alone(request):
    context = [-token if request.media else token for token in request.tokens]
    while len(context) < request.length + request.max_new_tokens and (len(context) == request.length or context[-1]):
        context.append(hash((*context[-WINDOW:], *context, sum(context))) % 11)
    return context[request.length :]


class PagedFake:
    """Reads each row's context back from its pages and slot, so one that is shared or lost changes the answer."""

    def __init__(self, fault=lambda stage, rows: None, recurrent=True):
        self.spec = CacheSpec(PAGE, (WINDOW, None), (1, 1), slot_bytes=int(recurrent))
        self.cells, self.sums, self.fault, self.steps, self.embedded = {}, {}, fault, [], []

    def embed_media(self, requests):
        self.fault("vision", [request.tokens for request in requests])
        self.embedded += [request.key for request in requests]
        return [EmbeddedMedia(request.length, None) for request in requests]  # it negates the prompt

    def media_work(self, request):
        return 100

    def forget_media(self):
        pass

    def step(self, spans, choose, pad_to=0):
        assert [span.is_prompt for span in spans] == sorted((span.is_prompt for span in spans), reverse=True)
        runs, contexts = [], []
        for span in spans:
            self.sums[span.slot], run = self.sums[(span.past or span).slot] if span.start else 0, []
            for pool, table in enumerate(span.past.pages if span.past else ()):
                last = span.start // PAGE
                for offset in range(span.start % PAGE):
                    self.cells[pool, span.pages[pool][last], offset] = self.cells[pool, table[last], offset]
            for place, token in enumerate(span.tokens, span.start):
                value = -token if place < (span.media.indices if span.media else 0) else token
                for pool, table in enumerate(span.pages):
                    self.cells[pool, table[place // PAGE], place % PAGE] = value
            for place, token in enumerate(span.tokens, span.start):
                if run and run[-1] != token:
                    break
                self.sums[span.slot] += -token if place < (span.media.indices if span.media else 0) else token
                if not span.is_prompt or place == span.start + len(span.tokens) - 1:
                    context = self._read(span, place + 1, 1, 10**6)
                    total = self.sums[span.slot] if self.spec.slot_bytes else sum(context)
                    contexts += [] if run else [context]
                    run.append(hash((*self._read(span, place + 1, 0, WINDOW), *context, total)) % 11)
            runs.append(run)
        for stage, own in itertools.groupby(
            contexts, lambda context: "decode" if abs(context[-1]) < 100 else "prefill"
        ):
            self.fault(stage, list(own))
        self.steps.append((len(spans), sum(len(span.tokens) for span in spans), pad_to))
        return runs

    def _read(self, span, length, pool, window):
        table = span.pages[pool]
        places = range(max(0, length - window), length)
        assert SCRATCH not in [table[place // PAGE] for place in places]
        return [self.cells[pool, table[place // PAGE], place % PAGE] for place in places]


def request(key, length, limit, media=False):
    return Prepared(key, [100 + key] * length, limit, {"pixels": torch.zeros(1, 1)} if media else {})


def run(requests, limits, pages, decoder, window=1000, sliding_pages=100, drafts=False):
    events, completions, waiting = Events(), [], list(requests)
    truths = [alone(request) + [1] * 9 for request in requests] if drafts else None
    drafter = Oracle(lambda row, place: truths[row.key][place]) if drafts else None
    engine = ContinuousEngine(
        decoder, (sliding_pages, pages), Rules(frozenset([END])), limits, events, lambda: None, print, drafter
    )
    for _ in range(20_000):
        if not engine.has_waiting:
            engine.add(waiting[:window])
            del waiting[:window]
        if not engine.busy:
            break
        completions += engine.step()
        scheduler = engine.scheduler
        allocator, holdings = (
            scheduler.allocator,
            [*scheduler.running.values(), *(own.holding for own in scheduler.kept.values())],
        )
        for index, pool in enumerate(allocator.pools):
            held = [page for holding in holdings for page in holding.tables[index] if page != SCRATCH]
            assert len(set(held)) == pool.total - pool.free and set(held) <= set(range(pool.total))
        assert all(
            len(set(holding.tables[0]) - {SCRATCH}) <= 3 + drafts for holding in holdings
        )  # the window's, at most
        slots = [holding.slot for holding in holdings if holding.slot != SCRATCH] + allocator.free_slots
        assert sorted(slots + allocator.free_prefix_slots) == list(
            range(limits.batch_size + decoder.spec.prefix_slots(limits.batch_size))
        )
    assert not engine.scheduler.running
    assert sorted(completion.key for completion in completions) == [request.key for request in requests]
    return sorted(completions, key=lambda completion: completion.key), events


shapes = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 25), st.booleans()), min_size=1, max_size=30)
any_limits = st.builds(
    Limits,
    st.integers(1, 12),
    st.integers(1, 200),
    st.floats(1, 4),
    pad_batch_power2=st.booleans(),
    opening_tokens=st.none() | st.integers(1, 60),
)


@given(shapes, any_limits, st.integers(1, 60), st.integers(1, 30), st.integers(3, 30), st.booleans())
def test_pages_are_conserved_and_answers_do_not_depend_on_the_schedule(shapes, limits, pages, window, sliding, drafts):
    requests = [request(key, *shape) for key, shape in enumerate(shapes)]
    decoder = PagedFake()
    completions, events = run(requests, limits, pages, decoder, window, sliding, drafts)
    for asked, completion in zip(requests, completions, strict=True):
        expected = alone(asked)
        if asked.length + len(expected) - 1 <= pages * PAGE:
            assert (completion.tokens, completion.failure) == (expected, None)
        else:
            assert completion.failure.status == "oom"
    reported = [count for event in events.named("generation_end") for count in event["generated_tokens"]]
    assert sorted(reported) == sorted(len(completion.tokens) for completion in completions if completion.tokens)
    assert len(decoder.embedded) == len(set(decoder.embedded))  # a row that is put out keeps its embedding


@given(shapes, any_limits, st.floats(0, 1), st.integers(), st.booleans(), st.data())
def test_every_request_gets_one_result_under_any_pattern_of_faults(shapes, limits, chance, seed, recurrent, data):
    requests = [request(key, *shape) for key, shape in enumerate(shapes)]
    faults = st.tuples(st.sampled_from(["vision", "prefill", "decode"]), st.sampled_from(["oom", "error"]))
    doomed, rng = data.draw(st.dictionaries(st.integers(0, len(shapes) - 1), faults)), random.Random(seed)

    def fault(stage, contexts):
        for context in contexts:
            where, status = doomed.get(abs(context[0]) - 100, (None, None))
            if where == stage:
                raise torch.OutOfMemoryError("injected") if status == "oom" else ValueError("injected")
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    completions, _ = run(requests, limits, 200, PagedFake(fault, recurrent), drafts=seed % 2)
    for asked, completion in zip(requests, completions, strict=True):
        where, status = doomed.get(asked.key, (None, None))
        if {"vision": asked.media, "prefill": True, "decode": len(alone(asked)) > 1, None: False}[where]:
            assert completion.failure.status == status and where in completion.failure.cause
        else:
            assert (completion.tokens, completion.failure) == (alone(asked), None)


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=3), st.integers(1, 9)), min_size=1, max_size=25),
    any_limits,
    st.integers(24, 90),
    st.integers(3, 30),
    st.booleans(),
    st.floats(0, 0.5),
    st.integers(),
)
def test_shared_prefixes_change_no_answer_under_eviction_faults_and_drafts(
    paths, limits, pages, sliding, recurrent, chance, seed
):
    # Each prompt is a path through a tree of stretches, which end inside pages and on their borders.
    prompts = [[*(100 + turn for turn in path for _ in range(17 + turn)), *[200 + own] * own] for path, own in paths]
    requests, rng = [Prepared(key, tokens, 12) for key, tokens in enumerate(prompts)], random.Random(seed)

    def fault(stage, contexts):
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    completions, _ = run(requests, limits, pages, PagedFake(fault, recurrent), 1 + seed % 30, sliding, drafts=seed % 2)
    assert [(own.tokens, own.failure) for own in completions] == [(alone(request), None) for request in requests]


def test_a_shared_prefix_is_prefilled_once_also_across_windows():
    decoder = PagedFake()
    run([Prepared(key, [100] * 50 + [200 + key], 1) for key in range(12)], Limits(4, 1000, 2), 100, decoder, window=4)
    assert sum(tokens for _, tokens, _ in decoder.steps) == 50 + 12


def test_new_rows_join_while_others_are_decoding():
    decoder = PagedFake()
    run([request(key, 5, 20) for key in range(40)], Limits(4, 100, 2), 100, decoder)
    mixed = [(rows, tokens) for rows, tokens, _ in decoder.steps if rows < tokens < 5 * rows]
    last_prefill = max(index for index, (rows, tokens, _) in enumerate(decoder.steps) if tokens > rows)
    assert mixed and {rows for rows, _, _ in decoder.steps[:last_prefill]} == {4}


def test_a_high_limit_reserves_no_pages():
    decoder = PagedFake()
    run([request(key, 3, 10_000) for key in range(8)], Limits(8, 100, 2), 100, decoder)
    assert decoder.steps[0][0] == 8


def test_shape_padding_fixes_a_prefills_token_count():
    decoder, limits = PagedFake(), Limits(8, 100, 2, padding_multiple=8, pad_batch_power2=True)
    _, events = run([request(key, 5 + key, 1) for key in range(3)], limits, 100, decoder)
    assert decoder.steps == [(3, 18, 32)]
    (event,) = events
    assert (event["batch_size"], event["padded_batch_size"], event["input_width"]) == (3, 4, 8)


def test_with_a_fixed_row_count_groups_wait_until_they_can_be_full():
    limits = Limits(12, 1000, 2, fixed_batch_size=8)
    _, events = run([request(key, 5, 20) for key in range(40)], limits, 100, PagedFake())
    assert [event["batch_size"] for event in events] == [8] * 5


@pytest.mark.parametrize(("rows", "first"), [(100, 3), (10, 10)])
def test_a_few_rows_go_first_unless_the_job_is_too_small_to_afford_it(rows, first):
    decoder, requests = PagedFake(), [request(key, 10, 9) for key in range(rows)]
    run(requests, Limits(50, 1000, 2, opening_tokens=35), 1000, decoder, sliding_pages=1000)
    sizes, shortest = [size for size, _, _ in decoder.steps], min(len(alone(own)) for own in requests[-first:])
    assert sizes[:shortest] == [first] * shortest and max(sizes) == min(rows, 50)


def test_the_opening_counts_a_shared_prefix_or_picture_once():
    def first_rows(prefix, picture):
        marks = [[Mark(0, 1, bytes([picture(key)] * 8))] for key in range(200)]
        rows = [
            Prepared(key, [0, *[prefix(key)] * 39, key, 0], 1, {"": torch.ones(1)}, marks=marks[key])
            for key in range(200)
        ]
        (scheduler := Scheduler(None, None)).add(rows, Rules(frozenset()))
        return opening_rows(scheduler.waiting, 200, lambda request: 100)

    assert first_rows(int, int) == 1  # 142 each
    assert first_rows(int, lambda key: 0) == 2  # 100, and 42 each
    assert first_rows(lambda key: 0, lambda key: 0) == 30  # 140, and 2 each
