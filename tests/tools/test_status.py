"""`shardgen status`, and damage that it and a rerun must notice."""

import os
import random
import re
import shutil

import pytest
from click.testing import CliRunner

from shardgen.cli.main import main
from support.jobs import names_in, prompts, status_of, write_shard


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(8), "", ""])
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(4))


def text_of(output, *flags):
    return CliRunner().invoke(main, ["status", str(output), *flags], catch_exceptions=False)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def stop_at_a_checkpoint(event):
    if event["event"] == "checkpoint":
        os.kill(os.getpid(), 15)


def test_a_finished_job(job):
    outcome = job(shard_rows=5)
    before, status = names_in(outcome.output), status_of(outcome.output)
    assert status["audit"] == {"ok": True, "problems": [], "remarks": []} and status["counts"] == outcome.end["counts"]
    assert (status["rows"], status["rows_done"], status["seconds_left"], status["workers"]) == (14, 14, 0, 0)
    assert {"rows": 2, "example": outcome.column("error")[9]} in status["errors"] and status["rows_per_second"] > 0
    text = text_of(outcome.output).stdout
    assert "3 done" in text and "a.parquet from row 5" in text and "Audit passed" in text
    assert names_in(outcome.output) == before


def test_a_job_under_way(job, tmp_path):
    seen = []

    def look(event):
        if event["event"] == "checkpoint" and not seen:
            seen.append(status_of(tmp_path / "out"))

    job(look, checkpoint_seconds=0, batch_size=1, max_new_tokens=40)
    (status,) = seen
    assert status["workers"] == 1 and status["shard_counts"]["under_way"] and 0 < status["rows_done"] < 14
    assert not status["audit"]["ok"]


def test_a_trial_is_not_finished(job):
    status = status_of(job(limit=3).output)
    assert [shard["state"] for shard in status["shards"]] == ["under_way", "waiting"] and status["rows_left"] == 11
    assert status["seconds_left"] == pytest.approx(11 / status["rows_per_second"], abs=0.1)
    assert "11 rows in 2 shards" in status["audit"]["problems"][0]


def test_new_removed_and_unreachable_inputs(job, tmp_path):
    output = job().output
    write_shard(tmp_path / "in/c.parquet", prompt=["new"])
    assert "1 new input file" in status_of(output)["audit"]["problems"][0] and status_of(output)["rows_left"] == 1
    for name in "bc":
        (tmp_path / f"in/{name}.parquet").unlink()
    assert status_of(output)["audit"]["ok"] and "1 input file removed" in text_of(output).stdout
    shutil.rmtree(tmp_path / "in")
    assert status_of(output)["audit"]["ok"] and "2 input files out of reach" in text_of(output).stdout


def test_inputs_that_are_out_of_reach_do_not_make_a_job_look_finished(job, tmp_path):
    output = job(limit=10).output
    shutil.rmtree(tmp_path / "in")
    assert not status_of(output)["audit"]["ok"]


def test_inputs_that_the_job_no_longer_names_are_not_waited_for(job, tmp_path):
    job(limit=3)
    outcome = job(input=tmp_path / "in/b.parquet")
    assert status_of(outcome.output)["audit"]["ok"]
    assert re.search("1 input file removed.*a.parquet", text_of(outcome.output).stdout)


@pytest.mark.parametrize("name", ["copy.parquet", "copy.pq", "old/copy.parquet"])
def test_a_copy_of_a_result_file_fails_the_audit(job, name):
    output = job().output
    (output / "old").mkdir()
    shutil.copy(next(output.glob("*.parquet")), output / name)
    assert name in status_of(output)["audit"]["problems"][0]


def test_a_folder_with_no_job(tmp_path):
    done = text_of(tmp_path / "in")
    assert done.exit_code == 2 and "holds no job" in done.stderr


def test_a_flipped_bit_anywhere_in_a_result_file_is_noticed_and_redone(job):
    outcome = job()
    table, path = outcome.table, max(outcome.output.glob("*.parquet"))
    size = path.stat().st_size
    for at in [0, 40, -5, -1, *random.Random(0).sample(range(size), 25)]:
        flip(path, at)
        assert "is damaged" in status_of(outcome.output)["audit"]["problems"][0], at
        again = job()
        assert again.end["rows_generated"] == 4 and again.table == table and again.events.named("damaged_files")


def test_the_audit_finds_rot_that_keeps_the_size_and_time(job):
    path = max(job().output.glob("*.parquet"))
    before = path.stat()
    flip(path, 40)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not status_of(path.parent)["audit"]["ok"]


@pytest.mark.parametrize("part", ["checkpoints", "ledger", "running", "crashes"])
def test_damaged_bookkeeping_costs_only_time(job, tmp_path, part):
    job(limit=1, max_new_tokens=40)
    assert job(stop_at_a_checkpoint, checkpoint_seconds=0, batch_size=1, max_new_tokens=40).code == 75
    folder = tmp_path / "out/_shardgen" / part
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        flip(path, 30)
    (folder / "junk.json").write_text('{"a": [')
    again = job(max_new_tokens=40)
    assert again.code == 0 and again.table == job(output=tmp_path / "fresh", max_new_tokens=40).table
    assert not list(again.output.glob("_shardgen/checkpoints/*.checkpoint"))


def test_a_damaged_manifest_is_named(job):
    path = job(limit=1).output / "_shardgen/manifest/00000000.json"
    path.write_text(path.read_text().replace("[0, 0, 10]", "[0, 0, 11]"))
    assert "00000000.json is missing or damaged" in job().end["error"]
