"""What it takes to find a row guilty."""

import pytest

from shardgen.errors import BrokenDeviceError
from shardgen.models.paged import PagedDecoder
from shardgen.storage.notes import CrashNote, weigh
from support.jobs import write_shard

A, B, C = ROWS = [(0, row) for row in range(3)]


def note(preparing=(), running=(), certain=False):
    return CrashNote("cause", certain, preparing, running, {"0": "tag"})


def verdict(*notes, tag="tag"):
    suspicions = weigh(notes, {0: tag})
    return set(suspicions.group_sizes), set(suspicions.guilty)


def test_one_death_condemns_nobody():
    assert verdict(note([A], certain=True)) == ({A}, set())


def test_the_models_rows_are_suspected_when_the_decoders_were_not_the_cause():
    assert verdict(note([A], [B, C])) == ({A}, set())
    assert verdict(note([A], [B, C]), note([], [B])) == ({A, B}, set())


def test_a_fault_alone_confirms_a_suspicion_and_a_kill_needs_two():
    assert verdict(note([A, B]), note([A], certain=True))[1] == {A}
    assert verdict(note([A, B]), note([A]))[1] == set()
    assert verdict(note([A, B]), note([A]), note([A]))[1] == {A}
    assert verdict(*[note([A, B], certain=True)] * 9)[1] == set()


def test_a_full_batch_of_suspects_runs_in_groups_and_a_small_one_singly():
    batch = [(0, row) for row in range(1024)]
    assert set(weigh([note([], batch)], {0: "tag"}).group_sizes.values()) == {32}
    sizes = weigh([note([], batch), note([], batch[:32])], {0: "tag"}).group_sizes
    assert [sizes[row] for row in batch] == [1] * 32 + [32] * 992


def test_evidence_lapses_when_the_input_or_the_settings_change():
    assert verdict(note([A]), note([A]), tag="other") == (set(), set())


@pytest.mark.parametrize("rows", [3, 100])
def test_a_row_that_breaks_the_device_stops_the_worker_only_so_often(job, tmp_path, monkeypatch, rows):
    write_shard(tmp_path / "in/a.parquet", prompt=["~~~" if row == 1 else f"{row:03}" for row in range(rows)])
    step = PagedDecoder.forward

    def breaking(self, inputs):
        if any(chunk.tokens.count(93) == 3 for chunk in inputs.chunks):
            raise BrokenDeviceError(RuntimeError("device-side assert triggered"))
        return step(self, inputs)

    monkeypatch.setattr(PagedDecoder, "forward", breaking)
    outcomes = [job() for _ in range(4)]
    assert [outcome.code for outcome in outcomes] == [1, 1, 1, 0]
    assert [row for row, status in enumerate(outcomes[-1].column("status")) if status == "error"] == [1]
    assert len(outcomes[-1].events.named("generation_end")) <= 20
