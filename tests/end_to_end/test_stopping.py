"""The real command under real signals, on a disk and on S3."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from support import faults
from support.jobs import COMMAND, Events, names_in, prompts, run_command, started, status_of, until, write_shard

pytestmark = pytest.mark.slow

ROWS = 90


def flags(root, model, *more, shard_rows=60):
    sizes = ["--max-new-tokens", 6, "--shard-rows", shard_rows]
    return ["--input", f"{root}/in", "--model", model, *sizes, "--token-ids", *more]


@pytest.fixture
def expected(job, root):
    write_shard(f"{root}/in/a.parquet", prompt=prompts(ROWS))
    return job(input=f"{root}/in", token_ids=True).table


def saved_rows(events):
    by_shard = {}
    for event in events:
        if event["event"] in ("checkpoint", "shard_end"):
            by_shard[event["shard"]] = event["rows"] + by_shard.get(event["shard"], 0) * (
                event["event"] == "checkpoint"
            )
    return sum(by_shard.values())


def test_sigkill_then_sigterm_lose_nothing_that_was_saved(job, root, expected, tmp_path, llama_folder):
    output, slow = f"{root}/run", faults.environment(tmp_path, "slow 0.03")
    with started(output, *flags(root, llama_folder, "--batch-size", 2, "--checkpoint-seconds", 0.2), env=slow) as (
        process,
        events,
    ):
        first = until(events, "checkpoint")
        helpers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert helpers and not [helper for helper in psutil.wait_procs(helpers, 5)[1] if helper.status() != "zombie"]
    done = status_of(output)["rows_done"]
    assert 0 < saved_rows(first) <= done < ROWS

    with started(output, *flags(root, llama_folder, "--batch-size", 2), env=slow) as (process, events):
        until(events, "generation_end")
        process.terminate()
        second = Events(events)
    assert process.returncode == second[-1]["exit_code"] == 75 and second.named("checkpoint")
    assert status_of(output)["rows_done"] == done + second[-1]["rows_generated"]

    last = job(input=f"{root}/in", output=output, token_ids=True)
    assert done + second[-1]["rows_generated"] + last.end["rows_generated"] == ROWS and last.table == expected
    assert status_of(output)["audit"]["ok"]
    assert not [name for name in names_in(output) if name.split("/")[1:2] in (["checkpoints"], ["tmp"], ["running"])]


def test_ctrl_c_in_a_long_group_saves_its_finished_rows_and_cuts_no_row_off(engine, job, tmp_path, llama_folder):
    limits = [1, 200, 200, 200] * 2  # too few short rows to open the job as a group of their own
    write_shard(tmp_path / "in/a.parquet", prompt=[f"row {n}" for n in range(8)], max_new_tokens=limits)
    expected = job(token_ids=True).table
    long_rows = sum(count > 20 for count in expected["completion_tokens"].to_pylist())
    more = ["--engine", engine, "--checkpoint-seconds", 0.1]
    slow = faults.environment(tmp_path, "slow 0.2")
    with started(tmp_path / "run", *flags(tmp_path, llama_folder, *more), env=slow) as (process, events):
        before = until(events, "checkpoint")
        os.killpg(process.pid, signal.SIGINT)
        end = list(events)[-1]
    assert process.returncode == 75 and not before.named("generation_end")
    assert long_rows and 2 <= end["rows_generated"] <= 8 - long_rows
    again = job(output=tmp_path / "run", token_ids=True)
    assert again.end["rows_generated"] == 8 - end["rows_generated"] and again.table == expected


def test_a_stop_does_not_wait_for_an_operation_that_never_returns(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a longer row goes first " * 3, faults.POISON_TEXT])
    stuck = faults.environment(tmp_path, "model stuck")
    with started(tmp_path / "run", *flags(tmp_path, llama_folder, "--batch-size", 1), env=stuck) as (process, events):
        until(events, "generation_end")
        while not (tmp_path / "site/stuck").exists():
            time.sleep(0.05)
        process.terminate()
        end = list(events)[-1]
    assert (process.returncode, end["event"], end["rows_generated"]) == (75, "job_end", 1)
    assert status_of(tmp_path / "run")["rows_done"] == 1 and not list(tmp_path.glob("run/_shardgen/crashes/*"))


def test_the_deadline_also_ends_a_start_that_hangs(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    hang = faults.environment(tmp_path, "load hang")
    outcome = run_command(tmp_path / "run", *flags(tmp_path, llama_folder, "--deadline", 0.5), env=hang)
    assert outcome.code == outcome.end["exit_code"] == 75 and "--deadline 0.5" in outcome.stderr


def test_two_workers_on_the_same_shards_leave_one_correct_result(root, expected, tmp_path, llama_folder):
    output, slow = f"{root}/run", faults.environment(tmp_path, "slow 0.01") | {"OMP_NUM_THREADS": "1"}
    own = flags(root, llama_folder, "--checkpoint-seconds", 0.2, "--batch-size", 2)
    with started(output, *own, env=slow) as (process, events):
        other = run_command(output, *own, env=slow)
        end = list(events)[-1]
    assert (process.returncode, other.code) == (0, 0), (end, other.end)
    assert end["rows_generated"] + other.end["rows_generated"] > ROWS  # they did overlap
    assert other.table == expected and status_of(output)["audit"]["ok"]


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_the_job_outlasts_a_restart_of_the_s3_server(root, s3_server, expected, tmp_path, llama_folder):
    output, slow = f"{root}/run", faults.environment(tmp_path, "slow 0.03")
    with started(output, *flags(root, llama_folder, "--batch-size", 2, "--checkpoint-seconds", 0.2), env=slow) as (
        process,
        events,
    ):
        until(events, "checkpoint")
        s3_server.stop()
        try:
            until(events, "store_retry")
        finally:
            s3_server.start()
        rest = Events(events)
    assert process.returncode == 0 and rest[-1]["rows_generated"] == ROWS, rest[-1]
    assert status_of(output)["audit"]["ok"]
    assert run_command(output, *flags(root, llama_folder)).table == expected


def test_a_log_that_nobody_reads_holds_up_neither_saving_nor_a_stop(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a", "b", ""] * 20_000)
    given = flags(tmp_path, llama_folder, "--checkpoint-seconds", 0.5, shard_rows=60_000)
    with started(tmp_path / "run", *given) as (process, events):
        until(events, "shard_start")
        while status_of(tmp_path / "run")["counts"]["invalid"] < 1000:  # their events are several pipes full
            time.sleep(0.3)
        process.terminate()
        assert process.wait(60) == 75


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, ["requeue 77_1\n"]), (signal.SIGTERM, [])])
def test_the_batch_file_for_slurm_saves_and_requeues_on_its_warning(tmp_path, llama_folder, number, requeued):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(ROWS))
    places = f"input = 'in'\noutput = 'out'\nmodel = '{llama_folder}'\n"
    (tmp_path / "job.toml").write_text(places + "max_new_tokens = 6\nbatch_size = 1\nshard_rows = 45")
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued')
    (tmp_path / "scontrol").chmod(0o755)
    slurm = {
        "SLURM_ARRAY_TASK_ID": "1",
        "SLURM_ARRAY_TASK_COUNT": "2",
        "SLURM_JOB_ID": "77",
        "SLURM_ARRAY_JOB_ID": "77",
    }
    variables = os.environ | slurm | {"PATH": f"{tmp_path}:{Path(COMMAND).parent}:{os.environ['PATH']}"}
    command = ["bash", Path(__file__).parents[2] / "manifests/slurm/array.sbatch", "job.toml"]
    slow = variables | faults.environment(tmp_path, "slow 0.05")
    with subprocess.Popen(command, cwd=tmp_path, env=slow, stdout=subprocess.PIPE) as shell:
        events = map(json.loads, shell.stdout)
        until(events, "generation_end")
        shell.send_signal(number)
        end = list(events)[-1]
    assert (end["exit_code"], end["worker"]) == (75, 1) and shell.returncode == 75
    assert [path.read_text() for path in tmp_path.glob("requeued")] == requeued
    assert 0 < status_of(tmp_path / "out")["rows_done"] == end["rows_generated"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, capture_output=True)
    assert status_of(tmp_path / "out")["rows_done"] == 45
