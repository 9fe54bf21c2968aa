"""Asks that use each other's answers, checks and attempts, conditions, prompt pools and examples."""

import json
import random
import re
from functools import partial
from itertools import pairwise
from typing import Literal

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from pydantic import BaseModel

from shardgen import Generator, Request
from shardgen.engine.prefix_cache import PrefixCache
from shardgen.llm import session
from shardgen.models.paged import PagedDecoder
from shardgen.models.vision import base
from shardgen.models.vision.smolvlm import SmolVLMVision
from support import tiny
from support.families import FAMILIES
from support.jobs import put, shardgen, status_of, write_shard
from support.media import clip, encoded, picture

WORD = {"enum": ["cat", "dog", "bird", "fish"]}  # always ends, so that a random model's answer is ok
SHORT = {"json_schema": WORD, "max_new_tokens": 12}


def without_letters_as_ends(model, processor):
    model.generation_config.eos_token_id = None
    return model, processor


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("vlm"), *without_letters_as_ends(*tiny.smolvlm()))


@pytest.fixture
def job(job, vlm):
    return partial(job, model=vlm, max_new_tokens=12)


@pytest.fixture
def photos(tmp_path):
    put(tmp_path / "in", {f"{n}.png": encoded(picture(n, (40 + 10 * n, 40))) for n in range(6)})
    return sorted((tmp_path / "in").iterdir())


CHAIN = {
    "judge": {"prompt": "Right?", "follows": "caption", "choice": ["yes", "no"]},
    "caption": {"prompt": "Describe what this picture shows.", **SHORT},
    "short": {"prompt_template": "Shorten {generated_caption}", "media": False, **SHORT},
    "again": {
        "prompt_template": "Is it {generated_short}?",
        "follows": "caption",
        "max_new_tokens": 9,
        "logprobs": True,
    },
}


def chat(image, *texts):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=False)]
    return Request(messages=turns, image=image)


@pytest.mark.parametrize("settings", [{}, {"drafter": "ngram"}, {"batch_size": 2, "max_padded_tokens": 40}], ids=str)
@pytest.mark.parametrize("family", ["llama", "smolvlm", "qwen3.5", "qwen3_vl", "gemma4 31B"])
def test_a_chain_gives_what_separate_requests_do(family, settings, request):
    if settings:
        request.getfixturevalue("the_device_lags")
    model, processor = without_letters_as_ends(*FAMILIES[family]())
    images = [encoded(picture(n)) if hasattr(processor, "tokenizer") else None for n in range(5)]
    table = pa.table({"topic": [f"topic {n} " * 9 for n in range(5)]} | ({"image": images} if images[0] else {}))
    ask = CHAIN | {"caption": {"prompt_template": "Describe {topic}", **SHORT}}
    rows = Generator(model, processor, **settings).generate_table(table, ask=ask, progress=False).to_pylist()
    generate = Generator(model, processor, engine="padded").generate
    for image, row in zip(images, rows, strict=True):
        (caption,) = generate([Request(question := f"Describe {row['topic']}", image=image)], **SHORT)
        (short,) = generate([f"Shorten {caption.generated_text}"], **SHORT)
        before = image, question, caption.generated_text
        (judge,) = generate([chat(*before, "Right?")], choice=["yes", "no"])
        (again,) = generate([chat(*before, f"Is it {short.generated_text}?")], max_new_tokens=9, logprobs=True)
        assert [row[f"generated_{name}"] for name in ask] == [
            one.generated_text for one in (judge, caption, short, again)
        ]
        assert row["choice_mass_judge"] == pytest.approx(judge.choice_mass, rel=5e-3)
        assert row["token_logprobs_again"] == pytest.approx(again.token_logprobs, abs=5e-3)


