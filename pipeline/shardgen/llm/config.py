"""From a user's settings to a loaded model, an engine's config and sampling parameters."""

from dataclasses import fields
from typing import Any

import torch

from shardgen.engine.build import EngineConfig
from shardgen.engine.output import SamplingParams
from shardgen.engine.output_processor import OutputProcessor, thinking_markers
from shardgen.engine.planner import Limits
from shardgen.errors import BadJobError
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
from shardgen.prepare.preparer import prefix_of
from shardgen.settings import SAMPLING_SETTINGS, GeneratorSettings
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


def sampling_params(settings: GeneratorSettings, loaded: LoadedModel) -> tuple[SamplingParams, OutputProcessor]:
    markers, grammar = thinking_markers(loaded.tokenizer), None
    if settings.thinking and not markers:
        raise BadJobError("thinking (--thinking) cannot apply: the model has neither Qwen's nor Gemma's markers for it")
    if settings.json_schema is not None:
        from shardgen.engine.grammar import JsonGrammar

        grammar = JsonGrammar(settings.json_schema, loaded)
    params = SamplingParams(
        loaded.end_tokens,
        **{name: getattr(settings, name) for name in SAMPLING_SETTINGS},
        decode=loaded.tokenizer.decode,
        markers=markers,
        may_think=settings.thinking,
        grammar=grammar and grammar.matcher,
        drafts=settings.drafter != "none",
    )
    return params, OutputProcessor(loaded.tokenizer, params, grammar.fault if grammar else None, prefix_of(settings))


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
