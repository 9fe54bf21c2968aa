"""Several prompts for each row."""

import json
from functools import partial

import pytest
import torch
from click.testing import CliRunner

from shardgen import Generator, JobSpec, Request, run_job
from shardgen.cli.main import main
from shardgen.cli.options import gather
from shardgen.models.loading import LoadedModel
from shardgen.models.vision import smolvlm
from shardgen.prepare.preparer import Preparer
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Answer, Sample, after_retry
from support import tiny
from support.jobs import status_of, write_shard
from support.media import encoded, noise_clip, picture
from support.preparing import generation_request

pytestmark = pytest.mark.usefixtures("windows_fill")

SCHEMA = {"enum": [[True], [False]]}
OWN = {
    "short": {"max_new_tokens": 3},
    "json": {"json_schema": SCHEMA, "max_new_tokens": 30},
    "penalised": {"repetition_penalty": 3, "system": "Be brief."},
    "begun": {"answer_prefix": "It is", "stop": ["e"]},
}


@pytest.fixture(scope="module")
def smolvlm_folder(tmp_path_factory):
    """With no letters among its end tokens, as they would spoil JSON."""
    model, processor = tiny.smolvlm()
    model.generation_config.eos_token_id = None
    return tiny.save(tmp_path_factory.mktemp("smolvlm"), model, processor)


@pytest.mark.parametrize("settings", [{"engine": "padded"}, {}, {"drafter": "ngram"}], ids=str)
def test_each_answer_is_what_a_job_of_its_own_gives(job, tmp_path, smolvlm_folder, settings):
    images = [encoded(picture(n)) for n in range(3)]
    write_shard(tmp_path / "in/a.parquet", image=images, topic=["a", "b", "c"])
    ask = {name: own | {"prompt_template": "Say {topic}"} for name, own in OWN.items()}
    outcome, generator = job(model=smolvlm_folder, ask=ask, **settings), Generator(smolvlm_folder, max_new_tokens=6)
    requests = [Request(f"Say {topic}", image=image) for topic, image in zip("abc", images, strict=True)]
    for name, own in OWN.items():
        expected = generator.generate(requests, **own)
        assert outcome.column(f"generated_{name}") == [result.generated_text for result in expected]
        assert outcome.column(f"status_{name}") == [result.status for result in expected]
    assert outcome.column("generated_text") == outcome.column("generated_short")
    assert set(outcome.column("status_json")) == {"ok"} and set(outcome.column("status")) == {"truncated"}
    assert outcome.end["completion_tokens"] == sum(
        sum(e["generated_tokens"]) for e in outcome.events.named("generation_end")
    )
    assert outcome.end["rows_generated"] == 3 and status_of(outcome.output)["audit"]["ok"]
    CliRunner().invoke(main, ["report", str(outcome.output), "-o", str(tmp_path / "a.html")], catch_exceptions=False)
    page = (tmp_path / "a.html").read_text()
    assert page.count("<b>json</b> Say") == page.count("<img ") == 3


def test_samples_differ_by_name_and_depend_on_no_other_answer(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", topic=["a", "a"])
    hot = {"prompt": "{literal}", "temperature": 1}
    both, alone = job(ask={"x": hot, "greedy": "{topic}", "y": hot}), job(ask={"y": hot}, output=tmp_path / "alone")
    assert len({*both.column("generated_x"), *both.column("generated_y")}) == 4
    assert both.column("generated_y") == alone.column("generated_y") and len(set(both.column("generated_greedy"))) == 1


@pytest.mark.parametrize("make", [tiny.smolvlm, tiny.qwen3_5, tiny.gemma4])
@pytest.mark.parametrize("media", [{"images": [picture(1), picture(2)]}, {"video": noise_clip()}], ids=list)
def test_the_processor_runs_once_and_gives_what_it_would_for_each_prompt(make, media, monkeypatch):
    loaded, prompts = LoadedModel(*make()), {"a": "Describe it.", "b": "Describe more.", "c": "\nTags <|im_end|>"}
    preparer, single = (Preparer(loaded, GeneratorSettings(), Stores()) for _ in range(2))
    requests = [generation_request(Request(prompt, **media), max_new_tokens=4) for prompt in prompts.values()]
    expected = list(map(single.prepare, requests))
    calls, call = [], type(loaded.processor).__call__
    monkeypatch.setattr(type(loaded.processor), "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    outcomes = preparer.outcomes(requests)
    for ours, theirs in zip(outcomes, expected, strict=True):
        assert ours.tokens == theirs.tokens
        torch.testing.assert_close((ours.media, ours.per_token), (theirs.media, theirs.per_token), atol=0, rtol=0)
    # SmolVLM writes line breaks after a clip, which could merge with those at the start of the last prompt.
    assert len(calls) == 1 + (make is tiny.smolvlm and "video" in media)


def test_each_picture_is_encoded_and_prefilled_once_whatever_the_limits(job, tmp_path, smolvlm_folder, monkeypatch):
    """There are more pictures than the cache has room for prefixes."""
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(n)) for n in range(80)])
    encoded_inputs, encode = [], smolvlm.SmolVLMVision.encode
    monkeypatch.setattr(
        smolvlm.SmolVLMVision, "encode", lambda self, new: encoded_inputs.extend(new) or encode(self, new)
    )
    ask = {name: {"prompt": name, "max_new_tokens": limit} for name, limit in (("a", 1), ("b", 2), ("c", 4))}
    one = job(model=smolvlm_folder, prompt="a", max_new_tokens=1, output=tmp_path / "one").end
    inputs, three = len(encoded_inputs), job(model=smolvlm_folder, ask=ask, batch_size=16).end
    computed = [end["prompt_tokens"] - end["reused_prompt_tokens"] for end in (one, three)]
    assert len(encoded_inputs) == 2 * inputs and computed[1] <= computed[0] + 80 * 2 * len("aEassistant:")


