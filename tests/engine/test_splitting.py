import random
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine.splitting import BatchSplitter
from shardgen.errors import JobError
from shardgen.types.answer import Failure
from support.jobs import Events


def make_splitter(batch_size=64, recover=lambda _: None):
    events = Events()
    return BatchSplitter("decode", batch_size, events, recover), events


class Wall:
    """Fits so many rows, and keeps the sizes that it was given."""

    def __init__(self, rows, too_large=()):
        self.rows, self.too_large, self.sizes = rows, set(too_large), []

    def __call__(self, rows):
        self.sizes.append(len(rows))
        if len(rows) > self.rows or self.too_large & set(rows):
            raise torch.OutOfMemoryError("injected")
        return [-row for row in rows]


@given(st.integers(1, 50), st.sets(st.integers(0, 49)), st.sets(st.integers(0, 49)), st.floats(0, 1), st.integers())
def test_each_row_gets_its_own_outcome_under_any_pattern_of_faults(count, huge, broken, chance, seed):
    rng, done = random.Random(seed), []

    def attempt(rows):
        if huge & set(rows) or (len(rows) > 1 and rng.random() < chance):
            raise MemoryError
        if broken & set(rows):
            raise ValueError("bad row")
        done.extend(rows)
        return [f"answer {row}" for row in rows]

    outcomes = make_splitter()[0].run(range(count), attempt)
    expected = ["oom" if row in huge else "error" if row in broken else f"answer {row}" for row in range(count)]
    assert [outcome.status if isinstance(outcome, Failure) else outcome for outcome in outcomes] == expected
    assert done == [row for row in range(count) if row not in huge | broken]


def test_the_size_that_fitted_is_remembered():
    (splitter, events), wall = make_splitter(), Wall(4)
    splitter.run(range(16), wall)
    assert wall.sizes == [16, 8, 4, 4, 4, 4]
    assert [event["batch_size"] for event in events.named("oom_split")] == [16, 8]
    splitter.run(range(12), wall)
    assert wall.sizes[6:] == [4, 4, 4]


def test_the_size_recovers_when_memory_returns():
    (splitter, _), wall = make_splitter(), Wall(2)
    splitter.run(range(64), wall)
    wall.rows = 64
    for _ in range(30):
        splitter.run(range(64), wall)
    assert wall.sizes[-1] == 64 and splitter.limit.rows is None


@pytest.mark.parametrize("fits", [5, 40])
def test_a_wall_that_stays_is_hit_ever_less_often(fits):
    (splitter, events), wall = make_splitter(), Wall(fits)
    while len(wall.sizes) < 2000:
        splitter.run(range(64), wall)
    assert len(events.named("oom_split")) < 12


def test_one_huge_row_does_not_shrink_later_groups():
    (splitter, _), wall = make_splitter(), Wall(64, too_large=[5])
    assert "even alone" in splitter.run(range(16), wall)[5].message
    splitter.run(range(20, 52), wall)
    assert wall.sizes[-1] == 32


def test_a_row_is_tried_without_shape_padding_before_it_fails():
    splitter, padded = make_splitter()[0], Wall(0)
    assert splitter.run([3], Wall(1), padded) == [-3]
    assert splitter.run([4], Wall(1), padded) == [-4]
    assert padded.sizes == [1]


def test_filler_that_does_not_fit_does_not_shrink_groups_to_the_real_rows():
    splitter, _ = make_splitter()
    splitter.run([1, 2], Wall(32), Wall(0), padded_rows=64)
    assert splitter.limit.rows == 32


def test_a_failed_attempts_tensors_are_gone_before_the_retry():
    held, alive = [], []

    def attempt(rows):
        tensor = torch.zeros(1)
        held.append(weakref.ref(tensor))
        return Wall(1)(rows)

    make_splitter(recover=lambda _: alive.append(held[-1]() is not None))[0].run(range(4), attempt)
    assert alive == [False, False]


def test_a_broken_cuda_context_ends_the_worker_at_once():
    def attempt(rows):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    splitter, events = make_splitter()
    with pytest.raises(JobError, match="CUDA context is broken") as raised:
        splitter.run(range(8), attempt)
    assert raised.value.exit_code == 1 and not events
