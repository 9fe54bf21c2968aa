import pytest
import torch

from shardgen import Generator, Request
from shardgen.engine import build
from shardgen.models.paged import PagedDecoder
from support import tiny
from support.jobs import prompts, write_shard
from support.oracle import assert_greedy, chat_inputs

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"rope_parameters": DYNAMIC_ROPE}, "rope_type = 'dynamic'"),
        ("gpt2", {}, "no decoder for GPT2LMHeadModel"),
    ],
)
def test_an_unimplemented_feature_sends_the_model_to_padded_and_says_why(job, tmp_path, family, changes, reason):
    model, tokenizer = tiny.text_model(family, **changes)
    folder = tiny.save(tmp_path / "model", model, tokenizer)
    write_shard(tmp_path / "in/a.parquet", prompt=["hello"])

    refused = job(model=folder, engine="continuous")
    assert refused.code == 2 and reason in refused.end["error"]

    outcome = job(model=folder, token_ids=True)
    assert reason in outcome.events.named("engine_fallback")[0]["reason"]
    assert outcome.events.named("model_loaded")[0]["engine"] == "padded"
    assert_greedy(model, chat_inputs(tokenizer, "hello"), outcome.column("token_ids")[0])


def test_a_replaced_layer_is_not_read_as_a_plain_one():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, tokenizer = tiny.text_model()
    model.model.layers[1].mlp.up_proj.__class__ = Doubling
    assert Generator(model, tokenizer).engine == "padded"


def test_little_memory_means_a_smaller_cache_and_the_same_answers(engine, job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(20))
    settings = {"engine": engine, "max_new_tokens": 60, "batch_size": 16}
    roomy = job(output=tmp_path / "roomy", **settings)
    monkeypatch.setattr(build, "free_memory", lambda device: 400_000)
    tight = job(**settings)
    assert tight.events.named("model_loaded")[0]["cache_tokens"] < 400
    assert tight.table == roomy.table
    assert job(output=tmp_path / "auto", engine=engine).events.named("model_loaded")[0]["batch_size"] < 12


def test_a_cache_that_cannot_be_allocated_shrinks(monkeypatch):
    allocate = PagedDecoder.allocate

    def scarce(self, size):
        if size.pages[0] > 5:
            raise torch.OutOfMemoryError("injected")
        allocate(self, size)

    monkeypatch.setattr(PagedDecoder, "allocate", scarce)
    short, long = Generator(*tiny.text_model(), max_new_tokens=2).generate([Request("a"), Request("a" * 500)])
    assert short.token_ids and long.status == "oom" and "KV cache" in long.error
