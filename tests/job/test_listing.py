"""A job's inputs are listed once, and its shards suit any number of workers."""

import json
import threading
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgen import JobSpec
from shardgen.inputs import members
from shardgen.inputs.search import FileSearch
from shardgen.job.shares import PICTURE_ROWS, TABLE_ROWS, assign, shard_size
from shardgen.outputs.manifest import Shard
from shardgen.stores.local import LocalStore
from support.chat_server import refusal
from support.jobs import put, read_folder, run_command, shardgen, status_of, write_shard
from support.media import encoded, picture

PICTURE = encoded(picture(size=(32, 32)))


@pytest.fixture
def ask(ask):
    return lambda **settings: ask(**{"prompt": "look"} | settings)


@pytest.fixture
def listings(monkeypatch):
    """One for each time that media is listed."""
    made, media = [], FileSearch.media
    monkeypatch.setattr(FileSearch, "media", lambda self: made.append(self) or media(self))
    return made


def add(tmp_path, numbers):
    put(tmp_path / "in", {f"{number % 3}/{number:03}.png": PICTURE for number in numbers})


def while_at_work(work):
    done = []
    return lambda event: event["event"] == "endpoint_ready" and not done and done.append(work())


def shares(rows, bounds, first_workers, workers):
    """Of a job whose first run had one number of workers, and whose next has another."""
    size = shard_size(JobSpec(input="a", output="b", model="c", workers=first_workers), rows, bounds)
    shards = [Shard(number, "", start, min(rows, start + size)) for number, start in enumerate(range(0, rows, size))]
    counts, owners = Counter(), assign(shards, (), workers)
    for shard in shards:
        counts[owners[shard.number]] += shard.rows
    return list(counts.values())


@pytest.mark.parametrize("bounds", [PICTURE_ROWS, TABLE_ROWS])
@pytest.mark.parametrize(("rows", "first_workers", "workers"), [(40, 2, 2), (2000, 8, 8), (2000, 1, 8), (10**6, 2, 64)])
def test_workers_finish_together_also_in_a_rerun_with_more(bounds, rows, first_workers, workers):
    counts = shares(rows, bounds, first_workers, workers)
    assert len(counts) == workers and max(counts) <= 1.15 * rows / workers


@given(st.integers(1, 10**7), st.integers(2, 64))
def test_no_share_is_much_above_the_mean(rows, workers):
    assert max(shares(rows, PICTURE_ROWS, workers, workers)) <= 1.15 * rows / workers + 1


def test_two_workers_share_forty_pictures_and_too_few_shards_are_told_of(server, tmp_path):
    add(tmp_path, range(40))
    flags = ["--input", tmp_path / "in", "--model", "a", "--endpoint", server.url, "--prompt", "look", "--workers", 2]
    outcome = run_command(tmp_path / "out", *flags)
    assert {event["worker"] for event in outcome.events.named("shard_end")} == {0, 1} and len(outcome.table) == 40
    assert run_command(tmp_path / "one", *flags, "--shard-rows", 40).events.named("idle_workers")


def test_a_worker_that_joins_reads_only_its_own_members_and_a_later_run_finds_new_files(
    ask, tmp_path, listings, monkeypatch
):
    add(tmp_path, range(48))
    settings, read, reads = {"worker_count": 3, "shard_rows": 4}, LocalStore.read, []
    monkeypatch.setattr(LocalStore, "read", lambda self, url, *more: reads.append(url) or read(self, url, *more))

    def join():
        add(tmp_path, [100])
        for index in (1, 2):
            members._loaded.cache_clear()
            reads.clear()
            joined = ask(worker_index=index, **settings)
            assert joined.end["rows_generated"] == 16 and joined.events.named("listing_joined")
            assert len({url for url in reads if "/members/" in url}) == 4

    first = ask(on_event=while_at_work(join), worker_index=0, **settings)
    assert first.code == 0 and len(first.table) == 48 and len(listings) == 1
    assert "1 new input file" in status_of(first.output)["audit"]["problems"][0]
    assert sum(ask(worker_index=index, **settings).end["rows_generated"] for index in (2, 1, 0)) == 1
    assert first.table.sort_by("id") == ask(output=tmp_path / "alone").table.sort_by("id")


