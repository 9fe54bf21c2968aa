"""Rows that really crash, hang or get the process killed."""

import signal

import pytest

from support import faults
from support.jobs import run_command, status_of, write_shard
from support.media import encoded, picture

pytestmark = pytest.mark.slow

POISONED = 3


@pytest.fixture
def photos(job, tmp_path, smolvlm_folder):
    """The command's flags, and the results without any fault."""
    sizes = [faults.POISON_SIZE if row == POISONED else (40, 40) for row in range(7)]
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(*pair)) for pair in enumerate(sizes)])
    flags = ["--input", tmp_path / "in", "--model", smolvlm_folder, "--prompt", "look", "--max-new-tokens", 6]
    return flags, job(model=smolvlm_folder, prompt="look").table.to_pylist()


def assert_only_it_failed(outcome, expected, cause):
    rows, others = outcome.table.to_pylist(), list(expected)
    del others[POISONED]
    failed = rows.pop(POISONED)
    assert outcome.code == 0 and rows == others
    assert failed["status"] == "error" and cause in failed["error"]
    assert status_of(outcome.output)["audit"]["ok"] and not list(outcome.output.glob("_shardgen/crashes/*"))


@pytest.mark.parametrize(("fault", "cause"), [("segfault", "SIGSEGV"), ("hang", "hung"), ("kill_worker", "SIGKILL")])
def test_a_decoder_that_dies(job, photos, tmp_path, smolvlm_folder, fault, cause):
    flags, expected = photos
    env = faults.environment(tmp_path, f"decoder {fault}")
    outcome = run_command(tmp_path / "run", *flags, "--stall-seconds", 2, env=env)
    assert_only_it_failed(outcome, expected, cause)
    assert outcome.end["rows_generated"] == 7 and len({event["run_id"] for event in outcome.events}) == 1
    assert [len(outcome.events.named(name)) for name in ("job_start", "job_end")] == [1, 1]
    assert 2 <= len(outcome.events.named("worker_died")) <= 3
    retried = job(model=smolvlm_folder, prompt="look", output=tmp_path / "run", retry_failed=True)
    assert retried.table.to_pylist() == expected


def test_a_row_that_gets_the_whole_container_killed(photos, tmp_path):
    flags, expected = photos
    env = faults.environment(tmp_path, "decoder exhaust_container")
    for _ in range(4):
        if (outcome := run_command(tmp_path / "run", *flags, env=env)).code != -signal.SIGKILL:
            break
    assert_only_it_failed(outcome, expected, "ran out of memory")


@pytest.mark.parametrize(
    ("engine", "fault", "cause"), [("continuous", "segfault", "SIGSEGV"), ("padded", "stuck", "hung")]
)
def test_a_row_that_stops_the_model(job, tmp_path, llama_folder, engine, fault, cause):
    write_shard(tmp_path / "in/a.parquet", prompt=[faults.POISON_TEXT if n == POISONED else f"no{n}" for n in range(7)])
    flags = ["--input", tmp_path / "in", "--model", llama_folder, "--max-new-tokens", 6, "--engine", engine]
    outcome = run_command(
        tmp_path / "run", *flags, "--stall-seconds", 2, env=faults.environment(tmp_path, f"model {fault}")
    )
    assert_only_it_failed(outcome, job().table.to_pylist(), cause)


def test_a_death_with_no_row_at_work_blames_none(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    env = faults.environment(tmp_path, "load kill_worker")
    outcome = run_command(tmp_path / "run", "--input", tmp_path / "in", "--model", llama_folder, env=env)
    assert outcome.code == 1 and "no row was at work" in outcome.end["error"] and not outcome.output.exists()


def test_python_callers_get_a_child_process_after_a_run_has_died(job, photos, tmp_path, smolvlm_folder, monkeypatch):
    (tmp_path / "run/_shardgen/running").mkdir(parents=True)
    (tmp_path / "run/_shardgen/running/dead.json").write_text("{}")
    monkeypatch.syspath_prepend(faults.environment(tmp_path, "decoder segfault")["PYTHONPATH"])
    outcome = job(model=smolvlm_folder, prompt="look", output=tmp_path / "run", isolate=None)
    assert_only_it_failed(outcome, photos[1], "SIGSEGV")


def test_a_page_that_crashes_its_decoder_costs_only_itself(job, tmp_path, smolvlm_folder):
    sizes = [faults.POISON_SIZE if page == POISONED else (40, 40) for page in range(7)]
    first, *others = (picture(*pair) for pair in enumerate(sizes))
    write_shard(tmp_path / "in/a.parquet", document=[encoded(first, "TIFF", save_all=True, append_images=others)])
    flags = ["--input", tmp_path / "in", "--model", smolvlm_folder, "--prompt", "look", "--max-new-tokens", 6]
    outcome = run_command(
        tmp_path / "run", *flags, "--max-failed", 1, env=faults.environment(tmp_path, "page segfault")
    )
    (parts,), expected = outcome.column("parts"), job(model=smolvlm_folder, prompt="look")
    assert parts.pop(POISONED)["cause"] == "crash"
    assert parts == [part for part in expected.column("parts")[0] if part["index"] != POISONED]
    assert job(model=smolvlm_folder, prompt="look", output=outcome.output, retry_failed=True).table == expected.table
