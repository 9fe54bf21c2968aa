"""Reading, downloading and preparing requests ahead of the engine. A slow row holds up no other."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch

from shardgen.errors import InvalidRowError
from shardgen.fetch.links import Link
from shardgen.kernels.machine import usable_cores
from shardgen.prepare.budget import DecodeBudget
from shardgen.prepare.clip_cache import ClipCache
from shardgen.prepare.media import RowMedia
from shardgen.records import FLUSH, MEDIA_FIELDS, Item, Prepared, PreparedAsks, PreparedRequest, Request, RowResult
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores

if TYPE_CHECKING:
    from shardgen.fetch.fetcher import Fetched, Fetcher

# A media decoder that hangs must not keep a failed or stopped run from ending.
CLOSING_S = 1
# Enough to prepare large photographs as fast as an H200 captions them.
MAX_THREADS = 16
# A window that is not full is handed over this long after its first row. Full ones make tighter groups.
FILLING_S = 1
# Rows whose downloads are waiting, under way or done. Many, so that slow hosts leave room for the others.
MAX_FETCHING_ROWS = 4096


@dataclass
class Window:
    """Prepared requests, in the order in which they were read. The engine sorts and groups within one window."""

    requests: list[PreparedRequest] = field(default_factory=list)
    refused: list[tuple[int, RowResult]] = field(default_factory=list)
    last: bool = False
    error: BaseException | None = None  # what ended the input early


class _Row(NamedTuple):
    order: int  # in which it was read
    key: int
    outcome: Prepared | None
    nbytes: int


@dataclass(frozen=True)
class Stages:
    """What is done to each request."""

    prepare: Callable[[int, Request | InvalidRowError, RowMedia], Prepared]
    links_of: Callable[[Request], Sequence[Link]]  # what to download before that
    settings: GeneratorSettings
    stores: Stores
    decode_bytes: int


class Prefetcher:
    """Fills the `LLM`'s next window on other threads, while the engine works on the one before it."""

    def __init__(self, items: Iterable[Item], stages: Stages, window_rows: int, window_bytes: int) -> None:
        self._items, self._stages, self._window_rows, self._window_bytes = items, stages, window_rows, window_bytes
        self._threads = min(usable_cores(), MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "prepare", initializer=_use_one_core)
        self._budget = DecodeBudget(stages.decode_bytes, stages.stores.waiting)
        self._clips = ClipCache(stages.stores)
        self._fetcher: Fetcher | None = None

        # The lock guards the fields below. `_ready` wakes the engine's thread, and `_room` the others.
        self._ready, self._room = threading.Condition(lock := threading.RLock()), threading.Condition(lock)
        self._rows: list[_Row] = []  # the open window
        self._nbytes, self._opened_at = 0, 0.0
        # Rows that are read, and not in a window yet: those without URLs by their order, and the others.
        self._local: set[int] = set()
        self._fetching_rows = self._fetching_bytes = 0
        self._passed = -1  # the highest order that has been handed over. No window waits for an earlier row
        self._is_flushing = self._is_read = self._is_closed = False
        self._error: BaseException | None = None

        self._torch_threads = torch.get_num_threads()
        self._reader = threading.Thread(target=self._read, name="prefetch", daemon=True)
        self._reader.start()

    @property
    def is_fetching(self) -> bool:
        return self._fetching_rows > 0

    def take(self, timeout: float) -> Window | None:
        with self._ready:
            if not self._ready.wait_for(self._has_window, timeout):
                return None
            # Cut where one thread would have, so that the same input gives the same windows unless a row is slow.
            ready = sorted(self._rows)
            count = bisect_left(list(accumulate(row.nbytes for row in ready)), self._window_bytes) + 1
            rows, self._rows = ready[: (count := min(count, self._window_rows))], ready[count:]
            self._nbytes, self._opened_at = sum(row.nbytes for row in self._rows), time.monotonic()
            self._passed = max(self._passed, rows[-1].order if rows else 0)
            is_last, error = self._has_ended() and not self._rows, self._error
            self._room.notify_all()
        window = Window(last=is_last, error=error if is_last else None)
        for row in rows:
            outcomes = row.outcome.outcomes if isinstance(row.outcome, PreparedAsks) else {row.key: row.outcome}
            for key, outcome in outcomes.items():
                if isinstance(outcome, PreparedRequest):
                    window.requests.append(outcome)
                elif outcome:
                    window.refused.append((key, outcome))
        return window

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify_all()
        self._reader.join(CLOSING_S)
        torch.set_num_threads(self._torch_threads)  # the pool changed the count that new threads start with

    def _is_full(self) -> bool:
        return len(self._rows) >= self._window_rows or self._nbytes >= self._window_bytes

    def _is_drained(self) -> bool:
        return not self._local and not self._fetching_rows

    def _has_ended(self) -> bool:
        return self._is_closed or (self._is_read and self._is_drained())

    def _has_window(self) -> bool:
        is_full = self._is_full() and all(order < self._passed for order in self._local)
        is_due = (self._is_flushing and self._is_drained()) or time.monotonic() - self._opened_at >= FILLING_S
        return is_full or self._has_ended() or (is_due and bool(self._rows))

    def _read(self) -> None:
        try:
            for order, item in enumerate(self._items):
                if item.key == FLUSH.key:
                    self._flush()
                else:
                    self._start(order, item)
                if self._is_closed:
                    break
        except BaseException as error:  # rows that were read before it still get their results
            self._error = self._error or error
        with self._room:
            self._is_read = True
            self._ready.notify()
            self._room.wait_for(self._has_ended)
        if self._fetcher:
            self._fetcher.close()
        self._pool.shutdown(cancel_futures=True)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Returns False if the prefetcher was closed first."""
        with self._room:
            self._room.wait_for(lambda: self._is_closed or condition())
        return not self._is_closed

    def _start(self, order: int, item: Item) -> None:
        request = item.request
        if not (isinstance(request, Request) and may_have_media(request)):
            # Text takes less time than handing it to another thread.
            if not self._is_full() or self._wait_until(lambda: not self._is_full()):
                self._add(order, item, self._stages.prepare(item.key, request, RowMedia()) if request else None)
        elif links := self._stages.links_of(request):
            if self._wait_until(
                lambda: self._fetching_rows < MAX_FETCHING_ROWS and self._fetching_bytes < self._window_bytes
            ):
                self._count(order, item, 1, is_fetched=True)
                self._started_fetcher().fetch(links).add_done_callback(partial(self._submit, order, item))
        elif self._wait_until(lambda: len(self._local) < 2 * self._threads and not self._is_full()):
            self._count(order, item, 1, is_fetched=False)
            self._submit(order, item, None)

    def _flush(self) -> None:
        """Waits until the engine has taken all that was read, except for downloads that are slow to come."""
        with self._room:
            self._is_flushing = True
            self._ready.notify()
            while not self._is_closed and (self._rows or not self._is_drained()):
                if not self._room.wait(FILLING_S) and not self._rows and not self._local:
                    break
            self._is_flushing = False

    def _started_fetcher(self) -> "Fetcher":
        if not self._fetcher:
            from shardgen.fetch.fetcher import Fetcher  # a job without URLs runs without aiohttp

            self._fetcher = Fetcher(self._stages.settings, self._stages.stores)
        return self._fetcher

    def _submit(self, order: int, item: Item, fetched: "Future[Fetched] | None") -> None:
        with suppress(RuntimeError):  # the pool has been shut down
            self._pool.submit(self._prepare, order, item, fetched)

    def _prepare(self, order: int, item: Item, fetched: "Future[Fetched] | None") -> None:
        try:
            if item.request and self._wait_until(lambda: not fetched or not self._is_full()):
                with self._budget.row() as reserve, ExitStack() as stack:
                    downloads = stack.enter_context(self._started_fetcher().taking(fetched.result())) if fetched else {}
                    self._add(
                        order,
                        item,
                        self._stages.prepare(item.key, item.request, RowMedia(downloads, reserve, self._clips.get)),
                    )
        except BaseException as error:  # not the row's fault, so the next rows would meet it too
            with self._room:
                self._error, self._is_closed = self._error or error, True
        finally:
            self._count(order, item, -1, is_fetched=fetched is not None)

    def _count(self, order: int, item: Item, change: int, is_fetched: bool) -> None:
        with self._room:
            if is_fetched:
                self._fetching_rows += change
                self._fetching_bytes += change * item.held_bytes
            else:
                self._local ^= {order}
            if change < 0:
                self._room.notify_all()
                if self._has_window():
                    self._ready.notify()

    def _add(self, order: int, item: Item, outcome: Prepared | None) -> None:
        with self._ready:
            nbytes = item.held_bytes + (outcome.nbytes if isinstance(outcome, PreparedRequest | PreparedAsks) else 0)
            self._nbytes += nbytes
            self._opened_at = self._opened_at if self._rows else time.monotonic()
            self._rows.append(_Row(order, item.key, outcome, nbytes))
            if self._is_full():
                self._ready.notify()


def may_have_media(request: Request) -> bool:
    return any(getattr(request, name) is not None for name in (*MEDIA_FIELDS, "messages", "tensors"))


def _use_one_core() -> None:
    """Processors resize with torch. A team of threads for each would fight the model's own for the cores."""
    torch.get_num_threads()  # settles this thread's count first; the next line is then for this thread alone
    torch.set_num_threads(1)
