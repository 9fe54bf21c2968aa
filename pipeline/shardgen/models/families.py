"""Which decoder runs a model."""

from typing import Any

from shardgen.kernels.linear import should_pack
from shardgen.models.decoder import UnsupportedModelError
from shardgen.models.llama import LLAMA_STYLE, LlamaDecoder
from shardgen.models.smolvlm import SmolVLMDecoder


def build_decoder(model: Any) -> LlamaDecoder:
    """Raises UnsupportedModelError, with the reason, for a model that only `generate` can run."""
    # By class, not by config: a subclass or a wrapper may compute something else.
    name = type(model).__name__
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedModelError("its weights are quantized (quantization_config)")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedModelError("its weights are spread over several devices")
    if name == "SmolVLMForConditionalGeneration":
        return SmolVLMDecoder(model, should_pack(model))
    if name.removesuffix("ForCausalLM") in LLAMA_STYLE:
        return LlamaDecoder(model.model, model.lm_head, should_pack(model))
    raise UnsupportedModelError(f"there is no decoder for {name} (model type {model.config.model_type})")
