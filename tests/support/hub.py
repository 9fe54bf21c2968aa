"""A hub on loopback, which the real client libraries talk to. It can fail for chosen paths, and limit their rate.

Parquet files and tars are large files: as on the real hub, they are redirected to a CDN on another port.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

API = re.compile(r"/api/(?:models|datasets)/(\w+/\w+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?")
FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/resolve/([^/]+)/(.+)")
TOKEN = "hf_" + "w" * 30


class Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hub(Listener):
    def __init__(self):
        super().__init__(Handler)
        self.commits = {}  # by repository and revision: the commit and its files
        self.faults = {}  # by a part of the path: an iterator of statuses
        self.lost_replies = 0  # so many commits land, and are answered with a 504
        self.asked, self.private, self.made_commits = [], set(), []
        self.closed_until, self.limit, self.too_soon = (
            0,
            None,
            0,
        )  # `limit` is a number of requests, and the wait after them
        self.cdn = Listener(CdnHandler)
        self.cdn.blobs, self.cdn.read, self.cdn.uploads, self.cdn.signature, self.cdn.tokens = (
            {},
            [],
            [],
            "first",
            set(),
        )
        self.on_upload = lambda: None
        self.cdn.hub = self

    @property
    def environment(self):
        """For the real command. Without the last variable, uploads would go to Xet's own service."""
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}

    def publish(self, name, files, tag="main"):
        """`files` is a folder, or the contents by name."""
        if not isinstance(files, dict):
            paths = [path for path in Path(files).rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, tag] = self.commits[name, commit] = commit, files
        self.cdn.blobs |= {sha256(data): data for data in files.values()}
        return commit

    def files(self, name):
        return self.commits[name, "main"][1]

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_large(path):
    return path.endswith((".parquet", ".tar"))


class Answering(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            status, body = 206, body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return len(body)

    def content(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def log_message(self, *_):
        pass


class CdnHandler(Answering):
    def do_GET(self):
        cdn, (digest, _, signature) = self.server, self.path[1:].partition("?signature=")
        cdn.tokens.add(self.headers["Authorization"])
        if signature != cdn.signature:
            return self.answer(403)
        return cdn.read.append((digest, self.answer(200, cdn.blobs[digest])))

    do_HEAD = do_GET

    def do_PUT(self):
        data = self.content()
        self.server.blobs[sha256(data)] = data
        self.server.uploads.append(sha256(data))
        self.server.hub.on_upload()
        self.answer(200)


class Handler(Answering):
    def do_GET(self):
        hub, path, self.body = self.server, unquote(urlsplit(self.path).path), self.content()
        hub.asked.append(path)
        if hub.limit and len(hub.asked) % hub.limit[0] == 0:
            hub.closed_until = time.monotonic() + hub.limit[1]
        elif time.monotonic() < hub.closed_until:
            hub.too_soon += 1
        if (wait := hub.closed_until - time.monotonic()) > 0:
            return self.answer(429, RateLimit=f'"api";r=0;t={int(wait)}')
        for part, statuses in hub.faults.items():
            if part in path and (status := next(statuses, None)):
                return self.answer(status)
        if path == "/api/validate-yaml":
            return self.answer(200, {})
        if path.endswith(("/create", "/batch")) or re.search("/(preupload|commit|settings)", path):
            return self.write(path) if self.headers["Authorization"] == f"Bearer {TOKEN}" else self.answer(401)
        if api := API.fullmatch(path):
            name, kind, revision, below = api.groups()
        elif file := FILE.fullmatch(path):
            name, revision, below = file.groups()
        else:
            return self.answer(404)
        if (name, revision or "main") not in hub.commits:
            return self.answer(
                404, X_Error_Code="RevisionNotFound" if (name, "main") in hub.commits else "RepoNotFound"
            )
        commit, files = hub.commits[name, revision or "main"]
        if api and kind == "paths-info":
            wanted = parse_qs(self.body.decode()).get("paths", ())
            return self.answer(200, [entry for entry in tree_of(files) if entry["path"] in wanted])
        if api and kind == "tree":
            start, is_deep = f"{below}/" if below else "", "recursive=true" in self.path.lower()
            own = [entry for entry in tree_of(files) if entry["path"].startswith(start)]
            own = [entry for entry in own if is_deep or "/" not in entry["path"].removeprefix(start)]
            return self.answer(200, own) if own or not below else self.answer(404, X_Error_Code="EntryNotFound")
        if api:
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, {"id": name, "sha": commit, "siblings": siblings, "private": name in hub.private})
        if (data := files.get(below)) is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if not is_large(below):
            return self.answer(200, data, X_Repo_Commit=commit, ETag=hashlib.sha1(data).hexdigest())
        address = f"{hub.cdn.url}/{sha256(data)}?signature={hub.cdn.signature}"
        return self.answer(
            302, Location=address, X_Repo_Commit=commit, X_Linked_Etag=sha256(data), X_Linked_Size=len(data)
        )

    do_HEAD = do_POST = do_PUT = do_GET

    def write(self, path):
        hub, lines = self.server, list(map(json.loads, self.body.splitlines()))
        if path.endswith("/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.cdn.url}/upload"}}}
            objects = [one | ({} if one["oid"] in hub.cdn.blobs else upload) for one in lines[0]["objects"]]
            return self.answer(200, {"objects": objects})
        if path.endswith("/create"):
            name = f"{lines[0]['organization']}/{lines[0]['name']}"
            if not (exists := (name, "main") in hub.commits):
                hub.publish(name, {".gitattributes": b"*.parquet filter=lfs"})
                hub.private |= {name} if is_private(lines[0]) else set()
            return self.answer(409 if exists else 200, {"url": f"{hub.url}/datasets/{name}"})
        name, kind, *_ = API.fullmatch(path).groups()
        if kind == "settings":
            hub.private = hub.private | {name} if is_private(lines[0]) else hub.private - {name}
            return self.answer(200, {})
        if kind == "preupload":
            modes = {one["path"]: "lfs" if is_large(one["path"]) else "regular" for one in lines[0]["files"]}
            return self.answer(
                200, {"files": [{"path": k, "uploadMode": v, "shouldIgnore": False} for k, v in modes.items()]}
            )
        files = dict(hub.files(name))
        for kind, value in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile" and files.pop(value["path"], None) is None:
                return self.answer(404, X_Error_Code="EntryNotFound")
            if kind != "deletedFile":
                files[value["path"]] = (
                    hub.cdn.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        commit = hub.publish(name, files)
        hub.made_commits.append(len(lines) - 1)
        if hub.lost_replies:
            hub.lost_replies -= 1
            return self.answer(504)
        return self.answer(200, {"commitOid": commit, "commitUrl": f"{hub.url}/datasets/{name}/commit/{commit}"})


def is_private(settings):
    return settings.get("private") or settings.get("visibility") == "private"


def tree_of(files):
    folders = {str(folder) for path in files for folder in Path(path).parents} - {"."}
    entries = [{"type": "directory", "path": folder, "size": 0, "oid": "0" * 40} for folder in sorted(folders)]
    for path, data in files.items():
        large = {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large(path) else {}
        entries.append(
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest(), **large}
        )
    return entries
