"""What a server gets, and what is made of its replies."""

import base64
import io
import json
import subprocess
import sys

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from PIL import Image
from pydantic import TypeAdapter

from shardgen import JobSpec
from support.chat_server import ChatServer, refusal, reply
from support.documents import pdf
from support.jobs import prompts, put, shardgen, status_of, write_shard
from support.media import clip, encoded, picture, tones, wav
from support.reports import articles, report

PROTOCOL = TypeAdapter(CompletionCreateParamsNonStreaming)


@pytest.fixture
def server():
    """Every chat request must be one that OpenAI's own types allow, with no other key."""
    with ChatServer() as server:
        yield server
    for body in (body for body in server.bodies if "messages" in body):
        assert body.keys() <= CompletionCreateParamsNonStreaming.__annotations__.keys()
        for message in PROTOCOL.validate_python(body)["messages"]:
            list(message["content"])  # which pydantic checks only as it is read


def media_in(body):
    parts = [part for part in body["messages"][-1]["content"] if isinstance(part, dict) and part["type"] != "text"]
    texts = (
        part["image_url"]["url"].partition(",")[2] if "image_url" in part else part["input_audio"]["data"]
        for part in parts
    )
    return list(map(base64.b64decode, texts))


def sent(server, text):
    (body,) = (
        body
        for body in server.bodies
        if isinstance(content := body["messages"][-1]["content"], list) and content[-1].get("text") == text
    )
    return media_in(body)


def test_a_job_resumes_reports_and_exports_and_may_move_to_another_address(ask, server, tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(30))
    assert ask(limit=10).end["completion_tokens"] == 30
    with ChatServer() as other:
        rest = ask(endpoint=f"{other.url}/chat/completions/")
    assert rest.column("generated_text") == [text.strip() for text in prompts(30)] and len(other.bodies) == 21
    assert status_of(rest.output)["audit"]["ok"] and articles(report(rest.output))
    assert len(shardgen("export", rest.output, "--format", "openai").stdout.splitlines()) == 30
    assert not [path for path in rest.output.glob("_shardgen/manifest/*") if "127.0.0.1" in path.read_text()]
    assert "model (--model) was" in ask(model="other").end["error"] and "with an endpoint" in job().end["error"]


def test_no_torch_is_loaded(server, tmp_path):
    put(
        tmp_path / "in",
        {"a.png": encoded(picture()), "b.pdf": pdf("a"), "c.wav": wav(tones()), "d.mkv": clip([picture()])},
    )
    spec = {
        "input": "in",
        "output": "out",
        "model": "a",
        "endpoint": server.url,
        "prompt": "1",
        "json_schema": {"type": "integer"},
    }
    code = f"import sys, shardgen as s; s.run_job(s.JobSpec(**{spec}))"
    code += "; print({'torch', 'transformers'} & set(sys.modules))"
    *_, end, loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).splitlines()
    assert json.loads(end)["counts"]["ok"] == 4 and loaded == "set()"


def test_media_is_upright_shrunk_and_without_metadata(ask, server, tmp_path, web):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "a camera's maker"})
    web.files["/a"] = encoded(picture(), "WEBP", lossless=True)
    images = [
        encoded(picture(size=(3000, 2000)), "JPEG", exif=exif, comment=b"maker"),
        f"{web.url}/a".encode(),
        b"broken",
        None,
    ]
    videos = [None, None, None, clip([picture(n, (640, 480)) for n in range(6)], rate=1)]
    write_shard(tmp_path / "in/a.parquet", prompt=["large", "small", "broken", "clip"], image=images, video=videos)
    outcome = ask(max_image_tokens=600, max_video_tokens=300, max_frames=3, allow_host=web.host)
    assert outcome.column("status") == ["ok", "ok", "invalid", "ok"]
    (large,), (small,), frames = (sent(server, text) for text in ("large", "small", "clip"))
    assert Image.open(io.BytesIO(large)).size == (640, 960) and b"maker" not in large
    assert Image.open(io.BytesIO(small)).tobytes() == picture().tobytes()
    assert [Image.open(io.BytesIO(frame)).size for frame in frames] == [(369, 277)] * 3


def test_parts_and_steps_work_as_with_a_model(ask, server, tmp_path):
    put(tmp_path / "in", {"a.pdf": pdf("one", None, "three"), "b.wav": wav(tones(0, 40)), "c.png": encoded(picture())})
    asks = {
        "first": {"prompt_template": "part {part.index?}", "when": "media.width != 48"},
        "second": {"prompt_template": "after {generated_first}", "follows": "first", "reject": "part 2", "attempts": 2},
    }
    outcome = ask(ask=asks)
    assert outcome.column("generated_second") == ["after part 0\n\nafter part 2", "after part 0\n\nafter part 1", None]
    assert outcome.column("status") == ["rejected", "ok", "skipped"]
    again = [body for body in server.bodies if body["messages"][-1]["content"] == "after part 2"]
    assert [(body["temperature"], len(body["messages"])) for body in again] == [(0, 3), (0.7, 3)]
    sounds = [
        data
        for body in server.bodies[3:]
        if len(body["messages"]) == 1
        for data in media_in(body)
        if data[:4] == b"RIFF"
    ]
    assert sum(len(data) - 44 for data in sounds) == 2 * 40 * 16000


