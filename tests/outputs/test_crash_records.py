"""What it takes to blame a row for a crash."""

import json

import pytest

from shardgen.errors import BrokenDeviceError
from shardgen.kernels.device import Download
from shardgen.models.paged import PagedDecoder
from shardgen.outputs.run_records import CrashRecord, find_suspects
from support.jobs import write_shard

pytestmark = pytest.mark.usefixtures("windows_fill")

A, B, C = ROWS = [(0, row) for row in range(3)]


def crash(preparing=(), running=(), certain=False):
    return CrashRecord("cause", certain, preparing, running, {"0": "tag"})


def suspects_of(*crashes, tag="tag"):
    suspects = find_suspects(crashes, {0: tag})
    return set(suspects.group_sizes), set(suspects.confirmed)


def test_one_death_condemns_nobody():
    assert suspects_of(crash([A], certain=True)) == ({A}, set())


def test_the_models_rows_are_suspected_when_the_decoders_were_not_the_cause():
    assert suspects_of(crash([A], [B, C])) == ({A}, set())
    assert suspects_of(crash([A], [B, C]), crash([], [B])) == ({A, B}, set())


def test_a_fault_alone_confirms_a_suspicion_and_a_kill_needs_two():
    assert suspects_of(crash([A, B]), crash([A], certain=True))[1] == {A}
    assert suspects_of(crash([A, B]), crash([A]))[1] == set()
    assert suspects_of(crash([A, B]), crash([A]), crash([A]))[1] == {A}
    assert suspects_of(*[crash([A, B], certain=True)] * 9)[1] == set()


def test_a_full_batch_of_suspects_runs_in_groups_and_a_small_one_singly():
    batch = [(0, row) for row in range(1024)]
    assert set(find_suspects([crash([], batch)], {0: "tag"}).group_sizes.values()) == {32}
    sizes = find_suspects([crash([], batch), crash([], batch[:32])], {0: "tag"}).group_sizes
    assert [sizes[row] for row in batch] == [1] * 32 + [32] * 992


def test_evidence_lapses_when_the_input_or_the_settings_change():
    assert suspects_of(crash([A]), crash([A]), tag="other") == (set(), set())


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


@pytest.mark.parametrize("method", ["is_ready", "wait"])
def test_a_fault_that_shows_late_is_blamed_on_both_steps_in_flight(job, tmp_path, monkeypatch, method):
    write_shard(tmp_path / "in/a.parquet", prompt=["a" * 40, "b"])
    forward, real, launched = PagedDecoder.forward, getattr(Download, method), []

    def noting(self, inputs):
        launched.extend(chunk for chunk in inputs.chunks if list(chunk.tokens).count(ord("b") - 33) == 1)
        return forward(self, inputs)

    def breaking(self):
        if launched:
            raise RuntimeError("device-side assert triggered")
        return real(self)

    def arm(event):
        if event["event"] == "model_loaded":
            monkeypatch.setattr(PagedDecoder, "forward", noting)
            monkeypatch.setattr(Download, method, breaking)

    outcome = job(arm, max_padded_tokens=32)
    (record,) = (outcome.output / "_shardgen/crashes").iterdir()
    assert outcome.code == 1 and sorted(json.loads(record.read_text())["running"]) == [[0, 0], [0, 1]]