def test_workers_that_start_together_wait_for_one_listing(ask, tmp_path, monkeypatch, listings):
    add(tmp_path, range(24))
    waiting, media, codes = threading.Semaphore(0), FileSearch.media, []
    monkeypatch.setattr(
        FileSearch, "media", lambda self: [waiting.acquire(timeout=30) for _ in range(3)] and media(self)
    )

    def work(index):
        note = lambda event: event["event"] == "waiting_for_listing" and waiting.release()  # noqa: E731
        codes.append(ask(on_event=note, worker_index=index, worker_count=4).code)

    threads = [threading.Thread(target=work, args=[index]) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert codes == [0] * 4 and len(listings) == 1 and len(read_folder(tmp_path / "out")) == 24


def test_a_worker_that_died_while_listing_holds_up_no_one_for_long(ask, tmp_path):
    add(tmp_path, range(4))
    put(tmp_path / "out/_shardgen/listing", {"00000003.json": json.dumps({"expires": time.time() + 1})})
    outcome = ask(worker_index=1, worker_count=2)
    assert outcome.events.named("waiting_for_listing") and outcome.end["rows_generated"] == 2


def test_worker_0_finds_new_files_though_a_killed_runs_leases_have_not_expired(ask, tmp_path):
    add(tmp_path, range(4))
    ask(worker_index=1, worker_count=2)
    put(tmp_path / "out/_shardgen/running", {"dead-1.json": json.dumps({"written": 0, "expires": time.time() + 99})})
    add(tmp_path, [4, 5])
    assert ask(worker_index=0, worker_count=2).events.named("new_input")
    assert len(ask(worker_index=1, worker_count=2).table) == 6


@pytest.mark.parametrize("change", [{"prompt": "other"}, {"input": "0"}])
def test_a_worker_with_other_settings_or_inputs_does_not_join(ask, tmp_path, change):
    add(tmp_path, range(12))
    others, change = [], change | ({"input": tmp_path / "in/0"} if "input" in change else {})
    ask(worker_index=0, worker_count=3)
    ask(
        on_event=while_at_work(lambda: others.append(ask(worker_index=2, worker_count=3, **change))),
        worker_index=1,
        worker_count=3,
    )
    assert not others[0].events.named("listing_joined") and others[0].code == (2 if "prompt" in change else 0)


def test_a_worker_that_joins_knows_which_files_have_left_the_input(ask, tmp_path):
    """The second shard has begun, so it keeps a row for each. The third has not, and drops them."""
    add(tmp_path, range(12))
    assert ask(limit=4, shard_rows=3).code == 0
    settings, joined = {"worker_count": 2, "max_failed": 1, "input": [tmp_path / "in/0", tmp_path / "in/2"]}, []
    join = while_at_work(lambda: joined.append(ask(worker_index=1, **settings)))
    outcome = ask(on_event=join, worker_index=0, **settings)
    assert outcome.code == 0  # though the other worker has replaced a result file among the job's first rows
    assert joined[0].events.named("listing_joined") and joined[0].events[-1]["counts"]["invalid"] == 2
    left = [row["id"] for row in outcome.table.to_pylist() if row["status"] != "ok"]
    assert len(outcome.table) == 10 and left == ["1/001.png", "1/004.png"]


def test_a_lost_list_of_members_is_an_error_and_no_empty_shard(ask, tmp_path):
    add(tmp_path, range(3))
    ask(limit=1)
    next(tmp_path.glob("out/_shardgen/members/*")).write_text("[]")
    members._loaded.cache_clear()
    outcome = ask()
    assert outcome.code == 2 and "is missing or damaged" in outcome.end["error"]


def test_overwrite_does_not_rely_on_a_killed_runs_listing(ask, tmp_path):
    write_shard(tmp_path / "in/a.parquet", image=[PICTURE] * 16)
    ask(worker_index=1, worker_count=2)
    put(tmp_path / "out/_shardgen/running", {"dead-0.json": json.dumps({"written": 0, "expires": time.time() + 99})})
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(1))] * 16)
    assert [len(ask(worker_index=index, worker_count=2, overwrite=True).table) for index in (1, 0)] == [8, 16]


def test_a_first_try_that_failed_does_not_tie_the_folder_to_its_input(ask, server, tmp_path):
    server.fault = lambda text, request: refusal(401)
    add(tmp_path, range(12))
    assert ask(input=tmp_path / "in/0", worker_index=0, worker_count=2).code == 2
    server.fault = lambda text, request: None
    for index in (0, 1):
        ask(input=tmp_path / "in/1", worker_index=index, worker_count=2)
    assert len(shardgen("export", tmp_path / "out").stdout.splitlines()) == 4
