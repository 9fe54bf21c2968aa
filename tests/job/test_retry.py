"""`--retry-failed`."""

import os

import pytest

from support.jobs import prompts, status_of, write_shard
from support.media import picture


@pytest.fixture
def first(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(29), ""])
    return job(shard_rows=10, max_new_tokens=12).table


def test_only_rows_that_are_not_ok_are_redone_and_both_commands_still_resume(job, tmp_path, first):
    statuses = first["status"].to_pylist()
    assert {"ok", "truncated", "invalid"} <= set(statuses)
    retried = job(retry_failed=True, max_new_tokens=30)
    table = retried.table
    assert retried.end["rows_generated"] == 30 - statuses.count("ok")
    assert table == job(output=tmp_path / "direct", max_new_tokens=30).table
    assert retried.end["counts"] == status_of(retried.output)["counts"] and retried.end["counts"]["truncated"]

    original = job(max_new_tokens=12)
    assert original.code == 0 and not original.events.named("model_loaded")
    assert job(retry_failed=True, max_new_tokens=30).end["rows_generated"] == 1  # the invalid row may have been mended
    assert job(retry_failed=True, max_new_tokens=20).table == table  # and no answer gets shorter
    assert job(max_new_tokens=30).code == job(retry_failed=True, max_new_tokens=11).code == 2


def test_an_interrupted_retry_goes_on_where_it_stopped(job, tmp_path, first):
    def stop(event):
        if event["event"] == "checkpoint":
            os.kill(os.getpid(), 15)

    settings = {"retry_failed": True, "max_new_tokens": 200, "batch_size": 1}
    stopped = job(stop, **settings, checkpoint_seconds=0)
    assert stopped.code == 75 and status_of(stopped.output)["audit"]["ok"]
    assert job(max_new_tokens=12).end["rows_generated"] == 0
    rest = job(**settings)
    assert stopped.end["rows_generated"] + rest.end["rows_generated"] == 30 - first["status"].to_pylist().count("ok")
    assert rest.table == job(output=tmp_path / "direct", max_new_tokens=200).table


def test_the_higher_limit_yields_to_the_context_and_to_a_rows_own(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["x" * 1000, "short"], max_new_tokens=[None, 1])
    assert job(max_new_tokens=1).column("status") == ["truncated"] * 2
    retried = job(retry_failed=True, max_new_tokens=2000)
    assert retried.column("completion_tokens") == [1024 - retried.column("prompt_tokens")[0], 1]


def test_mended_media_is_picked_up_however_many_rows_still_fail(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=["gone.png"] * 300 + ["late.png"])
    settings = {"model": smolvlm_folder, "prompt": "look"}
    job(**settings, max_failed=1)
    job(**settings, max_failed=1, retry_failed=True)
    picture().save(tmp_path / "in/late.png")
    assert job(**settings, retry_failed=True).column("completion_tokens")[-1] > 0


def test_a_failed_retry_does_not_cost_a_truncated_row_its_text(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=["a.png"])
    picture().save(tmp_path / "in/a.png")
    before = job(model=smolvlm_folder, prompt="describe", max_new_tokens=1).table
    assert before["status"].to_pylist() == ["truncated"]
    (tmp_path / "in/a.png").unlink()
    retried = job(model=smolvlm_folder, prompt="describe", retry_failed=True)
    assert retried.table == before and retried.events.named("row_failed")


def test_a_new_input_does_not_keep_old_failures_from_their_retry(job, tmp_path, first):
    job(retry_failed=True, max_new_tokens=12)
    write_shard(tmp_path / "in/b.parquet", prompt=["new"])
    assert job(retry_failed=True, max_new_tokens=12).end["rows_generated"] == 2


def test_a_limit_is_kept_or_refused(job, first):
    assert "raise the limit by 8" in job(retry_failed=True, max_new_tokens=13, limit=2).end["error"]
    assert 0 < job(retry_failed=True, max_new_tokens=13, limit=10).end["rows_generated"] <= 10
