"""FP8 checkpoints, as compressed-tensors and transformers write and read them."""

import json
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from shardgen import Generator
from shardgen.engine.canary import logit_errors
from shardgen.errors import BadJobError, UnfitMachineError
from shardgen.kernels import fp8, gate
from shardgen.kernels.portable import Kernels
from shardgen.llm import llm
from shardgen.models import fp8_loading
from shardgen.models.backend import Backend
from shardgen.models.checkpoint import fp8_scheme
from shardgen.models.families import build_decoder
from shardgen.models.loading import ModelName, load_meta_model, load_model
from shardgen.models.quantized import Fp8Experts, Fp8Linear, Fp8Module
from support import tiny
from support.families import FAMILIES, largest_difference, mixed_rows, pairs_with_oracle, run_engine
from support.jobs import prompts, write_shard
from support.oracle import assert_greedy, chat_inputs

pytestmark = pytest.mark.usefixtures("the_device_lags")

WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.05}
WIDE_EXPERTS = tiny.EXPERTS | {"moe_intermediate_size": 256}
QWEN_FORMAT = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def wide_qwen3_5():
    sizes = WIDE | WIDE_EXPERTS | {"shared_expert_intermediate_size": 128, "linear_value_head_dim": 64, "head_dim": 32}
    model, processor = tiny.qwen3_5(moe=True, **sizes | {"num_key_value_heads": 4, "linear_key_head_dim": 64})
    return tiny.randomised(transformers.AutoModelForCausalLM, model.config.text_config), processor.tokenizer


def load(folder, **how):
    return load_model(ModelName(str(folder)), [torch.device("cpu")], torch.float32, **how).model


