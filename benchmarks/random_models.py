"""Models of true size with random weights, and requests for them, made with no network.

They have no end token, so each row's output is exactly as long as its limit in every engine.
"""

import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers

from shardgen.models.loading import LoadedModel
from shardgen.records import Prepared

# Low enough that rounding errors do not grow from layer to layer, as they do not in a trained model.
GAIN = 0.5
TEXT_TOKENS = 1000  # prompts are drawn from the first so many
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 12, "vocab_size": 2048, "head_dim": 32}


def qwen3_5_9b(tiny: bool) -> Any:
    text = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "vocab_size": 248320,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
    }
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    if tiny:
        text |= TINY | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        vision |= {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    sections = [2, 1, 1] if tiny else [11, 11, 10]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": sections}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    return transformers.Qwen3_5Config(
        text_config={**text, "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        **{name: TEXT_TOKENS + number for number, name in enumerate(names)},
    )


def gemma4_e4b(tiny: bool) -> Any:
    text = {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_kv_shared_layers": 18,
        "vocab_size": 262144,
        "hidden_size_per_layer_input": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
    }
    if tiny:
        text |= TINY | {"num_kv_shared_layers": 6, "global_head_dim": 64, "hidden_size_per_layer_input": 16}
    return transformers.Gemma4TextConfig(**text, vocab_size_per_layer_input=text["vocab_size"], eos_token_id=None)


def gemma4_e4b_assistant(tiny: bool) -> Any:
    """Four narrow layers and the centroid head. Its own sizes are assumed; those that the target fixes are true."""
    target = gemma4_e4b(tiny)
    text = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "head_dim": 32 if tiny else 256, "global_head_dim": 64 if tiny else 512}
    text |= {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": target.sliding_window}
    text |= {"vocab_size": target.vocab_size, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    return transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**text),
        backbone_hidden_size=target.hidden_size,
        use_ordered_embeddings=True,
    )


def text_request(config: Any, key: int, output: int, rng: random.Random) -> Prepared:
    return Prepared(key, rng.choices(range(1, TEXT_TOKENS), k=rng.randint(32, 448)), output)


def image_request(config: Any, key: int, output: int, rng: random.Random) -> Prepared:
    """A picture of 320 to 640 pixels a side, and a short question."""
    height, width = (2 * rng.randint(10, 20) for _ in range(2))  # in patches; a token is 2 by 2
    picture = [config.vision_start_token_id, *[config.image_token_id] * (height * width // 4)]
    tokens = [1, 2, 3, *picture, config.vision_end_token_id, *rng.choices(range(1, TEXT_TOKENS), k=rng.randint(8, 40))]
    vision = config.vision_config
    pixels = torch.randn(height * width, 3 * vision.temporal_patch_size * vision.patch_size**2)
    media = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height, width]])}
    kinds = (torch.tensor([tokens]) == config.image_token_id).long()
    return Prepared(key, tokens, output, media, {"mm_token_type_ids": kinds})


class Workload(NamedTuple):
    title: str
    config: Callable[[bool], Any]
    model_class: Any
    request: Callable[[Any, int, int, random.Random], Prepared]
    assistant: Callable[[bool], Any] | None = None


WORKLOADS = {
    "qwen": Workload("Qwen3.5-9B on images", qwen3_5_9b, transformers.AutoModelForImageTextToText, image_request),
    "gemma": Workload(
        "Gemma 4 E4B on text", gemma4_e4b, transformers.AutoModelForCausalLM, text_request, gemma4_e4b_assistant
    ),
}


def random_model(model_class: Any, config: Any, device: torch.device, dtype: torch.dtype) -> LoadedModel:
    text = config.get_text_config()
    text.initializer_range = GAIN * text.hidden_size**-0.5
    torch.manual_seed(0)
    with device:
        model = model_class.from_config(config, dtype=dtype).eval()
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma leaves attention's scale to this norm
        if hasattr(module, "token_ordering"):
            module.token_ordering.copy_(torch.randperm(text.vocab_size))
    return LoadedModel(model, SimpleNamespace(pad_token_id=0, eos_token_id=None, model_max_length=None))
