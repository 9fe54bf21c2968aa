"""Warnings about settings that change no answer. `run`, `plan` and `Generator` give the same ones."""

from shardgen.settings import PADDING, GeneratorSettings
from shardgen.types.events import Emit
from shardgen.types.fields import flag
from shardgen.types.params import SAMPLING, GenerationParams


def warn_of_settings(
    settings: GeneratorSettings, has_template: bool, engine: str, emit: Emit, rows_sample: bool = False
) -> None:
    """With `rows_sample`, some rows have a temperature of their own."""
    asks = list(settings.params_by_ask.values())
    generating = [params for params in asks if not params.choice]
    reasons = {name: f"with the processor option {option}" for name, option in settings.replaced_limits.items()}
    if not (
        rows_sample or any(params.temperature for params in generating) or any(params.may_redraw for params in asks)
    ):
        reasons |= dict.fromkeys(settings.tagged("draws"), "without a --temperature above 0")
    if not generating:
        reasons |= dict.fromkeys(
            (*settings.in_group(SAMPLING), "max_new_tokens", "drafter", "attempts"), "with --choice"
        )
    if getattr(settings, "prompt_pool", None):
        reasons.pop("seed", None)
    if not any(params.may_redraw for params in asks):
        reasons["retry_temperature"] = "without --attempts above 1"
    if settings.drafter == "none":
        reasons["draft_tokens"] = "without a --drafter"
    if engine != "padded":
        reasons |= dict.fromkeys(settings.in_group(PADDING), "without --engine padded")

    def is_set(name: str) -> bool:
        owners = asks if name in GenerationParams.model_fields else [settings]
        return any(getattr(owner, name) != GeneratorSettings.model_fields[name].default for owner in owners)

    if message := "; ".join(f"{flag(name)} has no effect {reasons[name]}" for name in filter(is_set, reasons)):
        emit("settings_without_effect", level="warning", message=message)
    if not has_template and not all(params.raw for params in asks):
        emit("no_chat_template", level="warning", message="the model has no chat template; prompts go as they are")
