"""Choosing an engine for a model, sizing it from the memory that is free, and proving it before use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardgen.engine import ngram
from shardgen.engine.base import Engine
from shardgen.engine.canary import LARGE_STEP_TOKENS, Canary, CanaryError
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.drafting import AssistantDrafter, Drafter
from shardgen.engine.output import SequenceOutput
from shardgen.engine.pacing import FREE_TOKENS, StepCost
from shardgen.engine.padded import PaddedEngine
from shardgen.engine.planner import Limits
from shardgen.engine.sampling import choose, logprobs
from shardgen.engine.scheduler import MAX_CHUNKS_WITH_STATE
from shardgen.engine.sizing import TYPICAL_ROW_TOKENS, CacheMemory, CacheSizer
from shardgen.errors import BadJobError, UnfitMachineError, describe, is_out_of_memory
from shardgen.kernels import fla
from shardgen.kernels.autotune.choosing import Agree, Tuning
from shardgen.kernels.autotune.measuring import Timings
from shardgen.kernels.device import cuda_capture, free_memory, measure_peak, recover
from shardgen.kernels.portable import REPLACEABLE
from shardgen.kernels.step import SCRATCH, Chunk, Decodes, Step
from shardgen.models import assistant, families, mtp
from shardgen.models.backend import Backend
from shardgen.models.blocks import experts_of
from shardgen.models.decoder import CacheSize, UnsupportedModelError
from shardgen.models.families import build_decoder
from shardgen.models.loading import LoadedModel
from shardgen.models.paged import PagedDecoder
from shardgen.models.trials import tuning_for
from shardgen.models.vision.general import GeneralVision
from shardgen.types.events import Emit
from shardgen.types.prepared import PreparedRequest, SamplingParams

# Shares of free memory, where peaks are only estimated. A host must also hold prepared requests, and kills a
# process that asks for too much.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.7}
PREFILL_SHARE = 0.2
# Of what a GPU has left beside the measured peak. The rest is for graphs, and for the allocator's waste.
MEASURED_CACHE_SHARE = 0.94
# Past these, a larger batch runs no faster a row.
MAX_ROWS = {"cpu": 128, "cuda": 1024}
MAX_PADDED_ROWS = {"cpu": 128, "cuda": 512}
# No choice of kernels could win back its seconds for a smaller model.
MIN_TUNED_WEIGHTS = 10**7


@dataclass(frozen=True)
class EngineConfig:
    """What the user asked for."""

    engine: str
    batch_size: int | None  # None to have it chosen; either way it replaces the one in `limits`
    limits: Limits
    require_fast_kernels: bool = False
    samplings: Sequence[SamplingParams] = (SamplingParams(),)  # for which to measure memory
    drafter: Any = None  # "ngram", or a loaded assistant or MTP head
    draft_tokens: int | None = None
    workers_per_device: int = 1  # they share its memory
    agree_on_kernels: Agree | None = None  # with the job's other workers and runs

    @property
    def most_draft_tokens(self) -> int:
        if self.drafter is None:
            return 0
        if self.drafter == "ngram":
            return self.draft_tokens or ngram.DEFAULT_TOKENS
        if isinstance(self.drafter, mtp.MtpHead):
            return self.draft_tokens or mtp.DEFAULT_TOKENS
        return self.draft_tokens or self.drafter.generation_config.num_assistant_tokens or assistant.DEFAULT_TOKENS

    def max_rows(self, device_type: str) -> int:
        """For the continuous engine, where memory allows."""
        return self.batch_size or MAX_ROWS[device_type]


@dataclass(frozen=True)
class BuiltEngine:
    engine: Engine
    limits: Limits
    facts: dict[str, Any]  # for the `model_loaded` event
    slow_paths: list[str]  # what fell back to slower code. It grows if graphs cannot be captured again


def is_on_gpu(loaded: LoadedModel) -> bool:
    return bool(loaded.model.device.type == "cuda")


def build_engine(
    loaded: LoadedModel, config: EngineConfig, samples: Sequence[PreparedRequest], emit: Emit
) -> BuiltEngine:
    """`samples` are a few short requests of unequal length, for measuring memory and for the canary."""
    if config.engine == "padded":
        return _build_padded(loaded, config, emit)
    try:
        return _build_continuous(loaded, config, samples, emit)
    except UnsupportedModelError as error:
        reason = str(error)
        if config.engine == "continuous":
            raise BadJobError(f"the continuous engine cannot run this model: {reason}; use padded") from None
        if config.require_fast_kernels:
            raise UnfitMachineError(f"the fast kernels are required, and cannot run this model: {reason}") from None
    except (BadJobError, UnfitMachineError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise UnfitMachineError(
                f"the model's weights leave too little memory to run it: {describe(error)}"
            ) from error
        if not is_on_gpu(loaded):
            raise
        # Triton has many ways to say that a kernel does not build.
        reason = f"the canary failed: {error if isinstance(error, CanaryError) else describe(error)}"
        if config.engine == "continuous" or config.require_fast_kernels:
            raise UnfitMachineError(f"the continuous engine does not work on this machine; {reason}") from error
    recover(loaded.model.device)  # out here, where the failed decoder's caches can be freed
    emit("engine_fallback", level="warning", engine="padded", reason=reason, message=fallback_message(config, reason))
    return replace(_build_padded(loaded, config, emit), slow_paths=["engine"])


def fallback_message(config: EngineConfig, reason: str) -> str:
    return f"using the slower padded engine{', which does not draft' if config.drafter is not None else ''}: {reason}"


def _build_padded(loaded: LoadedModel, config: EngineConfig, emit: Emit) -> BuiltEngine:
    fla.pin_configs()
    devices = {parameter.device for parameter in loaded.model.parameters()}
    kind = "cuda" if is_on_gpu(loaded) else "cpu"
    limits = padded_limits(
        loaded, config, kind, min(map(free_memory, devices)) // config.workers_per_device, len(devices)
    )
    kernels = {"linear": "torch", "attention": loaded.model.config._attn_implementation}
    return BuiltEngine(
        PaddedEngine(loaded, limits, emit),
        limits,
        _facts("padded", limits, limits.cache_tokens or 0, kernels),
        [],
    )


def padded_limits(loaded: LoadedModel, config: EngineConfig, kind: str, free: int, devices: int) -> Limits:
    """`free` is the memory of the tightest of the devices."""
    # Half, as `generate` copies its cache to grow it. A spread model spreads its cache too.
    cache_tokens = int(free * devices * CACHE_SHARE[kind] / 2 / loaded.cache_bytes_per_token)
    rows = config.batch_size or max(
        config.limits.fixed_batch_size or 1, min(MAX_PADDED_ROWS[kind], cache_tokens // TYPICAL_ROW_TOKENS)
    )
    budget = estimate_budget(loaded, config, free)
    return replace(config.limits, batch_size=rows, max_padded_tokens=budget, cache_tokens=cache_tokens)


def _build_continuous(
    loaded: LoadedModel, config: EngineConfig, samples: Sequence[PreparedRequest], emit: Emit
) -> BuiltEngine:
    model, on_gpu = loaded.model, is_on_gpu(loaded)
    slow_paths: list[str] = []

    def report_slow(kernel: str, message: str) -> None:
        if config.require_fast_kernels:
            raise UnfitMachineError(f"the fast kernels are required, but {message}")
        slow_paths.append(kernel)
        emit("slow_kernels", level="warning", kernel=kernel, message=message)

    backend = _tuned_backend(loaded, config, emit, report_slow)
    decoder = build_decoder(model, backend, None if config.drafter == "ngram" else config.drafter)
    drafter, draft_tokens = _drafter(loaded, decoder, config), config.most_draft_tokens
    decoder.expect_drafts(draft_tokens)
    max_rows, canary_error = config.max_rows("cuda" if on_gpu else "cpu"), None
    if on_gpu:
        _try_replaceable_kernels(decoder, model, samples, draft_tokens, report_slow)
        budget, peak = _measure_budget(loaded, decoder, config, max_rows, samples)
        if decoder.vision:
            decoder.vision.encoded.max_bytes = min(decoder.vision.encoded.max_bytes, free_memory(model.device) // 32)
            peak += decoder.vision.encoded.max_bytes
        memory = int((free_memory(model.device) - peak) * MEASURED_CACHE_SHARE)
    else:
        free = free_memory(model.device) // config.workers_per_device
        budget, memory = estimate_budget(loaded, config, free), int(free * CACHE_SHARE["cpu"])
    cache = CacheMemory(decoder, memory, min(max_rows, budget), loaded.context_length or 2**24)
    size = cache.allocate(np.array([TYPICAL_ROW_TOKENS]), 0)

    if isinstance(decoder.vision, GeneralVision):
        try:
            Canary(decoder, model, samples, 0, budget).check_pictures()
        except Exception as error:
            reason = error if isinstance(error, CanaryError) else describe(error)
            raise UnsupportedModelError(f"its vision tower fails the canary: {reason}") from error
    if on_gpu:
        canary = Canary(decoder, model, samples, draft_tokens, budget)
        canary.check_operations()
        cache.after_allocating = partial(_capture_graphs, decoder, report_slow)
        cache.after_allocating()
        canary_error = round(canary.check_logits(), 5)
        if decoder.kernel_names.get("delta_prefill") == "torch" and "delta_prefill" not in slow_paths:
            message = "prefill is slow: flash-linear-attention needs to be installed, and a 16-bit dtype"
            report_slow("delta_prefill", message)

    # The most that can ever be in flight: as many of the shortest sequences as fit.
    limits = replace(
        config.limits.without_padding(), batch_size=cache.best_size(np.array([1]), 0).rows, max_padded_tokens=budget
    )
    if on_gpu and experts_of(model.config)[0]:  # a decode step's wait for the experts' weights then hides under prefill
        limits = replace(limits, admission_share=0)
    sizer, sampler = CacheSizer(decoder.spec, size, cache), partial(choose, decoder.kernels)
    engine = ContinuousEngine(decoder, sizer, limits, emit, lambda _: recover(model.device), sampler, logprobs, drafter)
    facts = _facts("continuous", limits, decoder.spec.tokens_in(size), decoder.kernel_names)
    return BuiltEngine(engine, limits, facts | {"canary_error": canary_error, "draft_tokens": draft_tokens}, slow_paths)


def _tuning(loaded: LoadedModel, config: EngineConfig) -> tuple[Backend, Tuning]:
    families.require_decoder(loaded.model)
    backend, rows = families.choose_backend(loaded.model), config.max_rows("cuda" if is_on_gpu(loaded) else "cpu")
    return backend, tuning_for(loaded.model, backend, rows, config.limits.max_padded_tokens, loaded.model.device)


def measure_kernels(loaded: LoadedModel, config: EngineConfig) -> Timings:
    """As a job's start would, but whatever this machine has cached. It has none for the padded engine."""
    try:
        return _tuning(loaded, config)[1].measured_anew()
    except UnsupportedModelError:
        return {}


