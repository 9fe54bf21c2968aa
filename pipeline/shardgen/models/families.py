"""Which decoder runs a model, and on which kernels. A model is a text model, a vision encoder and a position rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardgen.kernels.cpu.native import native_kernels
from shardgen.kernels.linear import cpu_dtype, has_room_to_copy
from shardgen.kernels.portable import Kernels
from shardgen.models.backend import Backend
from shardgen.models.blocks import TextModel
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.gemma4 import Gemma4Model
from shardgen.models.llama import LlamaModel
from shardgen.models.paged import PagedDecoder
from shardgen.models.positions import PositionRule, three_axes, two_way_pictures
from shardgen.models.qwen3_5 import Qwen35Model
from shardgen.models.vision.base import Vision
from shardgen.models.vision.gemma4 import Gemma4Vision
from shardgen.models.vision.general import GeneralVision
from shardgen.models.vision.qwen2_5_vl import Qwen25VLVision
from shardgen.models.vision.qwen3_vl import Qwen3VLVision
from shardgen.models.vision.smolvlm import SmolVLMVision
from shardgen.models.vision.sound import Qwen3ASRSound

QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
QWEN_3_5 = ("qwen3_5", "qwen3_5_moe")
# By the text config's `model_type`, less any `_text`.
TEXT_MODELS: dict[str, Callable[[Any, Any, Backend], TextModel]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", *QWEN_VL), LlamaModel),
    **dict.fromkeys(QWEN_3_5, Qwen35Model),
    "gemma4": Gemma4Model,
}
# These two go by the whole model's `model_type`. Any other gets `GeneralVision`, and plain positions.
VISION_ENCODERS: dict[str, type[Vision]] = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", *QWEN_3_5), Qwen3VLVision),
    "qwen2_5_vl": Qwen25VLVision,
    **dict.fromkeys(("smolvlm", "idefics3"), SmolVLMVision),
    "gemma4": Gemma4Vision,
    "qwen3_asr": Qwen3ASRSound,
}
POSITION_RULES: dict[str, PositionRule] = dict.fromkeys((*QWEN_VL, *QWEN_3_5), three_axes) | {
    "gemma4": two_way_pictures
}


def text_model_for(config: Any) -> Callable[[Any, Any, Backend], TextModel] | None:
    return TEXT_MODELS.get(config.get_text_config().model_type.removesuffix("_text"))


def has_delta_layers(config: Any) -> bool:
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def require_decoder(model: Any) -> Callable[[Any, Any, Backend], TextModel]:
    """Raises UnsupportedModelError, with the reason, for a model that only `generate` can run."""
    name, kind = type(model).__name__, model.config.model_type
    if type(model).__module__.startswith("transformers_modules"):
        raise UnsupportedModelError("it runs code of its own")
    text_model = text_model_for(model.config)
    # A subclass or a wrapper may compute something else.
    is_plain = type(model).__module__.startswith("transformers.models.") and hasattr(model, "lm_head")
    if not (text_model and is_plain and name.endswith(("ForCausalLM", "ForConditionalGeneration"))):
        raise UnsupportedModelError(f"there is no decoder for {name} (model type {kind})")
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedModelError("its quantization_config is not one of the FP8 forms that the decoder has")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedModelError("its weights are spread over several devices")
    if (backbone := model.get_decoder()).config.model_type != model.config.get_text_config().model_type:
        raise UnsupportedModelError(f"there is no decoder for its text model, {type(backbone).__name__}")
    return text_model


def build_decoder(model: Any, backend: Backend | None = None, assistant: Any = None) -> PagedDecoder:
    """Raises UnsupportedModelError too, for a feature that the family's decoder lacks."""
    text_model, kind = require_decoder(model), model.config.model_type
    backend, backbone, vision = backend or choose_backend(model), model.get_decoder(), None
    if backbone.config.model_type != kind:
        vision = VISION_ENCODERS.get(kind, GeneralVision)(model, backend, POSITION_RULES.get(kind))
    if text_model is Gemma4Model:
        tokens = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        text_model = partial(Gemma4Model, media_tokens=[token for token in tokens if token is not None])
    return PagedDecoder(text_model(backbone, model.lm_head, backend), vision, assistant)


def choose_backend(model: Any) -> Backend:
    # In float32 fla's chunk kernel does not run, and our attention blocks do not fit in shared memory.
    if model.device.type == "cuda" and model.dtype != torch.float32:
        from shardgen.kernels.gpu.fused import FusedKernels

        return Backend(FusedKernels(has_delta_layers(model.config)), pack=False)
    if (dtype := cpu_dtype(model)) and (native := native_kernels(dtype)):
        return Backend(native, has_room_to_copy(model))
    if dtype == torch.float32:
        packs = has_room_to_copy(model) and torch.backends.mkldnn.is_available()
        return Backend(Kernels(in_place_attention=True), packs)
    return Backend(Kernels(), pack=False)
