"""From settings to a warm model. This is where a job first imports torch."""

import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch

from shardgen.errors import BadJobError
from shardgen.kernels import gate
from shardgen.kernels.device import choose_devices, choose_dtype, use_all_cores
from shardgen.records import Emit
from shardgen.runner.work import Work
from shardgen.settings import JobSpec
from shardgen.storage.output import JobRecord, answer_settings

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference


def check_machine(spec: JobSpec, emit: Emit) -> None:
    """Says what the job runs on. The fast kernels are tried only when required, as that compiles them."""
    findings = gate.inspect_machine(spec.device) if spec.require_fast_kernels else []
    ready = all(finding.ok for finding in findings)
    device = choose_devices(spec.device)[0] if ready else None
    use_all_cores()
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


def start_model(spec: JobSpec, work: Work, emit: Emit) -> "Inference":
    """Also ties the output folder to this job, once the model is known to load."""
    started = time.perf_counter()
    # Imported here, so that a machine which fails the gate does not wait for transformers.
    from shardgen.models.loading import load_model, silence_progress_bars
    from shardgen.runner.inference import Inference

    silence_progress_bars()
    record, devices = work.record, choose_devices(spec.device)
    dtype = choose_dtype(record.dtype if record else spec.dtype, devices[0])
    loaded = load_model(spec.model, record.commit if record else spec.revision, devices, dtype)
    context = loaded.context_length
    own_limits = any(work.columns.present(task.shard.schema, "max_new_tokens") for task in work.tasks)
    if context and spec.max_new_tokens >= context and not own_limits:
        raise BadJobError(
            f"max_new_tokens (--max-new-tokens) must be from 1 to {context - 1}, as the model's context length "
            f"is {context}, not {spec.max_new_tokens}"
        )
    inference = Inference(loaded, spec, emit)

    dtype_name = str(dtype).removeprefix("torch.")
    record = record or JobRecord(answer_settings(spec), spec.revision, loaded.revision, dtype_name, {}, work.schema)
    work.output.save_record(replace(record, roots=work.roots))
    emit(
        "model_loaded",
        model=spec.model,
        revision=loaded.revision,
        device=",".join(map(str, devices)),
        dtype=dtype_name,
        context_length=context,
        **inference.facts,
        elapsed_s=round(time.perf_counter() - started, 3),
    )
    return inference
