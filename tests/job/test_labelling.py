"""Choices, samples and log probabilities through a job's files, and OpenAI batch files in and out."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from shardgen import Generator, Request
from shardgen.engine import output_processor
from support import tiny
from support.jobs import prompts, shardgen, status_of, write_shard

pytestmark = pytest.mark.usefixtures("windows_fill")

HOT = {"temperature": 1, "n": 3}
ASKS = {"hot": {"prompt_template": "{prompt}", **HOT}, "kind": {"prompt_template": "{prompt}", "choice": ["x", "y"]}}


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
    before = job(**HOT, max_new_tokens=60)
    rows = before.table.to_pylist()
    assert list(rows[0]["samples"][0]) == ["text", "status", "finish_reason", "completion_tokens", "logprob"]
    assert before.end["completion_tokens"] == sum(one["completion_tokens"] for row in rows for one in row["samples"])
    assert before.end["prompt_tokens"] == sum(before.column("prompt_tokens")) > before.end["reused_prompt_tokens"]
    retried, whole = (
        job(**HOT, max_new_tokens=500, retry_failed=True),
        job(**HOT, max_new_tokens=500, output=tmp_path / "b"),
    )
    mixed = [row for row in rows if [one["status"] for one in row["samples"]][:2] == ["ok", "truncated"]]
    assert mixed and all(row["status"] == "truncated" and row["error"].startswith("sample 1") for row in mixed)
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
        CHAT | {"response_format": {"type": "json_object"}, "logit_bias": {}, "top_p": 0.5},
        {"prompt": "Once", "logprobs": 1, "temperature": 0},
        {
            "input": "hi",
            "text": {"format": {"type": "json_schema", "schema": schema}, "verbosity": "low"},
            "max_output_tokens": 20,
        },
        CHAT | {"n": 2, "temperature": 0},
        CHAT | {"logprobs": False, "n": 1, "stop": None},
    )
    outcome = job(model=folder, ignore_option="text.verbosity")
    assert json.loads(shardgen("plan", "--input", tmp_path / "in", "--model", folder, "--json").stdout)["bad_rows"] == 2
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


def test_several_answers_do_not_fit_a_line_of_openais_format(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    done = shardgen("export", job(ask={"one": "{prompt}", "two": "{prompt}!"}).output, "--format", "openai")
    assert done.exit_code == 2 and "one, two" in done.stderr and not done.stdout


def test_lines_follow_openais_api_and_vllms_options(job, tmp_path):
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None
    job = partial(job, model=(llama_folder := tiny.save(tmp_path / "model", model, tokenizer)))
    schema, tool = {"enum": [[1], [2]]}, {"type": "function", "function": {"name": "f"}}
    begun = [*CHAT["messages"], {"role": "assistant", "content": "It is"}]
    write_batch(
        tmp_path / "in/a.jsonl",
        CHAT | {"n": 3, "model": "any", "user": "me"},
        CHAT | {"guided_json": json.dumps(schema)},
        CHAT | {"guided_choice": ["a|b", " c"]},
        CHAT | {"structured_outputs": {"json": schema}},
        CHAT | {"structured_outputs": {"regex": "[0-9]{3}"}},
        {"messages": begun, "continue_final_message": True, "add_generation_prompt": False, "temperature": 0},
        {"prompt": "Once", "guided_regex": " up \\n"},
        CHAT | {"tools": [tool], "tool_choice": tool},
        CHAT | {"logit_bias": {"1": 5}},
        CHAT | {"structured_outputs": {"grammar": "root ::= 1"}},
        {"messages": begun},
    )
    outcome = job(max_new_tokens=8, token_ids=True)
    _, first, chosen, second, digits, _, completion, *_ = texts = outcome.column("generated_text")
    assert len({sample["text"] for sample in outcome.column("samples")[0]}) == 3
    assert {first, second} <= {"[1]", "[2]"} and chosen in ("a|b", " c") and re.fullmatch(r"\d{3}", digits)
    (prefixed,) = Generator(llama_folder, max_new_tokens=8, answer_prefix="It is").generate("hi")
    assert outcome.column("token_ids")[5] == prefixed.token_ids and "It is" not in texts[5] and completion == " up \n"
    assert outcome.column("cause")[7:] == ["option_unsupported"] * 3 + ["bad_messages"]
    assert "--ignore-option tool_choice --ignore-option tools" in outcome.column("error")[7]
    again = job(max_new_tokens=8, token_ids=True, retry_failed=True, ignore_option=["tools", "tool_choice"])
    assert again.column("status")[7:9] in (["ok", "invalid"], ["truncated", "invalid"])


def test_sampled_rows_that_repeat_an_id_and_a_prompt_differ_on_any_worker(job, tmp_path, llama_folder):
    for name in "ab":
        write_shard(tmp_path / f"in/{name}.parquet", id=[1, 1, 2], prompt=["hi", "hi", name])
    alone = job(temperature=1).column("generated_text")
    for index in (1, 0):
        shared = job(temperature=1, output=tmp_path / "b", shard_rows=1, worker_count=2, worker_index=index)
    assert len(set(alone)) == 6 and shared.column("generated_text") == alone
    twins = Generator(llama_folder, temperature=1, max_new_tokens=6).generate([Request("hi", id=1)] * 2)
    assert alone[0] == twins[0].generated_text != twins[1].generated_text and twins[1].id == 1


def test_a_flag_wins_over_a_lines_option_and_is_part_of_the_job(job, tmp_path):
    write_batch(path := tmp_path / "in/a.jsonl", *[CHAT | {"temperature": 1}] * 3)
    write_shard(tmp_path / "table/a.parquet", prompt=["hi"] * 3, temperature=[1] * 3, n=[2] * 3)
    table, hot = job(input=tmp_path / "table", output=tmp_path / "t"), job(seed=3)
    greedy = job(temperature=0, output=tmp_path / "greedy")
    assert len(set(hot.column("generated_text"))) == 3 and "no effect" not in remarks(hot)
    assert (
        greedy.column("generated_text") == table.column("generated_text") and "samples" not in table.table.schema.names
    )
    assert "--temperature replaces these options" in remarks(greedy)
    assert [job(**own).code for own in ({"seed": 3}, {"seed": 4}, {"seed": 3, "temperature": 0})] == [0, 2, 2]
    assert job(input=tmp_path / "table", output=tmp_path / "t", temperature=0).code == 0
    write_batch(path, *[CHAT | {"temperature": 2}] * 3)
    assert "has changed" in job(seed=3).end["error"]


def test_a_later_file_is_told_that_the_job_has_no_column_for_its_samples(job, tmp_path):
    write_batch(tmp_path / "in/a.jsonl", CHAT)
    job()
    write_batch(tmp_path / "in/b.jsonl", CHAT | HOT)
    outcome = job()
    assert "no column for the request's n" in outcome.column("error")[1] and job().code == 0
    assert status_of(outcome.output)["audit"]["ok"]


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
    assert job(**settings).code == 0 and status_of(outcome.output)["audit"]["ok"]


def test_the_report_of_a_large_job_has_its_most_doubtful_rows(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(90))
    monkeypatch.setattr(output_processor, "MIN_CHOICE_MASS", 0)  # a random model's choices hold next to nothing
    outcome = job(choice=["<b>", "abc"])
    monkeypatch.setattr("shardgen.tools.report.sample.MAX_CARDS", 20)
    monkeypatch.setattr("shardgen.tools.report.sample.MAX_DOUBTFUL_CARDS", 10)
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