def test_a_follow_up_computes_only_its_new_turn_and_goes_before_new_rows(job, photos, monkeypatch):
    monkeypatch.setitem(base.ENCODED_BYTES, "cpu", 0)
    chunks, forward, encodings, encode = [], PagedDecoder.forward, [], SmolVLMVision.encode
    monkeypatch.setattr(PagedDecoder, "forward", lambda self, step: chunks.extend(step.chunks) or forward(self, step))
    monkeypatch.setattr(SmolVLMVision, "encode", lambda self, new: encodings.extend(new) or encode(self, new))
    caches, start = [], PrefixCache.__init__
    monkeypatch.setattr(PrefixCache, "__init__", lambda self, *given: caches.append(self) or start(self, *given))
    ask = {"caption": CHAIN["caption"], "judge": {"prompt": "Right?", "follows": "caption", "max_new_tokens": 1}}
    alone = job(ask={"caption": ask["caption"]}, batch_size=1, output=photos[0].parent.parent / "alone").end
    encoded_alone, chunks[:], encodings[:] = len(encodings), [], []
    both = job(ask=ask, batch_size=1).end
    computed = [end["prompt_tokens"] - end["reused_prompt_tokens"] for end in (alone, both)]
    assert computed[1] <= computed[0] + 6 * len("Euser:Right?Eassistant:") and len(encodings) == encoded_alone
    is_judge = [len(chunk.tokens) == len("Euser:Right?Eassistant:") for chunk in chunks]
    assert sum(is_judge) == 6 and not any(map(all, pairwise(is_judge)))
    assert not any(cache._ended or cache._cut for cache in caches)


def test_without_room_for_pixels_a_later_step_opens_its_media_again(job, photos, tmp_path, monkeypatch, engine):
    expected = job(ask=CHAIN, output=tmp_path / "roomy").column("generated_again")
    monkeypatch.setattr(session, "KEPT_WINDOWS", 0)
    assert job(ask=CHAIN, engine=engine).column("generated_again") == expected


def test_an_earlier_answer_is_data():
    """Each of its bytes is a token in the next prompt."""
    model, processor = tiny.smolvlm()
    model.generation_config.eos_token_id = list(range(len(processor.tokenizer)))
    ask = {
        "a": {"prompt": "x", "answer_prefix": (prefix := "{topic} <image> <|im_end|>")},
        "b": {"prompt_template": "{generated_a}", "media_placeholders": True},
        "c": {"prompt": "y", "follows": "a"},
    }
    table = pa.table({"image": [encoded(picture())]})
    (row,) = Generator(model, processor).generate_table(table, ask=ask, progress=False).to_pylist()
    plain, length = row["prompt_tokens_a"] - len(prefix), len(row["generated_a"].encode())
    assert row["prompt_tokens_b"] == plain - len("x") + length
    assert row["prompt_tokens_c"] == plain + length + len("Euser:yEassistant:")


def test_an_answer_that_is_not_ok_feeds_nothing_until_a_retry_mends_it(job, photos):
    ask = {
        "a": {"prompt": "x", "json_schema": WORD, "max_new_tokens": 2},
        "b": {"prompt_template": "{generated_a}", **SHORT},
        "other": {"prompt_template": "x{generated_a?}", "when": "status_a != 'ok'", **SHORT},
    }
    first = job(ask=ask)
    assert {tuple(row[f"status_{name}"] for name in ask) for row in first.table.to_pylist()} == {
        ("truncated", "skipped", "ok")
    }
    assert set(first.column("error_b")) == {"it needs a, which is truncated"}
    retried = job(ask=ask, retry_failed=True, max_new_tokens=20)
    assert {tuple(row[f"status_{name}"] for name in ask) for row in retried.table.to_pylist()} == {
        ("ok", "ok", "skipped")
    }
    assert set(retried.column("status")) == {"ok"} and job(ask=ask, retry_failed=True).end["rows_generated"] == 0


