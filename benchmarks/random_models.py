"""Models of true size with random weights, and processors for them, made with no network.

They have no end token, so each row's output is exactly as long as its limit. Their tokenizer has a token for each byte.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardgen.models import loading
from shardgen.models.checkpoint import Fp8Scheme, fp8_scheme
from shardgen.models.fp8_loading import quantize_model, without_quantization

# Low enough that rounding errors do not grow from layer to layer, as they do not in a trained model.
GAIN = 0.5
# For trying the benchmarks on a CPU.
TINY_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6, "vocab_size": 2048, "head_dim": 32}
TINY_VISION = {"hidden_size": 32, "intermediate_size": 48}

QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GEMMA_TOKENS = {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}


def byte_tokenizer(specials: list[str], **named: Any) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def chat_template(image: str) -> str:
    return (
        "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
        + image
        + "{% endif %}{% endfor %}{% endif %}{% endfor %}:"
    )


def qwen3_5(tiny: bool, moe: bool = False) -> tuple[Any, Any]:
    """The 9B, or the 35B-A3B."""
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
    if moe:
        text = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
        text |= {"num_experts": 16 if tiny else 256, "num_experts_per_tok": 8}
        text |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32 if tiny else 512)
    text |= {"vocab_size": 248320, "max_position_embeddings": 262144, "num_attention_heads": 16, "head_dim": 256}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    if tiny:
        text |= TINY_TEXT | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        vision |= TINY_VISION | {"depth": 1, "num_heads": 2}
    sections = [2, 1, 1] if tiny else [11, 11, 10]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": sections}
    tokenizer = byte_tokenizer(list(QWEN_TOKENS.values()))
    config = (transformers.Qwen3_5MoeConfig if moe else transformers.Qwen3_5Config)(
        text_config={**text, "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()},
    )
    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    size = {"shortest_edge": 32**2, "longest_edge": 128**2 if tiny else 4096**2}
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches, size=size),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
        chat_template=chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def qwen3_vl_8b(tiny: bool) -> tuple[Any, Any]:
    like, processor = qwen3_5(tiny)
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5] if tiny else [24, 20, 20]}
    vision = {name: value for name, value in like.vision_config.to_dict().items() if name != "model_type"}
    return transformers.Qwen3VLConfig(
        text_config={**text, **(TINY_TEXT if tiny else {}), "rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0] if tiny else [8, 16, 24]},
        **{name: getattr(like, name) for name in QWEN_TOKENS},
    ), processor


def gemma4_31b(tiny: bool) -> tuple[Any, Any]:
    tokenizer = byte_tokenizer(
        [*GEMMA_TOKENS.values(), "<|video|>", "<pad>"], extra_special_tokens=GEMMA_TOKENS, pad_token="<pad>"
    )
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "vocab_size": 262144}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    text |= {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024}
    text |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision"}
    text |= {"max_position_embeddings": 262144, "eos_token_id": None, "pad_token_id": tokenizer.pad_token_id}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    vision |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True, "use_clipped_linears": False}
    if tiny:
        text |= TINY_TEXT | {"global_head_dim": 64, "sliding_window": 64}
        vision |= TINY_VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=vision,
        audio_config=None,
        **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")},
    )
    return config, transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70 if tiny else 280),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=chat_template("<|image|>"),
    )


def in_fp8(config: Any, processor: Any, blocks: list[int] | None) -> tuple[Any, Any]:
    """With Qwen's scales by block, or with one for each row, as `--quantize fp8` gives."""
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": blocks}
    return config, processor


MODELS: dict[str, Callable[[bool], tuple[Any, Any]]] = {
    "Qwen3.5-9B": qwen3_5,
    "Qwen3.5-35B-A3B": lambda tiny: qwen3_5(tiny, moe=True),
    "Qwen3-VL-8B": qwen3_vl_8b,
    "Gemma-4-31B": gemma4_31b,
    "Qwen3.5-9B-FP8": lambda tiny: in_fp8(*qwen3_5(tiny), blocks=None),
    "Qwen3.5-35B-A3B-FP8": lambda tiny: in_fp8(*qwen3_5(tiny, moe=True), blocks=[128, 128]),
    "Qwen3-VL-8B-FP8": lambda tiny: in_fp8(*qwen3_vl_8b(tiny), blocks=[128, 128]),
}


def save_without_weights(name: str, folder: Path, tiny: bool = False) -> Path:
    config, processor = MODELS[name](tiny)
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_one_layer_model(folder: Path, tokenizer: Any) -> None:
    """A text model that costs almost nothing, so that a job's time is that of the code around it."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None, **sizes)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    for part in (config.text_config, config.vision_config):
        part.initializer_range = GAIN * part.hidden_size**-0.5
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma leaves attention's scale to this norm
    return model


def install() -> None:
    """As a hook of `timed_run`: the job makes its weights on the device, and reads none."""

    def load_model(name: Any, devices: list[torch.device], dtype: torch.dtype, quantize: bool, keep_fp8: bool) -> Any:
        def make(_: Any, config: Any, __: Path) -> Any:
            model = random_model(without_quantization(config), devices[0], dtype)
            if (scheme := fp8_scheme(config)) or quantize:
                quantize_model(model, scheme or Fp8Scheme(), keep_fp8)
            return model

        return loading._load(name, make)

    loading.load_model = load_model
