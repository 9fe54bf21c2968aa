import asyncio
import http.client
import io
import json
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest
from aiohttp.test_utils import TestClient, TestServer
from click.testing import CliRunner

from shardgen import Generator, Request
from shardgen.cli import serve
from shardgen.cli.generate import _TextStreamer
from shardgen.cli.main import main
from shardgen.engine.continuous import ContinuousEngine
from shardgen.handler import EndpointHandler
from support import tiny
from support.jobs import COMMAND
from support.media import picture


def generate(model, *arguments):
    return CliRunner().invoke(main, ["generate", "--model", model, "--max-new-tokens", "20", *map(str, arguments)])


def test_generate_streams_what_a_job_would_answer(smolvlm_folder, tmp_path):
    picture().save(tmp_path / "a.png")
    (expected,) = Generator(smolvlm_folder, max_new_tokens=20).generate([Request("hi", image=picture())])
    assert (
        generate(smolvlm_folder, "hi", "--image", tmp_path / "a.png").stdout_bytes.decode()
        == expected.generated_text + "\n"
    )
    report = json.loads(generate(smolvlm_folder, "hi", "--image", tmp_path / "a.png", "--json").stdout)
    assert (report["text"], report["total_tokens"]) == (
        expected.generated_text,
        expected.prompt_tokens + expected.completion_tokens,
    )
    assert report["tokens_per_second"] == pytest.approx(
        1000 * report["completion_tokens"] / report["latency_ms"], rel=0.05
    )
    for arguments, message in [([" "], "empty"), (["a" * 2000], "too long"), (["a", "--top-p", 2], "up to 1")]:
        done = generate(smolvlm_folder, *arguments)
        assert done.exit_code == 2 and message in done.stderr and not done.stdout


def test_the_start_of_a_stop_string_is_held_back():
    typist = _TextStreamer(stream := io.StringIO(), ["\nEND"])
    for text in ("one", "one\nE", "one\nEN"):
        typist.show(text)
    typist.show("one", is_final=True)
    assert stream.getvalue() == "one\n"


def test_the_endpoint_handler(tmp_path, monkeypatch):
    model, processor = tiny.gemma4()
    tiny.gemma4_assistant(model).save_pretrained(tmp_path / "assistant")
    monkeypatch.setenv("SHARDGEN_MODEL", tiny.save(tmp_path / "target", model, processor))
    monkeypatch.setenv("SHARDGEN_DRAFTER", str(tmp_path / "assistant"))
    handler = EndpointHandler("unused")

    def call(inputs="hi", **parameters):
        before = handler._generator.savings["drafted_tokens"]
        (reply,) = handler({"inputs": inputs, "parameters": {"max_new_tokens": 9} | parameters})
        assert reply["generated_tokens"] < 2 or reply["use_mtp"] == (
            handler._generator.savings["drafted_tokens"] > before
        )
        return reply

    drafted, plain = call(do_sample=False), call(do_sample="false", use_mtp="False")
    assert (drafted["use_mtp"], plain["use_mtp"], plain["do_sample"], plain["temperature"]) == (
        True,
        False,
        False,
        None,
    )
    assert drafted["generated_text"] == plain["generated_text"] and plain["generated_tokens"] == 9
    sampled = call(seed=1)
    assert (sampled["do_sample"], sampled["temperature"]) == (True, 0.7)
    assert sampled["generated_text"] == call(seed=1, use_mtp=False)["generated_text"] != call(seed=2)["generated_text"]
    assert (
        call(raw=True, seed=1)["prompt_tokens"]
        == 3
        < call([{"role": "user", "content": "hi"}], seed=1)["prompt_tokens"]
    )
    parts = [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]
    for wrong in (
        {"inputs": ""},
        {"inputs": parts},
        {"inputs": "a" * 2000},
        {"use_mtp": "maybe"},
        {"temperature": -1},
        {"model": "x"},
        {"repetition_penalty": 1e-300},
    ):
        with pytest.raises(ValueError):
            call(**wrong)
    assert plain["finish_reason"] == "length"


@pytest.mark.slow
def test_the_recipe_for_inference_endpoints_answers_over_http(llama_folder):
    page = (Path(__file__).parents[2] / "docs/endpoints.md").read_text()
    arguments = re.search(r"\| container arguments \| `(.*?)`", page)[1]
    for old, new in (("/repository", llama_folder), ("0.0.0.0", "127.0.0.1"), ("8080", "0")):
        arguments = arguments.replace(old, new)
    with subprocess.Popen([COMMAND, *arguments.split()], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))

            def ask(body, path="/", **headers):
                connection = http.client.HTTPConnection(url.removeprefix("http://"))
                connection.request("POST" if body else "GET", path, body, headers)
                response = connection.getresponse()
                return response.status, json.load(response)

            status, (reply,) = ask(
                json.dumps({"inputs": "hi", "parameters": {"do_sample": False, "max_new_tokens": 5}})
            )
            (expected,) = Generator(llama_folder, max_new_tokens=5).generate([Request("hi")])
            assert (status, reply["generated_text"]) == (200, expected.generated_text)
            for body, message in [("{", "not JSON"), ("[" * 5000, "not JSON"), ('{"inputs": ""}', "inputs must be")]:
                status, reply = ask(body)
                assert status == 400 and message in reply["error"]
            assert ask("no gzip", **{"Content-Encoding": "gzip"})[0] == 400
            assert ask(None, "/health")[0] == 200
        finally:
            server.terminate()
    assert server.returncode == 0


def test_serve_drops_a_request_whose_client_has_gone(tmp_path, monkeypatch):
    working, steps, step = threading.Event(), [], ContinuousEngine.step

    def slow_step(engine):
        steps.append(working.set() or time.sleep(0.02))
        return step(engine)

    async def abandon(application):
        monkeypatch.setattr(ContinuousEngine, "step", slow_step)
        async with TestClient(TestServer(application)) as client:
            long = {"inputs": "a", "parameters": {"max_new_tokens": 900, "do_sample": False}}
            asked = [asyncio.create_task(client.post("/", json=long)) for _ in range(2)]
            await asyncio.to_thread(working.wait)
            for task in asked:
                task.cancel()
            return (await client.post("/", json={"inputs": "a", "parameters": {"max_new_tokens": 1}})).status

    def run_app(application, handler_cancellation, **_):
        assert handler_cancellation and asyncio.run(abandon(application)) == 200 and len(steps) < 900

    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id, model.lm_head.weight.data[tokenizer.eos_token_id] = None, 0
    monkeypatch.setattr(serve.web, "run_app", run_app)
    serve.serve_forever(str(tiny.save(tmp_path, model, tokenizer)), "127.0.0.1", 0)
