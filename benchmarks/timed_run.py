"""Runs a command, and measures it from outside."""

import json
import math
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
import os, re, sys, traceback
if re.search(r"shardgen.executors.child|shardgen.llm.media_processes", " ".join(sys.orig_argv)):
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
    events: list[dict[str, Any]]  # each with `seen_s`, the seconds since the command started

    def first(self, *names: str) -> dict[str, Any]:
        return next(event for event in self.events if event.get("event") in names)


def timed_run(flags: list[str], hook: tuple[str, ...] = (), timeout: float = math.inf) -> TimedRun:
    """`hook` is a module of this folder and arguments for its `install`, which the worker and its helpers call."""
    command = [sys.executable, "-m", "shardgen", "run", *flags, "--log-prefix="]
    if not hook:
        return timed_command(command, timeout=timeout)
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(HOOK.format(module=hook[0], arguments=hook[1:]))
        paths = filter(None, [site, str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        return timed_command(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, timeout=timeout)


def timed_command(
    command: list[str], quiet: bool = False, env: dict[str, str] | None = None, timeout: float = math.inf
) -> TimedRun:
    """Raises TimeoutError if it had to be ended. With `quiet`, its standard error is shown only if it fails."""
    started, peak = time.perf_counter(), 0

    def read(lines: Any) -> list[dict[str, Any]]:
        objects = (json.loads(line) for line in lines if line.startswith(b'{"'))
        return [event | {"seen_s": time.perf_counter() - started} for event in objects]

    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors if quiet else None, env=env) as job,
        ThreadPoolExecutor(1) as reader,
    ):
        reading = reader.submit(read, job.stdout)
        while wait([reading], SAMPLE_S).not_done:
            with suppress(psutil.NoSuchProcess):
                if time.perf_counter() - started > timeout:
                    for process in [*job.children(recursive=True), job]:
                        process.kill()
                    raise TimeoutError
                peak = max(peak, sum(process.memory_info().rss for process in [job, *job.children(recursive=True)]))
        events = reading.result()
        if code := job.wait():
            errors.seek(0)
            cause = (events and events[-1].get("error")) or errors.read()[-2000:]
            raise click.ClickException(f"{' '.join(command[:4])} exited {code}: {cause}")
    return TimedRun(events[-1], time.perf_counter() - started, peak, events)


def measured(arguments: list[str], code: int = 0) -> dict[str, float]:
    """Any command of shardgen. The memory is the system's own record of the largest of its processes."""
    peak = (
        "import os, sys; _, s, u = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); print(s >> 8, u[2])"
    )
    started, command = time.perf_counter(), [sys.executable, "-c", peak, sys.executable, "-m", "shardgen", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    found, kilobytes = map(int, done.stdout.split()[-2:])
    if found != code:
        raise click.ClickException(f"{arguments[0]} exited {found}: {done.stderr[-2000:] or done.stdout[-2000:]}")
    return {"seconds": round(time.perf_counter() - started, 2), "peak_mb": kilobytes * 1024 // 10**6}
