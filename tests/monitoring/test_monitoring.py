import json
import logging
import re
import subprocess
import threading
import time
import warnings
from pathlib import Path

import yaml
from jsonschema import Draft202012Validator

from shardgen.engine.padded import PaddedEngine
from shardgen.executors import launch
from shardgen.job import startup
from shardgen.job.reader import TaskReader
from shardgen.monitoring import heartbeat
from shardgen.monitoring.event_types import TYPES, schema_text
from support.jobs import SCHEMA, prompts, write_shard
from support.programs import needs, program

ROOT = Path(__file__).parents[2]
RULES = yaml.safe_load((ROOT / "manifests/monitoring/loki-rules.yaml").read_text())["groups"][0]["rules"]
RUNBOOK = (ROOT / "docs/runbook.md").read_text()
FILTERS = re.findall(r"^jq -c '(.*)'", RUNBOOK, re.MULTILINE)


def fields_of(*events):
    return {field for event in events for field in SCHEMA["$defs"][event]["properties"]}


def test_the_shipped_schema_is_that_of_the_types_and_knows_every_event():
    assert json.loads(schema_text()) == SCHEMA, "run make schema"
    source = "".join(path.read_text() for path in (ROOT / "pipeline").rglob("*.py"))
    assert set(re.findall(r'emit\(\s*"(\w+)"', source)) - {"quantized", "steps"} <= set(TYPES)  # only a plan has those
    assert not Draft202012Validator(SCHEMA).is_valid({"event": "progress"})


def test_alerts_and_the_runbook_use_only_fields_that_exist():
    assert [rule["alert"] for rule in RULES] == re.findall("^## (.*)", RUNBOOK, re.MULTILINE) and len(FILTERS) == len(
        RULES
    )
    for rule in RULES:
        (event,) = set(re.findall(r'"event":"(\w+)"', rule["expr"]))
        used = re.findall(r'(?:json|unwrap) ([\w, ]+)|`"(\w+)":|\| ([a-z]\w+)=', rule["expr"])
        assert {name for found in used for name in re.findall(r"\w+", " ".join(found))} <= fields_of(event)
    for line in FILTERS:
        assert set(re.findall(r"\.(\w+)", line)) <= fields_of(*re.findall(r'== "(\w+)"', line))


@needs("logcli")
def test_loki_parses_the_alerts():
    def parses(query):
        return not subprocess.run([program("logcli"), "fmt"], input=query, text=True, capture_output=True).returncode

    assert all(parses(rule["expr"]) for rule in RULES) and not parses(RULES[0]["expr"].replace("unwrap", "wrap"))


@needs("jq")
def test_a_flood_is_summed_up_and_the_events_outlive_the_run(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["fine", *[" "] * 999])
    outcome = job(max_failed=1)
    single, summaries = outcome.events.named("row_failed"), outcome.events.named("flood_summary")
    assert 100 <= len(single) < 200 and len(single) + sum(event["count"] for event in summaries) == 999
    assert "blank" in summaries[0]["causes"][0]["example"] and outcome.events.named("progress")[-1]["new_failed"] > 0
    (archive,) = (outcome.output / "_shardgen/events").iterdir()
    kept = list(map(json.loads, archive.read_text().splitlines()))
    assert kept == json.loads(json.dumps(outcome.events)) and Draft202012Validator(SCHEMA).is_valid(kept[-1])
    shown = [
        subprocess.run([program("jq"), "-c", line, archive], check=True, capture_output=True).stdout for line in FILTERS
    ]
    assert b"blank" in shown[2]


def test_library_warnings_become_events(job, tmp_path, monkeypatch, capfd):
    step = PaddedEngine.step

    def noisy(engine):
        logging.getLogger("transformers.any").warning("careful with %s", "that")
        warnings.warn_explicit("old", FutureWarning, "/lib/torch/any.py", 1)
        return step(engine)

    monkeypatch.setattr(PaddedEngine, "step", noisy)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3))
    told = {(event["library"], event["message"]) for event in job(engine="padded").events.named("library_warning")}
    assert {
        ("transformers", "careful with that"),
        ("torch", "FutureWarning: old"),
    } <= told and "careful" not in capfd.readouterr().err


def test_progress_goes_on_during_a_wait_and_names_the_bottleneck(job, tmp_path, monkeypatch):
    seen, items = threading.Event(), TaskReader._items

    def slow_items(reader, task):
        assert seen.wait(60)
        yield from items(reader, task)

    monkeypatch.setattr(launch, "LOG_PROGRESS_S", 0.05)
    monkeypatch.setattr(TaskReader, "_items", slow_items)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3))
    assert job(lambda event: event.get("bottleneck") == "input" and event["stalled_s"] > 0.1 and seen.set()).code == 0


def test_the_heartbeat_stops_only_while_a_worker_is_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_S", 0.01)
    path = tmp_path / "alive"
    beat = heartbeat.Heartbeat(600)
    beat.start(str(path))

    def beats_after(stalled_s):
        beat.record(0, stalled_s)
        time.sleep(0.1)
        path.unlink(missing_ok=True)
        return any(time.sleep(0.01) or path.exists() for _ in range(50))

    assert beats_after(None) and beats_after(600) and not beat.has_stalled
    assert not beats_after(901) and beat.has_stalled
    assert beats_after(None)
    beat.close()


def test_the_heartbeat_hears_of_a_worker_only_once_its_model_is_loaded(job, tmp_path, monkeypatch):
    happened, start_llm = [], startup.start_llm

    def slow_start(*arguments):
        time.sleep(0.1)
        return start_llm(*arguments)

    monkeypatch.setattr(launch, "LOG_PROGRESS_S", 0.01)
    monkeypatch.setattr(startup, "start_llm", slow_start)
    monkeypatch.setattr(heartbeat.Heartbeat, "record", lambda *_: happened.append("liveness"))
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    job(lambda event: happened.append(event["event"]), heartbeat_file=tmp_path / "alive")
    assert happened.index("progress") < happened.index("model_loaded") < happened.index("liveness")
