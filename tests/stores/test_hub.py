"""A hub that fails changes no answer."""

import json
import shutil
from itertools import repeat
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import _tree_cache, constants
from safetensors.torch import load_file, save_file

from support import mtp, tiny
from support.jobs import prompts, write_shard


@pytest.fixture
def published(hub, tmp_path):
    """A model in shards, whose generation config alone names one of its end tokens."""
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = list(range(0, 256, 3))
    model.save_pretrained(folder := tmp_path / "model", max_shard_size="200KB")
    tokenizer.save_pretrained(folder)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx"):
        (folder / name).write_bytes(b"another format")
    hub.publish("own/model", folder)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(6))
    return folder


FAULTS = [
    ("chat_template.jinja", 503),
    ("generation_config.json", 429),
    ("tokenizer.json", 503),
    ("00002-of", 503),
    ("/config.json", 502),
    ("/tree/", 503),
]


@pytest.mark.parametrize(("part", "status"), FAULTS)
def test_a_file_that_cannot_be_fetched_is_exit_1_and_is_waited_for(job, hub, published, tmp_path, part, status):
    hub.faults[part] = repeat(status)
    failed = job(model="own/model", store_retry_seconds=0)
    assert failed.code == 1 and str(status) in failed.end["error"] and not failed.end["rows_generated"]
    hub.faults[part] = repeat(status, 30)
    outcome, expected = job(model="own/model"), job(model=published, output=tmp_path / "local")
    assert outcome.events.named("store_retry") and outcome.table == expected.table
    assert "eos" in outcome.column("finish_reason")
    assert not [path for path in hub.asked if path.endswith((".bin", ".onnx", "consolidated.safetensors"))]


def test_a_bare_error_of_the_download_library_is_a_passing_fault(job, published, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error : Reqwest Error")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert job(model="own/model", store_retry_seconds=0).code == 1


def test_a_complete_cache_needs_no_hub_and_an_incomplete_one_is_never_used(job, hub, published, tmp_path, monkeypatch):
    expected = job(model="own/model").table
    hub.faults["/"] = repeat(503)
    assert job(model="own/model", output=tmp_path / "down", store_retry_seconds=0).table == expected
    next(tmp_path.glob("cache/*/snapshots/*/chat_template.jinja")).unlink()
    assert job(model="own/model", output=tmp_path / "lacking", store_retry_seconds=0).code == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = job(model="own/model", output=tmp_path / "lacking")
    assert offline.code == 1 and "chat_template.jinja" in offline.end["error"]


@pytest.mark.parametrize("lost", ["chat_template.jinja", "generation_config.json"])
def test_workers_that_differ_in_template_or_end_tokens_share_no_folder(job, published, tmp_path, monkeypatch, lost):
    """The second works offline, from a cache that another program has filled in part."""
    settings = {"model": "own/model", "shard_rows": 3, "worker_count": 2}
    assert job(worker_index=0, **settings).code == 0
    shutil.rmtree(next(tmp_path.glob("cache/*/trees")))
    _tree_cache._IN_MEMORY_TREE_CACHE.clear()
    next(tmp_path.glob(f"cache/*/snapshots/*/{lost}")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        other = job(worker_index=1, overwrite=True, **settings)
    assert other.code == 2 and "chat template" in other.end["error"] and len(other.table) == 3
    assert len(job(worker_index=1, **settings).table) == 6


def test_a_damaged_generation_config_is_not_passed_over(job, published):
    (published / "generation_config.json").write_text('{"eos_token_id": [0, 3')
    outcome = job(model=published)
    assert outcome.code == 2 and "generation_config.json" in outcome.end["error"]


def test_a_datasets_revision_is_that_revision_or_a_failure(job, hub, tmp_path):
    def version(text, tag):
        return hub.publish("own/rows", {"train.jsonl": json.dumps({"prompt": text}).encode()}, tag)

    old, new = version("old", "v1"), version("new", "main")
    for revision, text in (("v1", "old"), ("main", "new")):
        assert job(input=f"hf:own/rows@{revision}", output=tmp_path / text).column("input_prompt") == [text]
    hub.faults["/"] = repeat(503)
    for revision in ("v1", old, "v7"):
        outcome = job(input=f"hf:own/rows@{revision}", store_retry_seconds=0)
        assert outcome.code == 1 and "could not fetch" in outcome.end["error"] and not Path(outcome.output).exists()
    assert job(input=f"hf:own/rows@{new}").column("input_prompt") == ["new"]
    hub.faults.clear()
    assert job(input="hf:own/rows@v7", output=tmp_path / "none").code == 2


@pytest.mark.parametrize("has_index", [True, False])
def test_an_mtp_head_in_a_file_of_its_own_is_fetched_when_it_is_wanted(job, hub, tmp_path, has_index):
    model, processor = tiny.qwen3_5()
    folder = Path(tiny.save(tmp_path / "model", model, processor))
    head = {f"mtp.{name}": tensor.clone() for name, tensor in mtp.PlainHead(model).state_dict().items()}
    save_file(head, folder / "model_mtp.safetensors")
    if has_index:
        files = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
        files |= dict.fromkeys(head, "model_mtp.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.publish("own/model", folder)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(2))
    plain = job(model="own/model", output=tmp_path / "plain")
    assert not any("model_mtp" in path for path in hub.asked)
    drafted = job(model="own/model", drafter="mtp")
    assert drafted.code == 0 and drafted.table == plain.table
