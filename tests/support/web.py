"""A web server on loopback, whose paths say how it misbehaves."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from support.media import encoded, picture

PICTURE = encoded(picture())


class Asked(NamedTuple):
    path: str
    at: float
    port: int
    headers: dict


class WebServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host, self.url = f"127.0.0.1:{self.server_port}", f"http://127.0.0.1:{self.server_port}"
        self.asked, self.files, self.open, self.peak = [], {}, set(), 0
        self.redirects, self.refusal = {}, 0
        self.released = threading.Event()  # ends every hang
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def times(self, part):
        return [asked.at for asked in self.asked if part in asked.path]

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, (kind, _, rest) = self.server, self.path[1:].partition("/")
        is_first = not any(asked.path == self.path for asked in server.asked)
        server.asked.append(Asked(self.path, time.monotonic(), self.client_address[1], dict(self.headers)))
        server.open.add(self)
        server.peak = max(server.peak, len(server.open))
        if kind in ("hang", "slow"):
            server.released.wait(None if kind == "hang" else 0.03)
        server.open.discard(self)
        if kind == "to" or self.path in server.redirects:
            return self.answer(302, Location=server.redirects.get(self.path, rest))
        if kind == "with":  # one header, as NAME/VALUE/...
            name, value, *_ = unquote(rest).split("/")
            return self.answer(200, server.files.get(self.path, PICTURE), **{name: value})
        if self.path.startswith("http") and server.refusal:  # as a proxy
            return self.answer(server.refusal)
        if kind.isdecimal():
            return self.answer(int(kind))
        if kind == "busy" and is_first:
            return self.answer(429, **{"Retry-After": rest.partition("/")[0]})
        if kind == "drip" or (kind == "cut" and is_first):
            self.answer(200, **{"Content-Length": 10**6})
            with suppress(OSError):
                while kind == "drip" and not server.released.wait(0.02):
                    self.wfile.write(b"x")
            self.close_connection = True
            return None
        if kind == "huge":
            return self.answer(200, **{"Content-Length": 2**31})
        return self.answer(200, server.files.get(self.path, PICTURE))

    def do_CONNECT(self):
        self.answer(self.server.refusal)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
