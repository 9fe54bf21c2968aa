"""Merging a PEFT LoRA into a model's weights, after which it runs like any other, and what was saved beside it."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardgen.errors import BadJobError

TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|merges|added_tokens|special_tokens_map).*|chat_template\.jinja")
# peft saves these whole when the vocabulary has been resized.
WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in)\.(token_adapter\.)?(base_layer\.)?weight$")
# If it has trained them too, it saves them again under these names.
SECOND_COPY = re.compile(r"\.(modules_to_save|original_module|lm_head\.token_adapter)\.")
TEXT_ONLY_PREFIXES = ("base_model.model.model.layers.", "base_model.model.model.embed_tokens.")


def merge_adapter(model: Any, name: str, folder: Path) -> Any:
    """The result computes what peft does with the adapter unmerged."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.peft_type != peft.PeftType.LORA:
        raise BadJobError(f"adapter {name} is of type {getattr(config.peft_type, 'value', None)}; only LoRA is merged")
    config.inference_mode, saved = True, peft.load_peft_weights(str(folder), device="cpu")
    for rows in {len(tensor) for key, tensor in saved.items() if WHOLE_EMBEDDINGS.search(key)}:
        if rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
    trained, head = _as_trained(model, saved), model.get_output_embeddings()
    is_tied = head.weight is model.get_input_embeddings().weight
    wrapped = peft.PeftModel(trained, config)
    report = wrapped.load_adapter(str(folder), "default", torch_device=str(model.device))
    # peft only warns of these, and the model would then answer as if it had no adapter.
    unexpected = [key for key in report.unexpected_keys if not SECOND_COPY.search(key)]
    if unmatched := [*unexpected, *report.missing_keys]:
        raise BadJobError(
            f"adapter {name} is for another model: {len(unmatched)} weights do not match, as {unmatched[0]}"
        )
    if is_tied:  # or what is merged into the head would change the embeddings too, and the other way round
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        _set_tied(model, False)
    # peft cannot merge a LoRA that lies over trained tokens, so those go first.
    outer = wrapped.get_output_embeddings()
    if hasattr(inner := getattr(outer, "base_layer", outer), "token_adapter") and inner is not outer:
        outer.base_layer = inner.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    model.set_output_embeddings(head := wrapped.merge_and_unload(safe_merge=True).get_output_embeddings())
    if is_tied and head.weight.equal((embeddings := model.get_input_embeddings().weight).to(head.weight.device)):
        head.weight = embeddings
        _set_tied(model, True)
    return model


def _set_tied(model: Any, is_tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _as_trained(model: Any, saved: Mapping[str, Tensor]) -> Any:
    """Of some vision models, `AutoModelForCausalLM` loads just the text model, whose layers then have other names."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if causal in (None, type(model)) or not any(key.startswith(TEXT_ONLY_PREFIXES) for key in saved):
        return model
    with torch.device("meta"):
        text_only = causal(model.config.get_text_config())
    text_only.model, text_only.lm_head = model.get_decoder(), model.get_output_embeddings()
    return text_only


def adapted_processor(processor: Any, folder: Path) -> Any:
    """With the chat template and the added tokens that the adapter was trained with."""
    base = tokenizer = getattr(processor, "tokenizer", processor)
    if files := [path for path in folder.iterdir() if TOKENIZER_FILE.fullmatch(path.name) and path.is_file()]:
        with tempfile.TemporaryDirectory() as both:  # an adapter may come with only some of a tokenizer's files
            base.save_pretrained(both)
            Path(both, "chat_template.jinja").unlink(missing_ok=True)
            for path in files:
                shutil.copyfile(path, Path(both, path.name))
            tokenizer = type(base).from_pretrained(both)
    template = tokenizer.chat_template if tokenizer.chat_template != base.chat_template else None
    if (path := folder / "chat_template.json").is_file():  # as earlier processors saved it
        template = json.loads(path.read_bytes())["chat_template"]
    adapted = tokenizer = copy(tokenizer)
    tokenizer.chat_template = template or base.chat_template
    if processor is not base:
        adapted = copy(processor)
        adapted.tokenizer, adapted.chat_template = tokenizer, template or processor.chat_template
    return adapted
