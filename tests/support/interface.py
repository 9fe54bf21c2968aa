"""Prints the package's public interface, one fact per line. It runs on every release."""

import dataclasses
import inspect
import json
from importlib.resources import files

import shardgen
from shardgen.cli.main import main
from shardgen.handler import EndpointHandler


def facts():
    for name, command in main.commands.items():
        for option in command.params:
            yield from (f"command {name} {flag}" for flag in [*option.opts, *option.secondary_opts])
    for name, field in shardgen.JobSpec.model_fields.items():
        yield f"setting {name} {'required' if field.is_required() else repr(field.default)}"
    for record in (shardgen.Request, shardgen.Result):
        yield from (f"field {record.__name__} {field.name}" for field in dataclasses.fields(record))
    calls = (shardgen.run_job, shardgen.Generator, shardgen.Generator.generate, EndpointHandler)
    for call in (*calls, shardgen.Request.from_tensors):
        for position, argument in enumerate(inspect.signature(call).parameters.values()):
            where = position if argument.kind == argument.POSITIONAL_OR_KEYWORD else "keyword"
            yield f"argument {call.__qualname__} {argument.name} {where}"
    for name, event in json.loads(files("shardgen").joinpath("events.schema.json").read_text())["$defs"].items():
        if "event" in event["properties"]:
            yield f"event {name}"
            for field in event["properties"].keys() - {"event", "utc", "level", "run_id", "worker", "shortened"}:
                yield f"event {name} {field} {event['properties'][field].get('type', 'any')}"


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
