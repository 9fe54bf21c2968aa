"""What only a real process shows: terminals, signals and standard output."""

import io
import json
import os
import pty
import subprocess
from contextlib import suppress

import pyarrow.parquet as pq

from shardgen.monitoring.terminal import TerminalView
from support import faults
from support.jobs import COMMAND, put, write_shard
from support.media import encoded, picture


def command(tmp_path, model, *more):
    return [COMMAND, "run", "--input", tmp_path / "in", "--output", tmp_path / "out", "--model", model, *more]


def on_a_terminal(arguments, encoding="utf-8"):
    ours, theirs = pty.openpty()
    env = os.environ | {"PYTHONIOENCODING": encoding}
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    return process.returncode, screen


def test_a_terminal_gets_a_summary_and_no_json(tmp_path, llama_folder):
    write_shard(tmp_path / "in/[bold]a.parquet", prompt=["a", "b", ""])
    code, screen = on_a_terminal(command(tmp_path, llama_folder))
    assert code == 0 and b'"event"' not in screen
    assert b"[bold]a.parquet row 2: invalid" in screen and b"1 invalid." in screen and b"Results are in" in screen
    assert b" rows/s, " in screen and b"  [bold]a.parquet:0: " in screen
    assert f"shardgen report {tmp_path}/out".encode() in screen and b"shardgen export " in screen


def test_the_summary_of_a_folder_has_each_ask_and_names_its_export(job, tmp_path, smolvlm_folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    put(tmp_path / "in", {"a.png": encoded(picture())})
    view = TerminalView(screen := io.StringIO())
    job(view, model=smolvlm_folder, ask={"short": "Say it.", "long": "Say more."}, max_new_tokens=2)
    view({"event": "library_warning", "level": "warning", "message": "chatter"})
    lines = screen.getvalue().splitlines()
    answers = [line for line in lines if line.startswith(("  a.png short: ", "  a.png long: "))]
    assert len(answers) == 2 and all(line.endswith("[cut off]") for line in answers)
    assert lines[-1].endswith(f"shardgen export {tmp_path}/out --format txt")
    assert "--retry-failed" in screen.getvalue().split() and all(len(line) <= 60 for line in lines[:-3])


def test_what_a_terminal_cannot_encode_is_escaped(tmp_path, llama_folder):
    write_shard(tmp_path / "in/猫.parquet", prompt=["a", ""])
    code, screen = on_a_terminal(command(tmp_path, llama_folder, "--max-new-tokens=2"), "latin-1")
    assert code == 0 and rb"\u732b.parquet row 1: invalid" in screen
    code, screen = on_a_terminal([COMMAND, "status", tmp_path / "out", "--all-shards"], "latin-1")
    assert code == 0 and rb"\u732b.parquet" in screen


def test_the_prefix_is_on_every_line_also_from_a_library_that_prints(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    flags, env = ["--log-prefix", "JOB ", "--max-new-tokens", "2"], os.environ | faults.environment(tmp_path, "noise")
    done = subprocess.run(command(tmp_path, llama_folder, *flags), capture_output=True, text=True, env=env, check=True)
    assert all(json.loads(line[4:]) and line[:4] == "JOB " for line in done.stdout.splitlines())
    assert "job_end" in done.stdout and "noise" in done.stderr


def test_a_closed_standard_output_is_a_clear_error(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(tmp_path, llama_folder), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "shardgen: cannot write events to standard output: Broken pipe\n")


def test_no_standard_output_at_all(tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    done = subprocess.run(
        ["sh", "-c", '"$@" >&-', "sh", *command(tmp_path, llama_folder)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "shardgen: cannot write events to standard output: it is closed\n")


def test_a_picture_job_needs_none_of_the_packages_that_a_bare_gpu_machine_lacks(tmp_path, smolvlm_folder):
    absent = ("av", "datasets", "jsonschema", "llguidance")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    write_shard(tmp_path / "in/a.parquet", prompt=["a"], image=[encoded(picture())])
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(command(tmp_path, smolvlm_folder, "--max-new-tokens=2"), env=env, check=True)
    assert pq.read_table(tmp_path / "out")["completion_tokens"].to_pylist() == [2]
