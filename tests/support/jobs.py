"""Writing inputs, running jobs and reading what they did."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

from shardgen.cli.main import main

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
        return read_folder(self.output)

    def column(self, name):
        return self.table[name].to_pylist()


def files_at(location):
    """Straight from fsspec, and not through the code under test."""
    return fsspec.url_to_fs(str(location), use_listings_cache=False)


def read_folder(location):
    files, path = files_at(location)
    return pq.read_table(path, filesystem=files if "://" in str(location) else None)


def names_in(location):
    files, path = files_at(location)
    return sorted(name.removeprefix(f"{path}/") for name in files.find(path))


def write_shard(path, **columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    with fsspec.open(str(path), "wb") as file:
        file.write(content.getvalue())
    return path


def status_of(output):
    done = CliRunner().invoke(main, ["status", str(output), "--json"], catch_exceptions=False)
    status = json.loads(done.stdout)
    assert done.exit_code == (0 if status["audit"]["ok"] else 4)
    return status


def prompts(count, tag="q"):
    return [f"{tag}{number} " + "word " * (number * 7 % 13) for number in range(count)]


def run_command(output, *arguments, env=None):
    done = subprocess.run(
        [COMMAND, "run", "--output", str(output), *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=400,
        start_new_session=True,
    )
    return Outcome(done.returncode, Events(map(json.loads, done.stdout.splitlines())), output, done.stderr)


@contextmanager
def started(output, *arguments, env=None):
    """The real command in a process group of its own, and its events as they come."""
    command = [COMMAND, "run", "--output", str(output), *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "env": os.environ | (env or {}), "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process, map(json.loads, process.stdout)
        except BaseException:
            process.kill()
            raise


def until(events, name, **fields):
    """The events up to the next of that name and those fields."""
    seen = Events()
    for event in events:
        seen.append(event)
        if event["event"] == name and fields.items() <= event.items():
            return seen
    raise AssertionError(f"no {name} event came; the last was {seen[-1:]}")
