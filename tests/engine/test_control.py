"""Stop strings, loops, thinking and JSON, on a model that is made to say a set text."""

import json

import jsonschema
import peft
import pytest
import torch

from shardgen import Generator, Request
from shardgen.engine import build, padded, sampling
from shardgen.engine.loops import is_looping
from shardgen.engine.pacing import StepCost
from support import tiny
from support.jobs import prompts, write_shard
from support.oracle import assert_greedy, chat_inputs

THINKS = "{% if enable_thinking %}<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}"
QWEN, GEMMA = (["<think>", "</think>"], THINKS), (["<|channel>", "<channel|>"], "")
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["calm", "wild"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 40},
        "s": {"type": "string", "maxLength": 4},
    },
    "required": ["mood", "n", "s"],
    "additionalProperties": False,
}


@pytest.fixture(params=[{"engine": "padded"}, {}, {"drafter": "ngram"}], ids=["padded", "continuous", "drafting"])
def way(request, monkeypatch):
    monkeypatch.setattr(StepCost, "best_count", lambda self, rows, chances, *_: len(chances))
    return request.param


@pytest.fixture
def say(way, monkeypatch):
    def run(script, family=QWEN, **settings):
        tokenizer = tiny.byte_tokenizer(chat_template=tiny.CHATML + family[1])
        tokenizer.add_tokens(family[0], special_tokens=family is GEMMA)
        model, tokens = (
            tiny.text_model(vocab_size=len(tokenizer))[0],
            tokenizer.encode(script, add_special_tokens=False),
        )
        model.generation_config.eos_token_id = None

        def scripted(kernels, outputs, drafts, logits):
            pairs = zip(outputs, drafts or [()] * len(outputs), strict=True)
            places = [len(output.tokens) + n for output, draft in pairs for n in range(len(draft) + 1)]
            wanted = torch.tensor([(tokens + [258] * 999)[place] for place in places])
            return sampling.choose(
                kernels, outputs, drafts, logits + 99 * torch.nn.functional.one_hot(wanted, logits.shape[1])
            )

        for module in (build, padded):
            monkeypatch.setattr(module, "choose", scripted)
        # With the script in the prompt, drafts run across every ending.
        return Generator(model, tokenizer, **way, **{"max_new_tokens": 90} | settings).generate([Request(script * 2)])[
            0
        ]

    return run


@pytest.mark.parametrize(
    ("script", "settings", "text", "status", "reason", "tokens"),
    [
        ("one two. END more", {"stop": ["never", " END"]}, "one two.", "ok", "stop", 12),
        ("abcdef café ☕ more", {"stop": ["é ☕"]}, "abcdef caf", "ok", "stop", 16),
        ("ENDmore", {"stop": "END"}, "", "empty", "stop", 3),
        ("one two three", {"max_new_tokens": 7}, "one two", "truncated", "length", 7),
        ("ha " * 40, {"stop_loops": True}, "ha " * 21 + "h", "truncated", "loop", 64),
    ],
)
def test_endings(say, script, settings, text, status, reason, tokens):
    result = say(script, **settings)
    assert (result.generated_text, result.status, result.finish_reason, result.completion_tokens) == (
        text,
        status,
        reason,
        tokens,
    )


@pytest.mark.parametrize(("family", "start"), [(QWEN, ""), (GEMMA, "<|channel>thought\n")])
def test_thinking(say, family, start):
    closing = family[0][1]
    whole = say(f"{start}hm\nwell{closing}\n\nYes\nno", family, thinking=True, stop="\n")
    assert (whole.reasoning, whole.generated_text, whole.status) == ("hm\nwell", "Yes", "ok")
    unclosed = say(f"{start}hm", family, thinking=True)
    assert (unclosed.reasoning, unclosed.generated_text, unclosed.status) == ("hm", "", "truncated")
    assert say("Yes", family).reasoning is None
    shaped = say(f"{start}free text{closing}wrong", family, thinking=True, json_schema={"const": [1]})
    assert (shaped.reasoning, shaped.generated_text, shaped.status) == ("free text", "[1]", "ok")


def test_a_decimal_multiple_is_valid(say):
    assert say("0.58", json_schema={"type": "number", "multipleOf": 0.01}).status == "ok"


def test_json_that_a_stop_string_cuts_is_not_ok(say):
    assert say("x", json_schema={"const": [1, 2]}, stop=",").status == "truncated"


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_random_model_follows_a_schema(way, temperature):
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None
    settings = {"json_schema": SCHEMA, "temperature": temperature, "max_new_tokens": 90}
    results = Generator(model, tokenizer, **way, **settings, batch_size=3).generate(map(Request, prompts(6)))
    for result in results:
        jsonschema.validate(json.loads(result.generated_text), SCHEMA)
    assert {result.status for result in results} == {"ok"} and len({result.generated_text for result in results}) > 1
    assert results == Generator(model, tokenizer, **settings).generate(map(Request, prompts(6)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "text"}}, "cannot be used"),
        ({"json_schema": {"label": "positive"}}, "would allow any answer"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be used"),
        ({"json_schema": "gone.json"}, "cannot be read"),
        ({"json_schema": {"$schema": []}}, "cannot be used"),
        ({"thinking": True}, "markers"),
        ({"stop": ""}, "from 1 to"),
    ],
)
def test_what_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Generator(*tiny.text_model(), **settings)


@pytest.mark.parametrize(
    "text",
    ["|---" * 20 + "|\n" + "| n/a | n/a |\n" * 12, "".join(f"{n}. the same item\n" for n in range(40)), "0, " * 60],
)
def test_tables_and_lists_are_no_loops(text):
    tokens, decode = list(text.encode()), lambda tokens: bytes(tokens).decode()
    assert not any(is_looping(tokens[:length], decode) for length in range(len(tokens)))
    assert is_looping(tokens[-14:] * 40, decode)


def test_an_adapter_is_merged_and_is_part_of_the_job(job, tmp_path):
    def save_adapter(model, seed):
        torch.manual_seed(seed)
        wrapped = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        )
        wrapped.save_pretrained(tmp_path / "lora")
        return wrapped

    model, tokenizer = tiny.text_model()
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3))
    unmerged, settings = save_adapter(model, 0), {"adapter": tmp_path / "lora", "token_ids": True}
    tokens = job(**settings).column("token_ids")
    for text, own in zip(prompts(3), tokens, strict=True):
        assert_greedy(unmerged, chat_inputs(tokenizer, text), own)
    assert tokens != job(output=tmp_path / "plain", token_ids=True).column("token_ids")
    save_adapter(tiny.text_model(num_hidden_layers=3)[0], 1)
    assert "adapter (--adapter)" in job(**settings).end["error"]
    assert "for another model" in job(**settings, overwrite=True).end["error"]
