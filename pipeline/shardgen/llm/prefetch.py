"""Downloading and preparing requests ahead of the engine. A slow row holds up no other."""

import itertools
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from shardgen.errors import JobError
from shardgen.kernels.machine import usable_cores
from shardgen.llm.in_flight import InFlightRows
from shardgen.media.access import MediaAccess
from shardgen.media.budget import DecodeBudget
from shardgen.media.clip_cache import ClipCache
from shardgen.media.opening import NOTHING_READY, RowMedia
from shardgen.types.answer import Failure
from shardgen.types.parts import Split, SplitRequest
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import Submission

if TYPE_CHECKING:
    from shardgen.fetch.fetcher import Fetched, Fetcher

# A media decoder that hangs must not keep a failed or stopped run from ending.
CLOSING_S = 1
# Enough to prepare large photographs as fast as an H200 captions them.
MAX_THREADS = 16
# Finding a film's cuts takes minutes, so that has threads of its own.
MAX_SPLITTING_THREADS = 8
# A window that is not full is handed over this long after its first row. Full ones make tighter groups.
FILLING_S = 1
# Rows whose downloads are waiting, under way or done. Many, so that slow hosts leave room for the others.
MAX_FETCHING_ROWS = 4096
MEMORY_SHARE = 1 / 16  # of the host's, for a window, and again for decoding media
TOKEN_BYTES = 44  # a Python int in a list takes about 40, and 4 more in `token_array`


Prepared = list[PreparedRequest | Failure]
Outcome = TypeVar("Outcome")  # of preparing one request


class WindowSize(NamedTuple):
    """A window is the requests that the engine sorts and groups together."""

    rows: int
    nbytes: int
    decode_bytes: int  # for the media that is being decoded meanwhile
    filling_s: float | None = None  # in place of FILLING_S


class _Row(NamedTuple):
    order: int  # in which it was submitted
    key: int | None
    outcomes: list[Any]
    nbytes: int


def prepared_bytes(outcomes: Sequence[Any]) -> int:
    requests = [outcome for outcome in outcomes if isinstance(outcome, PreparedRequest)]
    tensors = {id(tensor): tensor.nbytes for request in requests for tensor in request.media.values()}
    return TOKEN_BYTES * sum(request.length for request in requests) + sum(tensors.values())


