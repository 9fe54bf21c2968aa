"""Reading and preparing requests ahead of the engine, in windows of bounded size."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from shardgen.errors import InvalidRowError
from shardgen.kernels.machine import usable_cores
from shardgen.records import FLUSH, Item, PreparedRequest, Request, RowResult
from shardgen.settings import GeneratorSettings

# A media decoder that hangs must not keep a failed or stopped run from ending.
CLOSING_S = 1
# Enough to prepare large photographs as fast as an H200 captions them.
MAX_THREADS = 16

Outcome = PreparedRequest | RowResult | None


@dataclass
class Window:
    """A run of consecutive prepared requests. The engine sorts and groups requests within one window."""

    requests: list[PreparedRequest] = field(default_factory=list)
    refused: list[tuple[int, RowResult]] = field(default_factory=list)
    nbytes: int = 0
    last: bool = False
    error: BaseException | None = None  # what ended the input early


class Prefetcher:
    """Reads and prepares the `LLM`'s next window on other threads, while the engine works on the one before it."""

    def __init__(
        self,
        items: Iterable[Item],
        prepare: Callable[[int, Request | InvalidRowError], PreparedRequest | RowResult],
        window_rows: int,
        window_bytes: int,
        threads: int,
    ) -> None:
        self._items, self._prepare = items, prepare
        self._window_rows, self._window_bytes, self._threads = window_rows, window_bytes, threads
        self._ready: queue.SimpleQueue[Window] = queue.SimpleQueue()
        self._taken, self._closed = threading.Semaphore(0), threading.Event()
        self._torch_threads = torch.get_num_threads()
        self._reader = threading.Thread(target=self._read, name="prefetch", daemon=True)
        self._reader.start()

    def take(self, timeout: float) -> Window | None:
        try:
            window = self._ready.get(timeout=timeout)
        except queue.Empty:
            return None
        self._taken.release()
        return window

    def close(self) -> None:
        self._closed.set()
        self._taken.release()
        self._reader.join(CLOSING_S)
        torch.set_num_threads(self._torch_threads)  # the pool changed the count that new threads start with

    def _read(self) -> None:
        self._window = Window()
        pending_items: deque[tuple[int, int, Future[PreparedRequest | RowResult] | Outcome]] = deque()
        error = None
        try:
            with ThreadPoolExecutor(self._threads, "prepare", initializer=_use_one_core) as pool:
                try:
                    for key, request, held_bytes in self._items:
                        if isinstance(request, Request) and may_have_media(request):
                            pending_items.append((key, held_bytes, pool.submit(self._prepare, key, request)))
                        else:  # text takes less time than handing it to another thread
                            pending_items.append((key, held_bytes, self._prepare(key, request) if request else None))
                        # Two per thread, so that none idles behind a slow row.
                        while len(pending_items) > (0 if key == FLUSH.key else 2 * self._threads):
                            self._collect(*pending_items.popleft())
                        if self._closed.is_set():
                            return
                finally:  # rows that were read before a fault still get their results
                    while pending_items and not self._closed.is_set():
                        self._collect(*pending_items.popleft())
        except BaseException as raised:
            error = raised
        self._window.last, self._window.error = True, error
        self._ready.put(self._window)

    def _collect(self, key: int, held_bytes: int, pending: Future[PreparedRequest | RowResult] | Outcome) -> None:
        window, outcome = self._window, pending.result() if isinstance(pending, Future) else pending
        window.nbytes += held_bytes
        if isinstance(outcome, RowResult):
            window.refused.append((key, outcome))
        elif outcome:
            window.requests.append(outcome)
            window.nbytes += outcome.nbytes
        rows = len(window.requests) + len(window.refused)
        if rows >= self._window_rows or window.nbytes >= self._window_bytes or (rows and key == FLUSH.key):
            self._window = Window()
            self._ready.put(window)
            del window, outcome, pending  # or the pixels would outlive their use
            if not self._closed.is_set():
                self._taken.acquire()


def preparing_threads(settings: GeneratorSettings) -> int:
    """One per core, unless they will mostly wait for downloads."""
    return MAX_THREADS if settings.allow_host else min(usable_cores(), MAX_THREADS)


def may_have_media(request: Request) -> bool:
    return any(
        part is not None for part in (request.image, request.images, request.video, request.messages, request.tensors)
    )


def _use_one_core() -> None:
    """Processors resize with torch. A team of threads for each would fight the model's own for the cores."""
    torch.get_num_threads()  # settles this thread's count first; the next line is then for this thread alone
    torch.set_num_threads(1)
