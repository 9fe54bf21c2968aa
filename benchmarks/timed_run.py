"""Runs a command, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil

SAMPLE_S = 0.25
# Python would only print an error in `sitecustomize`, and go on without the hook.
HOOK = """
import os, sys, traceback
if {{"shardgen.runner.child", "shardgen.runner.preparing"}} & set(sys.orig_argv):
    try:
        __import__({module!r}).install(*{arguments!r})
    except Exception:
        traceback.print_exc()
        os._exit(1)
"""


class TimedRun(NamedTuple):
    end: dict[str, Any]  # its last line of JSON
    seconds: float  # of the whole command
    peak_bytes: int  # of its processes together
    firsts: dict[str, float]  # by event: the seconds from the command to the first one


def timed_run(flags: list[str], hook: tuple[str, ...] = ()) -> TimedRun:
    """`hook` is a module of this folder and arguments for its `install`, which the worker and its helpers call first."""
    command = [sys.executable, "-m", "shardgen", "run", *flags, "--log-prefix="]
    if not hook:
        return timed_command(command)
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(HOOK.format(module=hook[0], arguments=hook[1:]))
        paths = filter(None, [site, str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        return timed_command(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)})


def timed_command(command: list[str], quiet: bool = False, env: dict[str, str] | None = None) -> TimedRun:
    started, peak, firsts = time.perf_counter(), 0, {}

    def read(lines: Any) -> Any:
        last = None
        for line in lines:
            if line.startswith(b'{"'):
                firsts.setdefault((last := json.loads(line)).get("event"), time.perf_counter() - started)
        return last

    errors = subprocess.DEVNULL if quiet else None
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=env) as job, ThreadPoolExecutor(1) as reader:
        end = reader.submit(read, job.stdout)
        while wait([end], SAMPLE_S).not_done:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for process in [job, *job.children()]))
    if job.returncode:
        raise click.ClickException(f"{' '.join(command[:4])} exited {job.returncode}")
    return TimedRun(end.result(), time.perf_counter() - started, peak, firsts)
