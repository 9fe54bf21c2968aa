"""Models of true size with random weights, and processors for them, made with no network.

They have no end token, so each row's output is exactly as long as its limit. Their tokenizer has a token for each byte.
"""

import json
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardgen.kernels.fp8 import BLOCK, E4M3
from shardgen.models import loading
from shardgen.models.checkpoint import WHOLE
from shardgen.models.quantized import Fp8Module, quantize_weight

PROFILED_S = 3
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


def add_empty_weights(folder: Path) -> None:
    """A checkpoint of true size that is all zeros. It is a sparse file, which takes no room."""
    model = loading.load_meta_model(loading.ModelName(str(folder)), torch.bfloat16).model
    scales = {f"{name}.{part}_scale" for name, one in model.named_modules() for part in _matrices(one)}
    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in model.state_dict().items():
        shape = list(tensor.shape)
        if name in scales and shape[-1] > 1:
            shape[-2] = -(-shape[-2] // BLOCK)
        kind = {torch.bfloat16: "BF16", torch.float32: "F32", E4M3: "F8_E4M3"}[tensor.dtype]
        start, size = size, size + torch.Size(shape).numel() * tensor.itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / WHOLE).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)


def _matrices(module: torch.nn.Module) -> list[str]:
    return [name for name, one in module.named_parameters(recurse=False) if one.dtype == E4M3]


@torch.no_grad()
def randomise(model: Any) -> None:
    for part in (model.config.text_config, model.config.vision_config):
        part.initializer_range = GAIN * part.hidden_size**-0.5
    for loaded in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(loaded).pop("_is_hf_initialized", None)
    torch.manual_seed(0)
    model.initialize_weights()
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma leaves attention's scale to this norm
        for matrix in map(module.matrix, _matrices(module)) if isinstance(module, Fp8Module) else ():
            plain = torch.empty_like(matrix.values, dtype=model.dtype).normal_(
                std=model.config.text_config.initializer_range
            )
            values, scales, *_ = quantize_weight(plain, matrix.scaling)
            matrix.values.copy_(values), matrix.scales.copy_(scales)


def install(profile: str) -> None:
    """As a hook of `timed_run`. The real loader reads the zeros, and the weights then become random.

    A few seconds of the steady state are profiled, and their kernels' times are written to `profile`.
    """
    from shardgen.engine.continuous import ContinuousEngine
    from shardgen.job.worker import Worker
    from shardgen.llm import config

    load_model, step, run, close = config.load_model, ContinuousEngine.step, Worker.run, Worker.close
    activity = (
        torch.profiler.ProfilerActivity.CUDA if torch.cuda.is_available() else torch.profiler.ProfilerActivity.CPU
    )
    profiler, times = torch.profiler.profile(activities=[activity]), dict[str, float]()

    def loaded_and_randomised(*arguments: Any) -> Any:
        randomise((loaded := load_model(*arguments)).model)
        return loaded

    def stop() -> None:
        if "start" in times and "stop" not in times:
            times["stop"] = time.monotonic()
            profiler.stop()

    def profiled_step(engine: Any) -> Any:
        finished = step(engine)
        if "start" not in times and "run" in times and finished:  # from the first of the job's rows to end
            profiler.start()
            times["start"] = time.monotonic()
        elif time.monotonic() > times.get("start", float("inf")) + PROFILED_S:
            stop()
        return finished

    def running(worker: Any, work: Any) -> None:
        times["run"] = time.monotonic()
        run(worker, work)

    def closed(worker: Any, error: Any) -> None:
        stop()
        if "start" in times:
            table = profiler.key_averages().table(
                sort_by="self_device_time_total", row_limit=60, max_name_column_width=70
            )
            Path(profile).write_text(f"{times['stop'] - times['start']:.1f} s of the job\n{table}")
        close(worker, error)

    config.load_model, ContinuousEngine.step = loaded_and_randomised, profiled_step
    Worker.run, Worker.close = running, closed
