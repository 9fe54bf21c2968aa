"""What only a real process shows: terminals, signals and standard output."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.jobs import COMMAND, prompts, run_command, write_shard


def command(tmp_path, model, *more):
    return [COMMAND, "run", "--input", tmp_path / "in", "--output", tmp_path / "out", "--model", model, *more]


def test_a_terminal_gets_a_summary_and_no_json(tmp_path, llama_folder):
    write_shard(tmp_path / "in/[bold]a.parquet", prompt=["a", "b", ""])
    ours, theirs = pty.openpty()
    with subprocess.Popen(command(tmp_path, llama_folder), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert process.returncode == 0 and b'"event"' not in screen
    assert b"[bold]a.parquet row 2: invalid" in screen and b"1 invalid." in screen and b"Results are in" in screen


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_stopped_job_resumes_at_its_first_unpublished_shard(tmp_path, llama_folder, sent, code):
    write_shard(tmp_path / "in/a.parquet", prompt=["first " * 20])
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(600))
    # One row at a time fills the pipe with events, so the job cannot finish before we stop it.
    flags = ["--max-new-tokens", "2", "--batch-size", "1", "--log-prefix", "JOB "]
    with subprocess.Popen(command(tmp_path, llama_folder, *flags), stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if json.loads(line.removeprefix("JOB "))["event"] == "shard_end":
                process.send_signal(sent)
    assert process.returncode == code and line.startswith("JOB {") and ("job_end" in line) == (code == 75)

    again = run_command(tmp_path / "out", "--input", tmp_path / "in", "--model", llama_folder, *flags[:2])
    assert again.end["rows_generated"] == 600 and again.column("row") == [0, *range(600)]
    assert not list(again.output.glob("_shardgen/tmp/*"))


def test_a_closed_standard_output_is_a_clear_error(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(tmp_path, llama_folder), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "shardgen: cannot write events to standard output: Broken pipe\n")


def test_the_benchmark_runs_on_a_shard_of_its_own(tmp_path, llama_folder):
    benchmarks, shard = Path(__file__).parents[2] / "benchmarks", tmp_path / "text.parquet"
    subprocess.run([sys.executable, benchmarks / "make_shard.py", "text", shard, "--rows", "4"], check=True)
    flags = ["--model", llama_folder, "--max-new-tokens", "3"]
    report = subprocess.check_output([sys.executable, benchmarks / "compare_engines.py", shard, *flags], text=True)
    assert "4 of 4 rows have the same tokens" in report