def _tuned_backend(
    loaded: LoadedModel, config: EngineConfig, emit: Emit, report_slow: Callable[[str, str], None]
) -> Backend:
    """Before the decoder is built, as a choice may set the layout of its weights or caches."""
    backend, tuning = _tuning(loaded, config)
    if not tuning.trials or sum(weight.numel() for weight in loaded.model.parameters()) < MIN_TUNED_WEIGHTS:
        return backend
    timings = tuning.timings(config.agree_on_kernels)
    faults = {(trial.operation, name): one.fault for trial, named in timings.items() for name, one in named.items()}
    for (operation, name), fault in faults.items():
        if fault:
            message = f"the {name} kernel for {operation} did not pass its trial: {fault}"
            emit("kernel_rejected", level="warning", operation=operation, kernel=name, message=message)
    for operation in tuning.apply(timings):
        report_slow(operation, f"plain torch takes over {operation}, as none of its kernels passed their trial")
    return backend


def _try_replaceable_kernels(
    decoder: PagedDecoder,
    model: Any,
    samples: Sequence[PreparedRequest],
    draft_tokens: int,
    report_slow: Callable[[str, str], None],
) -> None:
    """Before memory is measured, as their plain forms need more of it."""
    while set(decoder.kernel_names) & set(REPLACEABLE):
        lengths = [LARGE_STEP_TOKENS, *(sample.length for sample in samples)]
        pages = sum(length // decoder.spec.page_size + 2 for length in lengths)
        decoder.allocate(CacheSize(len(samples), (pages,) * len(decoder.spec.windows)))
        try:
            Canary(decoder, model, samples, draft_tokens, LARGE_STEP_TOKENS).check_operations()
            return decoder.release()
        except CanaryError as error:
            if not (error.operation in REPLACEABLE and decoder.kernels.fall_back(error.operation)):
                raise
            report_slow(str(error.operation), f"plain torch takes over from a kernel that failed its trial; {error}")
    return None


def _drafter(loaded: LoadedModel, decoder: PagedDecoder, config: EngineConfig) -> Drafter | None:
    cost, most = StepCost(FREE_TOKENS["cuda" if is_on_gpu(loaded) else "cpu"]), config.most_draft_tokens
    if config.drafter is None:
        return None
    return ngram.NgramDrafter(most, cost) if config.drafter == "ngram" else AssistantDrafter(decoder.draft, most, cost)


def _facts(engine: str, limits: Limits, cache_tokens: int, kernels: dict[str, str]) -> dict[str, Any]:
    sizes = {"batch_size": limits.batch_size, "max_padded_tokens": limits.max_padded_tokens}
    return {"engine": engine, **sizes, "cache_tokens": cache_tokens, "kernels": kernels, "draft_tokens": 0}


def estimate_budget(loaded: LoadedModel, config: EngineConfig, free: int) -> int:
    return min(config.limits.max_padded_tokens, max(1, int(free * PREFILL_SHARE / loaded.prefill_bytes_per_token)))


def _measure_budget(
    loaded: LoadedModel, decoder: PagedDecoder, config: EngineConfig, rows: int, samples: Sequence[PreparedRequest]
) -> tuple[int, int]:
    """A token budget whose peak leaves at least half of the free memory for the cache, and that peak."""
    device, budget = loaded.model.device, config.limits.max_padded_tokens
    outputs = [SequenceOutput(replace(samples[0], params=params)) for params in config.samplings]

    def sample(logits: torch.Tensor) -> None:  # a penalty, a grammar or a softmax takes copies of the logits
        for output in outputs:
            tokens = choose(decoder.kernels, [output] * len(logits), (), logits)
            if output.params.logprobs_top is not None or output.params.choices:
                logprobs(logits, tokens, (), output.params.logprobs_top or 0)

    while True:
        try:
            step = _largest_step(min(rows, budget), budget, loaded.context_length or budget)
            peak = measure_peak(device, partial(decoder.profile_run, step, samples, sample))
            if 2 * peak <= free_memory(device) or budget == 1:
                return budget, peak
        except RuntimeError as error:
            if not is_out_of_memory(error) or budget == 1:
                raise
        recover(device)
        budget //= 2
        if decoder.vision:
            decoder.vision.budget //= 2


def _largest_step(rows: int, budget: int, context_length: int) -> Step:
    """Filler for a mixed step with as many sequences, chunks and tokens as there can be."""
    chunks = min(rows, MAX_CHUNKS_WITH_STATE)
    decodes = Decodes.of([SCRATCH] * (rows - chunks), [0] * (rows - chunks)) if rows > chunks else None
    length = min(-(-(budget - rows + chunks) // chunks), context_length)
    return Step([Chunk([0] * length, 0, SCRATCH)] * chunks, decodes)


def _capture_graphs(decoder: PagedDecoder, report_slow: Callable[[str, str], None]) -> None:
    """Graphs only save time, so a model that cannot be captured runs without them."""
    reason = "they need a 16-bit dtype, and no kernel in plain torch"
    if decoder.kernels.graph_safe:
        try:
            return decoder.capture_graphs(cuda_capture(decoder.device))
        except RuntimeError as error:
            reason = describe(error)
        recover(decoder.device)
    return report_slow("decode", f"decoding runs without CUDA graphs: {reason}")