def rewrite(folder, change, **config):
    tensors = load_file(file := Path(folder, "model.safetensors"))
    save_file({name: tensor.contiguous().clone() for name, tensor in change(tensors).items()}, file, {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(json.loads(Path(folder, "config.json").read_text()) | config))


def save_in_qwens_format(folder, model, processor):
    """With transformers' own quantizer. Experts are stored apart, and scales in bfloat16."""
    config = transformers.FineGrainedFP8Config()
    quantizer = Fp8Quantize(transformers.quantizers.AutoHfQuantizer.from_config(config))

    def quantized(tensors):
        for name in [name for name in tensors if "_proj" in name and not name.endswith(("_a.weight", "_b.weight"))]:
            for own, tensor in quantizer.convert({name: [tensors[name]]}).items():
                tensors[own] = tensor.bfloat16() if own.endswith("_inv") else tensor
        return tensors

    rewrite(tiny.save(folder, model, processor), quantized, quantization_config=QWEN_FORMAT)
    return folder


def save_with_compressed_tensors(folder, model, processor, preset, ignore=("lm_head",)):
    """Returns the weights as that package dequantizes them."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, expected = deepcopy(model), deepcopy(model.state_dict())
    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={preset: scheme}, ignore=list(ignore)))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            weight, shape = module.weight.data, (*module.weight_scale.shape, 1)[:2]
            heights = [
                128 if preset == "FP8_BLOCK" else -(-n // count) for n, count in zip(weight.shape, shape, strict=True)
            ]
            largest = torch.nn.functional.max_pool2d(weight.abs()[None], heights, ceil_mode=True)[0]
            scale, _ = calculate_qparams(-largest, largest, scheme.weights)
            module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
            expected[f"{name}.weight"] = q.fake_quantize(weight, module.weight_scale, None, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(folder, model, processor)
    compressor.update_config(folder)
    return expected


def assert_same_outputs(ours, theirs):
    tokens = torch.arange(40)[None]
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.text_model("qwen3", **WIDE),
        lambda: tiny.text_model("qwen3_moe", **WIDE | WIDE_EXPERTS),
        wide_qwen3_5,
    ],
    ids=["dense", "moe", "qwen3.5 moe"],
)
def test_qwens_format_loads_as_transformers_dequantizes_it(make, tmp_path):
    folder = save_in_qwens_format(tmp_path, *make())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(load(folder).state_dict(), theirs.state_dict(), atol=0, rtol=0)
    kept = load(folder, keep_fp8=True)
    assert_same_outputs(kept, theirs)
    assert kept.generation_config.eos_token_id == tiny.EXTRA_END_TOKENS
    assert sum(one.nbytes for one in kept.get_decoder().layers.parameters()) < 0.28 * sum(
        one.nbytes for one in theirs.get_decoder().layers.parameters()
    )
    planned = load_meta_model(ModelName(str(folder)), torch.float32).model
    assert [(one.shape, one.dtype) for one in planned.parameters()] == [
        (one.shape, one.dtype) for one in kept.parameters()
    ]


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "FP8"])
def test_compressed_tensors_formats_load_as_that_package_dequantizes_them(preset, tmp_path):
    model, tokenizer = tiny.text_model("qwen2", **WIDE | {"intermediate_size": 200})  # the last block is partial
    expected = save_with_compressed_tensors(
        tmp_path, model, tokenizer, preset, ["lm_head", r"re:.*1\.self_attn\.k_proj"]
    )
    torch.testing.assert_close(load(tmp_path).state_dict(), expected, atol=1e-7, rtol=0)
    model.load_state_dict(expected)
    for kept in (load_meta_model(ModelName(str(tmp_path)), torch.float32).model, load(tmp_path, keep_fp8=True)):
        assert [type(layer.self_attn.k_proj) for layer in kept.model.layers] == [Fp8Linear, torch.nn.Linear]
        assert kept.model.layers[0].mlp.down_proj.matrix().scaling == ("block" if "BLOCK" in preset else "row")
    assert_same_outputs(kept, model)
    assert 0 < error_of_engine(kept, tokenizer) < 0.15


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
def test_a_tensors_one_scale_may_have_no_dimensions(tmp_path, suffix):
    model, tokenizer = tiny.text_model()
    name = "model.layers.0.mlp.up_proj.weight"
    stored = {name: (model.state_dict()[name] * 4).to(fp8.E4M3), name + suffix: torch.tensor(0.25)}
    rewrite(
        tiny.save(tmp_path, model, tokenizer),
        lambda tensors: tensors | stored,
        quantization_config={"quant_method": "fp8"},
    )
    assert load(tmp_path).state_dict()[name].equal(stored[name].float() / 4)


def test_a_quantized_tower_and_head_are_dequantized(tmp_path):
    expected = save_with_compressed_tensors(tmp_path, *tiny.qwen_vl(), "FP8_DYNAMIC", ignore=[])
    torch.testing.assert_close(load(tmp_path).state_dict(), expected, atol=1e-7, rtol=0)
    kept = load(tmp_path, keep_fp8=True)
    assert {name.split(".")[1] for name, one in kept.named_modules() if isinstance(one, Fp8Module)} == {
        "language_model"
    }


@pytest.mark.parametrize("is_turned", [False, True])
def test_stacked_experts_load_either_way_round(tmp_path, is_turned):
    folder = save_in_qwens_format(tmp_path, *tiny.text_model("qwen3_moe", **WIDE | WIDE_EXPERTS | {"hidden_size": 384}))
    expected = load(folder).state_dict()

    def stacked(tensors):
        for layer in (f"model.layers.{number}.mlp.experts" for number in range(2)):
            for whole, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
                for suffix in ("", "_scale_inv"):
                    each = [
                        torch.cat([tensors.pop(f"{layer}.{n}.{part}.weight{suffix}") for part in parts])
                        for n in range(4)
                    ]
                    tensors[f"{layer}.{whole}{suffix}"] = torch.stack(each).mT if is_turned else torch.stack(each)
        return tensors

    rewrite(folder, stacked)
    torch.testing.assert_close(load(folder).state_dict(), expected, atol=0, rtol=0)


def error_of_engine(model, processor):
    rows = mixed_rows(processor, 8)
    answers = run_engine(build_decoder(model, Backend(Kernels(), pack=False)), rows)
    return max(logit_errors(*pair).median() for pair in pairs_with_oracle(model, rows, answers))


@pytest.mark.parametrize(
    "family", ["llama with biases", "qwen3_vl_moe", "llava", "qwen3.5 moe", "gemma4 26B", "gemma4 E2B"]
)
def test_only_the_rounding_of_activations_parts_the_engine_from_the_models_own_pass(family, tmp_path, monkeypatch):
    original, processor = FAMILIES[family]()
    model = load(tiny.save(tmp_path, original, processor), quantize=True, keep_fp8=True)
    assert any(isinstance(one, Fp8Experts) for one in model.modules()) == ("moe" in family or "26B" in family)
    rounded = load(tmp_path, quantize=True)
    for (name, ours), theirs in zip(rounded.state_dict().items(), original.state_dict().values(), strict=True):
        assert (ours - theirs).norm() <= 0.03 * theirs.norm(), name
    rows, decoder = mixed_rows(processor, 8), build_decoder(model, Backend(Kernels(), pack=False))
    assert largest_difference(rounded, rows, run_engine(decoder, rows)) > 0.01
    monkeypatch.setattr(fp8, "E4M3", torch.float32)  # activations are then scaled, and not rounded
    assert largest_difference(rounded, rows, run_engine(decoder, rows)) < 2e-4


def test_activations_are_quantized_by_the_operation_before_except_after_plain_attention(tmp_path, monkeypatch):
    calls, real = [], Kernels.quantize
    monkeypatch.setattr(Kernels, "quantize", lambda *some: calls.append(some[2]) or real(*some))
    for make, expected in ((wide_qwen3_5, []), (lambda: tiny.text_model("qwen3", **WIDE), ["block"] * 2)):
        model = load(save_in_qwens_format(tmp_path, *make()), keep_fp8=True)
        run_engine(build_decoder(model), [({"input_ids": torch.tensor([[1, 2]])}, 1)])
        assert calls == expected


def test_the_large_layers_take_no_memory_until_they_are_in_fp8(tmp_path, monkeypatch):
    def replace_matrices(root, *rest):
        held.extend(one.untyped_storage().nbytes() for name, one in root.named_parameters() if "_proj" in name)
        real(root, *rest)

    held, real = [], fp8_loading.replace_matrices
    monkeypatch.setattr(fp8_loading, "replace_matrices", replace_matrices)
    load(tiny.save(tmp_path, *tiny.qwen_vl("qwen3_vl_moe")), quantize=True, keep_fp8=True)
    assert set(held) == {4}


def test_an_fp8_checkpoint_runs_in_the_continuous_engine_with_no_flag(job, tmp_path):
    model, tokenizer = tiny.text_model("qwen3", **WIDE)
    folder = save_in_qwens_format(tmp_path / "model", model, tokenizer)
    write_shard(tmp_path / "in/a.parquet", prompt=["hello"])
    outcome = job(model=folder, engine="continuous", token_ids=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_greedy(theirs, chat_inputs(tokenizer, "hello"), outcome.column("token_ids")[0])


def test_quantizing_changes_answers_and_so_is_part_of_the_job(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(12))
    plain, quantized = job(output=tmp_path / "plain"), job(quantize="fp8")
    assert plain.column("generated_text") != quantized.column("generated_text") and quantized.code == 0
    assert "not kept in it" in quantized.events.named("slow_kernels")[0]["message"]
    assert [one.events.named("progress")[-1]["slow_fallback"] for one in (plain, quantized)] == [False, True]
    for refused in (job(), job(output=tmp_path / "plain", quantize="fp8")):
        assert refused.code == 2 and "--quantize" in refused.end["error"]


def test_on_a_gpu_a_dequantized_checkpoint_is_a_slow_path(tmp_path, monkeypatch):
    monkeypatch.setattr(llm, "is_on_gpu", lambda loaded: True)
    monkeypatch.setattr(gate, "inspect_machine", lambda *_: [])
    with pytest.raises(UnfitMachineError, match="not kept in it"):
        Generator(save_in_qwens_format(tmp_path, *tiny.text_model("qwen3", **WIDE)), require_fast_kernels=True)


def test_an_adapter_is_merged_before_quantizing(tmp_path):
    model, tokenizer = tiny.text_model()
    folder = tiny.save(tmp_path / "model", model, tokenizer)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    merged = tiny.save(tmp_path / "merged", tuned.merge_and_unload(), tokenizer)
    ours, theirs, plain = (
        [result.token_ids for result in Generator(name, max_new_tokens=8, **more).generate(prompts(8))]
        for name, more in (
            (folder, {"adapter": tmp_path / "adapter", "quantize": "fp8"}),
            (merged, {"quantize": "fp8"}),
            (merged, {}),
        )
    )
    assert ours == theirs != plain


def test_what_cannot_be_quantized_is_refused(tmp_path):
    with pytest.raises(BadJobError, match="no decoder for a gpt2"):
        Generator(tiny.save(tmp_path / "gpt2", *tiny.text_model("gpt2")), quantize="fp8")
    with pytest.raises(BadJobError, match="quantize cannot be set"):
        Generator(*tiny.text_model(), quantize="fp8")
    rewrite(tiny.save(tmp_path, *tiny.text_model()), dict, quantization_config={"quant_method": "awq"})
    with pytest.raises(BadJobError, match="already quantized, with awq"):
        Generator(tmp_path, quantize="fp8")


@pytest.mark.parametrize("preset", ["W8A8", "W4A16", "NVFP4", "MXFP8"])
def test_other_schemes_are_not_taken_for_ours(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")}
    said = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    assert fp8_scheme(transformers.LlamaConfig(quantization_config=said)) is None


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("weight_scale_inv", None, "up_proj.weight is in FP8, and has no scales"),
        ("weight_scale_inv", torch.ones(6, 4), r"has the shape \[6, 4\], which does not suit \[384, 256\]"),
        ("weight", None, "lacks the weight model.layers.1.mlp.up_proj.weight"),
        ("weight", torch.ones(256, 384), r"has the shape \[256, 384\], and not \[384, 256\]"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_the_tensors_name(tmp_path, name, tensor, cause):
    folder, name = (
        save_in_qwens_format(tmp_path, *tiny.text_model("qwen3", **WIDE)),
        f"model.layers.1.mlp.up_proj.{name}",
    )
    rewrite(folder, lambda tensors: {key: one for key, one in (tensors | {name: tensor}).items() if one is not None})
    with pytest.raises(BadJobError, match=cause):
        load(folder)


def save_as_modelopt(folder, model, tokenizer, where, algorithm="FP8"):
    """Its tensors are compressed-tensors' with one scale each, and scales for the KV cache."""
    expected = save_with_compressed_tensors(folder, model, tokenizer, "FP8")
    said = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head*"]}
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head*"]}
    cache_scales = {f"model.layers.0.self_attn.{one}_proj.{one}_scale": torch.tensor(0.5) for one in "kv"}
    rewrite(folder, lambda tensors: tensors | cache_scales, quantization_config=config if where == "config" else None)
    if where == "file":
        Path(folder, "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": said}))
    return expected


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("where", ["config", "file"])
def test_modelopts_fp8_loads_with_its_scales(tmp_path, where, family):
    expected = save_as_modelopt(tmp_path, *tiny.text_model(family), where)
    torch.testing.assert_close(load(tmp_path).state_dict(), expected, atol=1e-7, rtol=0)
    for kept in (load(tmp_path, keep_fp8=True), load_meta_model(ModelName(str(tmp_path)), torch.float32).model):
        assert isinstance(kept.model.layers[0].mlp.up_proj, Fp8Linear) == (family == "llama")


@pytest.mark.parametrize(
    ("where", "cause"), [("config", "modelopt NVFP4"), ("file", "modelopt NVFP4"), ("nowhere", "no place for")]
)
def test_quantized_weights_are_never_loaded_without_their_scales(tmp_path, where, cause):
    save_as_modelopt(tmp_path, *tiny.text_model(), where, "NVFP4")
    with pytest.raises(BadJobError, match=cause):
        load(tmp_path)


def test_an_experts_tensor_that_is_never_read_is_refused(tmp_path):
    folder = save_in_qwens_format(tmp_path, *tiny.text_model("qwen3_moe", **WIDE | WIDE_EXPERTS))
    rewrite(folder, lambda tensors: tensors | {"model.layers.0.mlp.experts.0.up_proj.bias": torch.ones(256)})
    with pytest.raises(BadJobError, match=r"experts\.0\.up_proj\.bias"):
        load(folder)
