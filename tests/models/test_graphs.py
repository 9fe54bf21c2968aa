"""Buckets, filler and the static buffer, with a CPU stand-in for the recording."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardgen.kernels.batch import Packer
from shardgen.models.families import build_decoder
from shardgen.models.graphs import DecodeGraphs, buckets_up_to
from shardgen.records import SCRATCH, Span
from support.families import FAMILIES, Oracle, largest_difference, mixed_rows, run_engine
from support.gpu import replay_on_cpu

CONTEXT = 200
FILLER = Span([0], 1, [[SCRATCH], [SCRATCH]], SCRATCH)


@given(st.integers(1, 2048))
def test_buckets_are_few_and_waste_little(rows):
    buckets = buckets_up_to(rows)
    assert buckets == sorted(set(buckets)) and buckets[-1] == rows and len(buckets) <= 52
    assert all(
        larger <= max(1.25 * smaller, smaller + 8) for smaller, larger in zip([0, *buckets], buckets, strict=False)
    )


def read_back(batch):
    """All that a decode step's kernels read about each row."""
    newest_pages = [batch.tables[batch.table_starts[window] + batch.newest // 32] for window in (40, None)]
    return torch.stack([batch.tokens, batch.positions[2], batch.slots, *newest_pages, batch.cells[None]], dim=1)


@given(st.lists(st.lists(st.integers(1, CONTEXT - 1), min_size=1, max_size=20), min_size=1, max_size=4))
def test_a_recorded_step_sees_the_current_rows_and_filler_goes_to_the_scratch(steps):
    packer, seen = Packer({40: 500, None: 900}, 20, torch.device("cpu")), []
    buffer = packer.static_buffer(20, CONTEXT)
    graphs = DecodeGraphs(
        lambda batch: seen.append(read_back(batch)) or seen[-1], packer, buffer, FILLER, 20, replay_on_cpu
    )
    for places in steps:
        spans = [
            Span(
                [row + 7], place, [[10 * row + pool + page for page in range(place // 32 + 1)] for pool in (0, 1)], row
            )
            for row, place in enumerate(places)
        ]
        expected = [
            [row + 7, place, row, page, page + 1, (page + 1) * 32 + place % 32]
            for row, place in enumerate(places)
            for page in [10 * row + place // 32]
        ]
        assert graphs.load(spans)().tolist() == expected
        assert len(seen[-1]) == min(bucket for bucket in (1, 2, 4, 8, 16, 20) if bucket >= len(places))
        assert all(row[2:5] == [20, 500, 900] for row in seen[-1][len(places) :].tolist())


def test_the_static_buffer_holds_a_full_batch_at_the_context_length():
    packer = Packer({40: 9, None: 9}, 3, torch.device("cpu"))
    span = Span([1], CONTEXT - 1, [[0] * 7] * 2, 0)
    assert packer.pack([span] * 3, packer.static_buffer(3, CONTEXT)).newest.tolist() == [CONTEXT - 1] * 3


def test_the_stand_in_refuses_what_a_graph_could_not_record():
    with pytest.raises(AssertionError, match="cannot be in a CUDA graph"):
        replay_on_cpu(lambda: torch.zeros(int(torch.ones(1))))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4 E4B"])
def test_long_runs_through_buckets_match_transformers(family):
    def capture(work):  # the torch kernels keep indices on the batch, which a replay must not reuse
        return lambda: work.args[0].memo.clear() or work()

    model, processor = FAMILIES[family]()
    rows, decoder = mixed_rows(processor), build_decoder(model)
    answers = run_engine(
        decoder, rows, batch_size=7, after_allocating=lambda: decoder.capture_graphs(capture, 2), drafter=Oracle()
    )
    assert largest_difference(model, rows, answers) < 1e-4
