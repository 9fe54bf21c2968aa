"""Reading and preparing requests ahead of the engine, in windows of bounded size."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from shardgen.records import Prepared, Result

Item = TypeVar("Item")


@dataclass
class Window:
    """The rows that the planner sorts together."""

    requests: list[Prepared] = field(default_factory=list)
    refused: list[tuple[int, Result]] = field(default_factory=list)
    nbytes: int = 0
    last: bool = False
    error: BaseException | None = None  # what ended the input early


class Feed(Generic[Item]):
    """Keeps one window ready while the engine works on the one before it."""

    def __init__(
        self,
        items: Iterable[Item],
        prepare: Callable[[int, Item], Prepared | Result],
        window_rows: int,
        window_bytes: int,
        threads: int,
        held_bytes: Callable[[int], int] = lambda key: 0,
    ) -> None:
        """`held_bytes` is what the caller keeps for an item until it has its result."""
        self._items, self._prepare, self._held_bytes = items, prepare, held_bytes
        self._window_rows, self._window_bytes, self._threads = window_rows, window_bytes, threads
        self._ready: queue.SimpleQueue[Window] = queue.SimpleQueue()
        self._taken, self._closed = threading.Semaphore(0), threading.Event()
        self._torch_threads = torch.get_num_threads()
        self._reader = threading.Thread(target=self._read, name="feed", daemon=True)
        self._reader.start()

    def take(self, wait: bool) -> Window | None:
        try:
            window = self._ready.get(block=wait)
        except queue.Empty:
            return None
        self._taken.release()
        return window

    def close(self) -> None:
        self._closed.set()
        self._taken.release()
        self._reader.join()
        torch.set_num_threads(self._torch_threads)  # the pool changed the count that new threads start with

    def _read(self) -> None:
        self._window = Window()
        under_way: deque[tuple[int, Future[Prepared | Result]]] = deque()
        error = None
        try:
            with ThreadPoolExecutor(self._threads, "prepare", initializer=_use_one_core) as pool:
                try:
                    for key, item in enumerate(self._items):
                        under_way.append((key, pool.submit(self._prepare, key, item)))
                        if len(under_way) > self._threads:
                            self._collect(*under_way.popleft())
                        if self._closed.is_set():
                            return
                finally:  # rows that were read before a fault still get their results
                    while under_way and not self._closed.is_set():
                        self._collect(*under_way.popleft())
        except BaseException as raised:
            error = raised
        self._window.last, self._window.error = True, error
        self._ready.put(self._window)

    def _collect(self, key: int, future: Future[Prepared | Result]) -> None:
        window, outcome = self._window, future.result()
        window.nbytes += self._held_bytes(key)
        if isinstance(outcome, Result):
            window.refused.append((key, outcome))
        else:
            window.requests.append(outcome)
            window.nbytes += outcome.nbytes
        if len(window.requests) + len(window.refused) >= self._window_rows or window.nbytes >= self._window_bytes:
            self._window = Window()
            self._ready.put(window)
            del window, outcome, future  # or the pixels would outlive their use
            self._taken.acquire()


def _use_one_core() -> None:
    """Processors resize with torch. A team of threads for each would fight the model's own for the cores."""
    torch.get_num_threads()  # settles this thread's count first; the next line is then for this thread alone
    torch.set_num_threads(1)
