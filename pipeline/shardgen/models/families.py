"""Which decoder runs a model, and on which kernels."""

from typing import Any

import torch

from shardgen.kernels.cpu.native import native_kernels
from shardgen.kernels.linear import is_float32_on_cpu, should_pack
from shardgen.kernels.portable import Kernels
from shardgen.models.blocks import Backend, TextModel
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.gemma4 import Gemma4Model
from shardgen.models.llama import LlamaModel
from shardgen.models.paged import PagedDecoder
from shardgen.models.qwen3_5 import Qwen35Model
from shardgen.models.vision.base import Vision
from shardgen.models.vision.gemma4 import Gemma4Vision
from shardgen.models.vision.qwen3_5 import Qwen35Vision
from shardgen.models.vision.smolvlm import SmolVLMVision

# By class name, not by config: a subclass or a wrapper may compute something else.
LLAMA_STYLE = ("Llama", "Mistral", "Qwen2", "Qwen3")
QWEN_3_5 = ("Qwen3_5", "Qwen3_5Moe")
TEXT_MODELS = {f"{family}ForCausalLM" for family in (*LLAMA_STYLE, *QWEN_3_5, "Gemma4")}
# The attribute that holds the text model, and the vision adapter.
VISION_MODELS: dict[str, tuple[str, type[Vision]]] = {
    "SmolVLMForConditionalGeneration": ("text_model", SmolVLMVision),
    "Gemma4ForConditionalGeneration": ("language_model", Gemma4Vision),
    **{f"{family}ForConditionalGeneration": ("language_model", Qwen35Vision) for family in QWEN_3_5},
}


def build_decoder(model: Any, backend: Backend | None = None, assistant: Any = None) -> PagedDecoder:
    """Raises UnsupportedModelError, with the reason, for a model that only `generate` can run."""
    name = type(model).__name__
    if name not in TEXT_MODELS and name not in VISION_MODELS:
        raise UnsupportedModelError(f"there is no decoder for {name} (model type {model.config.model_type})")
    if type(model).__module__.startswith("transformers_modules"):
        raise UnsupportedModelError("it runs code of its own")
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedModelError("its weights are quantized (quantization_config)")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedModelError("its weights are spread over several devices")
    backend = backend or choose_backend(model)
    if name in TEXT_MODELS:
        return PagedDecoder(_text_model(model, model.model, backend), None, assistant)
    attribute, vision = VISION_MODELS[name]
    return PagedDecoder(_text_model(model, getattr(model.model, attribute), backend), vision(model, backend), assistant)


def choose_backend(model: Any) -> Backend:
    # In float32 fla's chunk kernel does not run, and our attention blocks do not fit in shared memory.
    if model.device.type == "cuda" and model.dtype != torch.float32:
        from shardgen.kernels.gpu.fused import FusedKernels

        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        return Backend(FusedKernels(delta_rule="linear_attention" in layer_types), pack=False)
    if not is_float32_on_cpu(model):
        return Backend(Kernels(), pack=False)
    return Backend(native_kernels() or Kernels(in_place_attention=True), should_pack(model))


def _text_model(model: Any, backbone: Any, backend: Backend) -> TextModel:
    family = type(backbone).__name__.removesuffix("Model").removesuffix("Text")
    if family in LLAMA_STYLE:
        return LlamaModel(backbone, model.lm_head, backend)
    if family in QWEN_3_5:
        return Qwen35Model(backbone, model.lm_head, backend)
    if family == "Gemma4":
        tokens = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return Gemma4Model(backbone, model.lm_head, backend, [token for token in tokens if token is not None])
    raise UnsupportedModelError(f"there is no decoder for its text model, {type(backbone).__name__}")
