"""A model hub on loopback, which the real client libraries talk to. It can fail for chosen files."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

API = re.compile(r"/api/(?:models|datasets)/(\w+/\w+)(?:/(revision|tree|paths-info)/([^/]+)(/.*)?)?")
FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by repository and revision: the commit and its files
        self.faults = {}  # by a part of the path: an iterator of statuses
        self.asked = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, files, tag="main"):
        """`files` is a folder, or the contents by name."""
        if not isinstance(files, dict):
            paths = [path for path in Path(files).rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, tag] = self.commits[name, commit] = commit, files
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        for part, statuses in self.server.faults.items():
            if part in path and (status := next(statuses, None)):
                return self.answer(status)
        if api := API.fullmatch(path):
            name, kind, revision, below = api.groups()
        elif file := FILE.fullmatch(path):
            name, revision, below = file.groups()
        else:
            return self.answer(404)
        if (name, revision or "main") not in self.server.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound" if (name, "main") in self.server.commits else "")
        commit, files = self.server.commits[name, revision or "main"]
        if api:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            if kind == "paths-info":
                form = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                return self.answer(200, json.dumps([entry for entry in tree if entry["path"] in form]).encode())
            if not below:
                return self.answer(200, json.dumps(tree if kind == "tree" else info).encode())
        if below not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.answer(200, files[below], X_Repo_Commit=commit, ETag=hashlib.sha1(files[below]).hexdigest())

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
