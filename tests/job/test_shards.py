"""Cutting files into numbered shards."""

import pytest

from support.jobs import prompts, status_of, write_shard


def layout(output):
    return [
        (shard["shard"], shard["source"], shard["first_row"], shard["rows"]) for shard in status_of(output)["shards"]
    ]


def test_numbers_and_ranges_outlast_new_files_and_other_shard_rows(job, tmp_path):
    write_shard(tmp_path / "in/m.parquet", prompt=prompts(25))
    first = job(shard_rows=10, limit=12)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(5))
    again = job(shard_rows=3)
    old = [(0, "m.parquet", 0, 10), (1, "m.parquet", 10, 10), (2, "m.parquet", 20, 5)]
    assert layout(again.output) == [*old, (3, "a.parquet", 0, 3), (4, "a.parquet", 3, 2)]
    assert (first.end["rows_generated"], again.end["rows_generated"]) == (12, 18)
    assert again.table == job(output=tmp_path / "uncut").table


def test_start_shard_leaves_out_those_before_it(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(25))
    outcome = job(shard_rows=10, start_shard=1)
    assert outcome.code == 0 and outcome.column("row") == list(range(10, 25))
    assert [shard["state"] for shard in status_of(outcome.output)["shards"]] == ["waiting", "done", "done"]
    assert "from 0 to 2" in job(start_shard=3).end["error"]
    assert job().end["rows_generated"] == 10


def test_workers_that_start_together_agree_on_one_manifest(job, tmp_path):
    write_shard(tmp_path / "in/m.parquet", prompt=prompts(6))

    def get_there_first(event):
        if event["event"] == "kernel_check":
            write_shard(tmp_path / "in/a.parquet", prompt=["arrived meanwhile"])
            job(shard_rows=4, limit=1)

    outcome = job(get_there_first, shard_rows=5)
    assert outcome.code == 0 and outcome.end["rows_generated"] == 6 and status_of(outcome.output)["audit"]["ok"]
    assert layout(outcome.output) == [(0, "a.parquet", 0, 1), (1, "m.parquet", 0, 4), (2, "m.parquet", 4, 2)]


@pytest.mark.parametrize(
    ("slow", "fast"), [({"limit": 3}, [{}]), ({}, [{}, {"retry_failed": True, "max_new_tokens": 12}])]
)
def test_a_slower_run_does_not_replace_a_better_result(job, tmp_path, slow, fast):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(6))
    tables = []
    outcome = job(
        lambda event: event["event"] == "shard_start" and tables.extend(job(**own).table for own in fast), **slow
    )
    assert outcome.code == 0 and outcome.table == tables[-1]
