"""A real S3 server on loopback."""

import json
import os
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress
from unittest import mock

import fsspec

from support.programs import free_ports, program

PROGRAM = program("weed")
KEY, SECRET, BUCKET = "test-key-id", "test-key-secret", "jobs"
SERVICES = ("master", "volume", "filer", "s3")


class Server:
    def __init__(self, folder):
        self._folder, self._exit = folder, ExitStack()
        names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def __enter__(self):
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }
        self._exit.enter_context(mock.patch.dict(os.environ, variables))
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._exit.close()

    def new_folder(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def start(self):
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += ["-s3", "-s3.config=s3.json", "-dir=.", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen([PROGRAM, "server", *flags], cwd=self._folder, stdout=log, stderr=log)
        files, give_up = fsspec.filesystem("s3", use_listings_cache=False), time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < give_up:
            with suppress(Exception):
                socket.create_connection(("127.0.0.1", self._ports["s3.port"])).close()
                with suppress(FileExistsError):
                    files.mkdir(BUCKET)
                files.pipe_file(f"{BUCKET}/ready", b"yes")
                if files.cat_file(f"{BUCKET}/ready") == b"yes":
                    return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")

    def stop(self):
        self._process.kill()
        self._process.wait()
