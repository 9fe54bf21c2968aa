"""Which of a model's operations have their kernels chosen by timing, and at which sizes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardgen.kernels.autotune.choosing import Tuning
from shardgen.kernels.autotune.trials import Trial
from shardgen.kernels.fp8 import suits_cublas
from shardgen.models.backend import Backend
from shardgen.models.blocks import experts_of
from shardgen.models.families import VISION_ENCODERS, has_delta_layers
from shardgen.models.quantized import Fp8Experts, Fp8Linear

# The last rows of a job, and single requests.
FEW_TOKENS = 32
# More would tell no more, and need memory that a large model does not leave.
MAX_STEP_TOKENS, MAX_STATE_ROWS = 16384, 512
# The patches of a usual picture, where the tower takes any size, and the pictures in a pass.
PICTURE_PATCHES, PICTURES = {"cpu": 1024, "cuda": 3072}, {"cpu": 1, "cuda": 8}


def tuning_for(model: Any, backend: Backend, rows: int, step_tokens: int, device: torch.device) -> Tuning:
    """`rows` and `step_tokens` are the job's limits, and not what memory allows, so that like machines agree."""
    candidates = backend.kernels.candidates()
    wanted = _trials(model, backend.pack, rows, min(step_tokens, MAX_STEP_TOKENS), device.type)
    trials = [trial for trial in wanted if candidates.get(trial.operation)]
    return Tuning(backend.kernels, trials, device, model.dtype)


def _trials(model: Any, packs: bool, rows: int, step_tokens: int, kind: str) -> Iterator[Trial]:
    config, backbone = model.config.get_text_config(), model.get_decoder()
    sizes, modules = sorted({min(FEW_TOKENS, rows), rows, step_tokens}), list(backbone.layers.modules())
    if packs:
        plain = [module for module in backbone.layers[0].modules() if type(module) is nn.Linear]
        yield Trial("linear", rows, tuple((layer.out_features, layer.in_features) for layer in plain))

    by_block = (one for one in modules if isinstance(one, Fp8Linear) and one.matrix().scaling == "block")
    shapes = {(layer.out_features, layer.in_features) for layer in by_block}
    if shapes := {shape for shape in shapes if suits_cublas(*shape)}:
        yield from (Trial("linear_fp8", tokens, tuple(sorted(shapes))) for tokens in sizes)

    count, top_k = experts_of(model.config)
    mixtures = [module.experts for module in modules if hasattr(module, "experts")]
    for in_fp8, mixture in {isinstance(one, Fp8Experts): one for one in mixtures}.items():
        shape = (count, top_k, *mixture.down_proj.shape[1:], mixture.matrix("down_proj").scaling if in_fp8 else None)
        yield from (Trial("mix_experts_fp8" if in_fp8 else "experts", tokens, shape) for tokens in sizes)
    if mixtures:
        yield Trial("router", rows, (count, top_k))

    if has_delta_layers(model.config):
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        heads = keys, config.linear_key_head_dim, values, config.linear_value_head_dim
        yield Trial("delta_step", min(rows, MAX_STATE_ROWS), heads)
        yield Trial("delta_prefill", step_tokens, heads)

    if model.config.model_type in VISION_ENCODERS and hasattr(model.config, "vision_config"):
        yield from _vision_trials(
            model, rows, kind, next((one for one in modules if getattr(one, "k_proj", None)), None)
        )


def _vision_trials(model: Any, rows: int, kind: str, attention: Any) -> Iterator[Trial]:
    tower = model.config.vision_config
    heads = getattr(tower, "num_heads", None) or tower.num_attention_heads
    size = getattr(tower, "head_dim", None) or tower.hidden_size // heads
    each = (tower.image_size // tower.patch_size) ** 2 if hasattr(tower, "image_size") else PICTURE_PATCHES[kind]
    patches = each * PICTURES[kind]
    yield Trial("vision_attention", patches, (each, heads, size))
    if attention:
        hidden, head_size = attention.o_proj.out_features, attention.head_dim
        text = attention.o_proj.in_features // head_size, attention.k_proj.out_features // head_size, head_size
        yield Trial("vision_stream", patches, (tower.hidden_size, min(rows, MAX_STATE_ROWS), hidden, *text))
