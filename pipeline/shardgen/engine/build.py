"""Choosing an engine for a model, sizing it from the memory that is free, and proving it before use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardgen.engine import ngram
from shardgen.engine.answers import Answer, Rules
from shardgen.engine.base import Engine
from shardgen.engine.canary import CanaryError, check_decoder
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.drafting import AssistantDrafter, Drafter
from shardgen.engine.pacing import FREE_TOKENS, StepCost
from shardgen.engine.padded import PaddedEngine
from shardgen.engine.planner import Limits
from shardgen.engine.sampling import choose
from shardgen.engine.sizing import TYPICAL_ROW_TOKENS, CacheSize, size_cache
from shardgen.errors import BadJobError, UnfitMachineError, describe, is_out_of_memory
from shardgen.kernels.device import free_memory, measure_peak, recover
from shardgen.models import assistant
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.families import build_decoder
from shardgen.models.graphs import cuda_capture
from shardgen.models.loading import LoadedModel
from shardgen.models.paged import PagedDecoder
from shardgen.records import Emit, Prepared

# Shares of free memory, where peaks are only estimated. A host must also hold prepared requests, and kills a
# process that asks for too much.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.7}
PREFILL_SHARE = 0.2
# Of what a GPU has left beside the measured peak. The rest is for graphs, and for rows longer than the budget.
MEASURED_CACHE_SHARE = 0.9
# Past these, matrix products run no faster a row.
MOST_ROWS = {"cpu": 128, "cuda": 512}
# About eight seconds of a core's multiplications. A GPU prefills a whole batch in a few.
OPENING_PRODUCTS_A_CORE = 6 * 10**11


@dataclass(frozen=True)
class Wishes:
    """What the user asked for."""

    engine: str
    batch_size: int | None  # None to have it chosen; either way it replaces the one in `limits`
    limits: Limits
    require_fast_kernels: bool = False
    rules: Rules | None = None  # by default greedy, up to an end token
    drafter: Any = None  # "ngram", or a loaded assistant
    draft_tokens: int | None = None
    neighbours: int = 1  # the workers that share the device's memory
    early_answers: bool = False  # whether anyone sees a result before all are done


@dataclass(frozen=True)
class BuiltEngine:
    engine: Engine
    limits: Limits
    facts: dict[str, Any]  # for the `model_loaded` event


def is_on_gpu(loaded: LoadedModel) -> bool:
    return bool(loaded.model.device.type == "cuda")


def build_engine(loaded: LoadedModel, wishes: Wishes, samples: Sequence[Prepared], emit: Emit) -> BuiltEngine:
    """`samples` are a few short requests of unequal length, for measuring memory and for the canary."""
    wishes = replace(wishes, rules=wishes.rules or Rules(loaded.end_tokens))
    if wishes.engine == "padded":
        return _build_padded(loaded, wishes, emit)
    try:
        return _build_continuous(loaded, wishes, samples, emit)
    except UnsupportedModelError as error:
        reason = str(error)
        if wishes.engine == "continuous":
            raise BadJobError(f"the continuous engine cannot run this model: {reason}; use padded") from None
    except BadJobError:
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
        if wishes.engine == "continuous" or wishes.require_fast_kernels:
            raise UnfitMachineError(f"the continuous engine does not work on this machine; {reason}") from error
    recover(loaded.model.device)  # out here, where the failed decoder's caches can be freed
    message = f"using the slower padded engine{', which does not draft' * (wishes.drafter is not None)}: {reason}"
    emit("engine_fallback", level="warning", engine="padded", reason=reason, message=message)
    return _build_padded(loaded, wishes, emit)


def _build_padded(loaded: LoadedModel, wishes: Wishes, emit: Emit) -> BuiltEngine:
    assert wishes.rules
    devices = {parameter.device for parameter in loaded.model.parameters()}
    kind = "cuda" if is_on_gpu(loaded) else "cpu"
    limits = padded_limits(loaded, wishes, kind, min(map(free_memory, devices)) // wishes.neighbours, len(devices))
    kernels = {"linear": "torch", "attention": loaded.model.config._attn_implementation}
    return BuiltEngine(
        PaddedEngine(loaded, wishes.rules, limits, emit),
        limits,
        _facts("padded", limits, limits.cache_tokens or 0, kernels),
    )


def padded_limits(loaded: LoadedModel, wishes: Wishes, kind: str, free: int, devices: int) -> Limits:
    """`free` is the memory of the tightest of the devices."""
    # Half, as `generate` copies its cache to grow it. A spread model spreads its cache too.
    cache_tokens = int(free * devices * CACHE_SHARE[kind] / 2 / loaded.cache_bytes_a_token)
    rows = wishes.batch_size or max(
        wishes.limits.fixed_batch_size or 1, min(MOST_ROWS[kind], cache_tokens // TYPICAL_ROW_TOKENS)
    )
    budget = estimate_budget(loaded, wishes, free)
    return replace(wishes.limits, batch_size=rows, max_padded_tokens=budget, cache_tokens=cache_tokens)


def _build_continuous(loaded: LoadedModel, wishes: Wishes, samples: Sequence[Prepared], emit: Emit) -> BuiltEngine:
    model, on_gpu = loaded.model, is_on_gpu(loaded)
    assert wishes.rules
    decoder = build_decoder(model, assistant=None if wishes.drafter == "ngram" else wishes.drafter)
    drafter, draft_tokens = _drafter(loaded, decoder, wishes)
    most_rows = max(MOST_ROWS["cuda" if on_gpu else "cpu"], wishes.limits.fixed_batch_size or 1)
    if on_gpu:
        budget, peak = _measure_budget(loaded, decoder, wishes, wishes.batch_size or most_rows, samples)
        if decoder.vision:
            decoder.vision.encoded.most_bytes = min(decoder.vision.encoded.most_bytes, free_memory(model.device) // 32)
            peak += decoder.vision.encoded.most_bytes
        memory = int((free_memory(model.device) - peak) * MEASURED_CACHE_SHARE)
    else:
        free = free_memory(model.device) // wishes.neighbours
        budget, memory = estimate_budget(loaded, wishes, free), int(free * CACHE_SHARE["cpu"])
    size = _allocate(decoder, memory, wishes.batch_size, most_rows, loaded.context_length or 2**24)

    canary_error = None
    if on_gpu:
        _capture_graphs(loaded, decoder, draft_tokens, emit)
        canary_error = round(check_decoder(decoder, size, model, samples), 5)
        if decoder.kernel_names.get("delta_prefill") == "torch":
            message = "prefill is slow: flash-linear-attention needs to be installed, and a 16-bit dtype"
            emit("slow_kernels", level="warning", kernel="delta_prefill", message=message)

    limits = replace(wishes.limits, batch_size=size.rows, max_padded_tokens=budget)
    if wishes.early_answers and not on_gpu and not limits.pads_shapes:
        products = OPENING_PRODUCTS_A_CORE * torch.get_num_threads()
        limits = replace(limits, opening_tokens=max(1, products // decoder.stack.weights))
    engine = ContinuousEngine(
        decoder, size.pages, wishes.rules, limits, emit, partial(recover, model.device), choose, drafter
    )
    cache_tokens = size.pages[-1] * decoder.spec.page_size if size.pages else 0
    facts = _facts("continuous", limits, cache_tokens, decoder.kernel_names) | {
        "canary_error": canary_error,
        "draft_tokens": draft_tokens,
    }
    return BuiltEngine(engine, limits, facts)


def _drafter(loaded: LoadedModel, decoder: PagedDecoder, wishes: Wishes) -> tuple[Drafter | None, int]:
    """With the most tokens that it drafts."""
    cost = StepCost(FREE_TOKENS["cuda" if is_on_gpu(loaded) else "cpu"])
    if wishes.drafter is None:
        return None, 0
    if wishes.drafter == "ngram":
        most = wishes.draft_tokens or ngram.DEFAULT_TOKENS
        return ngram.NgramDrafter(most, cost), most
    most = wishes.draft_tokens or wishes.drafter.generation_config.num_assistant_tokens or assistant.DEFAULT_TOKENS
    return AssistantDrafter(decoder.draft, most, cost), most


def _facts(engine: str, limits: Limits, cache_tokens: int, kernels: dict[str, str]) -> dict[str, Any]:
    sizes = {"batch_size": limits.batch_size, "max_padded_tokens": limits.max_padded_tokens}
    return {"engine": engine, **sizes, "cache_tokens": cache_tokens, "kernels": kernels, "draft_tokens": 0}


def estimate_budget(loaded: LoadedModel, wishes: Wishes, free: int) -> int:
    return min(wishes.limits.max_padded_tokens, max(1, int(free * PREFILL_SHARE / loaded.prefill_bytes_a_token)))


def _measure_budget(
    loaded: LoadedModel, decoder: PagedDecoder, wishes: Wishes, rows: int, samples: Sequence[Prepared]
) -> tuple[int, int]:
    """A token budget whose peak leaves at least half of the free memory for the cache, and that peak."""
    device, budget = loaded.model.device, wishes.limits.max_padded_tokens
    assert wishes.rules
    answer = Answer(samples[0], wishes.rules)
    while True:
        try:
            sample = partial(choose, [answer] * rows, [()] * rows)  # filters hold several copies of the logits
            peak = measure_peak(device, partial(decoder.rehearse, rows, budget, samples, sample))
            if 2 * peak <= free_memory(device) or budget == 1:
                return budget, peak
        except RuntimeError as error:
            if not is_out_of_memory(error) or budget == 1:
                raise
        recover(device)
        budget, rows = budget // 2, max(1, rows // 2)
        if decoder.vision:
            decoder.vision.budget //= 2


def _allocate(decoder: PagedDecoder, memory: int, batch_size: int | None, most_rows: int, context: int) -> CacheSize:
    """Another process may have taken memory since it was measured, so settle for less if need be."""
    while memory > 0:
        size = size_cache(decoder.spec, memory, batch_size, most_rows, context)
        if not all(size.pages):
            break
        try:
            decoder.allocate(size.pages, size.rows)
            return size
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        decoder.release()
        memory //= 2
    raise MemoryError("there is no room for a cache")


def _capture_graphs(loaded: LoadedModel, decoder: PagedDecoder, draft_tokens: int, emit: Emit) -> None:
    """Graphs only save time, so a model that cannot be captured runs without them."""
    reason = "they need a 16-bit dtype"
    if decoder.stack.backend.kernels.graph_safe:
        try:
            return decoder.capture_graphs(cuda_capture(loaded.model.device), draft_tokens)
        except RuntimeError as error:
            reason = describe(error)
        recover(loaded.model.device)
    return emit("slow_kernels", level="warning", kernel="decode", message=f"decoding without CUDA graphs: {reason}")
