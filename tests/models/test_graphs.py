"""Buckets, filler and the static buffer, with a CPU stand-in for the recording."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardgen.kernels.packer import Packer
from shardgen.kernels.step import Decodes, TableWrite
from shardgen.models.families import build_decoder
from shardgen.models.graphs import DecodeGraphs, buckets_up_to
from support.families import FAMILIES, Oracle, largest_difference, mixed_rows, run_engine
from support.gpu import call_again, replay_on_cpu

CONTEXT = 200


@given(st.integers(1, 2048))
def test_buckets_are_few_and_waste_little(rows):
    buckets = buckets_up_to(rows)
    assert buckets == sorted(set(buckets)) and buckets[-1] == rows and len(buckets) <= 56
    assert all(
        larger <= max(1.25 * smaller, smaller + 8) for smaller, larger in zip([0, *buckets], buckets, strict=False)
    )


def read_back(batch):
    """All that a decode step's kernels read about each token."""
    decodes = batch.decodes
    pages = [decodes.tables[window][decodes.table_starts + decodes.places // 32] for window in (40, None)]
    owners = torch.bucketize(torch.arange(len(batch.tokens)), decodes.bounds[1:-1], right=True)
    return torch.stack([batch.tokens, batch.positions[2], decodes.slots[owners], *pages, batch.cells[None]], dim=1)


rows = st.lists(st.tuples(st.integers(1, CONTEXT - 3), st.integers(0, 2)), min_size=1, max_size=20)


@given(st.lists(rows, min_size=1, max_size=4), st.sampled_from([1, 3]))
def test_a_recorded_step_sees_the_current_rows_and_filler_goes_to_the_scratch(steps, per_row):
    packer, seen = Packer({40: 500, None: 900}, 20, 20, CONTEXT, torch.device("cpu")), []
    graphs = DecodeGraphs(
        lambda batch: seen.append(read_back(batch)) or seen[-1], packer, replay_on_cpu, 20, 20 * per_row, per_row
    )
    packer.write_tables(
        [TableWrite(pool, row, 0, range(10 * row + pool, 10 * row + pool + 7)) for row in range(20) for pool in (0, 1)]
    )
    packer.last_tokens[:] = 7 + torch.arange(21)
    for step in steps:
        drafts = [[55, 66][: min(length, per_row - 1)] for _, length in step]
        expected = [
            [token, place, row, page, page + 1, (page + 1) * 32 + place % 32]
            for row, ((start, _), draft) in enumerate(zip(step, drafts, strict=True))
            for place, token in enumerate([row + 7, *draft], start)
            for page in [10 * row + place // 32]
        ]
        replay, _ = graphs.load(Decodes.of(range(len(step)), [start for start, _ in step], drafts))
        assert replay().tolist() == expected
        assert len(seen[-1]) == min(bucket for bucket in buckets_up_to(20 * per_row) if bucket >= len(expected))
        assert all(token[3:5] == [500, 900] for token in seen[-1][len(expected) :].tolist())


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4 E4B"])
def test_long_runs_through_buckets_match_transformers(family):
    model, processor = FAMILIES[family]()
    rows, decoder = mixed_rows(processor), build_decoder(model)
    answers = run_engine(
        decoder, rows, batch_size=7, after_allocating=lambda: decoder.capture_graphs(call_again), drafter=Oracle()
    )
    assert largest_difference(model, rows, answers) < 1e-4
