"""Runs a command, and measures it from outside."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

import click
import psutil

SAMPLE_S = 0.25


class TimedRun(NamedTuple):
    end: dict[str, Any]  # its last line of JSON
    seconds: float  # of the whole command
    peak_bytes: int  # of its processes together
    firsts: dict[str, float]  # by event: the seconds from the command to the first one


def timed_run(flags: list[str]) -> TimedRun:
    return timed_command([sys.executable, "-m", "shardgen", "run", *flags, "--log-prefix="])


def timed_command(command: list[str], quiet: bool = False) -> TimedRun:
    started, peak, firsts = time.perf_counter(), 0, {}

    def read(lines: Any) -> Any:
        last = None
        for line in lines:
            if line.startswith(b'{"'):
                firsts.setdefault((last := json.loads(line)).get("event"), time.perf_counter() - started)
        return last

    errors = subprocess.DEVNULL if quiet else None
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors) as job, ThreadPoolExecutor(1) as reader:
        end = reader.submit(read, job.stdout)
        while wait([end], SAMPLE_S).not_done:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for process in [job, *job.children()]))
    if job.returncode:
        raise click.ClickException(f"{' '.join(command[:4])} exited {job.returncode}")
    return TimedRun(end.result(), time.perf_counter() - started, peak, firsts)
