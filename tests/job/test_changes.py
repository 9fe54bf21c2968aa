"""What counts as another job, and what `--overwrite` redoes."""

import os
import shutil
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardgen import JobSpec
from shardgen.job import reader, resume
from shardgen.outputs import state, verification_cache
from shardgen.outputs.fingerprint import ANSWER_SETTINGS
from support import tiny
from support.jobs import names_in, prompts, status_of, write_shard

TEXTS = [f"row {letter}" for letter in "abcdefghij"]


@pytest.fixture
def path(tmp_path):
    return write_shard(tmp_path / "in/a.parquet", prompt=TEXTS)


def edit_unseen(path):
    """Changes one row, and neither the file's size nor its footer."""
    for texts in (TEXTS, [*TEXTS[:5], "row c", *TEXTS[6:]]):
        pq.write_table(pa.table({"prompt": texts}), path, compression="none", use_dictionary=False)
        yield


def test_every_setting_is_known_to_change_answers_or_not():
    identity = {"model", "revision", "dtype", "endpoint"}
    speed = {"device", "engine", "batch_size", "max_padded_tokens", "max_padding_ratio", "padding_multiple"}
    speed |= {"minimum_width", "pad_batch_power2", "fixed_batch_size", "require_fast_kernels"}
    speed |= {"drafter", "draft_tokens"}
    operation = {"input", "output", "limit", "shard_rows", "start_shard", "checkpoint_seconds", "deadline", "strict"}
    operation |= {"retry_failed", "overwrite", "stall_seconds", "store_retry_seconds", "max_failed", "log_prefix"}
    operation |= {"media_root", "allow_host", "heartbeat_file", "termination_log"}
    operation |= {"fetch_concurrency", "fetch_per_host", "fetch_timeout", "fetch_retries", "user_agent"}
    operation |= {"require_progress", "workers", "ray", "worker_count", "worker_index"}
    operation |= {"ignore_robots", "keep_removed", "endpoint_concurrency"}
    assert set(JobSpec.model_fields) == {*ANSWER_SETTINGS, *identity, *speed, *operation}


def test_an_edit_that_keeps_the_size_and_the_footer_is_found_and_only_its_shard_is_redone(job, tmp_path, path):
    edits = edit_unseen(path)
    next(edits)
    job(shard_rows=4)
    next(edits)
    before = names_in(tmp_path / "out")
    refused = job()
    assert refused.code == 2 and "a.parquet has changed" in refused.end["error"] and "4 to 7" in refused.end["error"]
    assert names_in(refused.output) == before and not status_of(refused.output)["audit"]["ok"]
    redone = job(overwrite=True)
    assert redone.end["rows_generated"] == 4 and redone.table == job(output=tmp_path / "fresh").table
    assert job(overwrite=True).end["rows_generated"] == job().end["rows_generated"] == 0


def test_checkpoints_of_an_edited_input_are_not_used(job, tmp_path, path):
    edits = edit_unseen(path)
    next(edits)
    stopped = job(
        lambda event: event["event"] == "checkpoint" and os.kill(os.getpid(), 15),
        batch_size=1,
        checkpoint_seconds=0,
        max_new_tokens=60,
    )
    assert stopped.code == 75 and not list(stopped.output.glob("*.parquet"))
    next(edits)
    assert job(max_new_tokens=60).code == 2
    assert job(max_new_tokens=60, overwrite=True).end["rows_generated"] == 10


def test_a_touched_or_rewritten_file_is_compared_once_and_changes_nothing(job, path, monkeypatch):
    job(shard_rows=4)
    pq.write_table(
        pa.table({"prompt": pa.array(TEXTS).dictionary_encode()}), path, compression="gzip", row_group_size=3
    )
    again = job()
    assert again.code == again.end["rows_generated"] == 0 and again.events.named("comparing_inputs")
    for module, name in ((resume, "inspect_file"), (state, "read_metadata")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("a finished job opens no file"))
    assert job().code == 0


def test_much_touched_input_is_compared_after_the_work_and_not_before(job, tmp_path, path, monkeypatch):
    monkeypatch.setattr(resume, "COMPARED_AT_START_BYTES", 0)
    edits = edit_unseen(path)
    next(edits)
    job(shard_rows=4)
    next(edits)
    write_shard(tmp_path / "in/b.parquet", prompt=["new"])
    outcome = job()
    names = [event["event"] for event in outcome.events]
    assert outcome.code == 2 and names.index("shard_end") < names.index("comparing_inputs")
    write_shard(tmp_path / "in/c.parquet", prompt=["newer"])
    redone = job(overwrite=True)
    assert redone.end["rows_generated"] == 5 and len(redone.events.named("model_loaded")) == 1
    assert sum(redone.end["counts"].values()) == 12 and redone.table == job(output=tmp_path / "fresh").table


@pytest.mark.parametrize(
    ("rows", "generated", "numbers"), [(15, 5, [0, 1, 2, 3]), (9, 1, [0, 1, 2]), (4, 0, [0]), (0, 0, [0])]
)
def test_a_file_that_grew_or_shrank(job, tmp_path, path, rows, generated, numbers):
    job(shard_rows=4)
    write_shard(path, prompt=pa.array([*TEXTS, *prompts(5)][:rows], pa.string()))
    assert f"had 10 rows, and has {rows}" in job().end["error"]
    redone = job(overwrite=True, shard_rows=4)
    assert redone.end["rows_generated"] == generated and redone.table == job(output=tmp_path / "fresh").table
    status = status_of(redone.output)
    assert status["audit"]["ok"] and [shard["shard"] for shard in status["shards"]] == numbers


