"""Reading a checkpoint's tensors one by one, for what transformers does not load: FP8 as it is, and an MTP head."""

import fnmatch
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from shardgen.kernels.fp8 import BLOCK, E4M3, Fp8, Scaling, blocks_of, dequantize

INDEX, WHOLE, MTP_PREFIX = "model.safetensors.index.json", "model.safetensors", "mtp."
MTP_FILE, MODELOPT_FILE = "model_mtp.safetensors", "hf_quant_config.json"
# After a weight's name: Qwen's, and compressed-tensors'. Both are multipliers.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# Activations are always scaled at run time, the KV cache stays in 16 bits, and FP8 is symmetric.
UNUSED_SUFFIXES = (
    *(".input_scale", ".activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    *(".input_zero_point", ".weight_zero_point"),
)
STORED_APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Fp8Scheme(NamedTuple):
    """What a config says of its weights. Loading goes by each tensor's own type and shape."""

    scaling: Scaling = "row"
    ignored: Sequence[str] = ()

    def covers(self, layer: str) -> bool:
        """`layer` is a name within the text model."""
        names = (f"model.{layer}", f"model.language_model.{layer}", f"language_model.model.{layer}")
        patterns = (one[3:] if one.startswith("re:") else rf"{re.escape(one)}(\.|$)" for one in self.ignored)
        return not any(re.match(pattern, name) for pattern in patterns for name in names)


def quantization_of(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(found or {})


def note_modelopt(config: Any, folder: Path) -> None:
    """Gives NVIDIA's checkpoints one form of config. Earlier ones have theirs in a file that transformers ignores."""
    said = quantization_of(config)
    if not said and (folder / MODELOPT_FILE).is_file():
        said = {"quant_method": "modelopt", **json.loads((folder / MODELOPT_FILE).read_bytes())}
    if str(said.get("quant_method") or (said.get("producer") or {}).get("name")).startswith("modelopt"):
        config.quantization_config = {**said.pop("quantization", {}), **said, "quant_method": "modelopt"}


def fp8_scheme(config: Any) -> Fp8Scheme | None:
    """None unless both weights and activations are FP8, in a form that the kernels have."""
    said = quantization_of(config)
    if said.get("quant_method") == "fp8" and said.get("scale_fmt") in (None, "float"):
        blocks, ignored = (
            [said.get("weight_block_size")],
            said.get("modules_to_not_convert") or said.get("ignored_layers"),
        )
    elif said.get("quant_method") == "modelopt" and said.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        globs = said.get("ignore") or said.get("exclude_modules") or ()
        blocks, ignored = [None], [f"re:{fnmatch.translate(one)}" for one in globs]
    elif said.get("quant_method") == "compressed-tensors" and said.get("format") == "float-quantized":
        groups = (said.get("config_groups") or {}).values()
        sides = [group.get(side) or {} for group in groups for side in ("weights", "input_activations")]
        kinds = {(side.get("type"), side.get("num_bits"), side.get("symmetric", True)) for side in sides}
        is_sparse = (said.get("sparsity_config") or {}).get("format", "dense") != "dense"
        if kinds != {("float", 8, True)} or is_sparse or said.get("transform_config"):
            return None
        blocks = [side.get("block_structure") or side.get("group_size") for side in sides[::2]]
        ignored = said.get("ignore")
    else:
        return None
    if any(block not in (None, [BLOCK, BLOCK]) for block in blocks):
        return None
    return Fp8Scheme("block" if any(blocks) else "row", ignored or ())


class Checkpoint:
    """A folder's safetensors files. They are mapped, so a tensor takes memory only once it is used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"] if (folder / INDEX).is_file() else {}
        files = set(shards.values())
        if (folder / WHOLE).is_file():  # transformers prefers it, and an index beside it can add only an MTP head
            heads = {file for name, file in shards.items() if name.startswith(MTP_PREFIX)}
            files = {WHOLE, *(file for file in heads if (folder / file).is_file())}
        files |= {MTP_FILE} if (folder / MTP_FILE).is_file() else set()
        opened: list[Any] = [safe_open(folder / file, "pt") for file in sorted(files)]
        self._files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        self.unread = set(self._files)

    @cached_property
    def names(self) -> list[str]:
        """Apart from scales."""
        in_fp8 = [name for name, file in self._files.items() if file.get_slice(name).get_dtype() == "F8_E4M3"]
        scales = {name + suffix for name in in_fp8 for suffix in SCALE_SUFFIXES}
        return [name for name in self._files if name not in scales and not name.endswith(UNUSED_SUFFIXES)]

    def plain(self, name: str, dtype: torch.dtype) -> Tensor:
        """On the host."""
        found = self._read(name, torch.device("cpu"), dtype)
        return dequantize(found, dtype) if isinstance(found, Fp8) else found

    def weight(self, name: str, like: Tensor) -> Tensor | Fp8:
        """With the shape and device of `like`. Experts may be stored apart, or stacked either way round."""
        owner, _, part = name.rpartition(".")
        if name in self._files or part not in STORED_APART:
            is_turned = like.ndim == 3 and list(like.shape) != self._file_of(name).get_slice(name).get_shape()
            parts = [self._read(name, like.device, like.dtype, is_turned)]
        else:
            apart = [f"{owner}.{expert}.{one}.weight" for expert in range(len(like)) for one in STORED_APART[part]]
            parts = [self._read(one, like.device, like.dtype) for one in apart]
        in_fp8 = [part for part in parts if isinstance(part, Fp8)]
        if len(in_fp8) == len(parts) and len({part.scaling for part in in_fp8}) == 1:
            values = _stacked([part.values for part in in_fp8], name, like)
            return Fp8(values, torch.cat([part.scales for part in in_fp8]).view(*like.shape[:-1], -1), like.dtype)
        plain = [dequantize(part, like.dtype) if isinstance(part, Fp8) else part.to(like.dtype) for part in parts]
        return _stacked(plain, name, like)

    def _file_of(self, name: str) -> Any:
        if name not in self._files:
            raise ValueError(f"it lacks the weight {name}")
        return self._files[name]

    def _read(self, name: str, device: torch.device, dtype: torch.dtype, is_turned: bool = False) -> Tensor | Fp8:
        def get(name: str) -> Tensor:
            tensor: Tensor = self._file_of(name).get_tensor(name).to(device)
            self.unread.discard(name)
            return tensor.mT.contiguous() if is_turned and tensor.ndim == 3 else tensor

        if (values := get(name)).dtype != E4M3:
            return values
        if not (stored := [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in self._files]):
            raise ValueError(f"its weight {name} is in FP8, and has no scales")
        scales, (*experts, rows, size) = torch.atleast_1d(get(stored[0]).float()), values.shape
        if (count := scales.numel() // values.shape[:-2].numel()) in (1, rows) and scales.shape[-1] in (
            1,
            rows,
            *experts,
        ):
            scales = scales.reshape(*experts, count, 1).expand(*experts, rows, 1)
        elif scales.shape[-2:] == (blocks_of(rows, "block"), blocks_of(size, "block")):
            scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
        else:
            raise ValueError(
                f"{stored[0]} has the shape {list(scales.shape)}, which does not suit {list(values.shape)}"
            )
        return Fp8(values, scales.contiguous(), dtype)


def _stacked(parts: list[Tensor], name: str, like: Tensor) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(parts).unflatten(0, (len(like), -1))
    if whole.shape != like.shape:
        raise ValueError(f"its weight {name} has the shape {list(whole.shape)}, and not {list(like.shape)}")
    return whole
