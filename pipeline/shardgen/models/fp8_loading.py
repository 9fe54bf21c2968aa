"""Loading a text model's large layers straight into FP8, so that they are never all held in 16 bits."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from shardgen.kernels.fp8 import Fp8
from shardgen.models.checkpoint import MTP_PREFIX, Checkpoint, Fp8Scheme
from shardgen.models.quantized import large_layers, quantize_weight, replace_matrices

EMBEDDINGS = "embed_tokens.weight"


def without_quantization(config: Any) -> Any:
    """transformers would load such a model with layers of its own, whose kernels it fetches from the hub."""
    config = deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def load_in_fp8(
    model_class: Any, config: Any, checkpoint: Checkpoint, like: Tensor, quantize: bool, keep_fp8: bool
) -> tuple[Any, dict[str, Any]]:
    """As `from_pretrained` with its loading info, onto the device and dtype of `like`.

    transformers loads the model with stand-ins for the large layers, which take no memory. Then we read those.
    Any other tensor that is stored in FP8, such as a vision tower's, is dequantized.
    """
    folder, config = checkpoint.folder, without_quantization(config)
    with torch.device("meta"):
        empty = model_class.from_config(config, dtype=like.dtype)
    names, text_model = checkpoint.names, empty.get_decoder()
    prefixes = [name.removesuffix(EMBEDDINGS) for name in names if name.endswith(EMBEDDINGS) and MTP_PREFIX not in name]
    if len(prefixes) != 1:
        raise ValueError(f"it has {len(prefixes)} weights called {EMBEDDINGS}, and its text model should have one")
    (prefix,), large = prefixes, dict(large_layers(text_model))
    tensors = {
        f"{prefix}{layer}.{part}": like.new_zeros(()).expand(text_model.get_parameter(f"{layer}.{part}").shape)
        for layer, parts in large.items()
        for part in parts
    }
    experts = tuple(f"{prefix}{layer}." for layer, parts in large.items() if len(parts) > 1)
    for name in names:
        if name not in tensors and not name.startswith((*experts, MTP_PREFIX)):
            tensors[name] = checkpoint.plain(name, like.dtype)
    model, report = _from_tensors(type(empty), config, folder, tensors, dtype=like.dtype, device_map=like.device)

    def read(name: str, stand_in: Tensor) -> Tensor | Fp8:
        weight = checkpoint.weight(prefix + name, stand_in)
        return quantize_weight(weight) if quantize and isinstance(weight, Tensor) else weight

    replace_matrices(model.get_decoder(), read, keep_fp8)
    dropped = {name for name in checkpoint.unread & set(names) if not name.startswith(MTP_PREFIX)}
    return model, report | {"unexpected_keys": {*report["unexpected_keys"], *dropped}}


def load_dequantized(model_class: Any, config: Any, checkpoint: Checkpoint, **options: Any) -> tuple[Any, Any]:
    """For FP8 that transformers cannot read, where our layers cannot hold it. The host holds all weights at once."""
    config = without_quantization(config)
    with torch.device("meta"):
        empty = model_class.from_config(config, trust_remote_code=options.pop("trust_remote_code"))
    tensors = {name: checkpoint.plain(name, options["dtype"]) for name in checkpoint.names}
    return _from_tensors(type(empty), config, checkpoint.folder, tensors, **options)


def _from_tensors(kind: Any, config: Any, folder: Path, tensors: dict[str, Tensor], **options: Any) -> tuple[Any, Any]:
    generation = transformers.GenerationConfig.from_model_config(config)
    if (folder / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    options |= {"generation_config": generation, "output_loading_info": True, "use_kernels": False}
    model, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model, report


def quantize_model(model: Any, scheme: Fp8Scheme, keep_fp8: bool) -> None:
    """For a model that is already in memory, or has only shapes."""

    def quantized(name: str, weight: Tensor) -> Tensor | Fp8:
        return quantize_weight(weight, scheme.scaling) if scheme.covers(name.rpartition(".")[0]) else weight

    replace_matrices(model.get_decoder(), quantized, keep_fp8)
