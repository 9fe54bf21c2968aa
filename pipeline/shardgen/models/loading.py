"""Loading a model and its processor, and the facts about them that every engine needs."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from shardgen.errors import (
    BadJobError,
    JobError,
    UnfitMachineError,
    describe,
    http_status,
    is_out_of_memory,
    one_line,
    transient_download_fault,
)
from shardgen.kernels.device import free_memory
from shardgen.models.adapter import adapted_processor, merge_adapter
from shardgen.models.checkpoint import (
    INDEX,
    MTP_FILE,
    Checkpoint,
    Fp8Scheme,
    fp8_scheme,
    note_modelopt,
    quantization_of,
)
from shardgen.models.families import text_model_for
from shardgen.models.fp8_loading import load_dequantized, load_in_fp8, quantize_model, without_quantization
from shardgen.models.hub_kernels import use_built_in_kernels, without_hub_kernels
from shardgen.models.mtp import read_mtp_head
from shardgen.models.quantized import has_fp8
from shardgen.stores.hub import ADAPTER_WEIGHTS, WEIGHTS, Snapshot, fetch_snapshot
from shardgen.stores.location import Stores

# A tokenizer with no limit reports a huge one.
LARGEST_REAL_CONTEXT = 10**8
# Of each GPU's free memory, when a model is spread. The rest is for the cache.
WEIGHTS_SHARE = 0.9
# Tensors that no answer depends on, beside those that transformers knows of: heads for drafting and for training,
# a vision tower's pooling head, and buffers that old releases saved.
NEEDLESS_TENSORS = re.compile(
    r"(^|\.)(mtp\w*|v_head|vision_(model|tower)\.head)\.|\.(inv_freq|position_ids|masked_bias|att(ention|n)\.bias)$"
)


@dataclass(frozen=True)
class LoadedModel:
    """A transformers model with its processor, as the engines and the preparer take it."""

    model: Any
    processor: Any  # a multimodal processor, or a text model's tokenizer
    revision: str | None = None  # the hub commit
    adapter_commit: str | None = None
    rounded_to_fp8: bool = False  # in its checkpoint, or at load
    source: "ModelName | None" = None  # with its commit
    added_tokens: tuple[str, ...] = ()  # by an adapter

    @property
    def dequantized(self) -> bool:
        return self.rounded_to_fp8 and not (has_fp8(self.model) or quantization_of(self.model.config))

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def hears(self) -> bool:
        """Every Gemma 4's processor takes sound, but only the small models do."""
        return getattr(self.model.config, "audio_config", None) is not None

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Models disagree with their own configs about the end token, so every declared one counts."""
        tokens: set[int] = set()
        for source in (self.tokenizer, self.model.config, self.text_config, self.model.generation_config):
            declared = getattr(source, "eos_token_id", None)
            if declared is not None:
                tokens.update([declared] if isinstance(declared, int) else declared)
        return frozenset(tokens)

    @property
    def chat_format(self) -> str:
        """A digest of the chat templates and the end tokens, on which all workers of a job must agree."""
        templates = [getattr(owner, "chat_template", None) for owner in (self.processor, self.tokenizer)]
        facts = [next(filter(None, templates), None), sorted(self.end_tokens), *self.added_tokens]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]

    @cached_property
    def pad_token(self) -> int:
        """Padding is masked out, so any token that the model can embed will do."""
        candidates = (self.tokenizer.pad_token_id, *sorted(self.end_tokens), 0)
        return next(token for token in candidates if token is not None and 0 <= token < self.vocabulary_size)

    @cached_property
    def context_length(self) -> int | None:
        declared = [getattr(self.text_config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        declared.append(self.tokenizer.model_max_length)
        return next((int(length) for length in declared if length and 0 < length < LARGEST_REAL_CONTEXT), None)

    @property
    def cache_bytes_per_token(self) -> int:
        """An estimate that suits any model family."""
        heads, hidden = self._size("num_attention_heads", 1), self._hidden_size
        per_layer = self._size("num_key_value_heads", heads) * self._size("head_dim", hidden // heads)
        return int(2 * self._size("num_hidden_layers", 32) * per_layer * self.model.dtype.itemsize)

    @property
    def heads_per_kv_head(self) -> float:
        heads = self._size("num_attention_heads", 1)
        return heads / self._size("num_key_value_heads", heads)

    @property
    def prefill_bytes_per_token(self) -> int:
        widest = self._size("intermediate_size", 4 * self._hidden_size)
        return int((8 * self._hidden_size + 4 * widest) * self.model.dtype.itemsize)

    @property
    def _hidden_size(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[1])

    def _size(self, name: str, default: int) -> int:
        # Not `getattr` alone: a config raises for a size that differs between its layers.
        name = self.text_config.attribute_map.get(name, name)
        value = vars(self.text_config).get(name)
        return value if isinstance(value, int) and value > 0 else default


def silence_progress_bars() -> None:
    """transformers' bars would clutter a pod's log, and overwrite ours on a terminal."""
    transformers.utils.logging.disable_progress_bar()


class ModelName(NamedTuple):
    name: str  # on the hub, or a folder
    revision: str | None = None
    trust_remote_code: bool = False
    stores: Stores | None = None  # says for how long to retry the hub


def load_model(
    model_name: ModelName,
    devices: list[torch.device],
    dtype: torch.dtype,
    quantize: bool = False,
    keep_fp8: bool = False,
) -> LoadedModel:
    """Without `keep_fp8`, weights that are or become FP8 are dequantized."""
    name = model_name.name

    def with_weights(model_class: Any, config: Any, folder: Path) -> Any:
        is_fp8 = quantize or fp8_scheme(config)
        reads_fp8 = is_fp8 and len(devices) == 1 and _may_run_in_fp8(config, model_name)
        # Each weight goes straight to its device, so the host never holds the whole model.
        placing = _spread_over(devices) if len(devices) > 1 else {"device_map": devices[0]}
        # transformers would first reserve one block for all weights. Fusing them frees the originals, and CUDA cannot
        # take a part of a block back, so the KV cache would lose that memory.
        with patch.object(transformers.modeling_utils, "caching_allocator_warmup", lambda *_, **__: None, create=True):
            if reads_fp8 and (checkpoint := Checkpoint(folder)).names:
                like = torch.empty(0, dtype=dtype, device=devices[0])
                model, report = load_in_fp8(model_class, config, checkpoint, like, quantize, keep_fp8)
            else:
                options = {"dtype": dtype, "trust_remote_code": model_name.trust_remote_code, **placing}
                if quantization_of(config).get("quant_method") == "modelopt":
                    model, report = load_dequantized(model_class, config, Checkpoint(folder), **options)
                else:
                    options |= {"config": config, "output_loading_info": True, "use_kernels": False}
                    model, report = model_class.from_pretrained(folder, **options)
                if quantize:
                    quantize_model(model, Fp8Scheme(), keep_fp8)
        if len(devices) > 1 and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
            raise UnfitMachineError(f"model {name} does not fit in the memory of {len(devices)} GPUs")
        _require_all_weights(f"model {name}", report)
        return model

    return _load(model_name, with_weights, WEIGHTS)


def check_quantizing(model_name: ModelName, devices: int) -> None:
    """Needs no weights, so that they are not fetched in vain."""
    config = read_config(model_name)
    if devices > 1:
        problem = "it needs the model on one device, and --device cuda:all spreads it"
    elif quantization_of(config) and not fp8_scheme(config):
        problem = f"it is already quantized, with {quantization_of(config).get('quant_method')}"
    elif not _may_run_in_fp8(config, model_name):
        problem = f"the continuous engine has no decoder for a {config.model_type}, or for a model's own code"
    else:
        return
    raise BadJobError(f"--quantize fp8 cannot be used on model {model_name.name}: {problem}")


def _may_run_in_fp8(config: Any, model_name: ModelName) -> bool:
    return bool(text_model_for(config)) and not (model_name.trust_remote_code and getattr(config, "auto_map", None))


def with_adapter(loaded: LoadedModel, adapter: ModelName, begun_with: str | None = None) -> LoadedModel:
    """`begun_with` is a job's `chat_format`. A job that began with the base model's own goes on with that."""
    with _explained(adapter, "adapter"):
        has_weights = loaded.model.device.type != "meta"
        folder, commit = _snapshot(adapter, ADAPTER_WEIGHTS if has_weights else (), "adapter_config.json")
        processor = (
            loaded.processor if begun_with == loaded.chat_format else adapted_processor(loaded.processor, folder)
        )
        added = getattr(processor, "tokenizer", processor).get_added_vocab().items()
        new = tuple(sorted(token for token, _ in added - loaded.tokenizer.get_added_vocab().items()))
        model = merge_adapter(loaded.model, adapter.name, folder) if has_weights else loaded.model
        if not has_weights and new and (size := 1 + max(number for _, number in added)) > loaded.vocabulary_size:
            model.resize_token_embeddings(size, mean_resizing=False)
        return replace(loaded, model=model, processor=processor, adapter_commit=commit, added_tokens=new)


def read_config(model_name: ModelName, noun: str = "model") -> Any:
    with _explained(model_name, noun):
        return _config_in(_snapshot(model_name).folder, model_name)


def _config_in(folder: Path, model_name: ModelName) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=model_name.trust_remote_code)
    note_modelopt(config, folder)
    if not model_name.trust_remote_code:
        use_built_in_kernels(config)
    return config


def load_assistant(drafter: ModelName, target: Any) -> Any:
    config = read_config(drafter, "drafter")
    with _explained(drafter, "drafter"):
        options = {"config": config, "dtype": target.dtype, "trust_remote_code": False, "use_kernels": False}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            _snapshot(drafter, WEIGHTS).folder, output_loading_info=True, **options
        )
        _require_all_weights(f"drafter {drafter.name}", report)
        return model.to(target.device).eval()


def load_mtp(loaded: LoadedModel) -> Any:
    """From where the model was loaded, as transformers leaves the head out. It may be in a file of its own."""
    model = loaded.model
    name = loaded.source or ModelName(model.name_or_path, getattr(model.config, "_commit_hash", None))
    if not name.name:
        raise BadJobError("drafter mtp is read from the model's checkpoint, and this model was not loaded from one")
    with _explained(name, "the MTP head of"):
        _snapshot(name, [MTP_FILE])
        return read_mtp_head(Checkpoint(_snapshot(name, [INDEX]).folder), model)


def _require_known_quantization(name: str, config: Any) -> None:
    """transformers would load the quantized values as they are, without their scales."""
    said = quantization_of(config)
    if (method := said.get("quant_method")) and not fp8_scheme(config) and method not in AUTO_QUANTIZER_MAPPING:
        form = " ".join(str(part) for part in (method, said.get("quant_algo")) if part)
        raise BadJobError(
            f"model {name} is quantized with {form}, which cannot be read; use an FP8 or 16-bit checkpoint"
        )


def _require_all_weights(subject: str, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise BadJobError(f"{subject} lacks {len(missing)} of its weights, such as {missing[0]}")
    if dropped := sorted(name for name in report["unexpected_keys"] if not NEEDLESS_TENSORS.search(name)):
        raise BadJobError(
            f"{subject} has {len(dropped)} tensors that its config has no place for, such as {dropped[0]}. Answers "
            "without them could be wrong: check that config.json belongs to these weights and names their quantization"
        )


def load_meta_model(
    model_name: ModelName, dtype: torch.dtype, quantize: bool = False, keep_fp8: bool = True
) -> LoadedModel:
    """The real processor, and a model whose weights have only shapes. None is downloaded or read."""

    def without_weights(model_class: Any, config: Any, folder: Path) -> Any:
        if scheme := fp8_scheme(config) if _may_run_in_fp8(config, model_name) else None:
            config = without_quantization(config)
        with torch.device("meta"):
            model = model_class.from_config(config, dtype=dtype, trust_remote_code=model_name.trust_remote_code)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.numel() == 1:  # a decoder reads these as numbers
                    setattr(module, name, torch.ones_like(buffer, device="cpu"))
        if (scheme or quantize) and keep_fp8:
            quantize_model(model, scheme or Fp8Scheme(), keep_fp8)
        return model

    return _load(model_name, without_weights)


def _load(
    model_name: ModelName, make_model: Callable[[Any, Any, Path], Any], weights: Collection[str] = ()
) -> LoadedModel:
    name, revision, trust_remote_code, _ = model_name
    if revision and Path(name).is_dir():
        raise BadJobError(f"revision applies to hub models, and {name} is a local folder")
    with _explained(model_name):
        folder, commit = _snapshot(model_name)
        _require_known_quantization(name, config := _config_in(folder, model_name))
        model_class, processor_class = _classes_for(name, config, trust_remote_code)
        processor = processor_class.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if os.path.lexists(folder / "generation_config.json"):  # the model would pass over one that it cannot read
            transformers.GenerationConfig.from_pretrained(folder)
        if weights:  # last, so that a model which cannot be used is refused before the long download
            _snapshot(model_name._replace(revision=commit), weights)
        is_fp8, source = bool(fp8_scheme(config)), model_name._replace(revision=commit)
        loaded = LoadedModel(make_model(model_class, config, folder).eval(), processor, commit, None, is_fp8, source)
    if not loaded.tokenizer.encode("text", add_special_tokens=False):  # made empty when its files are absent
        raise BadJobError(f"model {name} has no tokenizer files")
    return loaded


def _spread_over(gpus: list[torch.device]) -> dict[str, Any]:
    room: dict[int | str, int] = {gpu.index: int(free_memory(gpu) * WEIGHTS_SHARE) for gpu in gpus}
    # What does not fit is sent to the CPU, where the caller finds it. With no room there it would go to disk.
    return {"device_map": "balanced", "max_memory": room | {"cpu": 2**60}}


def _snapshot(model_name: ModelName, weights: Collection[str] = (), config: str = "config.json") -> Snapshot:
    name, revision, trust_remote_code, stores = model_name
    if Path(name).is_dir():
        if not Path(name, config).is_file():
            raise ValueError(f"the folder has no {config}")
        return Snapshot(Path(name), None)
    if Path(name).is_file():
        raise ValueError("it is a file; give the folder that holds config.json and the weights")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError("the folder does not exist")
    return fetch_snapshot(name, revision, config, weights, trust_remote_code, stores or Stores())


def _classes_for(name: str, config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    remote_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    if not config.is_encoder_decoder:
        if (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            or "AutoModelForImageTextToText" in remote_classes
        ):
            return transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        if config.model_type == "qwen3_asr":
            return transformers.AutoModelForMultimodalLM, transformers.AutoProcessor
        if "AutoModelForCausalLM" in remote_classes:  # which tries the tokenizer when there is no processor
            return transformers.AutoModelForCausalLM, transformers.AutoProcessor
        # BERT and its kin have a causal class too, which means nothing unless they were trained as decoders.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", True
        )
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
            return transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    raise BadJobError(f"model {name} is a {config.model_type}, not a decoder-only model that generates text")


@contextmanager
def _explained(model_name: ModelName, noun: str = "model") -> Iterator[None]:
    """Around all loading. It sorts failures by whether running again, or elsewhere, could help."""
    try:
        with nullcontext() if model_name.trust_remote_code else without_hub_kernels(f"{noun} {model_name.name}"):
            yield
    except JobError:
        raise
    except Exception as error:
        model = f"{noun} {model_name.name}" + (f" at revision {model_name.revision}" if model_name.revision else "")
        if is_out_of_memory(error):
            raise UnfitMachineError(
                f"{model} does not fit in memory; use more, or --device cuda:all ({describe(error)})"
            ) from error
        if transient := transient_download_fault(error):
            raise JobError(f"could not fetch {model}: {describe(transient)}") from error
        if status := http_status(error):
            advice = "check its name, and set HF_TOKEN if it is private or gated"
            raise BadJobError(f"{model} is not a local folder, and the hub answers {status}; {advice}") from error
        if "trust_remote_code=True" in str(error):
            advice = "read that code, and if you trust it add --trust-remote-code"
            raise BadJobError(f"{model} needs Python code of its own to be run; {advice}") from error
        raise BadJobError(f"cannot load {model}: {one_line(str(error))}") from error
