"""The engine's bookkeeping, on thousands of schedules, with a decoder whose answers depend on its pages."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine import continuous, sizing
from shardgen.engine.choices import Choices
from shardgen.engine.planner import Limits
from shardgen.engine.sizing import CacheMemory
from shardgen.types.prepared import Branch, MediaPlaceholder, PreparedRequest, SamplingParams
from support import paged_fake
from support.paged_fake import MIN_SLIDING_PAGES, PAGE, PagedFake, alone, request, run

shapes = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 25), st.booleans()), min_size=1, max_size=30)
any_limits = st.builds(Limits, st.integers(1, 12), st.integers(1, 200), st.floats(1, 4))


@given(shapes, any_limits, st.integers(1, 60), st.integers(1, 30), st.integers(MIN_SLIDING_PAGES, 30), st.booleans())
def test_pages_are_conserved_and_answers_do_not_depend_on_the_schedule(shapes, limits, pages, window, sliding, drafts):
    requests = [request(key, *shape) for key, shape in enumerate(shapes)]
    decoder = PagedFake(lags=window % 3)
    completions, events = run(requests, limits, pages, decoder, window, sliding, drafts)
    for asked, completion in zip(requests, completions, strict=True):
        expected = alone(asked)
        if asked.length + len(expected) - 1 <= pages * PAGE:
            assert (completion.tokens, completion.failure) == (expected, None)
        else:
            assert completion.failure.status == "oom"
    reported = [count for event in events.named("generation_end") for count in event["generated_tokens"]]
    assert sorted(reported) == sorted(len(completion.tokens) for completion in completions if completion.tokens)
    assert len(decoder.embedded) == len(set(decoder.embedded))  # a row that is preempted keeps its embedding


@given(shapes, any_limits, st.floats(0, 1), st.integers(), st.booleans(), st.data())
def test_every_request_gets_one_result_under_any_pattern_of_faults(shapes, limits, chance, seed, recurrent, data):
    requests = [request(key, *shape) for key, shape in enumerate(shapes)]
    faults = st.tuples(st.sampled_from(["vision", "prefill", "decode"]), st.sampled_from(["oom", "error"]))
    doomed, rng = data.draw(st.dictionaries(st.integers(0, len(shapes) - 1), faults)), random.Random(seed)

    def fault(stage, contexts):
        for context in filter(None, contexts):
            where, status = doomed.get(abs(context[0]) - 100, (None, None))
            # A preempted sequence's output goes through prefill again.
            if where == (stage if stage == "vision" else "decode" if abs(context[-1]) < 100 else "prefill"):
                raise torch.OutOfMemoryError("injected") if status == "oom" else ValueError("injected")
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    completions, _ = run(requests, limits, 200, PagedFake(fault, recurrent, lags=seed % 3), drafts=seed % 2)
    for asked, completion in zip(requests, completions, strict=True):
        where, status = doomed.get(asked.key, (None, None))
        if {"vision": asked.media, "prefill": True, "decode": len(alone(asked)) > 1, None: False}[where]:
            assert completion.failure.status == status
            assert where in completion.failure.message or (recurrent and where == "decode")
        else:
            assert (completion.tokens, completion.failure) == (alone(asked), None)


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=3), st.integers(1, 9)), min_size=1, max_size=25),
    any_limits,
    st.integers(24, 90),
    st.integers(MIN_SLIDING_PAGES, 30),
    st.booleans(),
    st.floats(0, 0.5),
    st.integers(),
)
def test_shared_prefixes_change_no_answer_under_eviction_faults_and_drafts(
    paths, limits, pages, sliding, recurrent, chance, seed
):
    # Each prompt is a path through a tree of stretches, which end inside pages and on their borders.
    prompts = [[*(100 + turn for turn in path for _ in range(17 + turn)), *[200 + own] * own] for path, own in paths]
    requests, rng = [PreparedRequest(key, tokens, 12) for key, tokens in enumerate(prompts)], random.Random(seed)

    def fault(stage, contexts):
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    decoder = PagedFake(fault, recurrent, lags=seed % 3)
    completions, _ = run(requests, limits, pages, decoder, 1 + seed % 30, sliding, drafts=seed % 2)
    assert [(own.tokens, own.failure) for own in completions] == [(alone(request), None) for request in requests]


@given(
    st.lists(
        st.tuples(st.integers(14, 30), st.integers(1, 14), st.lists(st.integers(0, 9), max_size=3)),
        min_size=1,
        max_size=12,
    ),
    any_limits,
    st.integers(30, 90),
    st.integers(MIN_SLIDING_PAGES, 30),
    st.floats(0, 0.3),
    st.integers(),
)
def test_going_on_from_an_ended_sequence_changes_no_answer(rows, limits, pages, sliding, chance, seed):
    """Each later request has the one before it, with its answer, less some tokens at the end."""
    firsts, later, rng = [], {}, random.Random(seed)
    for row, (length, limit, cuts) in enumerate(rows):
        firsts.append(last := PreparedRequest(10 * row, [100] * 12 + [200 + row % 3] * (length - 12), limit, row=row))
        for cut in cuts:
            tokens = [*last.tokens, *alone(last)][: -cut or None] + [300] * 3
            later[last.key] = last = replace(last, key=last.key + 1, tokens=tokens)

    def fault(stage, contexts):
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    decoder = PagedFake(fault, recurrent=seed % 5 == 0, lags=seed % 3)
    completions, _ = run(firsts, limits, pages, decoder, 1 + seed % 7, sliding, drafts=seed % 2, later=later)
    expected = sorted([*firsts, *later.values()], key=lambda request: request.key)
    assert [(own.tokens, own.failure) for own in completions] == [(alone(request), None) for request in expected]


def test_a_shared_prefix_is_prefilled_once_also_across_windows():
    decoder = PagedFake()
    run(
        [PreparedRequest(key, [100] * 50 + [200 + key], 1) for key in range(12)],
        Limits(4, 1000, 2),
        100,
        decoder,
        window=4,
    )
    assert sum(tokens for _, tokens in decoder.steps) == 50 + 12


def test_new_rows_join_while_others_are_decoding():
    decoder = PagedFake(lags=False)
    run([request(key, 5, 20) for key in range(40)], Limits(4, 100, 2), 100, decoder)
    mixed = [(rows, tokens) for rows, tokens in decoder.steps if rows < tokens < 5 * rows]
    last_prefill = max(index for index, (rows, tokens) in enumerate(decoder.steps) if tokens > rows)
    assert mixed and {rows for rows, _ in decoder.steps[:last_prefill]} == {4}


def test_a_high_limit_reserves_only_the_pages_of_a_typical_output():
    decoder = PagedFake()
    run([request(key, 3, 10_000) for key in range(8)], Limits(8, 100, 2), 8 * 66, decoder)
    assert decoder.steps[0][0] == 8


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setattr(paged_fake, "END", 99)


def test_a_step_is_launched_before_the_tokens_of_the_one_before_are_waited_for(endless):
    run([request(0, 5, 3)], Limits(4, 100, 2), 100, decoder := PagedFake())
    assert decoder.calls == ["forward", "forward", "wait", "forward", "wait", "wait"]


def test_a_long_prompt_is_cut_into_chunks_that_fill_steps_beside_the_decodes(endless):
    requests = [request(key, 2, 30) for key in range(4)] + [request(4, 100, 1)]
    run(requests, Limits(8, 24, 2), 200, decoder := PagedFake(), window=4)
    assert decoder.tried[:7] == [8, 24, 24, 24, 24, 24, 4]


def test_the_budget_counts_only_computed_tokens_and_groups_keep_their_rectangle():
    requests = [PreparedRequest(key, [100] * 400 + [200 + key] * 10, 1) for key in range(64)]
    _, events = run(requests, Limits(64, 1640, 2), 2000, decoder := PagedFake(), sliding_pages=1000)
    assert decoder.tried == [400, 640]
    assert {(event["batch_size"], event["input_width"]) for event in events} == {(4, 410)}


@pytest.mark.parametrize("recurrent", [True, False])
def test_one_oom_in_a_mixed_step_costs_one_split_and_no_step_passes_the_budget(endless, recurrent):
    def fault(stage, contexts):
        if stage == "decode" and len(contexts) > 40 and not failed:
            failed.append(len(decoder.steps))
            raise torch.OutOfMemoryError("injected")

    failed, decoder = [], PagedFake(fault, recurrent)
    _, events = run([request(key, 20, 30) for key in range(64)], Limits(64, 160, 2), 2000, decoder, sliding_pages=500)
    assert [event["stage"] for event in events.named("oom_split")] == ["prefill"]
    assert max(rows for rows, _ in decoder.steps[failed[0] :]) == 64


def test_a_prompt_that_runs_out_of_memory_alone_goes_in_shorter_chunks(monkeypatch):
    def fault(stage, contexts):
        if decoder.tried[-1] > 30:
            raise torch.OutOfMemoryError("injected")

    monkeypatch.setattr(continuous, "MIN_CHUNK_TOKENS", 10)
    decoder = PagedFake(fault)
    (completion,), _ = run([asked := request(0, 100, 3)], Limits(4, 200, 2), 100, decoder)
    assert completion.tokens == alone(asked) and decoder.tried[:6] == [100, 50, 25, 25, 25, 25]


def test_rows_are_admitted_by_free_memory_so_none_is_prefilled_twice(endless):
    run([request(key, 8, 33) for key in range(30)], Limits(64, 1000, 2), 100, decoder := PagedFake())
    assert max(rows for rows, _ in decoder.steps) == 10 and sum(decoder.tried) == 30 * 40


def test_memory_is_divided_anew_when_the_lengths_change(endless, monkeypatch):
    monkeypatch.setattr(sizing, "MIN_ROWS", 8)
    monkeypatch.setattr(sizing, "HISTORY_ROWS", 40)
    decoder = PagedFake(recurrent=False)
    requests = [request(key, 4 if key < 40 else 56, 4) for key in range(80)]
    _, events = run(requests, Limits(40, 1000, 2), 100, decoder, 40, 20, memory=CacheMemory(decoder, 122, 40, 99))
    resized = [(event["batch_size"], event["cache_tokens"] // PAGE) for event in events.named("cache_resized")]
    assert resized == [(30, 60), (6, 100)] and max(rows for rows, _ in decoder.steps) == 30


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20), st.booleans()), min_size=1, max_size=8),
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=11).map(tuple), min_size=1, max_size=6, unique=True),
    any_limits,
    st.tuples(st.integers(20, 90), st.integers(MIN_SLIDING_PAGES, 30), st.booleans(), st.booleans()),
    st.floats(0, 0.4),
    st.integers(),
)
def test_branches_and_log_probabilities_do_not_depend_on_the_schedule(rows, paths, limits, setup, chance, seed):
    (pages, sliding, recurrent, drafts), rng = setup, random.Random(seed)
    choices = Choices([[path] for path in paths], [[paged_fake.END]] * len(paths))
    params, requests = SamplingParams(frozenset([paged_fake.END]), logprobs_top=0), []
    for key, (start, length, is_scored) in enumerate(rows):
        row = PreparedRequest(key, [100] * 17 * start + [200 + key] * length, 6, params=params)
        requests += map(row.as_branch, choices.branches if is_scored else [Branch(n, 3) for n in range(3)])

    def fault(stage, contexts):
        if len(contexts) > 1 and rng.random() < chance:
            raise torch.OutOfMemoryError("injected")

    decoder = PagedFake(fault, recurrent, lags=seed % 3)
    completions, _ = run(requests, limits, pages, decoder, sliding_pages=sliding, drafts=drafts)
    for asked, completion in zip(requests, completions, strict=True):
        expected = {
            (length, token): [
                100 * alone(PreparedRequest(0, [*asked.tokens, *asked.branch.tokens[:length]], 1))[0] + token
            ]
            for length, tokens in asked.branch.scored.items()
            for token in tokens
        }
        assert completion.scores == expected and not completion.failure
        assert completion.tokens == ([] if expected else alone(asked))
        assert completion.logprobs == [[101 * token] for token in completion.tokens]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 5, 200])
@pytest.mark.parametrize("length", [2, 40])
def test_a_requests_branches_compute_and_encode_its_prompt_once(recurrent, batch_size, length):
    choices, rows = Choices([[(1,)], [(2, 3), (2, 3, 4)], [(5,)]], [[paged_fake.END]] * 3), 30
    for branches, own_tokens in ((choices.branches, 5), ([Branch(n, 4) for n in range(4)], 3)):
        marked = (
            replace(request(key, length, 1, media=True), placeholders=[MediaPlaceholder(0, 1, bytes([key] * 16))])
            for key in range(rows)
        )
        decoder, requests = PagedFake(recurrent=recurrent), [row.as_branch(one) for row in marked for one in branches]
        run(requests, Limits(batch_size, 500, 2), 900, decoder, sliding_pages=900)
        assert sum(decoder.tried) == rows * (length + own_tokens) and sorted(decoder.embedded) == list(range(rows))
