import shutil
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardgen import Generator
from shardgen.errors import BadJobError, UnfitMachineError
from shardgen.models.loading import LoadedModel, ModelName, load_model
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
