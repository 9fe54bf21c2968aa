"""Workers in a pool: real processes, a real Ray, and launchers that only fail."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from shardgen.errors import ExitCode
from shardgen.executors import launch, local
from shardgen.executors.pool import MAX_RESTARTS, WorkerLauncher
from shardgen.job.lifecycle import run_lifecycle
from shardgen.job.messages import ExitStatus
from shardgen.job.worker import Worker
from support import faults
from support.jobs import Events, Outcome, prompts, started, status_of, until, write_shard

# Without these settings a local Ray asks the cloud's metadata addresses.
ON_LOCAL_RAY = """
import sys, ray
from shardgen.cli.main import main
ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1",
         num_cpus=2, object_store_memory=10**8, log_to_driver=False)
main(sys.argv[1:])
"""


@pytest.fixture
def expected(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(36))
    return job(output=tmp_path / "alone", shard_rows=6).table


@pytest.fixture
def flags(tmp_path, llama_folder):
    own = ["--input", tmp_path / "in", "--model", llama_folder, "--max-new-tokens", 6, "--shard-rows", 6]
    return [*own, "--device", "cpu", "--workers", 2, "--batch-size", 1, "--checkpoint-seconds", 0]


def in_this_process(run):
    return run_lifecycle(run, Worker(run))


def workers_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (faults.WORKERS[0] in child.cmdline())
    return found


def assert_like_one_worker(events, output, expected):
    assert events[-1]["exit_code"] == 0 and Outcome(0, events, output).table == expected
    assert sorted(event["shard"] for event in events.named("shard_end")) == list(range(6))
    assert {event["worker"] for event in events.named("shard_end")} == {0, 1} and len(events.named("model_loaded")) == 3
    assert [len(events.named(name)) for name in ("job_start", "job_end")] == [1, 1] and sum(
        events[-1]["counts"].values()
    ) == 36
    status = status_of(output)
    assert status["audit"]["ok"] and not status["workers"]


@pytest.mark.slow
def test_two_processes_with_one_killed(expected, flags, tmp_path):
    with started(tmp_path / "out", *flags, env=faults.environment(tmp_path, "slow 0.03")) as (process, stream):
        events = until(stream, "model_loaded") + until(stream, "model_loaded") + until(stream, "checkpoint")
        workers_of(process)[0].kill()
        events = Events([*events, *stream])
    assert_like_one_worker(events, tmp_path / "out", expected)


@pytest.mark.slow
def test_a_signal_reaches_every_worker_and_one_alone_can_finish(job, expected, flags, tmp_path):
    with started(tmp_path / "out", *flags, env=faults.environment(tmp_path, "slow 0.1")) as (process, stream):
        until(stream, "checkpoint")
        workers = workers_of(process)
        process.send_signal(signal.SIGTERM)
        end = list(stream)[-1]
    assert process.returncode == 75 and len(workers) == 2 and not any(worker.is_running() for worker in workers)
    rest = job()
    assert rest.table == expected and rest.end["rows_generated"] == 36 - end["rows_generated"] < 36


@pytest.mark.slow
def test_two_ray_actors_with_one_killed_mid_shard(expected, flags, tmp_path):
    pytest.importorskip("ray", reason="needs Ray")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | faults.environment(tmp_path, "slow 0.03") | {"HOME": str(tmp_path)}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-c", ON_LOCAL_RAY, "run", "--ray", "auto", "--output", "out", *map(str, flags)]
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            stream = map(json.loads, process.stdout)
            events = until(stream, "model_loaded") + until(stream, "model_loaded") + until(stream, "checkpoint")
            workers_of(process)[0].parent().kill()  # the actor
            events = Events([*events, *stream])
        except BaseException:
            process.terminate()
            raise
    assert_like_one_worker(events, tmp_path / "out", expected)
    assert any("actor was lost" in (event["error"] or "") for event in events.named("worker_end"))


@pytest.mark.parametrize(
    ("code", "others", "tries", "result"),
    [
        (ExitCode.FAULT, 1, 1 + MAX_RESTARTS, 0),
        (ExitCode.UNFIT_MACHINE, 1, 1, 0),
        (ExitCode.FAULT, 0, 1 + MAX_RESTARTS, 1),
        (ExitCode.BAD_JOB, 1, 1, 2),
    ],
)
def test_a_worker_that_keeps_failing_is_given_up(job, expected, monkeypatch, code, others, tries, result):
    calls = []

    def failing(run):
        calls.append(run.claim(0, False))
        return ExitStatus(code, "injected", run.stats.totals())

    monkeypatch.setattr(
        launch, "local_launchers", lambda spec: list(map(WorkerLauncher, [failing, *[in_this_process] * others]))
    )
    outcome = job(workers=2, shard_rows=6)
    assert (outcome.code, calls) == (result, [True] * tries) and (result or outcome.table == expected)


def test_each_gpu_gets_one_worker(job, expected, monkeypatch):
    seen = []
    monkeypatch.setattr(local, "visible_gpus", lambda: ["3", "5"])
    monkeypatch.setattr(
        local,
        "supervise",
        lambda run, environment: (
            seen.append(environment) or ExitStatus(ExitCode.UNFIT_MACHINE, "no", run.stats.totals())
        ),
    )
    assert job(workers="auto", device="auto", shard_rows=6).code == 3
    assert sorted(own["CUDA_VISIBLE_DEVICES"] for own in seen) == ["3", "5"]
    assert "from 1 to 2" in job(workers=3, device="auto").end["error"]


def test_a_bad_shard_that_is_one_workers_first_does_not_stop_the_job(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=["fine"] * 300 + [""] * 300 + ["fine"] * 300)
    turn = threading.Lock()  # these workers share a process

    def in_turn(run):
        with turn:
            return in_this_process(run)

    monkeypatch.setattr(launch, "local_launchers", lambda spec: [WorkerLauncher(in_turn)] * 2)
    assert job(workers=2, shard_rows=300).code == 0


def test_a_pool_needs_no_events_to_count_and_finish(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=["", "", "", "fine"] * 2)

    def mute(run):
        run.emit = lambda *_, **__: None
        return in_this_process(run)

    monkeypatch.setattr(launch, "local_launchers", lambda spec: [WorkerLauncher(mute)])
    outcome = job(workers=2, shard_rows=4)
    assert not outcome.events.named("shard_end") and len(outcome.events.named("worker_end")) == 1
    assert outcome.code == 4 and outcome.end["counts"]["invalid"] == 6 and "(6 rows)" in outcome.end["error"]
