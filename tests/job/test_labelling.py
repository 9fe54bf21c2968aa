"""Choices, samples and log probabilities through a job's files, and OpenAI batch files in and out."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from shardgen import Generator, Request
from shardgen.cli.main import main
from shardgen.tools.report import sample
from support import tiny
from support.jobs import prompts, status_of, write_shard

HOT = {"temperature": 1, "n": 3}
ASKS = {"hot": {"prompt_template": "{prompt}", **HOT}, "kind": {"prompt_template": "{prompt}", "choice": ["x", "y"]}}


def shardgen(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def rounded(value):
    """Log probabilities differ in their last digits between batches."""
    if isinstance(value, dict):
        return {key: rounded(inner) for key, inner in value.items()}
    return list(map(rounded, value)) if isinstance(value, list) else pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("settings", [{"choice": ["x", "yy"]}, HOT | {"token_ids": True}, {"ask": ASKS}], ids=list)
def test_results_are_the_same_through_checkpoints_and_workers(job, tmp_path, settings):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(39), None])
    job = partial(job, top_logprobs=2, **settings)

    def stop(event):
        if event["event"] == "checkpoint":
            raise KeyboardInterrupt

    assert job(stop, batch_size=2, checkpoint_seconds=0).code and 0 < status_of(tmp_path / "out")["rows_done"] < 40
    resumed = job()
    for index in (0, 1):
        shared = job(output=tmp_path / "b", shard_rows=16, worker_count=2, worker_index=index)
    assert resumed.table.to_pylist() == rounded(shared.table.to_pylist()) and status_of(resumed.output)["audit"]["ok"]
    assert resumed.column("logprob")[0] < 0 and resumed.column("logprob")[-1] is None
    assert job(top_logprobs=1).code == job(choice=["y"], n=1, ask={}).code == 2


def test_samples_are_counted_and_retried(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(12))
    before = job(**HOT, max_new_tokens=20)
    rows = before.table.to_pylist()
    assert list(rows[0]["samples"][0]) == ["text", "status", "finish_reason", "completion_tokens", "logprob"]
    assert before.end["completion_tokens"] == sum(one["completion_tokens"] for row in rows for one in row["samples"])
    assert before.end["prompt_tokens"] == sum(before.column("prompt_tokens")) > before.end["reused_prompt_tokens"]
    retried, whole = (
        job(**HOT, max_new_tokens=500, retry_failed=True),
        job(**HOT, max_new_tokens=500, output=tmp_path / "b"),
    )
    assert {row["status"] for row in rows} == {"ok", "truncated"}
    for old, new, full in zip(rows, retried.table.to_pylist(), whole.table.to_pylist(), strict=True):
        assert new == (old if old["status"] == "ok" else full)


def write_batch(path, *bodies):
    path.parent.mkdir(exist_ok=True)
    urls = (
        "completions" if "prompt" in body else "responses" if "input" in body else "chat/completions" for body in bodies
    )
    lines = ({"custom_id": f"r{n}", "url": f"/v1/{url}", "body": bodies[n]} for n, url in enumerate(urls))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


CHAT = {"messages": [{"role": "user", "content": "hi"}]}


def remarks(outcome):
    return " | ".join(event["message"] for event in outcome.events if "message" in event)


def test_a_batch_file_is_obeyed_and_its_export_parses_with_openais_types(job, tmp_path):
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None
    folder, schema = tiny.save(tmp_path / "model", model, tokenizer), {"enum": [["é"]]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
    write_batch(
        tmp_path / "in/a.jsonl",
        CHAT | {"temperature": 1, "seed": -1, "n": 2, "logprobs": True, "top_logprobs": 2, "presence_penalty": 0},
        CHAT | {"response_format": form, "max_tokens": 20, "logprobs": True},
        CHAT | {"response_format": {"type": "json_object"}, "logit_bias": {"1": 5}, "top_p": 0.5},
        {"prompt": "Once", "logprobs": 1},
        {
            "input": "hi",
            "text": {"format": {"type": "json_schema", "schema": schema}, "verbosity": "low"},
            "max_output_tokens": 20,
        },
        CHAT | {"n": 2},
        CHAT | {"logprobs": False, "n": 1, "stop": None},
    )
    outcome = job(model=folder)
    assert "not used: logit_bias, text.verbosity" in remarks(outcome) and "a request's top_p has no effect" in remarks(
        outcome
    )
    plan = json.loads(shardgen("plan", "--input", tmp_path / "in", "--model", folder, "--json").stdout)
    assert plan["bad_rows"] == 1 and any("top_p" in warning for warning in plan["warnings"])
    lines = list(map(json.loads, shardgen("export", outcome.output, "--format", "openai").stdout.splitlines()))
    assert [line["custom_id"] for line in lines] == [f"r{n}" for n in range(7)] and len(
        {line["id"] for line in lines}
    ) == 7
    failed = lines.pop(5)
    assert (
        failed["response"] is None and failed["error"]["code"] == "bad_value" and "greedy" in failed["error"]["message"]
    )
    assert all(line["error"] is None and line["response"]["status_code"] == 200 for line in lines)
    kinds = [ChatCompletion] * 3 + [Completion, Response, ChatCompletion]
    sampled, valid, begun, raw, response, plain = (
        kind.model_validate(line["response"]["body"], strict=True) for kind, line in zip(kinds, lines, strict=True)
    )
    request = Request("hi", id="r0", temperature=1, seed=2**63 - 1, n=2, logprobs=True, max_new_tokens=6)
    for choice, expected in zip(sampled.choices, Generator(folder).generate([request])[0].samples, strict=True):
        assert choice.message.content == expected["text"] and len(choice.logprobs.content[0].top_logprobs) == 2
        assert [one.logprob for one in choice.logprobs.content] == rounded(expected["token_logprobs"])
    assert sampled.usage.completion_tokens == 12 and sampled.choices[0].finish_reason == "length"
    assert (
        valid.choices[0].message.content == response.output_text == '["é"]' and valid.choices[0].finish_reason == "stop"
    )
    assert bytes(byte for one in valid.choices[0].logprobs.content for byte in one.bytes).decode() == '["é"]<|im_end|>'
    assert begun.choices[0].message.content.startswith("{") and plain.choices[0].logprobs is None
    logprobs = raw.choices[0].logprobs
    assert logprobs.top_logprobs == [
        dict([pair]) for pair in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]


def test_an_export_of_several_answers_has_the_first_ones_own_status(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"], other=[None])
    outcome = job(ask={"kind": ASKS["kind"], "more": "{other}"}, max_failed=1)
    done = shardgen("export", outcome.output, "--format", "openai")
    (choice,) = json.loads(done.stdout)["response"]["body"]["choices"]
    assert outcome.column("status") == ["invalid"] and choice["finish_reason"] == "stop" and "not more" in done.stderr


def test_a_flag_wins_over_a_lines_option_and_is_part_of_the_job(job, tmp_path):
    write_batch(path := tmp_path / "in/a.jsonl", *[CHAT | {"temperature": 1}] * 3)
    write_shard(tmp_path / "table/a.parquet", prompt=["hi"] * 3, temperature=[1] * 3, n=[2] * 3)
    table, hot = job(input=tmp_path / "table", output=tmp_path / "t"), job(seed=3)
    greedy = job(temperature=0, output=tmp_path / "greedy")
    assert len(set(hot.column("generated_text"))) == 3 and "no effect" not in remarks(hot)
    assert (
        greedy.column("generated_text") == table.column("generated_text") and "samples" not in table.table.schema.names
    )
    assert "not used, as --temperature decides: temperature" in remarks(greedy)
    assert [job(**own).code for own in ({"seed": 3}, {"seed": 4}, {"seed": 3, "temperature": 0})] == [0, 2, 2]
    assert job(input=tmp_path / "table", output=tmp_path / "t", temperature=0).code == 0
    write_batch(path, *[CHAT | {"temperature": 2}] * 3)
    assert "has changed" in job(seed=3).end["error"]


def test_a_later_file_is_told_that_the_job_has_no_column_for_its_samples(job, tmp_path):
    write_batch(tmp_path / "in/a.jsonl", CHAT)
    job()
    write_batch(tmp_path / "in/b.jsonl", CHAT | HOT)
    outcome = job()
    assert "no column for that; choose another --output: n" in remarks(outcome) and job().code == 0
    assert len(set(outcome.column("generated_text"))) == 2 and status_of(outcome.output)["audit"]["ok"]


def test_a_batch_job_that_the_first_release_began_obeys_the_options_of_the_rest(job, tmp_path):
    """That release has answered the first two of four equal lines, greedily."""
    release = Path(__file__).parents[1] / "format"
    folder = shutil.copytree(release / "ecff41c/options", tmp_path / "old", copy_function=shutil.copy)
    settings = {"input": folder / "input", "output": folder / "output", "model": release / "1/model"}
    outcome = job(**settings)
    texts, fresh = (
        outcome.column("generated_text"),
        job(**settings | {"output": tmp_path / "b"}).column("generated_text"),
    )
    assert outcome.end["rows_generated"] == 2 and texts[0] == texts[1] != fresh[0] and texts[2:] == fresh[2:]
    assert "no column" in remarks(outcome) and job(**settings).code == 0 and status_of(outcome.output)["audit"]["ok"]


def test_the_report_of_a_large_job_has_its_most_doubtful_rows(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(90))
    outcome = job(choice=["<b>", "abc"])
    monkeypatch.setattr(sample, "MAX_CARDS", 20)
    monkeypatch.setattr(sample, "MAX_DOUBTFUL_CARDS", 10)
    shardgen("report", outcome.output, "-o", tmp_path / "a.html")
    page, shares = (tmp_path / "a.html").read_text(), outcome.column("choice_probs")
    shown = set(map(int, re.findall(r"<bdi>a.parquet:(\d+)</bdi>", page)))
    assert len(shown) == page.count("<bdi>&lt;b&gt;</bdi>") == 20
    assert shown > set(sorted(range(90), key=lambda row: max(shares[row]))[:10])


def test_generate_shows_what_was_asked_for(llama_folder):
    generate = partial(shardgen, "generate", "hi", "--model", llama_folder, "--max-new-tokens", 3)
    chosen = generate("--choice=a", "--choice=b", "--top-logprobs=2")
    assert chosen.stdout in ("a\n", "b\n") and len(re.findall(r"^ +-?\d+\.\d+  ", chosen.stderr, re.M)) == 4
    report = json.loads(generate("--n=2", "--temperature=1", "--json").stdout)
    assert generate("--n=2", "--temperature=1").stdout == "\n\n".join(one["text"] for one in report["samples"]) + "\n"
    assert generate("--n=2").exit_code == 2
