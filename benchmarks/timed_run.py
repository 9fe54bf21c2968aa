"""Runs the real command, and measures it from outside."""

import json
import subprocess
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

import click
import psutil

SAMPLE_S = 0.1


class TimedRun(NamedTuple):
    end: dict[str, Any]  # the `job_end` event
    seconds: float  # of the whole command
    peak_bytes: int  # of its processes together


def timed_run(flags: list[str]) -> TimedRun:
    command, started, peak = [sys.executable, "-m", "shardgen", "run", *flags, "--log-prefix="], time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as job, ThreadPoolExecutor(1) as reader:
        last_line = reader.submit(deque, job.stdout, 1)
        while wait([last_line], SAMPLE_S).not_done:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(process.memory_info().rss for process in [job, *job.children()]))
    if job.returncode:
        raise click.ClickException(f"the job exited {job.returncode}")
    return TimedRun(json.loads(last_line.result()[0]), time.perf_counter() - started, peak)
