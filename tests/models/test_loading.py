import json
import os
import shutil
import threading
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

from shardgen import Generator
from shardgen.errors import BadJobError, UnfitMachineError
from shardgen.kernels import linear
from shardgen.llm import config
from shardgen.models.loading import LoadedModel, ModelName, load_assistant, load_model
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from support import tiny
from support.jobs import run_command, write_shard


def load(folder, revision=None):
    return load_model(ModelName(str(folder), revision), [torch.device("cpu")], torch.float32)


def test_end_tokens_are_the_union_of_all_that_are_declared():
    model, processor = tiny.smolvlm()
    model.config.eos_token_id, model.config.text_config.eos_token_id = 1, [2, 3]
    model.generation_config.eos_token_id = 4
    assert LoadedModel(model, processor).end_tokens == {1, 2, 3, 4, 258}


def test_a_pad_token_that_the_model_cannot_embed_is_not_used():
    model, tokenizer = tiny.text_model()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert LoadedModel(model, tokenizer).pad_token < model.config.vocab_size


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"junk"), "cannot load model"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, "lacks 1 of its weights, such as model.norm.weight"),
        (transformers.T5Config().save_pretrained, "not a decoder-only model"),
        (transformers.BertConfig().save_pretrained, "not a decoder-only model"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(llama_folder, tmp_path, damage, message):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises(BadJobError, match=message):
        load(folder)


def test_a_decoder_whose_config_does_not_call_it_one_loads(tmp_path):
    assert load(tiny.save(tmp_path, *tiny.text_model("gpt_neox"))).model.config.model_type == "gpt_neox"


@pytest.mark.parametrize(("room", "fits"), [(10**9, True), (10**5, False)])
def test_a_spread_model_is_never_offloaded(llama_folder, monkeypatch, room, fits):
    """accelerate really plans the placement. Only the copy to the GPUs is left out."""
    load_on_cpu = transformers.AutoModelForCausalLM.from_pretrained

    def plan_only(name, device_map, max_memory, **options):
        model, report = load_on_cpu(name, **options)
        model.hf_device_map = accelerate.infer_auto_device_map(model, max_memory, model._no_split_modules)
        return model, report

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", plan_only)
    monkeypatch.setattr("shardgen.models.loading.free_memory", lambda gpu: room)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with nullcontext() if fits else pytest.raises(UnfitMachineError, match="memory of 2 GPUs"):
        loaded = load_model(ModelName(llama_folder), [torch.device("cuda", index) for index in (0, 1)], torch.float32)
        assert set(loaded.model.hf_device_map.values()) <= {0, 1}


def test_a_revision_of_a_local_folder_is_refused(llama_folder):
    with pytest.raises(BadJobError, match="local folder"):
        load(llama_folder, "main")


@pytest.mark.parametrize(("status", "code", "message"), [(404, 2, "check its name"), (501, 1, "could not fetch")])
def test_an_unknown_model_is_a_bad_job_and_a_failing_hub_is_a_transient_fault(tmp_path, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

        do_GET = do_HEAD

    shard = write_shard(tmp_path / "a.parquet", prompt=["hi"])
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        outcome = run_command(
            tmp_path / "out", "--input", shard, "--model", "nobody/nothing", "--store-retry-seconds", 0, env=env
        )
        hub.shutdown()
    assert outcome.code == outcome.end["exit_code"] == code
    assert message in outcome.stderr and "nobody/nothing" in outcome.stderr and "Traceback" not in outcome.stderr


def test_the_weights_are_not_carved_from_one_block(llama_folder, monkeypatch):
    calls = []
    monkeypatch.setattr(transformers.modeling_utils, "caching_allocator_warmup", lambda *_: calls.append(1))
    Generator(llama_folder, device="cpu")
    assert not calls
    transformers.AutoModelForCausalLM.from_pretrained(llama_folder, device_map="cpu")
    assert calls


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that are asked of the hub, while transformers takes the CPU for a GPU."""
    kernels, asked = pytest.importorskip("kernels"), []

    def fetch(what, *_, **__):
        asked.append(what)
        raise ConnectionError("there is no hub here")

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    monkeypatch.setattr(kernels.LayerRepository, "load", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    return asked


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("how", [{}, {"quantize": True}], ids=["plain", "fp8"])
@pytest.mark.parametrize("trusted", [False, True])
def test_loading_onto_a_gpu_fetches_no_kernel(fetched, tmp_path, how, trusted):
    folder = tiny.save(tmp_path, *tiny.qwen3_5())
    load_model(ModelName(folder, trust_remote_code=trusted), [torch.device("cpu")], torch.bfloat16, **how)
    assert not fetched and "USE_HUB_KERNELS" not in os.environ
    with suppress(ConnectionError):
        transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert fetched


def test_loading_an_assistant_fetches_no_kernel(fetched, tmp_path):
    target, _ = tiny.gemma4()
    tiny.gemma4_assistant(target).save_pretrained(tmp_path)
    assert load_assistant(ModelName(str(tmp_path)), target) and not fetched


@pytest.mark.parametrize("name", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_config_cannot_name_a_kernel_to_fetch(fetched, llama_folder, tmp_path, name):
    change_config(folder := shutil.copytree(llama_folder, tmp_path / "model"), attn_implementation=name)
    assert load(folder).model.config._attn_implementation == "sdpa" and not fetched


def test_a_model_that_cannot_do_without_a_hub_kernel_needs_trust(fetched, llama_folder, monkeypatch):
    monkeypatch.setattr(
        transformers.LlamaModel, "post_init", lambda _: hub_kernels.get_kernel("some/kernel", version=1)
    )
    with pytest.raises(BadJobError, match=r"some/kernel.*--trust-remote-code"):
        load(llama_folder)
    assert not fetched


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", True),
        ("model.layers.2.mlp.up_proj.weight", True),
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("v_head.summary.weight", False),
        ("mtp.fc.weight", False),
    ],
)
def test_a_tensor_is_dropped_only_for_a_known_reason(job, llama_folder, tmp_path, name, is_refused):
    file = shutil.copytree(llama_folder, tmp_path / "model") / "model.safetensors"
    save_file({name: torch.ones(1)} | {key: x.clone() for key, x in load_file(file).items()}, file, {"format": "pt"})
    write_shard(tmp_path / "in/a.parquet", prompt=["hi"])
    outcome = job(model=file.parent)
    assert (outcome.code == 2 and name in outcome.end["error"]) if is_refused else outcome.code == 0


def test_without_instructions_for_bfloat16_its_weights_are_multiplied_in_float32(llama_folder, monkeypatch):
    monkeypatch.setenv("CC", "cc -mno-avx512bf16")
    model = config.load(llama_folder, GeneratorSettings(dtype="bfloat16", device="cpu"), Stores()).model
    expected = load(llama_folder).model.lm_head.weight.bfloat16().float()
    assert model.dtype == torch.float32 and model.lm_head.weight.equal(expected)
    monkeypatch.setattr(linear, "free_host_memory", lambda: 1000)
    assert config.load(llama_folder, GeneratorSettings(dtype="bfloat16"), Stores()).model.dtype == torch.bfloat16