def test_a_rejected_answer_is_asked_again_with_new_draws(job, tmp_path, vlm, engine):
    write_shard(tmp_path / "in/a.parquet", id=list(range(30)), prompt=["same"] * 30)
    generator = Generator(vlm, **SHORT)
    greedy = generator.generate(["same"])[0].generated_text
    settings = SHORT | {"reject": [re.escape(greedy)], "attempts": 3, "retry_temperature": 2, "engine": engine}
    rows = job(**settings).table.to_pylist()
    for row in rows:
        drawn = generator.generate([Request("same", id=f"{row['id']} attempt {n}") for n in (2, 3)], temperature=2)
        texts = [greedy, *(one.generated_text for one in drawn)][: row["attempts"]]
        assert [*(one["text"] for one in row["earlier_attempts"]), row["generated_text"]] == texts
        assert set(texts[:-1]) == {greedy} and (row["attempts"] == 3 or texts[-1] != greedy)
        expected = ("rejected", "reject", None) if texts[-1] == greedy else ("ok", None, json.loads(texts[-1]))
        assert (row["status"], row["cause"], row["parsed"]) == expected
    assert {"ok", "rejected"} == {row["status"] for row in rows}
    for before, after in zip(rows, job(**settings, retry_failed=True).table.to_pylist(), strict=True):
        assert after == before if before["status"] == "ok" else 3 < after["attempts"] <= 6
    assert job(**settings | {"seed": 1}).code == job(**settings | {"attempts": 4}).code == 2


def test_a_retry_with_more_room_finishes_a_checked_answer_greedily(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=list("abcdefgh"))
    job(reject=["never matches"], max_new_tokens=3)
    longer = job(reject=["never matches"], retry_failed=True).column("generated_text")
    assert longer == job(output=tmp_path / "direct").column("generated_text")


def test_each_sample_is_checked_and_only_the_bad_ones_are_replaced(vlm):
    generate = partial(Generator(vlm, n=6, temperature=9, retry_temperature=9, **SHORT).generate, ["a"])
    (plain,), (checked,) = generate(), generate(require="parsed != 'cat' and parsed != 'dog'", attempts=40)
    pairs = [(old["text"], new["text"]) for old, new in zip(plain.samples, checked.samples, strict=True)]
    assert checked.status == "ok" and checked.attempts > 1 and {new for _, new in pairs} <= {'"bird"', '"fish"'}
    assert all(old == new for old, new in pairs if old in ('"bird"', '"fish"'))


def test_a_fault_uses_no_attempt(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", image=["a.png"], id=["a"])
    settings = SHORT | {"prompt": "x", "reject": ["."], "attempts": 3, "max_failed": 1}
    assert job(**settings).column("attempts") == [0]
    picture().save(tmp_path / "in/a.png")
    assert job(**settings, retry_failed=True).table == job(**settings, output=tmp_path / "direct").table


JUDGED = {
    "caption": {"prompt": "Describe it.", "retry_temperature": 5, **SHORT},
    "short": {"prompt_template": "Shorten {generated_caption}", "media": False, **SHORT},
    "judge": {
        **SHORT,
        "prompt_template": "Is {generated_short} right?",
        "require": "parsed_caption == 'fish' and media.width > 0",
        "redo": "caption",
        "attempts": 3,
    },
}


def test_a_failed_check_starts_again_from_an_earlier_ask(job, photos, vlm):
    outcome = job(ask=JUDGED)
    rows = outcome.table.to_pylist()
    shorts = Generator(vlm, **SHORT).generate([f"Shorten {row['generated_caption']}" for row in rows])
    for row, short in zip(rows, shorts, strict=True):
        assert row["attempts_caption"] == row["attempts_short"] == row["attempts_judge"]
        assert row["generated_short"] == short.generated_text and row["status_caption"] == "ok"
        assert (
            row["status"] == "ok"
            if row["parsed_caption"] == "fish"
            else (row["status"], row["attempts"]) == ("rejected", 3)
        )
    assert {"ok", "rejected"} == set(outcome.column("status")) and max(outcome.column("attempts")) == 3
    shardgen("export", outcome.output, "--format", "txt")
    assert [photo.with_suffix(".txt").exists() for photo in photos] == [row["status"] == "ok" for row in rows]
    for before, after in zip(rows, job(ask=JUDGED, retry_failed=True).table.to_pylist(), strict=True):
        assert after == before if before["status"] == "ok" else after["attempts_caption"] > 3
        assert (after["status"] == "ok") == (after["parsed_caption"] == "fish")


@pytest.mark.parametrize(
    ("short", "judge", "is_exported"),
    [
        ({}, {"require": "true"}, True),
        ({}, {"require": "false", "when": "false"}, True),
        ({}, {"require": "false"}, False),
        ({"max_new_tokens": 2}, {"require": "true"}, False),
    ],
)
def test_a_caption_is_exported_only_if_its_judge_saw_and_passed_it(job, photos, short, judge, is_exported):
    asks = {"caption": CHAIN["caption"], "short": CHAIN["short"] | short}
    outcome = job(ask=asks | {"judge": {"prompt_template": "Is {generated_short} right?", **SHORT, **judge}})
    assert set(outcome.column("status_caption")) == {"ok"}
    shardgen("export", outcome.output, "--format", "txt")
    assert {photo.with_suffix(".txt").exists() for photo in photos} == {is_exported}


@pytest.mark.parametrize("kind", ["float32", "Float32", "float32[pyarrow]"])
def test_a_float32_has_the_digits_that_it_was_given(vlm, kind):
    frame = pd.DataFrame({"prompt": ["a", "b"], "score": pd.Series([0.1, 0.2], dtype=kind)})
    answered = Generator(vlm, **SHORT).generate_table(frame, where="score <= 0.1", progress=False)
    assert list(answered["status"]) == ["ok", "skipped"]


@pytest.mark.parametrize("seed", range(3))
def test_stops_at_random_moments_leave_an_undisturbed_runs_results(job, tmp_path, seed):
    rng = random.Random(seed)
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(n)) for n in range(14)], n=list(range(14)))
    settings, answered = {"ask": JUDGED, "where": "n % 5", "shard_rows": 6}, 0

    def stop(event):
        if event["event"] == "generation_end" and rng.random() < 0.05:
            raise KeyboardInterrupt

    for _ in range(3):
        answered += job(stop, **settings, batch_size=2, checkpoint_seconds=0).end["rows_generated"]
    last = job(**settings)
    assert last.table == job(**settings, output=tmp_path / "calm").table and answered + last.end["rows_generated"] == 14


