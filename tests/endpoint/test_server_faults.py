"""A server's faults are the job's, and only a request's own are its row's."""

import asyncio
import itertools
import random
import threading

import pytest
from aiohttp import web

from shardgen.endpoint import client
from support.chat_server import ChatServer, refusal
from support.jobs import names_in, prompts, run_command, write_shard

KEY = "sk-very/secret-key"
TEXTS = [text.strip() for text in prompts(200)]


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(client, "LONGEST_PAUSE_S", 0.05)
    write_shard(tmp_path / "in/a.parquet", prompt=TEXTS)
    with ChatServer() as server:
        yield server


def hang_up(request):
    request.transport.close()
    return web.Response()


FAULTS = {
    "500": lambda request: refusal(500),
    "502": lambda request: web.Response(status=502, text="<html>Bad Gateway</html>"),
    "404": lambda request: refusal(404),
    "hang up": hang_up,
    "no answer": lambda request: web.json_response({"choices": []}),
    "no JSON": lambda request: web.Response(text="<html>Log in</html>"),
}


@pytest.mark.parametrize("fault", [*FAULTS, "503", "429", "400"])
def test_a_server_that_goes_down_costs_no_row(ask, server, fault):
    respond = FAULTS.get(fault, lambda request: refusal(int(fault)))
    server.fault = lambda text, request: respond(request) if len(server.bodies) > 50 else None
    down = ask(store_retry_seconds=0.3)
    assert down.code == 1 and "still fails" in down.end["error"] and down.events.named("endpoint_retry")
    assert down.end["counts"]["ok"] == sum(down.end["counts"].values()) > 0
    server.fault = lambda text, request: None
    rest = ask()
    assert rest.column("generated_text") == TEXTS and rest.end["rows_generated"] == 200 - down.end["rows_generated"]


def test_a_server_that_restarts_is_waited_for_at_the_start_and_in_the_middle(ask, server):
    def restart_later(event):
        if event["event"] in ("job_start", "shard_start"):
            server.stop()
            threading.Timer(0.3, server.start).start()

    assert ask(on_event=restart_later).column("generated_text") == TEXTS


@pytest.mark.parametrize("fault", [*FAULTS, "403", "429"])
def test_a_request_that_always_fails_while_others_are_answered_is_that_rows(ask, server, fault):
    respond = FAULTS.get(fault, lambda request: refusal(int(fault)))
    server.fault = lambda text, request: respond(request) if text == TEXTS[7] else None
    statuses = ask().column("status")
    assert statuses.pop(7) == ("invalid" if fault == "403" else "error") and set(statuses) == {"ok"}
    server.fault = lambda text, request: None
    assert ask(retry_failed=True).column("generated_text") == TEXTS


def test_random_faults_cost_no_row(ask, server):
    rng = random.Random(0)
    server.fault = lambda text, request: (
        rng.choice([*FAULTS.values()])(request) if text != "Hello" and rng.random() < 0.05 else None
    )
    assert ask().column("generated_text") == TEXTS


def test_a_request_that_hangs_is_sent_again(ask, server):
    turns = itertools.count()
    server.fault = lambda text, request: asyncio.sleep(99) if text == TEXTS[7] and not next(turns) else None
    assert ask(stall_seconds=1).column("generated_text") == TEXTS


def test_retry_after_is_obeyed_though_it_is_longer_than_the_retry_time(ask, server):
    server.fault = lambda text, request: refusal(429, **{"Retry-After": "1"}) if len(server.bodies) == 5 else None
    assert ask(store_retry_seconds=0.1, endpoint_concurrency=1, limit=9).code == 0
    assert server.times[5] - server.times[4] >= 1


def test_concurrency_rises_to_its_limit_and_falls_to_what_the_server_takes(ask, server, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(900))
    gate = asyncio.Event()

    async def hold_until_full(text, request):
        """The first answers let the limit grow."""
        gate.set() if server.open == 150 else None
        await (gate.wait() if len(server.bodies) > 400 else asyncio.sleep(0.2))

    server.fault = hold_until_full
    assert ask(endpoint_concurrency=150, stall_seconds=20).code == 0 and server.peak == 150
    server.seconds, server.fault, before = (
        0.02,
        lambda text, request: refusal(429) if server.open > 20 else None,
        len(server.bodies),
    )
    assert set(ask(output=tmp_path / "small").column("status")) == {"ok"} and len(server.bodies) - before < 1.25 * 900


def test_a_wrong_key_exits_2_and_no_key_is_shown_or_stored(server, tmp_path):
    flags = ["--input", tmp_path / "in", "--model", "a", "--endpoint", f"{server.url}?secret=hidden", "--workers", 2]
    server.fault = lambda text, request: refusal(401, f"Incorrect key: {request.headers.get('Authorization')}")
    wrong, none = (run_command(tmp_path / "out", *flags, env=env) for env in ({"SHARDGEN_API_KEY": KEY}, {}))
    assert (wrong.code, none.code) == (2, 2) and "set SHARDGEN_API_KEY" in none.end["error"]
    server.fault = lambda text, request: refusal(400, request.headers["Authorization"]) if text == TEXTS[0] else None
    done = run_command(tmp_path / "out", *flags, env={"SHARDGEN_API_KEY": f"{KEY}\n"})
    assert done.code == 0 and f"Bearer {KEY}" in server.keys and "[the key]" in done.column("error")[0]
    stored = b"".join((done.output / name).read_bytes() for name in names_in(done.output)).decode("latin-1")
    everything = "".join([stored, *(f"{one.events} {one.stderr}" for one in (wrong, done))])
    assert "secret-key" not in everything and "hidden" not in everything


def test_the_key_goes_to_no_other_host(ask, server, monkeypatch, web):
    monkeypatch.setenv("SHARDGEN_API_KEY", KEY)
    monkeypatch.setenv("http_proxy", web.url)
    monkeypatch.setenv("no_proxy", "")
    with ChatServer() as other:
        server.fault = lambda text, request: refusal(307, Location=f"{other.url}/chat/completions")
        assert ask().code == 2 and not other.bodies and not web.asked


@pytest.mark.parametrize(("status", "words"), [(404, "ends like /v1"), (400, "even a trial request"), (403, "403")])
def test_a_wrong_address_or_model_exits_2_before_any_row(ask, server, status, words):
    server.fault = lambda text, request: refusal(status)
    outcome = ask()
    assert outcome.code == 2 and words in outcome.end["error"] and len(server.bodies) == 1


def test_a_stop_ends_a_wait_for_the_server(ask, server):
    server.fault = lambda text, request: asyncio.sleep(99)
    assert ask(deadline=0.5).code == 75
    server.fault = lambda text, request: asyncio.sleep(99) if len(server.bodies) > 60 else None
    stopped = ask(deadline=2)
    assert stopped.code == 75 and 0 < stopped.end["rows_generated"] < 200


def test_a_key_that_is_revoked_in_the_middle_exits_2(ask, server):
    server.fault = lambda text, request: refusal(403) if len(server.bodies) > 50 else None
    assert ask().code == 2


def test_a_queue_that_is_too_long_costs_no_row(ask, server):
    slot = asyncio.Lock()

    async def one_at_a_time(text, request):
        async with slot:
            await asyncio.sleep(0.1)

    server.fault = one_at_a_time
    outcome = ask(stall_seconds=1, limit=40)
    assert outcome.column("generated_text") == TEXTS[:40] and outcome.events.named("endpoint_retry")
