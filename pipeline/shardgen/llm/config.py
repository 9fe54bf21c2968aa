"""From a user's settings to a loaded model and an engine's config."""

import os
from dataclasses import fields, replace
from typing import Any

import torch

from shardgen.engine.build import EngineConfig
from shardgen.engine.planner import Limits
from shardgen.kernels.cpu.library import compiled
from shardgen.kernels.device import choose_devices, choose_dtype
from shardgen.kernels.linear import has_room_to_copy
from shardgen.models.assistant import check_assistant
from shardgen.models.checkpoint import Fp8Scheme, quantization_of
from shardgen.models.families import has_delta_layers
from shardgen.models.fp8_loading import quantize_model
from shardgen.models.loading import (
    LoadedModel,
    ModelName,
    check_quantizing,
    load_assistant,
    load_meta_model,
    load_model,
    load_mtp,
    read_config,
    with_adapter,
)
from shardgen.models.mtp import check_mtp
from shardgen.models.quantized import can_multiply_fp8
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores


def load(
    model: str,
    settings: GeneratorSettings,
    stores: Stores,
    adapter_commit: str | None = None,
    chat_format: str | None = None,
) -> LoadedModel:
    """The one way in which jobs and generators load a model. The last two are those of a job that has begun."""
    devices, quantize = choose_devices(settings.device), bool(settings.quantize)
    name, dtype = _checked(model, settings, stores, len(devices)), choose_dtype(settings.dtype, devices[0])
    keep_fp8 = can_multiply_fp8(devices[0], dtype)
    if settings.adapter:  # it can only be merged into plain weights
        adapter = ModelName(settings.adapter, adapter_commit, stores=stores)
        loaded = with_adapter(load_model(name, devices, dtype), adapter, chat_format)
        if quantize:
            quantize_model(loaded.model, Fp8Scheme(), keep_fp8)
    else:
        loaded = load_model(name, devices, dtype, quantize, keep_fp8)
    if is_faster_in_float32(loaded.model):
        loaded.model.float()
    return replace(loaded, rounded_to_fp8=True) if quantize else loaded


def is_faster_in_float32(model: Any) -> bool:
    """Without instructions for bfloat16, a CPU multiplies the same weights several times as fast in float32."""
    if not (model.device.type == "cpu" and model.dtype == torch.bfloat16) or quantization_of(model.config):
        return False
    return not compiled(torch.bfloat16) and has_room_to_copy(model, 2)


def load_shapes(model: str, settings: GeneratorSettings, stores: Stores, gpu_has_fp8: bool) -> LoadedModel:
    """As `load` would on such a GPU, but with no weights. The dtype must not be auto."""
    keep_fp8 = gpu_has_fp8 and settings.dtype != "float32" and bool(settings.quantize or not settings.adapter)
    name = _checked(model, settings, stores, 1)
    loaded = load_meta_model(name, getattr(torch, settings.dtype), bool(settings.quantize), keep_fp8)
    return with_adapter(loaded, ModelName(settings.adapter, stores=stores)) if settings.adapter else loaded


def _checked(model: str, settings: GeneratorSettings, stores: Stores, devices: int) -> ModelName:
    name = ModelName(model, settings.revision, settings.trust_remote_code, stores)
    check_drafter(settings, name, stores)
    if settings.quantize:
        check_quantizing(name, devices)
    return name


def needs_delta_kernels(model: Any, settings: GeneratorSettings, stores: Stores) -> bool:
    """Of a model that is loaded or named. Only its config is fetched."""
    if hasattr(model, "config"):
        return has_delta_layers(model.config)
    name = ModelName(os.fspath(model), settings.revision, settings.trust_remote_code, stores)
    return has_delta_layers(read_config(name))


def engine_config(settings: GeneratorSettings, loaded: LoadedModel) -> EngineConfig:
    same_name = {field.name: getattr(settings, field.name) for field in fields(Limits) if hasattr(settings, field.name)}
    same_name["batch_size"] = 1  # the engine sets it
    limits = Limits(**same_name, context_length=loaded.context_length)
    return EngineConfig(
        settings.engine, settings.batch_size, limits, settings.require_fast_kernels, draft_tokens=settings.draft_tokens
    )


def load_drafter(settings: GeneratorSettings, loaded: LoadedModel, stores: Stores) -> Any:
    """Returns None, "ngram", or a loaded assistant or MTP head."""
    if settings.drafter == "none":
        return None
    if settings.drafter == "ngram":
        return "ngram"
    if settings.drafter == "mtp":
        return load_mtp(loaded)
    return load_assistant(ModelName(settings.drafter, stores=stores), loaded.model)


def check_drafter(settings: GeneratorSettings, target: ModelName | LoadedModel, stores: Stores) -> None:
    """Needs no weights, so that a wrong drafter is known before they are fetched."""
    if settings.drafter in ("none", "ngram"):
        return
    config = read_config(target) if isinstance(target, ModelName) else target.model.config
    if settings.drafter == "mtp":
        check_mtp(config)
    else:
        check_assistant(settings.drafter, read_config(ModelName(settings.drafter, stores=stores), "drafter"), config)