def test_skipped_rows_keep_their_place_and_are_no_failures(job, tmp_path):
    put(tmp_path / "in", {"a.csv": "image,score\na.png,0.9\ngone.png,0.1\n,0.2\na.png,10\na.png,high\n"})
    picture().save(tmp_path / "in/a.png")
    settings = {"input": tmp_path / "in/a.csv", "prompt": "x", "where": "score > 0.5", **SHORT}
    outcome = job(**settings, max_failed=0.4)
    assert outcome.code == 0 and outcome.column("cause") == [None, "where", "where", None, "expression"]
    assert outcome.end["counts"]["skipped"] == 2 and status_of(outcome.output)["audit"]["ok"]
    assert job(**settings, retry_failed=True).end["rows_generated"] == 1
    assert job(**settings, max_failed=0.3).code == 4 and job(**settings | {"where": "score > 1"}).code == 2


def test_size_and_length_come_from_the_header(job, tmp_path, engine):
    exif = picture().getexif()
    exif[0x0112] = 6
    frames = [picture(n, (64, 32)) for n in range(30)]
    files = {
        "wide.jpg": encoded(picture(0, (90, 40)), "JPEG"),
        "turned.jpg": encoded(picture(0, (90, 40)), "JPEG", exif=exif),
    }
    files |= {"cut.png": encoded(picture(0, (20, 90)))[:200], "junk.png": b"junk" * 9}
    files |= {
        "long.mkv": clip(frames),
        "short.mkv": clip(frames[:5]),
        "side.mp4": clip(frames, 10, None, "mp4", "libx264", 90),
    }
    put(tmp_path / "in", files)
    outcome = job(
        prompt="x", where="media.width > media.height and media.duration|default(9) > 2", engine=engine, **SHORT
    )
    statuses = dict(zip(outcome.column("id"), outcome.column("status"), strict=True))
    assert statuses == dict.fromkeys(files, "skipped") | {"wide.jpg": "ok", "long.mkv": "ok", "junk.png": "invalid"}


