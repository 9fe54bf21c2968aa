"""A server as a job's model, and a stream of requests to it. They stand where `LLM` and `Session` do."""

import asyncio
import queue
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from shardgen.endpoint.bodies import BodyMaker, ServerRequest
from shardgen.endpoint.client import Client
from shardgen.endpoint.replies import sample_of
from shardgen.engine.grammar import Constraint
from shardgen.errors import BadJobError, unfit_options
from shardgen.kernels.machine import allow_open_files, free_host_memory
from shardgen.llm.clock import StepClock
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.prefetch import MEMORY_SHARE, Prefetcher, WindowSize
from shardgen.media.opening import RowMedia
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores
from shardgen.types.answer import Answer, Failure, Sample
from shardgen.types.events import SAVINGS, Emit
from shardgen.types.params import RequestParams
from shardgen.types.request import Submission

T = TypeVar("T")
Prepared = list[ServerRequest | Failure]
POLL_S, CLOSING_S = 0.01, 1
# A server has its own queue, so a window is small and is handed over at once.
WINDOW_ROWS, WINDOW_BYTES = 64, 64 << 20


class Server:
    takes_media, gpu_memory_bytes, has_slow_paths = True, None, False

    def __init__(self, settings: JobSpec, stores: Stores, in_flight: InFlightRows, emit: Emit, workers: int) -> None:
        """`workers` share this machine's memory."""
        self.clock, self.savings, self.generated_tokens = StepClock(), dict.fromkeys(SAVINGS, 0), 0
        self.maker, self.in_flight = BodyMaker(settings, stores), in_flight
        self.memory_bytes = int(free_host_memory() * MEMORY_SHARE / workers)
        self._settings, self._stores, self._emit = settings, stores, emit
        self._session: ServerSession | None = None
        self._constraint = lru_cache(256)(Constraint)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="endpoint", daemon=True).start()
        allow_open_files(settings.endpoint_concurrency + settings.fetch_concurrency)

    def connect(self, expected: Collection[RequestParams]) -> None:
        """Tries most requests' settings. It waits for a server that is still starting."""
        trials = list(map(self.maker.trial, expected))

        async def try_each() -> None:
            self.client = Client(self._settings, trials[0].bodies[0], self._emit)
            for trial in trials:
                self.fault_of(trial.params)
                await self.client.check(trial.bodies[0], partial(sample_of, params=trial.params, fault=None))

        tried = self.start(try_each())
        while not wait([tried], 10 * POLL_S).done:
            self._stores.pause(0)  # raises if the run has been stopped
        tried.result()

    @property
    def is_waiting_for_downloads(self) -> bool:
        """Or for the server. Neither is a stall, as each request has a deadline."""
        return self.clock.is_running or (self._session is not None and self._session.prefetcher.is_fetching)

    def open(self) -> "ServerSession":
        self._session = ServerSession(self)
        return self._session

    def start(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def fault_of(self, params: RequestParams) -> Callable[[str], str | None] | None:
        """The check of an answer, as a server may follow a schema only loosely. Raises BadJobError for a bad one."""
        try:
            return self._constraint(*params.constraint).fault if params.constraint else None
        except ValueError as error:
            raise BadJobError(f"json_schema (--json-schema) cannot be used: {error}") from error

    async def answer(self, request: ServerRequest | Failure) -> Answer:
        if isinstance(request, Failure):
            return Answer.failed(request)
        try:
            read = partial(sample_of, params=request.params, fault=self.fault_of(request.params))
        except BadJobError as error:
            return Answer.failed(Failure.of(unfit_options(error)))
        replies = await _all([self.client.ask(body, read) for body in request.bodies])
        pairs = [(Sample(one.status, *one), 0) if isinstance(one, Failure) else one for one in replies]
        answer = Answer([sample for sample, _ in pairs], max(tokens for _, tokens in pairs), reads=request.reads)
        self.generated_tokens += answer.completion_tokens
        return answer

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # at its end, it cancels what is still open
            runner.get_loop().run_forever()
            if hasattr(self, "client"):
                runner.run(self.client.close())


class ServerSession:
    """The `Answerer` that the driver submits to and polls."""

    def __init__(self, server: Server) -> None:
        self._server, size = server, WindowSize(WINDOW_ROWS, WINDOW_BYTES, server.memory_bytes, POLL_S)
        self.prefetcher = Prefetcher(server.maker.access, self._prepare, size, server.in_flight, _nbytes)
        self.submit, self.split, self.flush = self.prefetcher.submit, self.prefetcher.split, self.prefetcher.flush
        self._open: dict[Future[list[Answer]], tuple[int, int, int]] = {}  # each one's key, bodies and bytes
        self._bodies = self._nbytes = 0
        self._ended: queue.SimpleQueue[Future[list[Answer]]] = queue.SimpleQueue()

    def poll(self) -> list[tuple[int, list[Answer]]]:
        server, finished = self._server, list[tuple[int, list[Answer]]]()
        has_room = self._bodies < server.client.concurrency.limit + WINDOW_ROWS and self._nbytes < server.memory_bytes
        for key, outcomes in (window := self.prefetcher.take(0) if has_room else []):
            bodies, nbytes = (
                sum(len(one.bodies) for one in outcomes if isinstance(one, ServerRequest)),
                _nbytes(outcomes),
            )
            self._open[future := server.start(self._answer(outcomes))] = key, bodies, nbytes
            self._bodies, self._nbytes = self._bodies + bodies, self._nbytes + nbytes
            future.add_done_callback(self._ended.put)
        server.clock.start() if self._open else server.clock.stop()
        with suppress(queue.Empty):
            while True:
                future = self._ended.get(not (window or finished), POLL_S)
                if future.exception() and finished:  # those rows are saved first
                    self._ended.put(future)
                    break
                key, bodies, nbytes = self._open.pop(future)
                self._bodies, self._nbytes = self._bodies - bodies, self._nbytes - nbytes
                finished.append((key, future.result()))
        if self.prefetcher.error and not (self._open or finished):
            raise self.prefetcher.error
        return finished

    def follow_up(self, submission: Submission) -> bool:
        """They are prepared like a new row's, and the driver submits them before any."""
        return False

    def release(self, key: int) -> None:
        """Nothing is kept for a row."""

    def close(self) -> None:
        self._server.clock.stop()
        for future in self._open:
            future.cancel()
        self.prefetcher.close()

    def _prepare(self, submission: Submission, row: RowMedia) -> Prepared:
        with self._server.in_flight.preparing(cast(int, submission.key)):
            return self._server.maker.prepare(submission.requests, row)

    async def _answer(self, outcomes: Prepared) -> list[Answer]:
        return await _all(list(map(self._server.answer, outcomes)))


def _nbytes(outcomes: Prepared) -> int:
    return sum(one.nbytes for one in outcomes if isinstance(one, ServerRequest))


async def _all(work: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    return [await work[0]] if len(work) == 1 else await asyncio.gather(*work)
