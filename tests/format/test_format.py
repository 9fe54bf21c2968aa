"""Output folders that earlier releases wrote. Never write one again: add a folder for a new format beside it.

`1` has a finished shard, a `--limit` trial's partial one and a checkpoint, with the model and input that made them.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from shardgen.cli.main import main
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
    (old["output"] / "_shardgen/manifest/00000001.json").write_text(json.dumps({"format": 3}))
    outcome = job(**old)
    assert outcome.code == 2 and "has format 3" in outcome.end["error"] and "upgrade" in outcome.end["error"]


RELEASE = Path(__file__).with_name("ecff41c")


def test_a_folder_that_the_first_release_left_half_done_resumes(job, old, tmp_path):
    """It has a published shard, a checkpoint with failed rows, a crash record and a dead run's lease."""
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    settings = {"input": folder / "input", "output": folder / "output", "model": old["model"], "token_ids": True}
    before = status_of(settings["output"])
    assert 10 < before["rows_done"] < before["rows"] == 20 and before["errors"]
    outcome = job(**settings)
    assert outcome.code == 0 and outcome.end["rows_generated"] == 20 - before["rows_done"]
    assert outcome.table == job(**settings | {"output": tmp_path / "fresh"}).table.drop_columns("cause")
    assert status_of(settings["output"])["audit"]["ok"]
    assert not [*settings["output"].glob("_shardgen/running/*"), *settings["output"].glob("_shardgen/crashes/*")]


def test_where_a_reading_was_corrected_finished_rows_stay_and_the_rest_get_the_new_one(job, old, tmp_path):
    """The first release has done the first half of a file, which has the same four lines twice."""
    folder = shutil.copytree(RELEASE / "corrected", tmp_path / "release", copy_function=shutil.copy)
    settings = {"input": folder / "input", "output": folder / "output", "model": old["model"], "max_failed": 1}
    before, outcome = pq.read_table(settings["output"]), job(**settings)
    fresh = job(**settings | {"output": tmp_path / "fresh", "temperature": 0}).table.to_pylist()
    assert outcome.code == 0 and status_of(settings["output"])["audit"]["ok"]
    for name in ("generated_text", "status", "prompt_tokens"):
        assert outcome.column(name) == before[name].to_pylist() + [row[name] for row in fresh[4:]]
    assert all(
        old != new["prompt_tokens"] for old, new in zip(before["prompt_tokens"].to_pylist(), fresh, strict=False)
    )


def test_a_program_for_the_first_release_sees_what_it_saw_then(old, tmp_path):
    printed = subprocess.check_output([sys.executable, RELEASE / "program.py", old["model"], tmp_path])
    seen = json.loads(printed)
    before = json.loads((RELEASE / "printed.json").read_text())
    assert without_additions(seen, before) == before


def without_additions(now, before):
    """A later release may add fields and columns."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: without_additions(now[key], before[key]) for key in before}
    if isinstance(now, list) and isinstance(before, list):
        return [without_additions(*pair) for pair in zip(now, before, strict=True)]
    return now


def test_all_of_the_released_interface_is_still_there():
    released = set((RELEASE / "interface.txt").read_text().splitlines())
    # CHANGELOG.md has the upgrade step for each of these.
    events = "columns_missing|columns_unused|media_column_unused|row_remark|same_prompt_for_all"
    gone = rf"event ({events})\b|.*media_placeholders|setting shard_rows"
    assert (
        len(released) > 300
        and {fact for fact in released - set(interface.facts()) if not re.match(gone, fact)} == set()
    )


GUESSED = Path(__file__).with_name("c98bc47")


@pytest.fixture
def begun(tmp_path):
    """Half-done jobs whose input is now read in another way, or refused. The copy gives every file a new time."""
    folder = shutil.copytree(GUESSED, tmp_path / "release", copy_function=shutil.copy)
    jobs = json.loads((folder / "settings.json").read_text())
    return {
        name: {"input": folder / name / "input", "output": folder / name / "output", "model": folder / "model", **own}
        for name, own in jobs.items()
    }


@pytest.mark.parametrize("name", ["photos", "table", "polish", "batch", "tar"])
def test_a_job_that_was_begun_on_a_guess_resumes_with_it(job, begun, name):
    before = pq.read_table(begun[name]["output"])
    outcome = job(**begun[name])
    assert (outcome.code, len(outcome.table)) == (0, 4)
    kept = [column for column in before.column_names if not (name == "polish" and column.startswith("input_"))]
    assert outcome.table.slice(0, len(before)).select(kept) == before.select(kept)
    if name == "polish":
        assert outcome.column(before.column_names[-1]) == ["źle"] * 4
    assert status_of(outcome.output)["audit"]["ok"] and job(**begun[name]).end["rows_generated"] == 0
    texts = outcome.column("generated_text")
    if name == "table":  # its marks stay text
        assert len(set(outcome.column("prompt_tokens"))) == 1
    if name == "batch":  # it stays greedy
        assert texts[2] == texts[0] and texts[3].startswith("a")


def test_overwriting_all_of_such_a_job_makes_it_a_new_one(job, begun):
    outcome = job(**begun["batch"], overwrite=True, system="Be brief.")
    assert (
        "cause" in outcome.table.column_names
        and outcome.column("generated_text")[0] != outcome.column("generated_text")[2]
    )
    assert job(**begun["table"], overwrite=True, system="Be brief.").code == 2


def test_its_export_knows_a_replaced_picture_by_its_size(job, begun):
    folder, output = begun["photos"]["input"], job(**begun["photos"]).output
    (folder / "0.png").write_bytes((folder / "0.png").read_bytes() + b"more")
    statuses = ["--status", "ok", "--status", "truncated"]
    done = CliRunner().invoke(main, ["export", str(output), "--format", "txt", "--extension", "caption", *statuses])
    assert done.exit_code == 4 and sorted(path.stem for path in folder.glob("*.caption")) == ["1", "2", "3"]
