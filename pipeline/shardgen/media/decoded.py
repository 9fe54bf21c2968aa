"""Decoding a picture or a clip once, when neighbouring rows use it."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

import xxhash

from shardgen.caches import Cache

Decoded = TypeVar("Decoded")
KEPT_BYTES = 64 << 20
ENTRY_BYTES = 1024


class DecodedMedia:
    def __init__(self, max_bytes: int | None = None) -> None:
        self._cache: Cache[Any] = Cache(max_bytes or KEPT_BYTES)
        self._under_way: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def once(
        self,
        content: str | bytes | None,
        context: Hashable,
        decode: Callable[[], Decoded],
        nbytes: Callable[[Decoded], int],
        waits: bool,
    ) -> Decoded:
        """`context` is all else that the outcome depends on. Each row meets a failure by itself, with its own name.

        A row that holds a part of the decoding budget must not wait for another row, which may be waiting for that.
        """
        if not content:
            return decode()
        data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        key, future = (context, type(content), xxhash.xxh3_128_digest(data)), Future[Any]()
        with self._lock:
            decoded: Decoded | None = self._cache.get(key)
            first = future if decoded is not None else self._under_way.setdefault(key, future)
        if first is not future:
            decoded = first.result() if waits or first.done() else None
            return decode() if decoded is None else decoded
        if decoded is not None:
            return decoded
        try:
            decoded = decode()
            return decoded
        finally:
            with self._lock:
                if decoded is not None:
                    self._cache.put(key, decoded, ENTRY_BYTES + nbytes(decoded))
                del self._under_way[key]
            future.set_result(decoded)
