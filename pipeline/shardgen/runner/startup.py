"""From settings to a warm model. This is where a job first imports torch."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import torch

from shardgen.errors import BadJobError, JobError
from shardgen.kernels import gate
from shardgen.kernels.cpu.library import compile_ahead
from shardgen.kernels.device import choose_devices, choose_dtype
from shardgen.kernels.tuning import tune_process
from shardgen.records import Emit
from shardgen.runner.context import Run
from shardgen.runner.work import Work
from shardgen.settings import JobSpec
from shardgen.storage.fingerprint import JobRecord

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference

LEFT_OPEN = ("commit", "adapter_commit", "dtype")  # of a job's record, until a model is first loaded


def check_machine(spec: JobSpec, emit: Emit) -> None:
    """Says what the job runs on. The fast kernels are tried only when required, as that compiles them."""
    findings = gate.inspect_machine(spec.device) if spec.require_fast_kernels else []
    ready = all(finding.ok for finding in findings)
    device = choose_devices(spec.device)[0] if ready else None
    tune_process()
    if device and device.type == "cpu" and spec.dtype in ("auto", "float32") and spec.engine != "padded":
        compile_ahead()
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


@dataclass(frozen=True)
class StartedModel:
    inference: "Inference"
    commit: str | None
    adapter_commit: str | None
    dtype: str

    def record(self, asked: JobRecord) -> JobRecord:
        """With what was left open filled in."""
        settled = replace(asked, commit=self.commit, adapter_commit=self.adapter_commit, dtype=self.dtype)
        if any(getattr(asked, name) not in (None, "auto", getattr(settled, name)) for name in LEFT_OPEN):
            raise JobError(
                "another worker has just begun this job with another commit or dtype; run again to use those"
            )
        return settled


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
def start_model(run: Run, work: Work) -> StartedModel:
    started = time.perf_counter()
    # Imported here, so that a machine which fails the gate does not wait for transformers.
    from shardgen.models.loading import ModelName, load_model, silence_progress_bars, with_adapter
    from shardgen.runner.inference import Inference, Surroundings
    from shardgen.runner.wishes import check_drafter

    silence_progress_bars()
    record, devices = work.record, choose_devices(run.spec.device)
    # A retry's higher limit is given apart, as it yields to the context length where the job's own does not.
    spec = run.spec.model_copy(update={"max_new_tokens": record.settings["max_new_tokens"]})
    dtype = choose_dtype(record.dtype, devices[0])
    name = ModelName(spec.model, record.commit or spec.revision, spec.trust_remote_code)
    check_drafter(spec, name)
    loaded = load_model(name, devices, dtype)
    loaded = with_adapter(loaded, spec.adapter, record.adapter_commit) if spec.adapter else loaded
    context = loaded.context_length
    own_limits = any(work.columns.present(task.file.schema, "max_new_tokens") for task in work.tasks)
    if context and spec.max_new_tokens >= context and not own_limits:
        raise BadJobError(
            f"max_new_tokens (--max-new-tokens) must be from 1 to {context - 1}, as the model's context length "
            f"is {context}, not {spec.max_new_tokens}"
        )
    around = Surroundings(run.stores, run.board, run.stop, work.round.limit, run.neighbours)
    around = replace(around, saves_as_it_goes=True, is_supervised=run.is_supervised)
    inference = Inference(loaded, spec, run.emit, around)

    if run.is_supervised:  # in a process of our own, no collection need stall a step to search the libraries' objects
        gc.freeze()

    dtype_name = str(dtype).removeprefix("torch.")
    run.emit(
        "model_loaded",
        model=spec.model,
        revision=loaded.revision,
        device=",".join(map(str, devices)),
        dtype=dtype_name,
        context_length=context,
        **inference.facts,
        elapsed_s=round(time.perf_counter() - started, 3),
    )
    return StartedModel(inference, loaded.revision, loaded.adapter_commit, dtype_name)
