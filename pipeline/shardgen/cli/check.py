"""`shardgen check`: the gate's findings, and with a model the timings of its candidate kernels."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from shardgen.settings import DeviceSettings, SingleSettings
from shardgen.stores.location import Stores
from shardgen.types.fields import validate


def make_check(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = validate(SingleSettings if "model" in values else DeviceSettings, values)
    from shardgen.kernels import gate
    from shardgen.kernels.process import tune_process

    tune_process()
    findings = gate.inspect_machine(settings.device)
    report = {"ready": all(one.ok for one in findings), "checks": [*map(asdict, findings)], "versions": gate.versions()}
    return report | {"timings": _timings(settings)} if isinstance(settings, SingleSettings) else report


def _timings(settings: SingleSettings) -> list[dict[str, Any]]:
    from shardgen.engine.build import measure_kernels
    from shardgen.kernels.autotune.choosing import winner
    from shardgen.llm.config import engine_config, load
    from shardgen.models.loading import silence_progress_bars

    silence_progress_bars()
    loaded = load(settings.model, settings, Stores())
    return [
        {"operation": trial.operation, "tokens": trial.tokens, "kernel": name, "chosen": name == winner(named)}
        | {"seconds": timing.seconds, "fault": timing.fault}
        for trial, named in measure_kernels(loaded, engine_config(settings, loaded)).items()
        for name, timing in named.items()
    ]


def check_lines(report: Mapping[str, Any]) -> Iterator[str]:
    for one in report["checks"]:
        fix = f". Fix: {one['fix']}" if one["fix"] else ""
        yield f"{'ok' if one['ok'] else 'MISSING':8}{one['name']}: {one['detail']}{fix}"
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    if report.get("timings"):
        yield from ("", f"{'operation':18}{'tokens':>7}  {'kernel':18}{'ms':>9}")
        for one in report["timings"]:
            outcome = f"{'failed':>9}  {one['fault']}" if one["fault"] else f"{1000 * one['seconds']:9.3f}"
            mark = "  chosen" if one["chosen"] else ""
            yield f"{one['operation']:18}{one['tokens']:7}  {one['kernel']:18}{outcome}{mark}"
        yield ""
    elif "timings" in report:
        yield "This model has no kernels to choose among here."
    yield "Ready." if report["ready"] else "Not ready. Jobs still run here, without --require-fast-kernels."
