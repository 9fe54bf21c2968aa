"""Warnings about settings that change no answer. `run` and `plan` give the same ones."""

from collections.abc import Sequence

from shardgen.records import Emit
from shardgen.settings import SAMPLING_SETTINGS, GeneratorSettings, flag


def _without_effect(every: Sequence[GeneratorSettings]) -> dict[str, str]:
    """The settings that are set, and that none of these answers uses, each with the reason."""
    generating = [one for one in every if not one.choice]
    reasons = dict.fromkeys(("top_k", "top_p", "min_p", "seed"), "without a --temperature above 0")
    reasons = {} if any(one.temperature for one in generating) else reasons
    reasons |= {} if generating else dict.fromkeys((*SAMPLING_SETTINGS, "max_new_tokens", "drafter"), "with --choice")
    reasons |= {"draft_tokens": "without a --drafter"} if every[0].drafter == "none" else {}
    reasons |= {name: f"with the processor option {option}" for name, option in every[0].replaced_limits.items()}
    defaults = GeneratorSettings.model_fields
    return {
        name: reason
        for name, reason in reasons.items()
        if any(getattr(one, name) != defaults[name].default for one in every)
    }


def warn_of_settings(
    settings: GeneratorSettings, has_chat_template: bool, emit: Emit, requests_sample: bool = False
) -> None:
    """With `requests_sample`, some requests have a temperature of their own."""
    every = [*settings.asks.values()] or [settings]
    every += [settings.model_copy(update={"temperature": 1})] * requests_sample
    unused = _without_effect(every)
    if message := "; ".join(f"{flag(name)} has no effect {reason}" for name, reason in unused.items()):
        emit("settings_without_effect", level="warning", message=message)
    if not has_chat_template and not settings.raw:
        emit("no_chat_template", level="warning", message="the model has no chat template; prompts go as they are")
