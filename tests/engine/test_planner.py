from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgen.engine.planner import Limits, bare_shape, in_plan_order, next_group, padded_shape

CONTEXT = 400


class Item(NamedTuple):
    length: int
    max_new_tokens: int = 10
    kind: str = "text"


items = st.lists(st.builds(Item, st.integers(1, 300), st.integers(1, 100), st.sampled_from("aab")), max_size=60)
any_limits = st.builds(
    Limits,
    batch_size=st.integers(1, 20),
    max_padded_tokens=st.integers(1, 3000),
    max_padding_ratio=st.floats(1, 8),
    context_length=st.sampled_from([None, CONTEXT]),
    cache_tokens=st.none() | st.integers(1, 5000),
    padding_multiple=st.integers(1, 64),
    minimum_width=st.integers(0, 500),
    pad_batch_power2=st.booleans(),
    fixed_batch_size=st.none() | st.integers(1, 20),
)


def plan(requests, limits):
    waiting, groups = in_plan_order(requests), []
    while waiting:
        groups.append(next_group(waiting, limits))
        waiting = waiting[len(groups[-1]) :]
    return groups


def within_bounds(group, rows, width, limits):
    total = width + max(item.max_new_tokens for item in group)
    return (
        rows <= min(limits.batch_size, limits.fixed_batch_size or rows)
        and rows * width <= limits.max_padded_tokens
        and total <= (limits.context_length or total)
        and rows * total <= (limits.cache_tokens or rows * total)
    )


def is_allowed(group, limits):
    lengths = [item.length for item in group]
    return (
        within_bounds(group, len(group), max(lengths), limits)
        and max(lengths) <= limits.max_padding_ratio * min(lengths)
        and len({item.kind for item in group}) == 1
    )


@given(items, any_limits)
def test_groups_hold_every_request_once_keep_the_bounds_and_are_full(requests, limits):
    groups = plan(requests, limits)
    assert Counter(item for group in groups for item in group) == Counter(requests)
    assert all(len(group) == 1 or is_allowed(group, limits) for group in groups)
    assert not any(is_allowed([*group, later[0]], limits) for group, later in pairwise(groups))


@given(items, any_limits)
def test_shape_padding_only_adds_and_keeps_the_bounds(requests, limits):
    for group in plan(requests, limits):
        bare, shape = bare_shape(group), padded_shape(group, limits)
        assert shape.rows >= bare.rows and shape.width >= bare.width
        assert shape == bare or within_bounds(group, *shape, limits)


def test_a_row_over_the_budget_runs_alone():
    groups = plan([Item(500), Item(500), Item(40), Item(40)], Limits(8, 100, 100))
    assert [[item.length for item in group] for group in groups] == [[500], [500], [40, 40]]


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (3, 50)),
        ({"padding_multiple": 32}, (3, 64)),
        ({"padding_multiple": 25}, (3, 50)),
        ({"minimum_width": 70, "padding_multiple": 32}, (3, 96)),
        ({"pad_batch_power2": True}, (4, 50)),
        ({"pad_batch_power2": True, "batch_size": 3}, (3, 50)),
        ({"fixed_batch_size": 7}, (7, 50)),
        ({"fixed_batch_size": 7, "padding_multiple": 32, "max_padded_tokens": 200}, (3, 64)),
        ({"fixed_batch_size": 7, "padding_multiple": 32, "context_length": 70}, (7, 50)),
        ({"fixed_batch_size": 7, "padding_multiple": 32, "max_padded_tokens": 150}, (3, 50)),
    ],
)
def test_shapes(changes, shape):
    limits = Limits(**{"batch_size": 8, "max_padded_tokens": 1000, "max_padding_ratio": 2} | changes)
    assert padded_shape([Item(50), Item(45), Item(41)], limits) == shape