class Prefetcher(Generic[Outcome]):
    """Fills the next window on other threads, while the engine works on the one before it."""

    def __init__(
        self,
        access: MediaAccess,
        prepare: Callable[[Submission, RowMedia], list[Outcome]],
        size: WindowSize,
        in_flight: InFlightRows,
        nbytes_of: Callable[[list[Outcome]], int] = prepared_bytes,
    ) -> None:
        self._access, self._prepare_row, self._size, self._nbytes_of = access, prepare, size, nbytes_of
        # A job whose model is on a server has not imported torch.
        self._torch: Any = sys.modules.get("torch")
        self._threads = min(usable_cores(), MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "prepare", initializer=self._use_one_core)
        self._splitters = ThreadPoolExecutor(min(self._threads, MAX_SPLITTING_THREADS), "split")
        self._in_flight, self._splits = in_flight, set[Future[Split | Failure]]()
        self._budget = DecodeBudget(size.decode_bytes, access.stores.waiting)
        self._clips = ClipCache(access.stores)
        self._fetcher: Fetcher | None = None

        # The lock guards the fields below. `_ready` wakes the engine's thread, and `_room` the others.
        self._ready, self._room = threading.Condition(lock := threading.RLock()), threading.Condition(lock)
        self._rows: list[_Row] = []  # the open window
        self._nbytes, self._opened_at = 0, 0.0
        # Rows that are submitted, and not in a window yet: those without URLs by their order, and the others.
        self._local: set[int] = set()
        self._fetching_rows = self._fetching_bytes = 0
        self._passed = -1  # the highest order that has been handed over. No window waits for an earlier row
        self._is_flushing = self._is_closed = False
        self.error: BaseException | None = None  # a fault that is no row's, and has closed it
        self._orders, self._torch_threads = itertools.count(), self._torch and self._torch.get_num_threads()

    @property
    def is_fetching(self) -> bool:
        """Or splitting, which the watchdog looks after."""
        return self._fetching_rows > 0 or bool(self._splits)

    def submit(self, submission: Submission) -> None:
        order, self._is_flushing = next(self._orders), False
        if not has_media(submission):  # text takes less time than handing it to another thread
            if self._is_full() or self._is_closed:
                self._wait_until(lambda: not self._is_full())
            self._add(order, submission, self._prepare_row(submission, NOTHING_READY) if submission.requests else [])
        elif links := self._access.links(submission.requests):
            self._wait_until(
                lambda: self._fetching_rows < MAX_FETCHING_ROWS and self._fetching_bytes < self._size.nbytes
            )
            self._count(order, submission, 1, is_fetched=True)
            self._started_fetcher().fetch(links).add_done_callback(partial(self._start, order, submission))
        else:
            self._wait_until(lambda: len(self._local) < 2 * self._threads and not self._is_full())
            self._count(order, submission, 1, is_fetched=False)
            self._start(order, submission, None)

    def split(self, request: SplitRequest) -> "Future[Split | Failure]":
        """Its outcome goes into no window, so the row's parts can fill the next one."""
        self._splits.add(outcome := Future[Split | Failure]())
        outcome.add_done_callback(self._splits.discard)

        def start(fetched: "Future[Fetched] | None") -> None:
            with suppress(RuntimeError):  # the pool has been shut down
                self._splitters.submit(self._split, request, fetched, outcome)

        if links := self._access.links([request]):
            self._started_fetcher().fetch(links).add_done_callback(start)
        else:
            start(None)
        return outcome

    def flush(self) -> None:
        """Waits until the engine has taken all that was submitted, except for downloads that are slow to come."""
        with self._room:
            self._is_flushing = True
            self._ready.notify()
            while not self._is_closed and (self._rows or not self._is_drained()):
                if not self._room.wait(FILLING_S) and not self._rows and not self._local:
                    break

    def take(self, timeout: float) -> list[tuple[int, list[Outcome]]]:
        """Returns the next window, by key in the order of submission, or nothing."""
        with self._ready:
            if not self._ready.wait_for(self._has_window, timeout):
                return []
            # Cut where one thread would have, so that the same input gives the same windows unless a row is slow.
            ready = sorted(self._rows)
            count = bisect_left(list(accumulate(row.nbytes for row in ready)), self._size.nbytes) + 1
            rows, self._rows = ready[: (count := min(count, self._size.rows))], ready[count:]
            self._nbytes, self._opened_at = sum(row.nbytes for row in self._rows), time.monotonic()
            self._passed = max(self._passed, rows[-1].order if rows else 0)
            self._room.notify_all()
        return [(row.key, row.outcomes) for row in rows if row.key is not None]

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify_all()
        closer = threading.Thread(target=self._shut_down, daemon=True)
        closer.start()
        closer.join(CLOSING_S)
        if self._torch:  # the pool changed the count that new threads start with
            self._torch.set_num_threads(self._torch_threads)

    def _use_one_core(self) -> None:
        """Processors resize with torch. A team of threads for each would fight the model's own for the cores."""
        if self._torch:
            self._torch.get_num_threads()  # settles this thread's count first; the next line is for this thread alone
            self._torch.set_num_threads(1)

    def _is_full(self) -> bool:
        return len(self._rows) >= self._size.rows or self._nbytes >= self._size.nbytes

    def _is_drained(self) -> bool:
        return not self._local and not self._fetching_rows

    def _has_window(self) -> bool:
        is_full = self._is_full() and all(order < self._passed for order in self._local)
        is_due = (self._is_flushing and self._is_drained()) or time.monotonic() - self._opened_at >= (
            self._size.filling_s or FILLING_S
        )
        return is_full or self._is_closed or (is_due and bool(self._rows))

    def _shut_down(self) -> None:
        if self._fetcher:
            self._fetcher.close()
        self._splitters.shutdown(wait=False, cancel_futures=True)
        self._pool.shutdown(cancel_futures=True)
        self._splitters.shutdown()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._room:
            self._room.wait_for(lambda: self._is_closed or condition())
        if self._is_closed:
            raise self.error or JobError("the requests were abandoned")

    def _started_fetcher(self) -> "Fetcher":
        if not self._fetcher:
            from shardgen.fetch.fetcher import Fetcher  # a job without URLs runs without aiohttp

            self._fetcher = Fetcher(self._access.settings, self._access.stores)
        return self._fetcher

    def _start(self, order: int, submission: Submission, fetched: "Future[Fetched] | None") -> None:
        with suppress(RuntimeError):  # the pool has been shut down
            self._pool.submit(self._prepare, order, submission, fetched)

    def _prepare(self, order: int, submission: Submission, fetched: "Future[Fetched] | None") -> None:
        try:
            self._wait_until(lambda: not fetched or not self._is_full())
            with self._budget.row() as reserve, ExitStack() as stack:
                downloads = stack.enter_context(self._started_fetcher().taking(fetched.result())) if fetched else {}
                self._add(
                    order,
                    submission,
                    self._prepare_row(submission, RowMedia(downloads, reserve, self._clips.get, self._beat)),
                )
        except BaseException as error:  # not the row's fault, so the next rows would meet it too
            with self._room:
                self.error, self._is_closed = self.error or error, True
        finally:
            self._count(order, submission, -1, is_fetched=fetched is not None)

    def _split(
        self, request: SplitRequest, fetched: "Future[Fetched] | None", outcome: "Future[Split | Failure]"
    ) -> None:
        try:
            with self._in_flight.preparing(request.key), ExitStack() as stack:
                downloads = stack.enter_context(self._started_fetcher().taking(fetched.result())) if fetched else {}
                split = self._access.split(request, RowMedia(downloads, clips=self._clips.get, beat=self._beat))
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(split)

    def _beat(self) -> None:
        if self._is_closed:
            raise JobError("the requests were abandoned")
        self._in_flight.beat()

    def _count(self, order: int, submission: Submission, change: int, is_fetched: bool) -> None:
        with self._room:
            if is_fetched:
                self._fetching_rows += change
                self._fetching_bytes += change * submission.held_bytes
            else:
                self._local ^= {order}
            if change < 0:
                self._room.notify_all()
                if self._has_window():
                    self._ready.notify()

    def _add(self, order: int, submission: Submission, outcomes: list[Outcome]) -> None:
        nbytes = submission.held_bytes + self._nbytes_of(outcomes)
        with self._ready:
            self._nbytes += nbytes
            self._opened_at = self._opened_at if self._rows else time.monotonic()
            self._rows.append(_Row(order, submission.key, outcomes, nbytes))
            if self._is_full():
                self._ready.notify()


def has_media(submission: Submission) -> bool:
    return any(request.tensors is not None or request.media for request in submission.requests)
