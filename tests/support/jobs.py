"""Writing inputs, running jobs and reading what they did."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

COMMAND = str(Path(sys.executable).with_name("shardgen"))


class Events(list):
    """Also serves as an engine's `emit`."""

    def __call__(self, event, level="info", **fields):
        self.append({"event": event, "level": level, **fields})

    def named(self, name):
        return [event for event in self if event["event"] == name]


@dataclass
class Outcome:
    code: int
    events: Events
    output: Path
    stderr: str = ""

    @property
    def end(self):
        assert self.events[-1]["event"] == "job_end"
        return self.events[-1]

    @property
    def table(self):
        return pq.read_table(self.output)

    def column(self, name):
        return self.table[name].to_pylist()


def write_shard(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def prompts(count, tag="q"):
    return [f"{tag}{number} " + "word " * (number * 7 % 13) for number in range(count)]


def run_command(output, *arguments, env=None):
    done = subprocess.run(
        [COMMAND, "run", "--output", str(output), *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=400,
    )
    return Outcome(done.returncode, Events(map(json.loads, done.stdout.splitlines())), output, done.stderr)
