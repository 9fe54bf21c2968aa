"""How many requests are open at once, in all and to each host. Everything here runs on the fetcher's event loop."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

# A request is overdue when it has taken this many times as long as most do. It then waits for its deadline without a
# slot, or a few that hang would soon hold them all.
OVERDUE_FACTOR, MIN_OVERDUE_S = 4, 0.5
OVERDUE_PER_SLOT = 4  # bounds the open connections
FIRST_DURATIONS_S = [1.0] * 4  # until some have been measured
# A host is taken for down after this many timeouts in a row, and at least two for each of its slots.
MIN_TIMEOUTS = 16


class HostDownError(Exception):
    pass


class Gate:
    """A semaphore whose limit can change."""

    def __init__(self, limit: float, is_open: Callable[[], bool] = lambda: True) -> None:
        self.limit, self._is_open, self._inside = limit, is_open, 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def enter(self, goes_first: bool) -> None:
        turn = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if goes_first else self._waiting.append)(turn)
        self.admit()
        await turn

    def leave(self) -> None:
        self._inside -= 1
        self.admit()

    def admit(self) -> None:
        while self._waiting and self._inside + 1 <= self.limit and self._is_open():
            if not (turn := self._waiting.popleft()).cancelled():
                self._inside += 1
                turn.set_result(None)

    def turn_away(self, why: str) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_exception(HostDownError(why))


@dataclass
class Host:
    gate: Gate
    users: int = 0
    resumes_at: float = 0  # by its Retry-After
    answered_at: float = 0
    timeouts: list[float] = field(default_factory=list)  # when they came, since its last answer
    is_public: bool = False  # once that has been checked


@dataclass(eq=False)
class _Request:
    host: Host
    gates: list[Gate]  # in which it holds a slot
    started: float = 0


class Slots:
    def __init__(self, total: int, per_host: int, has_room: Callable[[], bool]) -> None:
        """No request starts unless `has_room`."""
        self._gate, self._per_host = Gate(total, has_room), per_host
        self._hosts: dict[str, Host] = {}
        self._open: set[_Request] = set()
        self._durations, self._answered_at = deque(FIRST_DURATIONS_S, 256), 0.0

    @contextmanager
    def host(self, name: str) -> Iterator[Host]:
        """A host is remembered for as long as a download wants it."""
        host = self._hosts[name] = self._hosts.get(name) or Host(Gate(self._per_host))
        host.users += 1
        try:
            yield host
        finally:
            host.users -= 1
            if not host.users and host.resumes_at <= time.monotonic():
                del self._hosts[name]

    @asynccontextmanager
    async def request(self, host: Host, is_begun: bool) -> AsyncIterator[None]:
        """Waits for a slot. A retry or a redirect, which `is_begun`, goes before the new downloads."""
        request = _Request(host, [])
        try:
            await host.gate.enter(is_begun)
            request.gates.append(host.gate)
            await self._gate.enter(is_begun)
            while (pause := host.resumes_at - time.monotonic()) > 0:
                self._gate.leave()
                await asyncio.sleep(pause)
                await self._gate.enter(True)
            request.gates.append(self._gate)
            request.started = time.monotonic()
            self._open.add(request)
            yield
            self._note_answer(request)
        except TimeoutError:
            self._note_timeout(host)
            raise
        finally:
            self._open.discard(request)
            for gate in request.gates:
                gate.leave()

    def slow_down(self, host: Host, pause_s: float) -> None:
        """For a host that answers 429. Its cap is halved, and grows back with its other answers."""
        host.gate.limit = max(min(2, self._per_host), host.gate.limit / 2)
        host.resumes_at = max(host.resumes_at, time.monotonic() + pause_s)

    def sweep(self) -> None:
        """Takes their slots from overdue requests. Call this several times a second."""
        due = time.monotonic() - max(MIN_OVERDUE_S, OVERDUE_FACTOR * statistics.median(self._durations))
        room = OVERDUE_PER_SLOT * self._gate.limit - sum(self._gate not in request.gates for request in self._open)
        for request in [request for request in self._open if request.started < due]:
            if self._gate in request.gates and room > 0:
                request.gates.remove(self._gate)
                self._gate.leave()
                room -= 1
            # A host that answers nothing gets no more requests.
            if request.gates == [request.host.gate] and request.host.answered_at > request.started + MIN_OVERDUE_S / 2:
                request.gates.pop().leave()
        self._gate.admit()

    def _note_answer(self, request: _Request) -> None:
        host, gate = request.host, request.host.gate
        host.answered_at = self._answered_at = time.monotonic()
        host.timeouts.clear()
        gate.limit = min(self._per_host, gate.limit + 1 / gate.limit)
        self._durations.append(host.answered_at - request.started)

    def _note_timeout(self, host: Host) -> None:
        """Rows that queue for a host which is down would fill the look-ahead, and starve the other hosts' rows."""
        host.timeouts.append(time.monotonic())
        if len(host.timeouts) >= max(MIN_TIMEOUTS, 2 * self._per_host) and self._answered_at > host.answered_at:
            host.gate.turn_away(f"its host is down: the last {len(host.timeouts)} downloads from it timed out")
