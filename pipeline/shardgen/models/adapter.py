"""Merging a PEFT LoRA into a model's weights, after which it runs like any other."""

from pathlib import Path
from typing import Any

from shardgen.errors import BadJobError


def merge_adapter(model: Any, name: str, folder: Path) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.peft_type != peft.PeftType.LORA:
        raise BadJobError(f"adapter {name} is of type {getattr(config.peft_type, 'value', None)}; only LoRA is merged")
    config.inference_mode = True
    wrapped = peft.PeftModel(model, config)
    report = wrapped.load_adapter(str(folder), "default", torch_device=str(model.device))
    # peft only warns of these, and the model would then answer as if it had no adapter.
    if unmatched := [*report.unexpected_keys, *report.missing_keys]:
        raise BadJobError(
            f"adapter {name} is for another model: {len(unmatched)} weights do not match, as {unmatched[0]}"
        )
    return wrapped.merge_and_unload(safe_merge=True)
