"""Stores that fail for a while, for good, or for lack of room."""

import errno
import functools
import http.server
import json
import resource
import subprocess
import threading
import time

import pytest

from shardgen.stores import local, location
from shardgen.stores.local import LocalStore
from support import seaweed
from support.jobs import COMMAND, files_at, names_in, prompts, run_command, status_of, write_shard
from support.media import encoded, noise_clip, picture


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(location, "FIRST_PAUSE_S", 0.01)


def write_media_job(root):
    files, path = files_at(root)
    write_shard(
        f"{root}/in/a.parquet",
        image=["a.png", f"{root}/in/a.png", "../in/gone.png", None],
        video=[None] * 3 + ["a.mkv"],
    )
    files.pipe({f"{path}/in/a.png": encoded(picture()), f"{path}/in/a.mkv": noise_clip()})


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_input_media_and_output_in_a_store(job, tmp_path, smolvlm_folder, request, store):
    root = request.getfixturevalue("s3_server").new_folder() if store == "s3" else f"memory://{tmp_path.name}"
    settings = {"model": smolvlm_folder, "prompt": "look"}
    for place in (root, tmp_path):
        write_media_job(place)
    outcome = job(input=f"{root}/i*/*.parquet", output=f"{root}/out", **settings)
    assert outcome.column("generated_text") == job(**settings).column("generated_text")
    assert outcome.column("error")[2] == f"image file not found: {root}/in/gone.png"
    assert outcome.column("status").count("invalid") == 1 and status_of(outcome.output)["audit"]["ok"]
    assert job(input=f"{root}/in", output=f"{root}/out", **settings).end["rows_generated"] == 0


def test_a_lost_s3_server_is_exit_1_and_no_row_is_blamed(job, tmp_path, s3_server, smolvlm_folder):
    root = s3_server.new_folder()
    write_media_job(root)
    write_shard(tmp_path / "in/a.parquet", image=[f"{root}/in/a.png"] * 3)
    settings = {"model": smolvlm_folder, "prompt": "look", "store_retry_seconds": 0.5, "media_root": root}
    s3_server.stop()
    try:
        outcomes = [job(**settings), job(input=f"{root}/in", **settings), job(output=f"{root}/out", **settings)]
    finally:
        s3_server.start()
    for outcome in outcomes:
        assert outcome.code == 1 and "still fails" in outcome.end["error"] and outcome.events.named("store_retry")
        assert not outcome.events.named("row_failed")
    assert "invalid" not in job(**settings | {"store_retry_seconds": 60}).column("status")


def test_an_attempt_that_outlasts_the_time_for_retries_is_still_retried():
    stores, faults = location.Stores(retry_seconds=0.1), [OSError(errno.ESTALE, "Stale file handle")]

    def slow_read(store, url):
        if faults:
            time.sleep(0.2)
            raise faults.pop()
        return b"content"

    assert stores.attempt(stores.at("a.parquet"), slow_read) == b"content"


def test_credentials_are_neither_logged_nor_stored(tmp_path, s3_server, llama_folder):
    root = s3_server.new_folder()
    write_shard(f"{root}/in/a.parquet", prompt=["a"])
    flags = ["--input", f"{root}/in", "--model", llama_folder, "--max-new-tokens", 2]
    outcomes = [
        run_command(f"{root}/out", *flags),
        run_command(f"{root}/out", *flags, env={"AWS_SECRET_ACCESS_KEY": "wrong-key-secret"}),
        run_command(f"s3://{seaweed.KEY}:{seaweed.SECRET}@{seaweed.BUCKET}/out", *flags),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 2, 2]
    files, path = files_at(f"{root}/out")
    stored = repr(files.cat(files.find(path)))
    assert "manifest" in stored and "key-secret" not in stored + repr([(own.events, own.stderr) for own in outcomes])


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    failures = 2

    def do_GET(self):
        if RangeHandler.failures:
            RangeHandler.failures -= 1
            return self.send_error(503)
        with self.send_head() if "Range" not in self.headers else open(self.translate_path(self.path), "rb") as file:  # noqa: PTH123
            first, last = map(int, self.headers.get("Range", "=0-999999999").partition("=")[2].split("-"))
            data = file.read()[first : last + 1]
        if "Range" in self.headers:
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


def test_a_signed_url_is_read_and_its_signature_is_not_kept(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a", "b"])
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(RangeHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcome = job(input=f"http://127.0.0.1:{server.server_port}/in/a.parquet?signature=secret")
        server.shutdown()
    assert outcome.code == 0 and outcome.column("source") == ["a.parquet"] * 2 and outcome.events.named("store_retry")
    stored = b"".join(path.read_bytes() for path in outcome.output.rglob("*.*"))
    assert b"secret" not in stored and "secret" not in json.dumps(outcome.events)


@pytest.mark.parametrize(("failures", "code"), [(3, 0), (10**6, 1)])
def test_a_failing_mount_never_makes_a_row_invalid(job, tmp_path, smolvlm_folder, monkeypatch, failures, code):
    write_shard(tmp_path / "in/a.parquet", image=["a.png"])
    picture().save(tmp_path / "in/a.png")
    read, left = LocalStore.read, iter(range(failures, 0, -1))

    def flaky(self, url, *more):
        if url.endswith(".png") and next(left, 0):
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(self, url, *more)

    monkeypatch.setattr(LocalStore, "read", flaky)
    outcome = job(model=smolvlm_folder, prompt="look", store_retry_seconds=0.5)
    assert outcome.code == code and not outcome.events.named("row_failed")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_an_output_that_stops_taking_writes_keeps_no_part_and_resumes(job, tmp_path, monkeypatch, number):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(4))
    job(shard_rows=2, limit=2)
    copy, loaded = local.shutil.copyfileobj, []

    def fill_up(source, target):
        copy(source, target)
        if loaded:
            raise OSError(number, "no more writes")

    with monkeypatch.context() as patch:
        patch.setattr(local.shutil, "copyfileobj", fill_up)
        outcome = job(lambda event: event["event"] == "shard_start" and loaded.append(1))
        assert job(limit=2).code == 0  # with nothing to do it needs no write
        early = job()
    assert outcome.code == 1 and outcome.end["error"] == f"cannot write to output {outcome.output}: no more writes"
    assert early.code == (1 if number == errno.ENOSPC else 2) and not early.events.named("model_loaded")
    assert outcome.column("row") == [0, 1] and not [name for name in names_in(outcome.output) if ".tmp" in name]
    assert job().column("row") == [0, 1, 2, 3]


def test_a_real_write_failure(job, tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"] * 3, big=[picture(n, (200, 200)).tobytes() for n in range(3)])
    command = [COMMAND, "run", "--input", tmp_path / "in", "--output", tmp_path / "out", "--model", llama_folder]
    done = subprocess.run(
        [*command, "--max-new-tokens", "6"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert (done.returncode, done.stderr) == (1, f"shardgen: cannot write to output {tmp_path}/out: File too large\n")
    assert not list(tmp_path.glob("out/*.parquet")) and len(job().table) == 3
