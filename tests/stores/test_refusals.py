"""What cloud stores answer when credentials, roles and quotas get in the way."""

import http.client
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

from shardgen.errors import JobError
from shardgen.stores import location
from shardgen.stores.base import TransientError
from shardgen.stores.faults import sorted_error
from shardgen.stores.location import Stores
from support.jobs import read_folder, write_shard
from support.media import encoded, picture


class Gateway(BaseHTTPRequestHandler):
    """Refuses a request if the server's `refusal` says so. It passes the others on, or answers that all is well."""

    protocol_version = "HTTP/1.1"  # uploads wait for its 100 Continue

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, answer = 200, [("Content-Length", "4")], b"data"
        if refusal := self.server.refusal(self):
            answer = f"<Error><Code>{refusal[1]}</Code><Message>no</Message></Error>".encode()
            status, headers = refusal[0], [("Content-Length", str(len(answer)))]
        elif self.server.behind:
            connection = http.client.HTTPConnection(self.server.behind)
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = connection.getresponse()
            status, answer = response.status, response.read()
            headers = {"Content-Length": len(answer), **response.headers, "Transfer-Encoding": None}
            headers = [pair for pair in headers.items() if pair[1] is not None]
        self.send_response(status)
        for pair in headers:
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(answer * (self.command != "HEAD"))

    do_HEAD = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.behind, server.refusal = None, lambda request: None
        server.real = urlsplit(os.environ.get("AWS_ENDPOINT_URL", "")).netloc
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
            monkeypatch.setenv(name, os.environ.get(name, "us-east-1"))
        monkeypatch.setattr(location, "FIRST_PAUSE_S", 0.01)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield server
        server.shutdown()
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.mark.parametrize(
    "refusal", [(400, "ThrottlingException"), (400, "ExpiredToken"), (403, "RequestTimeTooSkewed"), (503, "SlowDown")]
)
def test_a_passing_refusal_is_retried_also_where_its_answer_has_no_body(gateway, refusal):
    gateway.refusal = lambda request: refusal
    file = Stores(retry_seconds=0).at("s3://bucket/a.png")
    for operation in (file.stat, file.read):
        with pytest.raises(JobError, match="still fails"):
            operation()
    refusals = iter([refusal] * 3)
    gateway.refusal = lambda request: next(refusals, None)
    assert Stores().at("s3://bucket/a.png").stat().size == 4


def test_credentials_that_are_absent_for_a_while_are_waited_for(gateway, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(JobError, match=r"still fails.*NoCredentials") as failure:
        Stores(retry_seconds=0).at("s3://bucket/a.png").read()
    assert failure.value.exit_code == 1

    def arrive(_):
        (tmp_path / "credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b")

    assert Stores(retry_seconds=5, pause=arrive).at("s3://bucket/a.png").read() == b"data"


@pytest.mark.parametrize(
    ("error", "kind"),
    [  # as gcsfs raises them
        (OSError("Forbidden: b/own/o/cars%2FThrottle.jpg\nCaller lacks storage.objects.get access."), PermissionError),
        (OSError("Forbidden: b/own/o/cars%2FThrottle.jpg\nUser Rate Limit Exceeded"), TransientError),
        (FileNotFoundError("b/own/o/cars%2FThrottle.jpg"), FileNotFoundError),
        (OSError("something new"), TransientError),
    ],
)
def test_errors_with_no_status(error, kind):
    assert type(sorted_error(error, "gs://own/cars/Throttle.jpg")) is kind


def test_a_role_that_is_limited_to_its_prefixes(job, s3_server, gateway, smolvlm_folder):
    """As on AWS: without the right to list the whole bucket, a key that does not exist is forbidden too."""
    gateway.behind, root = gateway.real, s3_server.new_folder()
    write_shard(f"{root}/in/a.parquet", image=["a.png", "../secret.png", "gone.png"])
    fsspec.filesystem("s3").pipe({f"{root}/{name}": encoded(picture()) for name in ("in/a.png", "secret.png")})
    allowed = tuple(f"{root.rpartition('/')[2]}/{name}/" for name in ("in", "out"))

    def refusal(request):
        url = urlsplit(request.path)
        key = url.path.removeprefix("/jobs").lstrip("/")
        if not (key or parse_qs(url.query).get("prefix", [""])[0]).startswith(allowed):
            return 403, "AccessDenied"
        if key and request.command in ("GET", "HEAD"):
            connection = http.client.HTTPConnection(gateway.behind)
            connection.request(request.command, request.path, headers=request.headers)
            return (403, "AccessDenied") if connection.getresponse().status == 404 else None
        return None

    gateway.refusal = refusal
    settings = {"input": f"{root}/in", "output": f"{root}/out", "model": smolvlm_folder, "prompt": "look"}
    outcomes = [job(**settings, max_failed=1, **more) for more in ({"limit": 1}, {})]
    assert [(outcome.code, outcome.end["rows_generated"]) for outcome in outcomes] == [(0, 1), (0, 2)]
    causes = {event["row"]: event["cause"] for event in outcomes[1].events.named("row_failed")}
    gateway.refusal = lambda request: None
    assert causes == {1: "media_unreadable", 2: "media_not_found"} and len(read_folder(f"{root}/out")) == 3