def test_a_changed_setting_redoes_only_shards_that_used_it_and_keeps_other_files(job, tmp_path, path):
    write_shard(tmp_path / "in/b.parquet", prompt=["own", None])
    job = partial(job, prompt_column="prompt")
    job(prompt="first")
    mine = [
        write_shard(tmp_path / "out/mine.parquet", x=[1]),
        tmp_path / "out/notes.txt",
        tmp_path / "out/_shardgen/tmp/x",
    ]
    for file in mine[1:]:
        file.write_text("keep")
    assert job(prompt="second").code == 2
    redone = job(prompt="second", overwrite=True)
    assert redone.end["rows_generated"] == 2 and all(file.exists() for file in mine)
    assert redone.events.named("foreign_files") and "prompt" in redone.events.named("overwriting")[0]["message"]
    for file in mine:
        file.unlink()
    assert redone.table == job(prompt="second", output=tmp_path / "fresh").table
    assert job(prompt="second").code == 0 and job(prompt="first").code == 2
    assert job(prompt="second", max_new_tokens=3, overwrite=True).end["rows_generated"] == 12


def test_overwriting_with_a_model_that_does_not_load_destroys_nothing(job, path):
    table = job().table
    assert job(model="./nowhere", overwrite=True).code == 2
    again = job()
    assert again.table == table and again.code == again.end["rows_generated"] == 0


def test_another_id_column_gives_another_schema(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"], key=[7])
    job()
    assert job(id_column="key", overwrite=True).column("id") == [7]


def test_a_local_model_is_its_contents_and_not_its_place(job, tmp_path, path, llama_folder):
    job(limit=2)
    copy = shutil.copytree(llama_folder, tmp_path / "copy")
    for name in ("README.md", "notes.txt", "scores.json"):
        (copy / name).write_text("no part of the model")
    assert job(model=copy, limit=3).end["rows_generated"] == 1
    (copy / "chat_template.jinja").write_text(tiny.CHATML.replace("assistant", "Assistant"))
    assert "other contents in chat_template.jinja" in job(model=copy).end["error"]
    assert job(model=copy, overwrite=True).end["rows_generated"] == 10
    shutil.rmtree(copy)
    assert job(model=copy).code == 0


def test_a_run_that_was_overtaken_by_an_overwrite_publishes_nothing(job, tmp_path, path):
    def overtake(event):
        if event["event"] == "shard_start":
            assert job(max_new_tokens=2, overwrite=True).code == 0

    outcome = job(overtake)
    assert outcome.code == 2 and "another run" in outcome.end["error"] and max(outcome.column("completion_tokens")) == 2


def test_a_file_that_changes_during_the_run_is_not_trusted(job, tmp_path, path):
    outcome = job(lambda event: event["event"] == "model_loaded" and write_shard(path, prompt=["other"]))
    assert outcome.code == 1 and "changed while the job ran" in outcome.end["error"]
    assert job().column("input_prompt") == ["other"]


def test_a_longer_version_that_comes_back_is_not_taken_for_done(job, tmp_path, path):
    job(shard_rows=5)
    longer = path.rename(tmp_path / "longer.parquet")
    write_shard(path, prompt=TEXTS[:5])
    job(overwrite=True)
    longer.replace(path)
    assert not status_of(tmp_path / "out")["audit"]["ok"] and job().code == 2
    assert job(overwrite=True).column("input_prompt") == TEXTS


def test_rows_that_were_appended_outlast_a_stop_before_their_shard_is_cut(job, path, monkeypatch):
    monkeypatch.setattr(verification_cache, "SAVE_INTERVAL_S", 0)
    job()
    write_shard(path, prompt=[*TEXTS, "appended"])
    assert job(lambda event: event["event"] == "model_loaded" and os.kill(os.getpid(), 15), overwrite=True).code == 75
    assert job(overwrite=True).end["rows_generated"] == 1


@pytest.mark.parametrize(("prefix", "code"), [("old", 0), ("new", 1)])
def test_a_file_that_is_rewritten_while_it_is_read(job, path, monkeypatch, prefix, code):
    def write(prefix):
        texts = [f"{prefix} {number:03}" for number in range(300)]
        pq.write_table(pa.table({"prompt": texts}), path, compression="none", row_group_size=100)

    write("old")
    real = reader.input_columns
    monkeypatch.setattr(
        reader, "input_columns", lambda batch, first, *more: (first or write(prefix), real(batch, first, *more))[1]
    )
    outcome = job(max_new_tokens=1, shard_rows=300)
    assert outcome.code == code and len(list(outcome.output.glob("*.parquet"))) == 1 - code


def test_an_input_that_was_empty_freezes_no_schema(job, path):
    write_shard(path, prompt=pa.array([], pa.string()))
    job()
    write_shard(path, id=[7], prompt=["a"], new=[1])
    outcome = job()
    assert (outcome.column("id"), outcome.column("input_new")) == ([7], [1])
