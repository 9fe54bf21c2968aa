"""From settings to a warm model. This is where a job first imports torch."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shardgen.errors import BadJobError
from shardgen.job.context import RunContext
from shardgen.job.tasks import Work
from shardgen.kernels import gate
from shardgen.kernels.cpu.library import compile_ahead
from shardgen.kernels.device import choose_devices, choose_dtype
from shardgen.kernels.process import tune_process
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores
from shardgen.types.events import Emit

if TYPE_CHECKING:
    from shardgen.llm.llm import LLM


def check_machine(spec: JobSpec, emit: Emit, stores: Stores) -> None:
    """Says what the job runs on. The fast kernels are tried only when required, as that compiles them."""
    tune_process()  # before CUDA starts
    findings = []
    if spec.require_fast_kernels:
        findings = gate.inspect_machine(spec.device, spec.engine, partial(_has_delta_layers, spec, stores))
    ready = all(finding.ok for finding in findings)
    device = choose_devices(spec.device)[0] if ready else None
    if device and device.type == "cpu" and spec.engine != "padded":
        compile_ahead(choose_dtype(spec.dtype, device))
    emit(
        "kernel_check",
        "info" if ready else "error",
        device=str(device or spec.device),
        device_name=torch.cuda.get_device_name(device) if device and device.type == "cuda" else None,
        threads=torch.get_num_threads(),
        versions=gate.versions(),
        fast_kernels=("ready" if ready else "missing") if findings else "not required",
        kernels=[finding.name for finding in findings[2:] if finding.ok],
        checks=[asdict(finding) for finding in findings],
    )
    gate.refuse_unless_ready(findings)


def _has_delta_layers(spec: JobSpec, stores: Stores) -> bool:
    from shardgen.llm.config import needs_delta_kernels

    return needs_delta_kernels(spec.model, spec, stores)


def check_token_limit(context: int | None, work: Work) -> None:
    row_limits = any(
        work.columns.for_file(task.file).present(task.file.schema, "max_new_tokens") for task in work.tasks
    )
    limit = max(0 if params.choice else params.required_tokens for params in work.precedence.defaults.values())
    if context and limit >= context and not row_limits:
        raise BadJobError(
            f"max_new_tokens (--max-new-tokens) must be from 1 to {context - 1}, as the model's context length "
            f"is {context}, not {limit}"
        )


@contextmanager
def _without_collections() -> Iterator[None]:
    """Importing makes a million objects that all stay, and searching them for garbage would take a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the two calls move them all to the oldest generation
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@_without_collections()
def start_llm(run: RunContext, work: Work) -> tuple["LLM", dict[str, Any]]:
    """Also returns the commits, the dtype and the chat format that were loaded."""
    started = time.perf_counter()
    # Imported here, so that a machine which fails the gate does not wait for transformers.
    from shardgen.llm.config import load
    from shardgen.llm.llm import LLM, RuntimeHooks
    from shardgen.llm.remarks import warn_of_settings
    from shardgen.models.loading import silence_progress_bars

    silence_progress_bars()
    spec = work.settings
    loaded = load(spec.model, spec, run.stores, work.record.adapter_commit, work.record.chat_format)
    check_token_limit(loaded.context_length, work)
    agree = partial(work.output.first_value, "kernels")
    hooks = RuntimeHooks(run.stores, run.in_flight, run.worker.workers_per_machine, run.is_supervised, agree)
    llm = LLM(loaded, spec, work.precedence.expected, run.emit, hooks)
    warn_of_settings(
        spec, bool(llm.preparation.preparer.template), llm.built.facts["engine"], run.emit, work.rows_sample
    )
    if run.is_supervised:  # a full garbage collection would stall a step. A caller's process is left as it is
        gc.freeze()

    devices = choose_devices(spec.device)
    dtype = str(choose_dtype(spec.dtype, devices[0])).removeprefix("torch.")
    run.emit(
        "model_loaded",
        model=spec.model,
        revision=loaded.revision,
        device=",".join(map(str, devices)),
        dtype=dtype,
        context_length=loaded.context_length,
        **llm.built.facts,
        elapsed_s=round(time.perf_counter() - started, 3),
    )
    commits = {"commit": loaded.revision, "adapter_commit": loaded.adapter_commit}
    return llm, {**commits, "dtype": dtype, "chat_format": loaded.chat_format}
