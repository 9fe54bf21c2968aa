"""Choosing an engine for a model, and sizing it from the memory that is free."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardgen.engine.base import Engine
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.padded import PaddedEngine
from shardgen.engine.planner import Limits
from shardgen.errors import BadJobError, UnfitMachineError, is_out_of_memory
from shardgen.kernels.attention import reads_in_place
from shardgen.kernels.device import free_memory, recover
from shardgen.models.decoder import Decoder, UnsupportedModelError
from shardgen.models.families import build_decoder
from shardgen.models.loading import LoadedModel
from shardgen.records import Emit

# Shares of free memory. A host must also hold prepared requests, and kills a process that asks for too much.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.7}
PREFILL_SHARE = 0.2
# Past these, matrix products run no faster a row.
MOST_ROWS = {"cpu": 128, "cuda": 512}
# For the default batch size only: the planner and the page pool hold real rows to the real room.
TYPICAL_ROW_TOKENS = 256


@dataclass(frozen=True)
class BuiltEngine:
    engine: Engine
    limits: Limits
    facts: dict[str, Any]  # for the `model_loaded` event


def build_engine(
    loaded: LoadedModel, name: str, batch_size: int | None, limits_for: Callable[[int], Limits], emit: Emit
) -> BuiltEngine:
    """`limits_for` gives the user's limits at a batch size, which is chosen here when there is none."""
    device, dtype = loaded.model.device, loaded.model.dtype
    decoder = None
    if name != "padded":
        try:
            decoder = build_decoder(loaded.model)
        except UnsupportedModelError as reason:
            if name == "continuous":
                raise BadJobError(f"the continuous engine cannot run this model: {reason}; use padded") from None
            message = f"using the slower padded engine: {reason}"
            emit("engine_fallback", level="warning", engine="padded", reason=str(reason), message=message)

    free, kind = free_memory(device), "cuda" if device.type == "cuda" else "cpu"
    cache_bytes, prefill_bytes = _bytes_per_token(loaded)
    # `generate` copies its cache to grow it.
    token_bytes = decoder.page_bytes // decoder.page_size if decoder else 2 * cache_bytes
    cache_tokens = int(free * CACHE_SHARE[kind] / token_bytes)
    limits = limits_for(batch_size or max(1, min(MOST_ROWS[kind], cache_tokens // TYPICAL_ROW_TOKENS)))
    budget = min(limits.max_padded_tokens, max(1, int(free * PREFILL_SHARE / prefill_bytes)))
    limits = replace(limits, max_padded_tokens=budget)

    engine: Engine
    if decoder:
        longest = -(-(loaded.context_length or cache_tokens) // decoder.page_size)
        pages = _allocate(decoder, min(cache_tokens // decoder.page_size, limits.batch_size * (longest + 1)))
        cache_tokens = pages * decoder.page_size
        engine = ContinuousEngine(decoder, pages, loaded.end_tokens, limits, emit, partial(recover, device))
        kernels = {
            "linear": "onednn_packed" if decoder.packed else "torch",
            "attention": "in_place" if reads_in_place(device, dtype) else "gathered",
        }
    else:
        engine = PaddedEngine(loaded, replace(limits, cache_tokens=cache_tokens), emit)
        kernels = {"linear": "torch", "attention": loaded.model.config._attn_implementation}
    facts = {
        "engine": "continuous" if decoder else "padded",
        "batch_size": limits.batch_size,
        "max_padded_tokens": budget,
        "cache_tokens": cache_tokens,
        "kernels": kernels,
    }
    return BuiltEngine(engine, limits, facts)


def _bytes_per_token(loaded: LoadedModel) -> tuple[int, int]:
    """Estimates for any family: of the KV cache, and of the activations at the peak of a prefill."""
    config, width = loaded.text_config, loaded.model.dtype.itemsize

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    hidden, heads = loaded.model.get_input_embeddings().weight.shape[1], size("num_attention_heads", 1)
    kv = size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    activations = 8 * hidden + 4 * size("intermediate_size", 4 * hidden)
    return 2 * size("num_hidden_layers", 32) * kv * width, activations * width


def _allocate(decoder: Decoder, pages: int) -> int:
    """Another process may have taken memory since it was measured, so settle for less if need be."""
    while pages:
        try:
            decoder.allocate(pages)
            return pages
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        pages //= 2
    raise UnfitMachineError("the model's weights leave no memory for a KV cache")
