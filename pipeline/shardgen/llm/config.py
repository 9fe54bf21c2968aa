"""From a user's settings to a loaded model and an engine's config."""

from dataclasses import fields
from typing import Any

import torch

from shardgen.engine.build import EngineConfig
from shardgen.engine.planner import Limits
from shardgen.kernels.device import choose_devices, choose_dtype
from shardgen.models.assistant import check_assistant
from shardgen.models.loading import (
    LoadedModel,
    ModelName,
    load_assistant,
    load_meta_model,
    load_model,
    read_config,
    with_adapter,
)
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores


def load(
    model: str, settings: GeneratorSettings, stores: Stores, adapter_commit: str | None = None, weights: bool = True
) -> LoadedModel:
    """The one way in which jobs, plans and generators load a model. Without `weights`, the dtype must not be auto."""
    name = ModelName(model, settings.revision, settings.trust_remote_code, stores)
    devices = choose_devices(settings.device) if weights else []
    check_drafter(settings, name, stores)
    if not weights:
        return load_meta_model(name, getattr(torch, settings.dtype))
    loaded = load_model(name, devices, choose_dtype(settings.dtype, devices[0]))
    if not settings.adapter:
        return loaded
    return with_adapter(loaded, ModelName(settings.adapter, adapter_commit, stores=stores))


def engine_config(settings: GeneratorSettings, loaded: LoadedModel) -> EngineConfig:
    same_name = {field.name: getattr(settings, field.name) for field in fields(Limits) if hasattr(settings, field.name)}
    same_name["batch_size"] = 1  # the engine sets it
    limits = Limits(**same_name, context_length=loaded.context_length)
    return EngineConfig(
        settings.engine, settings.batch_size, limits, settings.require_fast_kernels, draft_tokens=settings.draft_tokens
    )


def load_drafter(settings: GeneratorSettings, loaded: LoadedModel, stores: Stores) -> Any:
    """Returns None, "ngram" or a loaded assistant."""
    if settings.drafter == "none":
        return None
    if settings.drafter == "ngram":
        return "ngram"
    return load_assistant(ModelName(settings.drafter, stores=stores), loaded.model)


def check_drafter(settings: GeneratorSettings, target: ModelName | LoadedModel, stores: Stores) -> None:
    """Needs no weights, so that a wrong drafter is known before they are fetched."""
    if settings.drafter not in ("none", "ngram"):
        config = read_config(target) if isinstance(target, ModelName) else target.model.config
        check_assistant(settings.drafter, read_config(ModelName(settings.drafter, stores=stores), "drafter"), config)
