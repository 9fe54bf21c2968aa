"""Writing inputs, running jobs and reading what they did."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files as package_files
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from shardgen.cli.main import main

COMMAND = str(Path(sys.executable).with_name("shardgen"))


SCHEMA = json.loads(package_files("shardgen").joinpath("events.schema.json").read_text())
# Stricter than what is shipped, so that no field goes undeclared.
VALIDATORS = {
    name: Draft202012Validator(own | {"$defs": SCHEMA["$defs"], "additionalProperties": False})
    for name, own in SCHEMA["$defs"].items()
}
violations = []  # an exception in a callback could be taken for the job's own, so conftest looks here


def checked(event):
    known = VALIDATORS.get(event["event"])
    errors = [error.message for error in known.iter_errors(json.loads(json.dumps(event)))] if known else ["unknown"]
    violations.extend(f"{event['event']}: {error}" for error in errors)
    return event


class Events(list):
    """Also serves as an engine's `emit`."""

    def __init__(self, events=()):
        super().__init__(map(checked, events))

    def __call__(self, event, level="info", **fields):
        self.append({"event": event, "level": level, "utc": "", "run_id": "", "worker": 0, **fields})

    def append(self, event):
        super().append(checked(event))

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


def put(folder, files):
    """A list is written as JSON lines."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def shardgen(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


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
            yield process, map(checked, map(json.loads, process.stdout))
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
