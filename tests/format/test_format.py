"""Output folders that earlier releases wrote. Never write one again: add a folder for a new format beside it.

`1` has a finished shard, a `--limit` trial's partial one and a checkpoint, with the model and input that made them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support import interface
from support.jobs import status_of


@pytest.fixture
def old(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("1"), tmp_path / "old", copy_function=shutil.copy)
    places = {name: folder / name for name in ("input", "output", "model")}
    return places | {"system": "Be brief.", "max_new_tokens": 40, "token_ids": True}


def test_format_1_opens_and_resumes(job, old, tmp_path):
    published, status = pq.read_table(old["output"]), status_of(old["output"])
    assert (len(published), status["rows_done"], status["rows"]) == (5, 6, 12)
    outcome = job(**old)
    assert outcome.code == 0 and outcome.end["rows_generated"] == 6 and status_of(old["output"])["audit"]["ok"]
    assert outcome.table.slice(0, 5) == published
    assert outcome.column("token_ids") == job(**old | {"output": tmp_path / "fresh"}).column("token_ids")


def test_format_1_still_knows_another_job(job, old):
    assert job(**old | {"system": "Be long."}).code == 2


def test_a_newer_format_is_refused(job, old):
    (old["output"] / "_shardgen/manifest/00000001.json").write_text(json.dumps({"format": 2}))
    outcome = job(**old)
    assert outcome.code == 2 and "has format 2" in outcome.end["error"] and "upgrade" in outcome.end["error"]


RELEASE = Path(__file__).with_name("ecff41c")


def test_a_folder_that_the_first_release_left_half_done_resumes(job, old, tmp_path):
    """It has a published shard, a checkpoint with failed rows, a crash record and a dead run's lease."""
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    settings = {"input": folder / "input", "output": folder / "output", "model": old["model"], "token_ids": True}
    before = status_of(settings["output"])
    assert 10 < before["rows_done"] < before["rows"] == 20 and before["errors"]
    outcome = job(**settings)
    assert outcome.code == 0 and outcome.end["rows_generated"] == 20 - before["rows_done"]
    assert outcome.table == job(**settings | {"output": tmp_path / "fresh"}).table
    assert status_of(settings["output"])["audit"]["ok"]
    assert not [*settings["output"].glob("_shardgen/running/*"), *settings["output"].glob("_shardgen/crashes/*")]


def test_where_a_reading_was_corrected_finished_rows_stay_and_the_rest_get_the_new_one(job, old, tmp_path):
    """The first release has done the first half of a file, which has the same four lines twice."""
    folder = shutil.copytree(RELEASE / "corrected", tmp_path / "release", copy_function=shutil.copy)
    settings = {"input": folder / "input", "output": folder / "output", "model": old["model"], "max_failed": 1}
    before, outcome = pq.read_table(settings["output"]), job(**settings)
    fresh = job(**settings | {"output": tmp_path / "fresh"}).table.to_pylist()
    assert outcome.code == 0 and status_of(settings["output"])["audit"]["ok"]
    for name in ("generated_text", "status", "prompt_tokens"):
        assert outcome.column(name) == before[name].to_pylist() + [row[name] for row in fresh[4:]]
    assert all(
        old != new["prompt_tokens"] for old, new in zip(before["prompt_tokens"].to_pylist(), fresh, strict=False)
    )


def test_a_program_for_the_first_release_sees_what_it_saw_then(old, tmp_path):
    printed = subprocess.check_output([sys.executable, RELEASE / "program.py", old["model"], tmp_path])
    assert json.loads(printed) == json.loads((RELEASE / "printed.json").read_text())


def test_all_of_the_released_interface_is_still_there():
    released = set((RELEASE / "interface.txt").read_text().splitlines())
    assert len(released) > 300 and released - set(interface.facts()) == set()