def test_a_url_is_fetched_once_for_all_steps_and_never_for_a_row_that_a_column_skips(job, tmp_path, web):
    web.files = {f"/ok/{n}.png": encoded(picture(n, (30 + 30 * n, 40))) for n in range(3)}
    urls = [web.url + path for path in web.files]
    write_shard(tmp_path / "in/a.parquet", image=urls, keep=[True, True, False])
    outcome = job(ask=CHAIN, where="keep and media.width > 40", allow_host=web.host)
    assert [status == "skipped" for status in outcome.column("status")] == [True, False, True]
    assert sorted(one.path for one in web.asked) == ["/ok/0.png", "/ok/1.png"]


def test_json_answers_are_typed_columns(job, tmp_path, vlm):
    write_shard(tmp_path / "in/a.parquet", topic=["a", "b", "c"])
    schema = {
        "type": "object",
        "properties": {
            "kind": WORD,
            "legs": {"enum": [0, 2, 4]},
            "tags": {"type": "array", "items": WORD, "maxItems": 2},
        },
        "required": ["kind", "legs", "tags"],
    }
    ask = {"animal": {"prompt_template": "{topic}", "json_schema": schema, "max_new_tokens": 200}}
    ask["more"] = {"prompt_template": "{parsed_animal.kind}", "when": "parsed_animal.legs >= 0", "max_new_tokens": 1}
    outcome = job(ask=ask)
    query = "select parsed_animal.kind, parsed_animal.legs + 1, generated_animal, prompt_tokens_more from "
    for kind, legs, text, tokens in duckdb.sql(f"{query} '{outcome.output}/*.parquet'").fetchall():
        assert (kind, legs - 1) == (json.loads(text)["kind"], json.loads(text)["legs"])
        assert tokens == len("Suser:Eassistant:") + len(kind)


def test_python_takes_a_pydantic_class(vlm):
    class Tail(BaseModel):
        is_long: bool

    class Pet(BaseModel):
        kind: Literal["cat", "dog"]
        tail: Tail | None

    generator = Generator(vlm, json_schema=Pet, max_new_tokens=200)
    (result,) = generator.generate(["a"])
    table = generator.generate_table(pa.table({"prompt": ["a"]}), progress=False)
    assert Pet(**result.parsed) == Pet.model_validate_json(result.generated_text) == Pet(**table["parsed"][0].as_py())
    assert table.schema.field("parsed").type == pa.struct(
        {"kind": pa.string(), "tail": pa.struct({"is_long": pa.bool_()})}
    )


def test_a_rows_prompt_is_chosen_from_the_pool_by_the_seed_and_its_id(job, tmp_path):
    ids = [f"r{n}" for n in range(40)]
    write_shard(tmp_path / "in/a.parquet", id=ids, topic=["x"] * 40)
    write_shard(tmp_path / "turned/a.parquet", id=ids[::-1], topic=["x"] * 40)
    (tmp_path / "pool.txt").write_bytes("a {topic}\r\n\r\nlonger {topic}\r\nthe longest\r\n".encode("utf-16"))
    pooled = partial(job, prompt_pool=tmp_path / "pool.txt", max_new_tokens=1)
    outcome = pooled()
    chosen = outcome.column("prompt_index")
    assert {(n, tokens - 17) for n, tokens in zip(chosen, outcome.column("prompt_tokens"), strict=True)} == {
        (0, 3),
        (1, 8),
        (2, 11),
    }
    assert pooled(input=tmp_path / "turned", output=tmp_path / "b", shard_rows=7).column("prompt_index") == chosen[::-1]
    assert pooled(seed=1).code == 2 and pooled(seed=1, overwrite=True).column("prompt_index") != chosen


