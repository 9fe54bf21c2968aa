"""Downloads from real servers on loopback."""

import gzip
import json
import os
import pickle
import socket
import zlib
from concurrent.futures import wait
from contextlib import closing, contextmanager

import pytest

from shardgen import Generator, Request
from shardgen.errors import BadJobError, InvalidRowError, JobError
from shardgen.executors import launch
from shardgen.fetch import download, fetcher, links, slots
from shardgen.fetch.fetcher import Fetcher
from shardgen.fetch.links import IN_MEMORY_BYTES, Body, Link
from shardgen.fetch.refusals import PrivateAddressError, require_public
from shardgen.llm import prefetch
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from support.jobs import Events, write_shard
from support.media import noise_clip, picture
from support.web import PICTURE, WebServer


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(download, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(slots, "MIN_OVERDUE_S", 0.1)
    monkeypatch.setattr(slots, "FIRST_DURATIONS_S", [0.02])


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def other():
    with WebServer() as server:
        yield server


@contextmanager
def fetching(urls, stores=None, is_own=False, **settings):
    with closing(Fetcher(GeneratorSettings(**{"allow_host": "127.0.0.1"} | settings), stores or Stores())) as stage:
        yield stage, [stage.fetch([Link(url, "image", is_own)]) for url in urls]


def outcome_of(stage, future):
    with stage.taking(future.result(60)) as downloads:
        (outcome,) = downloads.values()
        return outcome.open().read() if isinstance(outcome, Body) else outcome.message


def fetch(*urls, **settings):
    with fetching(urls, **settings) as (stage, futures):
        return [outcome_of(stage, future) for future in futures]


def test_only_allowed_hosts_are_contacted(web, other):
    direct, redirected = f"{web.url}/a.png", f"{web.url}/to/{other.url}/a.png"
    assert "--allow-host 127.0.0.1" in fetch(direct, allow_host=other.host)[0]
    assert "a private address" in fetch(direct, allow_host="*")[0] and not web.asked
    refused = fetch(
        redirected, f"{web.url}/to/file:///a.png", f"{web.url}/to/http://a@{web.host}/", allow_host=web.host
    )
    assert all("redirects" in message for message in refused) and not other.asked
    assert "a private address" in fetch(redirected, allow_host=[web.host, "*"])[0] and not other.asked
    assert fetch(direct, redirected, allow_host=[web.host, other.host]) == [PICTURE] * 2


@pytest.mark.parametrize(
    ("path", "message", "tries"),
    [
        ("404/a", "answers 404", 1),
        ("503/a", "answers 503", 4),
        ("hang/a", "timed out after 0.3 s", 1),
        ("drip/a", "timed out after 0.3 s", 1),
        ("huge/a", "too large", 1),
        ("busy/3600/a", "asks to wait 3600 s", 1),
        ("to/", "answers 302", 1),
        ("to/again", "redirects over 10 times", 11),
    ],
)
def test_a_download_that_fails_says_why(web, path, message, tries):
    assert message in fetch(f"{web.url}/{path}", fetch_timeout=0.3, fetch_retries=3)[0] and len(web.asked) == tries


def test_a_cut_download_is_tried_again_and_retry_after_holds_the_whole_host(web):
    assert fetch(f"{web.url}/cut/a") == [PICTURE]
    assert fetch(f"{web.url}/busy/1/a", f"{web.url}/next", fetch_per_host=1) == [PICTURE] * 2
    refused, again = web.times("busy")
    assert min(again, *web.times("next")) - refused >= 1


def test_a_url_is_sent_as_it_was_signed_with_the_user_agent_and_no_login(web, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    fetch(f"{web.url}/a%2Fb/é c.png?sig=a%2Bb%3D&x=%7E#part", user_agent="Ours/1")
    ((path, _, _, headers),) = web.asked
    assert path == "/a%2Fb/%C3%A9%20c.png?sig=a%2Bb%3D&x=%7E"
    assert headers["User-Agent"] == "Ours/1" and "Authorization" not in headers


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_in_the_environment_is_used(web, other, monkeypatch, variable):
    monkeypatch.setenv(variable, web.url)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(f"{other.url}/a.png") == [PICTURE] and not other.asked


@pytest.mark.parametrize(("settings", "peak"), [({}, 4), ({"fetch_per_host": 2}, 2), ({"fetch_per_host": 99}, 6)])
def test_caps_hold_and_connections_are_used_again(web, monkeypatch, settings, peak):
    monkeypatch.setattr(slots, "MIN_OVERDUE_S", 60)
    fetch(*(f"{web.url}/slow/{n}" for n in range(40)), fetch_concurrency=6, **settings)
    assert 1 < web.peak <= peak and len({asked.port for asked in web.asked}) <= 2 * peak


def test_more_hangs_than_slots_hold_up_no_other_download(web):
    urls = [f"{web.url}/{'slow' if n % 10 else 'hang'}/{n}" for n in range(100)]
    with fetching(urls, fetch_concurrency=8, fetch_timeout=600) as (stage, futures):
        assert [outcome_of(stage, future) for n, future in enumerate(futures) if n % 10] == [PICTURE] * 90
        assert not any(future.done() for future in futures[::10])


def test_a_host_that_is_down_keeps_its_cap_and_is_given_up_only_if_others_answer(web, other, monkeypatch):
    monkeypatch.setattr(slots, "MIN_TIMEOUTS", 4)
    dead = [f"{web.url}/hang/{n}" for n in range(40)]
    *failures, last = fetch(*dead, f"{other.url}/a.png", fetch_concurrency=4, fetch_timeout=0.3)
    assert last == PICTURE and "its host is down" in failures[-1] and len(web.asked) < 20
    assert all("timed out after" in text for text in fetch(*dead[:10], fetch_concurrency=4, fetch_timeout=0.1))


def test_downloads_pause_while_much_waits_to_be_decoded(web, monkeypatch):
    monkeypatch.setattr(fetcher, "MAX_WAITING_BYTES", 3 * len(PICTURE))
    with fetching([f"{web.url}/{n}.png" for n in range(30)], fetch_concurrency=2) as (stage, futures):
        assert len(wait(futures, timeout=0.5).done) < 8
        assert [outcome_of(stage, future) for future in futures] == [PICTURE] * 30


def test_a_large_body_waits_in_a_file_and_can_go_to_another_process(web):
    web.files["/big"] = data = bytes(range(256)) * (IN_MEMORY_BYTES // 100)
    with fetching([f"{web.url}/big"] * 3) as (stage, futures), stage.taking(futures[2].result(60)) as downloads:
        (body,) = downloads.values()
        assert body._file and pickle.loads(pickle.dumps(body)).open().read() == data and len(web.asked) == 1


def test_the_inputs_own_server_is_waited_for_like_a_store(web):
    stores = Stores(0.2, (events := Events()).__call__)
    assert "404" in fetch(f"{web.url}/404/a", stores=stores, is_own=True, allow_host=())[0]
    with pytest.raises(JobError, match=r"503/a still fails"):
        fetch(f"{web.url}/503/a?secret", stores=stores, is_own=True, allow_host=())
    assert events.named("store_retry") and "secret" not in repr(events)


def test_urls_anywhere_in_a_request_give_the_answers_of_their_bytes(web, smolvlm_folder):
    web.files["/a.mkv"] = clip = noise_clip()

    def requests(image, video):
        parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "hi"}]
        in_columns = [{"images": [image, picture(1)]}, {"video": video}, {"videos": [[image, image]]}]
        return [Request(messages=[{"role": "user", "content": parts}]), *(Request("hi", **own) for own in in_columns)]

    generator = Generator(smolvlm_folder, max_new_tokens=4, allow_host=web.host)
    results = generator.generate(requests(f"{web.url}/a.png", f"{web.url}/a.mkv"))
    assert results == generator.generate(requests(PICTURE, clip)) and all(result.token_ids for result in results)


def test_a_job_saves_its_other_rows_while_a_url_hangs_and_is_not_stalled(
    job, web, tmp_path, smolvlm_folder, monkeypatch
):
    monkeypatch.setattr(prefetch, "FILLING_S", 0.05)
    monkeypatch.setattr(launch, "LOG_PROGRESS_S", 0.02)
    urls = [f"{web.url}/{'404' if n % 3 == 1 else 'ok' if n % 20 else 'hang'}/{n}" for n in range(60)]
    write_shard(tmp_path / "in/a.parquet", image=urls)
    saved, stalls, hanging = [], [], sum("hang" in url for url in urls)

    def watch(event):
        saved.extend([event["rows"]] if event["event"] == "checkpoint" else [])
        if event["event"] == "progress" and sum(saved) == 60 - hanging and not web.released.is_set():
            stalls.append(event["stalled_s"])
            if len(stalls) == 20:
                web.released.set()

    settings = {"model": smolvlm_folder, "prompt": "look", "allow_host": web.host, "checkpoint_seconds": 0}
    outcome = job(watch, **settings, max_new_tokens=1, processor_option={"do_image_splitting": False})
    assert outcome.code == 0 and stalls[5:] == [0] * 15
    assert [status == "invalid" for status in outcome.column("status")] == ["/404/" in url for url in urls]


def test_a_host_that_only_refuses_is_given_up(web, other, monkeypatch):
    monkeypatch.setattr(download, "told_to_wait", lambda headers: 0.05)
    *failures, last = fetch(*(f"{web.url}/429/{n}" for n in range(200)), f"{other.url}/a.png", fetch_concurrency=4)
    assert last == PICTURE and "answered 429 after each" in failures[-1] and len(web.asked) < 40


def test_hangs_in_all_of_a_hosts_slots_hold_it_up_only_if_its_cap_was_given(web):
    urls = [f"{web.url}/{'hang' if n < 3 else 'slow'}/{n}" for n in range(20)]
    with fetching(urls, fetch_concurrency=4, fetch_timeout=600) as (stage, futures):
        assert [outcome_of(stage, future) for future in futures[3:]] == [PICTURE] * 17
    with fetching(urls, fetch_per_host=3, fetch_timeout=600) as (stage, futures):
        assert not wait(futures, timeout=0.5).done


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxys_refusal_is_the_jobs_fault(web, other, monkeypatch, scheme):
    monkeypatch.setenv("all_proxy", web.url)
    web.refusal = 407
    with pytest.raises(BadJobError, match="the proxy answers 407"):
        fetch(f"{scheme}://{other.host}/a.png")


def test_a_pattern_allows_no_private_address_however_it_is_reached(web, monkeypatch):
    def look_up(host, port, *_, **__):
        if host == "gone.test":
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port or 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    inside, gone = (f"http://{name}.test:{web.server_port}/a.png" for name in ("inside", "gone"))
    assert "a private address" in fetch(inside, allow_host="*")[0] and not web.asked
    monkeypatch.setenv("http_proxy", web.url)
    private, unknown = fetch(inside, gone, allow_host="*")
    assert "a private address" in private and "cannot be looked up" in unknown and not web.asked
    assert fetch(gone, allow_host="gone.test") == [PICTURE]


@pytest.mark.parametrize("address", ["10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "224.0.0.1"])
def test_addresses_that_stand_for_private_ones(address):
    with pytest.raises(PrivateAddressError):
        require_public(address)


@pytest.mark.parametrize(
    ("tag", "is_taken"),
    [
        ("all", True),
        ("noai", False),
        ("nofollow, NoImageAI", False),
        ("otherbot: noindex", True),
        ("shardgen: noindex", False),
    ],
)
def test_x_robots_tag_is_obeyed(web, tag, is_taken):
    url = f"{web.url}/with/X-Robots-Tag/{tag}/a.png"
    assert (fetch(url) == [PICTURE]) == is_taken and fetch(url, ignore_robots=True) == [PICTURE]


def test_a_redirect_to_a_card_is_no_picture(web):
    web.redirects |= {"/1.png": "/removed.png", "/2.png": "/cdn/2.png", "/missing-dog.png": "/cdn/missing-dog.png"}
    web.redirects |= {"/3": "/cdn/missing-dog.png", "/4": "/removed/card.png", "/5": "/photo_unavailable_l.png"}
    found = fetch(*(web.url + path for path in web.redirects))
    assert found[1:4] == [PICTURE] * 3 and all("is gone" in found[index] for index in (0, 4, 5))


def test_a_compressed_body_is_unpacked_only_up_to_a_limit(web, monkeypatch):
    monkeypatch.setattr(links, "MAX_INFLATED_BYTES", 1 << 20)
    good, bomb = (f"/with/Content-Encoding/gzip/{name}" for name in "ab")
    web.files |= {good: gzip.compress(PICTURE), bomb: gzip.compress(bytes(2 << 20))}
    assert fetch(web.url + good) == [PICTURE]
    halves = gzip.compress(PICTURE[:9]) + gzip.compress(PICTURE[9:])
    for sent in (halves, zlib.compress(PICTURE), zlib.compress(PICTURE, wbits=-15)):
        assert links.Body(sent, is_compressed=True).open().read() == PICTURE
    with pytest.raises(InvalidRowError, match="unpacks to over"):
        fetch(web.url + bomb)


def test_untidy_urls_are_fetched_and_no_signature_is_shown(job, web, tmp_path, smolvlm_folder):
    untidy = [f" {web.url}/a b.png\n", f'"HTTP://{web.host}/é.png"', f"{web.url}/c.png?a=1&amp;b=2#top"]
    web.files["/a%20page.png?a=b%20c&Signature=secret"] = b"<html>"
    signed = [f"{web.url}/{path}?a=b c&Signature=secret" for path in ("404/a b.png", "a page.png")]
    write_shard(tmp_path / "in/a.parquet", image=untidy + signed)
    outcome = job(model=smolvlm_folder, prompt="a", allow_host=web.host)
    assert outcome.column("cause")[3:] == ["media_unreadable", "media_undecodable"] and web.times("c.png?a=1&b=2")
    assert len(set(outcome.column("generated_text")[:3]) - {None}) == 1
    assert "secret" not in json.dumps([outcome.events, outcome.column("error")])