def test_each_sample_has_a_seed_of_its_own_that_a_rerun_repeats(ask, server, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["same", "same"])
    seeds = []
    for name in "ab":
        assert list(map(len, ask(output=tmp_path / name, n=3, temperature=1).column("samples"))) == [3, 3]
        seeds.append({body["seed"] for body in server.bodies if "seed" in body})
    assert len(seeds[0]) == 6 and seeds[0] == seeds[1]


@pytest.mark.parametrize(
    ("response", "settings", "expected"),
    [
        (lambda: reply(" a ", "length"), {}, {"status": "truncated", "generated_text": "a", "finish_reason": "length"}),
        (lambda: reply(None), {}, {"status": "empty"}),
        (lambda: reply("a", "content_filter"), {}, {"status": "invalid", "cause": "refused"}),
        (lambda: reply(None, message={"refusal": "I cannot"}), {}, {"error": "the server refused it: I cannot"}),
        (lambda: reply("b", message={"reasoning_content": "a"}), {}, {"generated_text": "b", "reasoning": "a"}),
        (lambda: reply("<think>a</think> b"), {}, {"generated_text": "b", "reasoning": "a"}),
        (lambda: reply("a</think> b", "eos_token"), {}, {"generated_text": "b", "reasoning": "a", "status": "ok"}),
        (lambda: reply("a END b", "length"), {"stop": "END"}, {"generated_text": "a", "finish_reason": "stop"}),
        (lambda: reply("a\ud800"), {}, {"generated_text": "a?"}),
        (lambda: reply('"a"'), {"json_schema": {"type": "integer"}}, {"status": "error", "cause": "json_schema"}),
        (lambda: reply("3"), {"json_schema": {"type": "integer"}}, {"status": "ok", "parsed": 3}),
        (lambda: refusal(400, "maximum context length is 8"), {}, {"status": "invalid", "cause": "context_length"}),
        (lambda: refusal(413), {}, {"status": "invalid", "cause": "refused"}),
    ],
)
def test_a_reply_becomes_the_rows_status(ask, server, tmp_path, response, settings, expected):
    write_shard(tmp_path / "in/a.parquet", prompt=["row"])
    server.fault = lambda text, request: response() if text == "row" else None
    assert expected.items() <= ask(max_failed=1, **settings).table.to_pylist()[0].items()


def test_log_probabilities_are_stored_or_the_job_is_refused(ask, server, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["row"])
    assert "the server does not give them" in ask(logprobs=True).end["error"]
    tops = [{"token": "b", "logprob": -2.0}, {"token": "?", "bytes": [0xE2], "logprob": -0.5}]
    server.fault = lambda text, request: reply("a", logprobs={"content": [tops[1] | {"top_logprobs": tops}] * 2})
    (row,) = ask(top_logprobs=1).table.to_pylist()
    assert (row["logprob"], row["tokens"]) == (-1, ["bytes:\\xe2"] * 2)
    assert row["top_logprobs"][0] == [{"token": "bytes:\\xe2", "token_id": None, "logprob": -0.5}]
    plain = {"tokens": ["a"], "token_logprobs": [-1.0], "top_logprobs": [{"b": -3.0, "a": -1.0}]}
    server.fault = lambda text, request: reply("a", logprobs=plain)
    (row,) = ask(output=tmp_path / "raw", raw=True, top_logprobs=2).table.to_pylist()
    assert [one["token"] for one in row["top_logprobs"][0]] == ["a", "b"] and server.bodies[-1]["prompt"] == "row"


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 5},
        {"choice": ["a", "b"]},
        {"token_ids": True},
        {"dtype": "bfloat16"},
        {"batch_size": 4},
        {"ask": {"a": {"prompt": "b", "answer_prefix": "c"}}},
    ],
    ids=str,
)
def test_what_the_protocol_cannot_express_is_refused(settings):
    with pytest.raises(
        ValueError, match=f"{next(iter(settings)).replace('ask', 'answer_prefix')}.*cannot be used with"
    ):
        JobSpec(input="a", output="b", model="c", endpoint="http://127.0.0.1:1/v1", **settings)


def test_a_lines_options_are_sent_or_its_row_is_invalid(ask, server, tmp_path):
    options = [{"presence_penalty": 1, "max_tokens": 3}, {"top_k": 3}, {"guided_regex": "a+"}]
    bodies = [{"messages": [{"role": "user", "content": "Hi"}], **own} for own in options]
    put(
        tmp_path / "in",
        {
            "a.jsonl": [
                {"custom_id": str(n), "url": "/v1/chat/completions", "body": body} for n, body in enumerate(bodies)
            ]
        },
    )
    assert ask(max_failed=1).column("cause") == [None, "option_unsupported", "option_unsupported"]
    assert options[0].items() <= server.bodies[-1].items()


def test_a_model_that_wants_max_completion_tokens_gets_that(ask, server, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server.fault = lambda text, request: refusal(400, message) if "max_tokens" in server.bodies[-1] else None
    assert ask().column("status") == ["ok"] and server.bodies[-1]["max_completion_tokens"] == 6