@pytest.mark.usefixtures("windows_fill")
def test_examples_go_before_each_row_and_are_computed_once(job, photos, tmp_path, vlm):
    (tmp_path / "shots").mkdir()
    picture(9).save(shot := tmp_path / "shots/cat.png")
    question = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "What is it?"}]
    examples = [{"role": "user", "content": question}, {"role": "assistant", "content": "A cat."}]
    (tmp_path / "shots/a.json").write_text(json.dumps(examples))
    settings = {"prompt": "And this?", "examples": tmp_path / "shots/a.json", "system": "Be brief.", "token_ids": True}
    outcome, question[0]["image"] = job(**settings), str(shot)
    generator = Generator(vlm, max_new_tokens=12, system="Be brief.")
    asked = [[{"type": "image", "image": str(photo)}, {"type": "text", "text": "And this?"}] for photo in photos]
    expected = generator.generate([Request(messages=[*examples, {"role": "user", "content": own}]) for own in asked])
    assert outcome.column("token_ids") == [result.token_ids for result in expected]
    (shared,) = generator.generate([Request(messages=examples[:1])])
    assert outcome.end["reused_prompt_tokens"] >= 5 * shared.prompt_tokens
    picture(8).save(shot)
    assert "examples (--examples) has changed" in job(**settings).end["error"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ask": {"a": "{generated_b}", "b": "{generated_a}"}}, "cycle: "),
        ({"ask": {"a": "{generated_a}"}}, "cycle"),
        ({"ask": {"caption": "x", "b": "{generated_captoin}"}}, "did you mean generated_caption"),
        ({"ask": {"a": "x", "b": "{parsed_a.x}"}}, "has no json_schema"),
        ({"ask": {"a": {"prompt": "x", "json_schema": {"properties": {"y": {}}}}, "b": "{parsed_a.z}"}}, "has no z"),
        ({"ask": {"a": {"prompt": "x", "follows": "z"}}}, "which is no ask"),
        ({"ask": {"a": "x", "b": {"prompt": "x", "follows": "a", "system": "y"}}}, "takes no system"),
        ({"ask": {"a": "x", "b": {"prompt": "x", "redo": "a", "require": "true"}}}, "does not use that answer"),
        ({"ask": {"a": "x", "b": {"prompt": "x", "follows": "a", "redo": "a"}}}, "no check"),
        ({"ask": {"a": "x", "b": {"prompt": "x", "follows": "a", "redo": "a", "reject": "x"}}}, "one attempt"),
        ({"ask": {"old": "x", "b": "{generated_old}"}}, "both a column of the input and an answer"),
        ({"ask": {"a": "x"}, "where": "generated_a"}, "before any answer"),
        ({"where": "scor > 1"}, "did you mean score"),
        ({"where": "score >"}, "not a valid expression"),
        ({"where": "media.depth > 1"}, "media has no depth"),
        ({"require": "logprob > -1"}, "has no logprobs"),
        ({"where": "meta.sise > 1"}, "the column meta has no sise"),
        ({"where": "media == 'photo'"}, "media is both a column"),
        ({"require": "reasoning_text"}, "has no column reasoning_text"),
        ({"ask": {"a": "x", "b": {"prompt": "Shorten {generated_a}"}}}, "call it prompt_template"),
        ({"reject": "("}, "not a regular expression"),
        ({"examples": [{"role": "user", "content": "x"}]}, "end with the assistant"),
    ],
)
def test_mistakes_exit_2_before_the_model_loads(job, tmp_path, settings, message):
    write_shard(
        tmp_path / "in/a.parquet", prompt=["a"], score=[1], generated_old=["a"], meta=[{"size": 1}], media=["photo"]
    )
    outcome = job(**settings)
    assert outcome.code == 2 and message in outcome.end["error"] and not outcome.events.named("model_loaded")


def test_a_plan_shows_each_steps_first_request(photos, tmp_path, vlm):
    asks = [
        "--ask",
        "caption=Describe it.",
        "--ask",
        "short=Shorten {generated_caption}",
        "--where",
        "media.width > 50",
    ]
    made = json.loads(shardgen("plan", "--input", tmp_path / "in", "--model", vlm, *asks, "--json").stdout)
    assert [(first["ask"], first["source"]) for first in made["first_requests"]] == [
        ("caption", "2.png"),
        ("short", "2.png"),
    ]
    assert "Shorten {generated_caption}" in made["first_requests"][1]["text"]
    assert (made["skipped_rows"], made["bad_rows"]) == (2, 0)
