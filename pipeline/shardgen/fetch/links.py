"""What is downloaded, what comes back, and the rule on which hosts may be asked."""

import gzip
import io
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from shardgen.errors import InvalidRowError, JobError, describe
from shardgen.stores.location import Ranges
from shardgen.types.answer import Failure

PORTS = {"http": 80, "https": 443}
# A larger download waits for its row in a temporary file.
IN_MEMORY_BYTES = 4 << 20
# Media is compressed already, so a server gains little by gzip, and only a bomb grows by much.
MAX_INFLATED_BYTES = 64 << 20


class Link(NamedTuple):
    url: str
    kind: str  # its modality
    is_own: bool = False  # on the input file's own server, which is allowed, and is waited for like any store


class Body:
    """A download's bytes. Rows that share it may read it at the same time."""

    def __init__(self, data: bytes = b"", is_compressed: bool = False) -> None:
        """One that is compressed stays so until it is opened."""
        self._pieces, self.size, self._is_compressed = [data], len(data), is_compressed
        self._file: IO[bytes] | None = None

    def append(self, data: bytes) -> None:
        self._pieces.append(data)
        self.size += len(data)
        if self.size > IN_MEMORY_BYTES:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(self._pieces)
                self._file.flush()
            except OSError as error:
                raise JobError(f"cannot keep a download in {tempfile.gettempdir()}: {describe(error)}") from error
            self._pieces.clear()

    def open(self) -> IO[bytes]:
        if not self._is_compressed:
            return self._as_sent()
        sent = self._as_sent().read()
        if sent.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(sent)).read(MAX_INFLATED_BYTES + 1)
        else:  # servers send deflate both with zlib's header and without
            has_header = int.from_bytes(sent[:2]) % 31 == 0 and int.from_bytes(sent[:1]) % 16 == 8
            data = zlib.decompressobj(15 if has_header else -15).decompress(sent, MAX_INFLATED_BYTES + 1)
        if len(data) > MAX_INFLATED_BYTES:
            raise InvalidRowError("too_large", f"the download unpacks to over {MAX_INFLATED_BYTES:,} bytes")
        return io.BytesIO(data)

    def _as_sent(self) -> IO[bytes]:
        if not (file := self._file):
            return io.BytesIO(b"".join(self._pieces))
        ranges = Ranges(lambda start, stop: os.pread(file.fileno(), stop - start, start), self.size, "a download")
        return io.BufferedReader(ranges)

    def __reduce__(self) -> tuple[Any, ...]:
        """A helper process opens the same file, so that a clip is not copied for each of its segments."""
        if self._file:
            return _reopened, (f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self.size, self._is_compressed)
        return Body, (b"".join(self._pieces), self._is_compressed)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


def _reopened(path: str, size: int, is_compressed: bool) -> Body:
    body = Body(is_compressed=is_compressed)
    body._file, body.size = Path(path).open("rb"), size  # noqa: SIM115
    return body


Downloads = Mapping[Link, Body | Failure]


def host_of(url: str) -> str:
    """With its port, as `--allow-host` takes it."""
    parts = urlsplit(url)
    name = parts.hostname or ""
    return f"{f'[{name}]' if ':' in name else name}:{parts.port or PORTS.get(parts.scheme)}"


def require_allowed(url: str, hosts: Sequence[str], subject: str) -> bool:
    """Returns whether only a pattern allows it. Its host must then have public addresses alone."""
    # The URL is never quoted: it may hold a credential.
    parts = urlsplit(url)
    if parts.scheme not in PORTS or not parts.hostname or "@" in parts.netloc or "\\" in parts.netloc:
        raise InvalidRowError(
            "media_not_allowed", f"{subject} of a kind that is not fetched: only http and https are, with no user name"
        )
    with_port = host_of(url)
    name = with_port.rpartition(":")[0]
    if name in hosts or with_port in hosts:
        return False
    if not any("*" in host and (fnmatchcase(name, host) or fnmatchcase(with_port, host)) for host in hosts):
        raise InvalidRowError(
            "media_not_allowed", f"{subject} on {name}, which is not fetched without --allow-host {name}"
        )
    return True
