"""Settings in the terms that the engines take them in."""

from dataclasses import fields
from typing import Any

from shardgen.engine.build import EngineConfig
from shardgen.engine.output import SamplingParams
from shardgen.engine.planner import Limits
from shardgen.engine.verdicts import OutputProcessor, thinking_markers
from shardgen.errors import BadJobError
from shardgen.models.assistant import check_assistant
from shardgen.models.loading import LoadedModel, ModelName, load_assistant, read_config
from shardgen.settings import GeneratorSettings, flag


def wishes_of(settings: GeneratorSettings, loaded: LoadedModel) -> EngineConfig:
    same_name = {own.name: getattr(settings, own.name) for own in fields(Limits) if hasattr(settings, own.name)}
    same_name["batch_size"] = 1  # the engine sets it
    limits = Limits(**same_name, context_length=loaded.context_length)
    return EngineConfig(
        settings.engine, settings.batch_size, limits, settings.require_fast_kernels, draft_tokens=settings.draft_tokens
    )


def rules_of(settings: GeneratorSettings, loaded: LoadedModel) -> tuple[SamplingParams, OutputProcessor]:
    markers, grammar = thinking_markers(loaded.tokenizer), None
    if settings.thinking and not markers:
        raise BadJobError("thinking (--thinking) cannot apply: the model has neither Qwen's nor Gemma's markers for it")
    if settings.json_schema is not None:
        from shardgen.engine.grammar import JsonGrammar

        grammar = JsonGrammar(settings.json_schema, loaded)
    rules = SamplingParams(
        loaded.end_tokens,
        *(
            settings.temperature,
            settings.top_k,
            settings.top_p,
            settings.min_p,
            settings.repetition_penalty,
            settings.seed,
        ),
        decode=loaded.tokenizer.decode,
        stop=settings.stop,
        stop_loops=settings.stop_loops,
        markers=markers,
        may_think=settings.thinking,
        grammar=grammar and grammar.matcher,
        drafts=settings.drafter != "none",
    )
    return rules, OutputProcessor(loaded.tokenizer, rules, grammar.fault if grammar else None)


def drafter_of(settings: GeneratorSettings, loaded: LoadedModel) -> Any:
    """As `EngineConfig` has it."""
    if settings.drafter == "none":
        return None
    return "ngram" if settings.drafter == "ngram" else load_assistant(settings.drafter, loaded.model)


def check_drafter(settings: GeneratorSettings, target: ModelName | LoadedModel) -> None:
    """Needs no weights, so that a wrong one is known before they are fetched."""
    if settings.drafter not in ("none", "ngram"):
        config = read_config(target) if isinstance(target, ModelName) else target.model.config
        check_assistant(settings.drafter, read_config(ModelName(settings.drafter), "drafter"), config)


def idle_settings(settings: GeneratorSettings) -> str:
    """In words, those that were changed but need another one to act."""
    needs = (
        {} if settings.temperature else dict.fromkeys(("top_k", "top_p", "min_p", "seed"), "a --temperature above 0")
    )
    needs |= {"draft_tokens": "a --drafter"} if settings.drafter == "none" else {}
    changed = (name for name in needs if getattr(settings, name) != GeneratorSettings.model_fields[name].default)
    return "; ".join(f"{flag(name)} has no effect without {needs[name]}" for name in changed)
