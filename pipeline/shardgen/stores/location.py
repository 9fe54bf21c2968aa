"""A file or folder on a disk or in an object store. Every operation on it is retried."""

import io
import math
import os
import posixpath
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urlsplit

from shardgen.errors import (
    BadJobError,
    JobError,
    describe,
    exception_chain,
    is_mount_fault,
    told_to_wait,
    without_secrets,
)
from shardgen.stores.base import Entry, Store, TransientError, Wanted
from shardgen.stores.local import LocalStore
from shardgen.types.events import Emit

T = TypeVar("T")
Item = TypeVar("Item")
REQUESTS_AT_ONCE = 16
METADATA_FOLDER = "_shardgen"  # in an output folder, for all that is not a result
URL = re.compile(r"(?P<origin>(?P<scheme>[A-Za-z][\w+.-]*)://(?P<host>[^/]*))(?P<path>.*)", re.DOTALL)
DEFAULT_RETRY_SECONDS = 120
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.2, 10
MAX_TOLD_S = 2 * 3600  # the hub counts commits by the hour
READ_AHEAD_BYTES = 64 << 10


class Patience:
    """How long to go on trying. A wait that a server asks for does not count, up to MAX_TOLD_S in all."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._first_fault, self._told_until = math.inf, 0.0

    def left(self, told_s: float = 0) -> float:
        """Call it at each fault. It counts from the first, so a long read that breaks near its end is retried too."""
        self._first_fault = min(self._first_fault, now := time.monotonic())
        if told_s and now + told_s > self._first_fault + MAX_TOLD_S:
            return 0
        self._told_until = max(self._told_until, now + told_s if told_s else 0)
        return max(self._first_fault, self._told_until) + self._seconds - now


@dataclass
class Stores:
    """Makes `Location`s from paths and URLs, and holds a job's connections and retry settings."""

    retry_seconds: float = DEFAULT_RETRY_SECONDS
    emit: Emit | None = None
    pause: Callable[[float], None] = time.sleep  # may raise, to give up early
    waiting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered while waiting for a store
    _opened: dict[str, Store] = field(default_factory=lambda: {"": LocalStore()})  # by origin

    def at(self, text: str) -> "Location":
        url = URL.fullmatch(text)
        if url is None or url["scheme"] == "file":
            path = unquote(urlsplit(text).path, errors="surrogateescape") if url else text
            # Not `resolve`: relative media paths start beside a linked file, not beside its target.
            return Location("", os.path.abspath(Path(path).expanduser()), self)  # noqa: PTH100
        if re.match(r"[^/@]*:(?!\d+(/|$))[^@]*@", text[url.start("host") :]):
            raise BadJobError(f"a {url['scheme']}:// location holds a password; give credentials in the environment")
        if "::" in url["path"]:
            raise BadJobError(f"{without_secrets(text)} has '::', which fsspec would read as a chain of stores")
        path, _, query = url["path"].partition("?") if url["scheme"].startswith("http") else (url["path"], "", "")
        return Location(url["origin"], path.rstrip("/") or "/", self, query and f"?{query}")

    def attempt(self, location: "Location", operation: Callable[[Store, str], T]) -> T:
        url = f"{location}{location.query}"
        return self.retry(location, location, lambda: operation(self._store(location), url))

    def retry(self, subject: object, where: object, operation: Callable[[], T]) -> T:
        """Retries transient faults. It then raises JobError, so that the fault is not blamed on a row."""
        patience, pause = Patience(self.retry_seconds), FIRST_PAUSE_S
        with self.waiting():
            while True:
                try:
                    return operation()
                except Exception as error:
                    if not isinstance(error, TransientError) and not is_mount_fault(error):
                        raise
                    cause = str(error) if isinstance(error, TransientError) else describe(error)
                    replies = (getattr(one, "response", None) for one in exception_chain(error))
                    told_s = max(told_to_wait(getattr(reply, "headers", None) or {}) for reply in replies)
                    if (left := patience.left(told_s)) <= 0:
                        raise JobError(f"{subject} still fails after {self.retry_seconds:g} s: {cause}") from error
                if self.emit:
                    seconds = round(max(told_s, pause), 1)
                    self.emit("store_retry", "warning", location=str(where), error=cause, pause_s=seconds)
                self.pause(min(told_s + pause * random.uniform(0.5, 1), left))
                pause = min(2 * pause, LONGEST_PAUSE_S)

    def _store(self, location: "Location") -> Store:
        if location.origin == "hf://datasets" and location.origin not in self._opened:
            from shardgen.stores.hub_files import HubFiles

            self._opened[location.origin] = HubFiles(str(location))
        if location.origin not in self._opened:
            from shardgen.stores.remote import RemoteStore

            self._opened[location.origin] = RemoteStore(str(location))
        return self._opened[location.origin]


@dataclass(frozen=True, order=True, slots=True)
class Location:
    """A path in a store. All reading and writing of inputs and outputs goes through this."""

    origin: str  # such as s3://bucket; empty on a disk
    path: str  # absolute
    stores: Stores = field(compare=False, repr=False)
    query: str = field(default="", compare=False, repr=False)  # a signed URL's secret, which is never shown

    def __str__(self) -> str:
        return self.origin + self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(self.origin, posixpath.join(self.path, name), self.stores)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.origin, posixpath.dirname(self.path), self.stores)

    def below(self, folder: "Location") -> str | None:
        """The path from `folder` to here, if it holds this."""
        prefix = folder.path.rstrip("/") + "/"
        return self.path.removeprefix(prefix) if self.origin == folder.origin and self.path.startswith(prefix) else None

    def resolved(self) -> "Location":
        """With links followed, to tell whether two locations are one."""
        return self if self.origin else Location("", os.path.realpath(self.path), self.stores)

    def stat(self) -> Entry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.stores.attempt(self, lambda store, url: store.stat(url))
        return None

    def entries(self, wanted: Wanted = lambda name: True) -> list[Entry]:
        """By name. A folder that does not exist has none."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(self.stores.attempt(self, lambda store, url: store.entries(url, wanted)))
        return []

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        return self.stores.attempt(self, lambda store, url: store.read(url, start, stop))

    def open(self, size: int) -> IO[bytes]:
        if self.origin:
            return self.in_pieces(size, READ_AHEAD_BYTES)
        return self.stores.attempt(self, lambda _, url: Path(url).open("rb"))

    def in_pieces(self, size: int, piece_bytes: int) -> IO[bytes]:
        """Open, with each read retried like any other operation."""
        return io.BufferedReader(Ranges(self.read, size, self), piece_bytes)

    def put(self, content: IO[bytes], scratch: "Location | None", replace: bool = True) -> None:
        """As `Store.put`."""

        def put(store: Store, url: str) -> None:
            content.seek(0)
            store.put(url, content, str(scratch or ""), replace)

        self.stores.attempt(self, put)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self.stores.attempt(self, lambda store, url: store.delete(url))


def map_requests(work: Callable[[Item], T], items: list[Item], near: Location) -> list[T]:
    """Like `map`, in threads if `near` is in an object store. On a disk, threads would only contend."""
    if not near.origin or len(items) < 2:
        return list(map(work, items))
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "request")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Ranges(io.RawIOBase):
    """Each read is a request of its own, so a file that is open outlives the server's restart."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, name: object) -> None:
        """`read` takes a start and a stop, and may return only the first of those bytes."""
        self._read, self._size, self._name, self._position = read, size, name, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        data = self._read(self._position, stop) if self._position < stop else b""
        if len(data) > len(buffer):
            raise BadJobError(f"the server of {self._name} cannot send a part of a file; copy the file elsewhere")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
