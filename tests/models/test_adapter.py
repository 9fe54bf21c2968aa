"""The right tokens are those of peft's own model, with the adapter unmerged."""

import json

import peft
import pytest
import torch
import transformers

from shardgen.models import loading
from shardgen.models.loading import ModelName, load_meta_model, load_model, with_adapter
from support import tiny
from support.jobs import prompts, write_shard
from support.oracle import assert_greedy, chat_inputs

TOKENS = torch.arange(200, 259)[None]


def trained(model, folder, saves_embeddings="auto", **config):
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | config))
    torch.manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return tuned.eval()


def adapted(base, adapter):
    return with_adapter(load_model(ModelName(base), [torch.device("cpu")], torch.float32), ModelName(str(adapter)))


def assert_same_logits(ours, theirs, tokens=TOKENS):
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [210, 257]},
        {"trainable_token_indices": [210], "target_modules": ["lm_head", "q_proj"]},
    ],
    ids=str,
)
def test_tied_embeddings_are_untied_where_the_adapter_changes_one_side(tmp_path, config):
    model, tokenizer = tiny.text_model(tie_word_embeddings=True)
    base = tiny.save(tmp_path / "base", model, tokenizer)
    theirs = trained(model, tmp_path / "lora", **config)
    ours = adapted(base, tmp_path / "lora").model
    assert_same_logits(ours, theirs)
    assert config or ours.lm_head.weight is ours.get_input_embeddings().weight


def test_new_tokens_may_be_trained_alone_in_a_tied_model(tmp_path):
    model, tokenizer = tiny.text_model(tie_word_embeddings=True)
    base = tiny.save(tmp_path / "base", model, tokenizer)
    model.resize_token_embeddings(261)
    theirs = trained(model, tmp_path / "lora", True, trainable_token_indices=[210, 259])
    assert_same_logits(adapted(base, tmp_path / "lora").model, theirs, TOKENS + 2)


@pytest.mark.parametrize(
    "targets", ["all-linear", r"model\.layers\.\d\.mlp\.up_proj", ["in_proj_qkv", "lm_head"]], ids=str
)
def test_a_qwen3_5_lora_may_have_been_trained_on_the_text_model_alone(tmp_path, targets):
    base = tiny.save(tmp_path / "base", *tiny.qwen3_5())
    text_only = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert not hasattr(text_only.model, "visual")
    theirs = trained(text_only, tmp_path / "lora", target_modules=targets, task_type="CAUSAL_LM")
    assert_same_logits(adapted(base, tmp_path / "lora").model, theirs)


TEMPLATE = "{{ bos_token }}<own>{{ messages[-1].content }}<own>"


def with_own_token(tmp_path, make, **config):
    model, processor = make()
    base = tiny.save(tmp_path / "base", model, processor)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<own>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "lora")
    model = type(model).from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer))
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3))
    return base, tokenizer, trained(model, tmp_path / "lora", True, **config)


@pytest.mark.parametrize("make", [tiny.text_model, tiny.qwen3_5])
@pytest.mark.parametrize("config", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=["resized", "trained"])
def test_the_template_and_the_tokens_that_were_saved_with_it_are_used(job, tmp_path, engine, make, config):
    base, tokenizer, theirs = with_own_token(tmp_path, make, **config)
    outcome = job(model=base, adapter=tmp_path / "lora", token_ids=True, engine=engine)
    assert outcome.code == 0, outcome.end
    for text, tokens, length in zip(prompts(3), *map(outcome.column, ("token_ids", "prompt_tokens")), strict=True):
        inputs = chat_inputs(tokenizer, text)
        assert length == inputs["input_ids"].numel() == len(text) + 3
        assert_greedy(theirs, inputs, tokens)
    planned = with_adapter(load_meta_model(ModelName(base), torch.float32), ModelName(str(tmp_path / "lora")))
    assert planned.processor.chat_template == TEMPLATE and planned.vocabulary_size == len(tokenizer)


@pytest.mark.parametrize(
    ("name", "text"),
    [("chat_template.jinja", TEMPLATE), ("chat_template.json", json.dumps({"chat_template": TEMPLATE}))],
)
def test_a_template_may_come_alone(tmp_path, name, text):
    model, processor = tiny.qwen3_5()
    base = tiny.save(tmp_path / "base", model, processor)
    trained(model, tmp_path / "lora")
    (tmp_path / "lora" / name).write_text(text)
    loaded = adapted(base, tmp_path / "lora")
    assert loaded.processor.chat_template == TEMPLATE and not loaded.added_tokens


def test_a_job_that_began_with_the_base_models_template_ends_with_it(job, tmp_path, monkeypatch):
    base, *_ = with_own_token(tmp_path, tiny.text_model)
    settings = {"model": base, "adapter": tmp_path / "lora"}
    with monkeypatch.context() as earlier:
        earlier.setattr(loading, "adapted_processor", lambda processor, _: processor)
        job(limit=1, **settings)
        expected = job(output=tmp_path / "whole", **settings).table
    assert job(**settings).table == expected != job(output=tmp_path / "new", **settings).table