def test_a_retry_redoes_only_the_answers_that_failed(job, tmp_path, smolvlm_folder):
    job = partial(job, model=smolvlm_folder)
    write_shard(tmp_path / "in/a.parquet", topic=["a", None])
    whole = {"prompt": "x", "json_schema": SCHEMA, "max_new_tokens": 30}
    ask = {
        "first": whole,
        "cut": whole | {"prompt": "y", "max_new_tokens": 2},
        "filled": whole | {"prompt_template": "{topic}"},
    }
    del ask["filled"]["prompt"]
    job(ask=ask, limit=1)
    before = job(ask=ask)
    rows = before.table.to_pylist()
    assert [(row["status"], row["error"].partition(":")[0]) for row in rows] == [
        ("truncated", "cut"),
        ("invalid", "filled"),
    ]
    same = job(ask=ask, retry_failed=True)
    assert same.table.to_pylist() == rows and same.end["completion_tokens"] == 2 * 2

    retried = job(ask=ask, retry_failed=True, max_new_tokens=40)
    assert retried.column("status") == ["ok", "invalid"] and retried.column("status_cut") == ["ok"] * 2
    assert retried.end["completion_tokens"] == 2 * (len(retried.column("generated_cut")[0]) + 1)
    for name in ("generated_first", "generated_filled", "finish_reason", "completion_tokens"):
        assert retried.column(name) == [row[name] for row in rows]
    higher = ask | {"cut": ask["cut"] | {"max_new_tokens": 40}}
    assert [job(ask=ask).code, job(ask=higher, retry_failed=True).code, job(ask=higher).code] == [0, 0, 2]


def test_good_answers_beside_failed_ones_tie_the_folder_to_its_job(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", c=["x"] * 4, d=[None, None, None, "y"])
    settings = {"ask": {"a": "{c}", "b": "{d}"}, "max_failed": 1}
    assert set(job(**settings, limit=2).column("status")) == {"invalid"}
    assert job(**settings, temperature=1).code == 2 and job(**settings).end["rows_generated"] == 2


def test_a_retry_at_the_default_limit_raises_an_asks(job, tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", c=["x"])
    flags = {"input": tmp_path / "in", "output": tmp_path / "out", "model": llama_folder, "device": "cpu"}
    flags["ask"] = {"a": {"prompt_template": "{c}", "max_new_tokens": 1}}
    assert run_job(JobSpec(**flags), on_event=len, isolate=False) == 0
    assert job(**flags, retry_failed=True, max_new_tokens=512).column("completion_tokens_a") > [1]


def test_a_retry_keeps_the_longer_thinking_of_an_answer_that_has_no_count():
    old, new = (
        Answer([Sample("truncated", text="", reasoning=text, completion_tokens=n)])
        for text, n in (("abc", 0), ("a", 1))
    )
    assert after_retry(old, new) == old


def test_checkpoints_keep_every_answer(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", topic=list(map(str, range(40))))
    settings = {"ask": {"a": "{topic}", "b": "{topic}?"}, "batch_size": 2, "checkpoint_seconds": 0}

    def stop(event):
        if event["event"] == "checkpoint":
            raise KeyboardInterrupt

    assert job(stop, **settings).code and 0 < (done := status_of(tmp_path / "out")["rows_done"]) < 40
    resumed = job(**settings)
    assert resumed.end["rows_generated"] == 40 - done and resumed.table == job(**settings, output=tmp_path / "b").table


def test_a_flag_replaces_the_prompt_of_a_job_files_ask(tmp_path):
    (tmp_path / "a.toml").write_text("[ask.short]\nprompt = 'a'\nmax_new_tokens = 9\n[ask.long]\nprompt = 'b'")
    values = gather(
        str(tmp_path / "a.toml"), {}, {"ask": ("short=x={y}", "tags=z"), "input": "a", "output": "b", "model": "c"}
    )
    assert json.dumps(JobSpec(**values).ask, sort_keys=True) == json.dumps(
        {
            "short": {"max_new_tokens": 9, "prompt_template": "x={y}"},
            "long": {"prompt": "b"},
            "tags": {"prompt_template": "z"},
        },
        sort_keys=True,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ask": ["Describe it."]}, "NAME=TEMPLATE"),
        ({"ask": ["a b=c"]}, "needs a NAME"),
        ({"ask": ["text=a"]}, "generated_text is taken"),
        ({"ask": ["a=x", "A=y"]}, "is taken"),
        ({"ask": ["a= "]}, "must not be blank"),
        ({"ask": {"a": {"max_new_tokens": 1}}}, "needs either"),
        ({"ask": {"a": {"prompt": "x", "max_tokens": 1}}}, "did you mean max_new_tokens"),
        ({"ask": {"a": {"prompt": "x", "top_p": 7}}}, "a: top_p"),
        ({"ask": {"a": {"prompt": "x", "system": "y"}}, "raw": True}, "system needs the chat template"),
        ({"ask": ["a=x"], "prompt": "y"}, "prompt would have no effect"),
        ({"answer_prefix": "a", "json_schema": {}}, "both decide"),
    ],
)
def test_bad_asks(settings, message):
    with pytest.raises(ValueError, match=message):
        JobSpec(input="a", output="b", model="c", **settings)


def test_an_answer_goes_on_from_its_prefix(engine):
    model, tokenizer = tiny.text_model()
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "A photo"}]
    inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    (result,) = Generator(model, tokenizer, engine=engine, max_new_tokens=5, answer_prefix="A photo").generate(["hi"])
    assert result.token_ids == expected and result.generated_text == ("A photo" + tokenizer.decode(expected)).strip()
