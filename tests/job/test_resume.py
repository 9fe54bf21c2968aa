import os
import shutil

import pytest

from support.jobs import prompts, write_shard
from support.media import picture


@pytest.fixture(autouse=True)
def shards(tmp_path):
    for name in "abc":
        write_shard(tmp_path / f"in/{name}.parquet", prompt=prompts(5, name))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.parquet")}


def test_a_finished_job_is_skipped_without_loading_the_model(job, tmp_path):
    first = job()
    before = contents(first.output)
    os.utime(tmp_path / "in/a.parquet", (0, 0))
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    again = job(input=moved, engine="padded", batch_size=2)
    assert again.code == again.end["rows_generated"] == 0 and again.end["counts"] == first.end["counts"]
    assert [event["rows"] for event in again.events.named("shard_skipped")] == [5, 5, 5]
    assert not again.events.named("model_loaded") and contents(again.output) == before


def test_only_missing_damaged_and_new_shards_are_done(job, tmp_path):
    table = job().table
    a, b, _ = sorted((tmp_path / "out").glob("*.parquet"))
    a.unlink()
    b.write_bytes(b.read_bytes()[:-20])
    write_shard(tmp_path / "in/d.parquet", prompt=["new"])
    again = job()
    assert [event["source"] for event in again.events.named("shard_end")] == ["a.parquet", "b.parquet", "d.parquet"]
    assert again.end["rows_generated"] == 11 and again.table.slice(0, 15) == table


def test_a_limited_run_is_completed_without_redoing_its_rows(job, tmp_path):
    trial = job(limit=7, token_ids=True)
    assert trial.column("source") == ["a.parquet"] * 5 + ["b.parquet"] * 2
    assert [event["partial"] for event in trial.events.named("shard_end")] == [False, True]
    generated = [job(limit=limit, token_ids=True).end["rows_generated"] for limit in (7, 6, 9, None, 3)]
    assert generated == [0, 0, 2, 6, 0]
    assert trial.table == job(output=tmp_path / "whole", token_ids=True).table


@pytest.mark.parametrize(
    "change",
    [{"max_new_tokens": 7}, {"system": "secret"}, {"model": "other/model"}, {"dtype": "bfloat16"}, {"token_ids": True}],
    ids=str,
)
def test_other_answers_are_never_mixed_in(job, change):
    before = contents(job(limit=7).output)
    outcome = job(**change)
    assert outcome.code == 2 and f"different job: {next(iter(change))}" in outcome.end["error"]
    assert contents(outcome.output) == before and "secret" not in outcome.end["error"]


def test_a_rerun_keeps_the_first_runs_dtype(job):
    job(limit=1, dtype="bfloat16")
    assert job().events.named("model_loaded")[0]["dtype"] == "bfloat16"


def test_an_edited_input_is_not_skipped(job, tmp_path):
    job()
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(5, "B"))
    outcome = job()
    assert outcome.code == 2 and "b.parquet has changed" in outcome.end["error"]


def test_a_removed_input_keeps_its_results(job, tmp_path):
    job()
    (tmp_path / "in/b.parquet").unlink()
    outcome = job()
    assert outcome.code == 0 and len(outcome.table) == 15 and outcome.events.named("results_without_input")


def test_a_second_input_folder_is_new_work(job, tmp_path):
    job()
    write_shard(tmp_path / "more/a.parquet", prompt=["new"])
    outcome = job(input=[tmp_path / "in", tmp_path / "more"])
    assert outcome.end["rows_generated"] == 1 and outcome.column("source")[-1] == "more/a.parquet"


@pytest.mark.parametrize(
    "routes", [("data/en/a.parquet", "data"), ("data/*/a.parquet", "data/en"), ("data/en", "data/fr")]
)
def test_a_file_has_one_source_however_it_is_reached(job, tmp_path, routes):
    write_shard(tmp_path / "data/en/a.parquet", id=[1, 2], prompt=["a", "b"])
    write_shard(tmp_path / "data/fr/a.parquet", id=[3], prompt=["c"])
    outcomes = [job(input=tmp_path / route) for route in (*routes, *routes, "data")]
    assert [outcome.code for outcome in outcomes] == [0] * 5
    assert sum(outcome.end["rows_generated"] for outcome in outcomes) == 3
    assert sorted(outcomes[-1].column("id")) == [1, 2, 3]


def test_a_copied_input_folder_is_the_same_work(job, tmp_path):
    job(limit=7)
    assert job(input=shutil.copytree(tmp_path / "in", tmp_path / "copy")).end["rows_generated"] == 8
    assert job().end["rows_generated"] == 0


def test_a_trial_that_failed_wholly_is_redone(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "photos/a.parquet", image=["late.png"] * 3)
    settings = {"input": tmp_path / "photos", "model": smolvlm_folder, "prompt": "look"}
    assert job(**settings, limit=2).code == 4
    picture().save(tmp_path / "photos/late.png")
    assert "invalid" not in job(**settings).column("status")


def test_a_failed_trial_over_several_shards_is_redone_too(job, tmp_path):
    for name in "abc":
        write_shard(tmp_path / f"in/{name}.parquet", prompt=[""] * 4, question=prompts(4))
    assert job(limit=10).code == 4
    assert job(prompt_column="question").end["rows_generated"] == 12


@pytest.mark.parametrize(("before", "after"), [(["d/train", "d"], "moved"), (["d"], "moved/train")])
def test_a_folder_moves_with_the_roots_inside_it(job, tmp_path, before, after):
    write_shard(tmp_path / "d/train/a.parquet", prompt=["a"])
    write_shard(tmp_path / "d/test/a.parquet", prompt=["b"])
    for folder in before:
        job(input=tmp_path / folder)
    (tmp_path / "d").rename(tmp_path / "moved")
    outcome = job(input=tmp_path / after)
    assert outcome.code == outcome.end["rows_generated"] == 0 and len(outcome.table) == 2


def test_resuming_at_a_stretch_of_bad_rows_goes_on_but_a_lost_mount_does_not(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/d.parquet", prompt=[""] * 300 + prompts(300))
    job(limit=15)
    assert job().code == 0

    write_shard(tmp_path / "photos/a.parquet", prompt=["a"] * 301, image=[None] + ["mount/a.png"] * 300)
    settings = {"input": tmp_path / "photos", "output": tmp_path / "captions", "model": smolvlm_folder}
    job(**settings, limit=1)
    assert "stopped early" in job(**settings).end["error"]
