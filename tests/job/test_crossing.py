"""Asks, samples, choices, lines' options, limits, retries and a resume together, against a model of each row."""

import random

import pytest

from shardgen import Generator, Request
from support import tiny
from support.jobs import put, shardgen, status_of, write_shard

CONTEXT, JOB_LIMIT, ROWS = 1024, 5, 8
NEARLY_FULL = "x" * 985  # leaves room for about 20 tokens
KINDS = [
    {},
    {"presence_penalty": 1.5},
    {"temperature": 1.0, "seed": 3},
    {"temperature": 1.0, "n": 3},
    {"choice": ["a", "b", "cd"]},
]


@pytest.fixture(scope="module")
def reference(llama_folder):
    return Generator(llama_folder, engine="padded")


def expected(reference, row, name, settings, retry_limit):
    """One request on its own, with the limit that the manual gives it."""
    own = row["limit"] or CONTEXT
    first = min(settings.get("max_new_tokens") or row["limit"] or JOB_LIMIT, own)

    def answer(limit):
        request = Request(row["prompt"], id=f"{row['id']} {name}".strip())
        return reference.generate([request], **settings | {"max_new_tokens": limit})[0]

    result = answer(first)
    if result.status == "invalid":
        return result
    return answer(min(max(first, retry_limit), own, CONTEXT - result.prompt_tokens))


def interrupt(event):
    if event["event"] == "checkpoint":
        raise KeyboardInterrupt


@pytest.mark.parametrize("seed", range(12))
def test_each_row_gets_what_it_would_alone(job, tmp_path, reference, seed):
    rng, shape = random.Random(seed), ("asks", "asks", "lines", "plain")[seed % 4]
    texts = [NEARLY_FULL, *(f"q{rng.randrange(5)}" for _ in range(ROWS - 1))]
    rows = [
        {"id": f"r{n}", "prompt": text, "limit": rng.choice([None, None, 2, 9, 30])} for n, text in enumerate(texts)
    ]
    asks, settings = {"": rng.choice(KINDS)}, {"max_new_tokens": JOB_LIMIT, "token_ids": True, "max_failed": 1}
    if shape == "asks":
        limits = ({}, {"max_new_tokens": 3}, {"max_new_tokens": 12})
        asks = {name: kind | rng.choice(limits) for name, kind in zip("xyz", rng.sample(KINDS, 3), strict=True)}
        settings["ask"] = {name: ask | {"prompt_template": "{prompt}"} for name, ask in asks.items()}
    if shape == "plain":
        settings |= asks[""]
    for row in rows:
        row["options"] = {"temperature": 0} | rng.choice(KINDS[:-1]) if shape == "lines" else None
        body = {"messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": row["limit"]}
        row["line"] = {"custom_id": row["id"], "url": "/v1/chat/completions", "body": body | (row["options"] or {})}
    if shape == "lines":
        put(tmp_path, {"in/a.jsonl": [row["line"] for row in rows]})
    else:
        columns = {"id": "id", "prompt": "prompt", "max_new_tokens": "limit"}
        write_shard(
            tmp_path / "in/a.parquet", **{column: [row[key] for row in rows] for column, key in columns.items()}
        )

    retry_limit = 0
    for limit in (0, 40, rng.choice([6, 45])):
        run = settings | ({"retry_failed": True, "max_new_tokens": limit} if limit else {})
        job(interrupt, **run, batch_size=2, checkpoint_seconds=0)
        outcome, retry_limit = job(**run), max(retry_limit, limit)
        assert outcome.code == 0 and status_of(outcome.output)["audit"]["ok"]
        for row, stored in zip(rows, outcome.table.to_pylist(), strict=True):
            for name, ask in asks.items():
                result, suffix = (
                    expected(reference, row, name, row["options"] or ask, retry_limit),
                    f"_{name}" if name else "",
                )
                for column in ("status", "cause", "token_ids", "prompt_tokens", "completion_tokens"):
                    assert stored[column + suffix] == getattr(result, column), (limit, row["id"], name, column)
                samples = [
                    [one["text"] for one in many or ()] for many in (stored.get(f"samples{suffix}"), result.samples)
                ]
                assert samples[0] == samples[1]
                assert stored.get(f"choice_probs{suffix}") == pytest.approx(result.choice_probs, abs=1e-3)


def test_a_retry_of_asks_keeps_own_limits_fits_the_context_and_never_shortens(job, tmp_path):
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    write_shard(tmp_path / "in/a.parquet", text=["a", NEARLY_FULL, "b"], max_new_tokens=[2, None, None])
    settings = {"ask": {"x": "{text}", "y": "{text}?"}, "model": tiny.save(tmp_path / "model", model, tokenizer)}
    job(**settings, max_new_tokens=3)
    retried = job(**settings, retry_failed=True, max_new_tokens=40)
    assert retried.column("completion_tokens_y") == [2, CONTEXT - retried.column("prompt_tokens_y")[1], 40]
    table = retried.table
    assert job(**settings, retry_failed=True, max_new_tokens=4).table == table

    shardgen("report", retried.output, "-o", tmp_path / "a.html")
    tokens = sum(retried.column("completion_tokens_x") + retried.column("completion_tokens_y"))
    assert f"output tokens</dt><dd>{tokens}<" in (tmp_path / "a.html").read_text()
