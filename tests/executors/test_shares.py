"""Workers that split the shards by their index."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgen import JobSpec
from shardgen.cli.options import gather
from shardgen.job.shares import assign
from shardgen.outputs.manifest import Shard
from support.jobs import prompts, status_of, write_shard
from support.media import picture


def shards_of(sizes):
    return [Shard(number, "", 0, rows) for number, rows in enumerate(sizes)]


@pytest.mark.parametrize("arrivals", [1, 5])
@pytest.mark.parametrize(
    "size", [lambda rng: rng.randint(1, 50_000), lambda rng: min(50_000, int(rng.lognormvariate(8, 1.5)))]
)
def test_10_000_uneven_shards_on_256_workers(size, arrivals):
    rng = random.Random(0)
    shards, seconds = shards_of([size(rng) for _ in range(10_000)]), Counter()
    owners = assign(shards, range(0, 10_000, 10_000 // arrivals), 256)
    for shard in shards:  # rows differ in cost from shard to shard, which the assignment cannot know
        seconds[owners[shard.number]] += shard.rows * rng.uniform(0.85, 1.15)
    assert len(seconds) == 256 and max(seconds.values()) < 1.1 * seconds.total() / 256


@given(st.lists(st.integers(0, 99), min_size=1), st.lists(st.integers(0, 99)), st.integers(1, 9))
def test_later_shards_move_no_earlier_one(first, later, workers):
    before, after = (assign(shards_of(sizes), [len(first)], workers) for sizes in (first, first + later))
    assert before.items() <= after.items() and len(set(before.values())) == min(workers, len(first))


def started(outcome):
    return [event["shard"] for event in outcome.events.named("shard_start")]


def test_each_does_its_own_share_and_the_count_may_change(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(18))
    write_shard(tmp_path / "in/empty.parquet", prompt=[])
    expected = job(output=tmp_path / "alone", shard_rows=3).table
    first = job(shard_rows=3, worker_index=1, worker_count=3)
    assert started(first) == [1, 4] and {event["worker"] for event in first.events} == {1}
    assert not status_of(first.output)["audit"]["ok"]
    rest = [job(worker_index=index, worker_count=2) for index in (0, 1)]
    assert list(map(started, rest)) == [[0, 2, 6], [3, 5]] and rest[1].table == expected
    assert status_of(first.output)["audit"]["ok"]


def test_a_file_that_arrives_while_workers_start_is_shared_out_and_told_of(job, tmp_path):
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(4))
    late = []

    def start_the_other(event):
        if event["event"] == "shard_start" and not late:
            write_shard(tmp_path / "in/a.parquet", prompt=prompts(4))
            late.append(job(shard_rows=2, worker_index=0, worker_count=2))

    early = job(start_the_other, shard_rows=2, worker_index=1, worker_count=2)
    assert (started(early), started(late[0])) == ([1, 3], [0, 2]) and late[0].events.named("new_input")
    assert status_of(early.output)["audit"]["ok"]


def test_the_index_comes_from_kubernetes_and_must_fit_the_count():
    values = gather(None, {"JOB_COMPLETION_INDEX": "2"}, {"input": "a", "output": "b", "model": "c"})
    assert JobSpec(**values, worker_count=3).worker_index == 2
    for wrong, message in [
        ({}, "set --worker-count"),
        ({"worker_index": None, "worker_count": 2}, "needs worker_index"),
    ]:
        with pytest.raises(ValueError, match=message):
            JobSpec(**values | wrong)


def test_workers_agree_after_a_failed_trial_was_abandoned(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["", "", "a", "b"])
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(30))
    assert job(limit=2, max_new_tokens=3).code == 4
    outcomes = [job(shard_rows=10, worker_index=index, worker_count=2) for index in (0, 1)]
    assert status_of(outcomes[0].output)["audit"]["ok"] and not outcomes[0].events.named("new_input")


def test_a_worker_with_no_share_deletes_nothing(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(2))
    expected = job().table
    assert job(model=tmp_path, overwrite=True, worker_index=1, worker_count=2).table == expected


def test_workers_share_a_media_folder_and_its_later_files(job, tmp_path, smolvlm_folder):
    def add_pictures(numbers):
        for number in numbers:
            picture(number).save(tmp_path / f"in/{number}.png")

    (tmp_path / "in").mkdir()
    add_pictures(range(1, 5))
    settings = {"model": smolvlm_folder, "prompt": "look", "max_new_tokens": 1, "shard_rows": 2, "worker_count": 2}
    first = job(worker_index=0, **settings)
    add_pictures([0, 5, 6])
    second = job(worker_index=1, **settings)
    assert (started(first), started(second)) == ([0], [1, 3]) and second.events.named("new_input")
    assert not status_of(first.output)["audit"]["ok"]
    again = job(worker_index=0, **settings)
    assert started(again) == [2] and sorted(again.column("id")) == [f"{number}.png" for number in range(7)]
    assert status_of(first.output)["audit"]["ok"]
