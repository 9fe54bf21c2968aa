"""A user's program, written against the first release. Do not edit it. It is given a model and an empty folder."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from shardgen import Generator, JobSpec, Request, Result, run_job
from shardgen.handler import EndpointHandler

model, folder = sys.argv[1], Path(sys.argv[2])
(folder / "in.jsonl").write_text(
    '{"id": "a", "prompt": "Hello"}\n{"id": "b", "prompt": ""}\n{"id": "c", "prompt": "Hi"}\n'
)
spec = JobSpec(input=folder / "in.jsonl", output=folder / "out", model=model, max_new_tokens=4, token_ids=True)
events = []
seen = {"exit codes": [run_job(spec, on_event=events.append)]}
for change in ({"strict": True}, {"system": "Be long."}):
    seen["exit codes"].append(run_job(spec.model_copy(update=change), on_event=lambda event: None))
seen["events"] = sorted({event["event"] for event in events} - {"library_warning", "checkpoint"})
seen["job_end"] = {
    name: events[-1][name] for name in ("counts", "rows_generated", "prompt_tokens", "completion_tokens")
}
seen["rows"] = pq.read_table(folder / "out").to_pylist()

for engine in ("continuous", "padded"):
    generator = Generator(model, max_new_tokens=4, engine=engine)
    results = generator.generate([Request("Hello", id=1), Request("", id=2)])
    seen[generator.engine] = [dataclasses.asdict(result) for result in results]
    assert results == [Result(**fields) for fields in seen[engine]]

(reply,) = EndpointHandler(model)({"inputs": "Hello", "parameters": {"max_new_tokens": 4, "do_sample": False}})
seen["handler"] = {name: reply[name] for name in ("generated_text", "prompt_tokens", "generated_tokens")}
status = json.loads(subprocess.check_output([sys.executable, "-m", "shardgen", "status", folder / "out", "--json"]))
seen["status"] = {name: status[name] for name in ("format", "rows_done", "counts", "errors", "audit", "shards")}
print(json.dumps(seen, indent=1))
