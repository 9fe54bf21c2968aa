"""How many requests are open at once, in all and to each host. Everything here runs on the fetcher's event loop."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

# A request is overdue when it has taken this many times as long as most do. It then waits for its deadline without a
# slot, or a few that hang would soon hold them all.
OVERDUE_FACTOR, MIN_OVERDUE_S = 4, 0.5
OVERDUE_PER_SLOT = 4  # bounds the open connections
FIRST_DURATIONS_S = [1.0] * 4  # until some have been measured
# A host is taken for down after this many timeouts in a row, and at least two for each of its slots.
MIN_TIMEOUTS = 16
MAX_REFUSALS = 4  # or after this many pauses for a 429 in a row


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
    refused_at: float = 0
    timeouts: int = 0  # since its last answer, as is the next
    refusals: int = 0


@dataclass(eq=False)
class _Request:
    host: Host
    gates: list[Gate]  # in which it holds a slot
    started: float = 0
    is_refused: bool = False


class Slots:
    def __init__(self, total: int, per_host: int | None, has_room: Callable[[], bool]) -> None:
        """No request starts unless `has_room`. Overdue requests count towards `per_host` only if that is given."""
        self._gate, self._is_strict = Gate(total, has_room), per_host is not None
        self._per_host = min(total, per_host or max(1, total * 3 // 4))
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
    async def request(self, host: Host, is_begun: bool) -> AsyncIterator[Callable[[float], None]]:
        """Waits for a slot. A retry or a redirect, which `is_begun`, goes before the new downloads.

        Call what it yields if the host answers 429, with the pause that it asks for.
        """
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
            yield partial(self._note_refusal, request)
            if not request.is_refused:
                self._note_answer(request)
        except TimeoutError:
            host.timeouts += 1
            if host.timeouts >= max(MIN_TIMEOUTS, 2 * self._per_host):
                self._give_up(host, f"the last {host.timeouts} downloads from it timed out")
            raise
        finally:
            self._open.discard(request)
            for gate in request.gates:
                gate.leave()

    def sweep(self) -> None:
        """Takes their slots from overdue requests. Call this several times a second."""
        due = time.monotonic() - max(MIN_OVERDUE_S, OVERDUE_FACTOR * statistics.median(self._durations))
        room = OVERDUE_PER_SLOT * self._gate.limit - sum(self._gate not in request.gates for request in self._open)
        for request in [request for request in self._open if request.started < due]:
            if self._gate in request.gates and room > 0:
                request.gates.remove(self._gate)
                self._gate.leave()
                room -= 1
            if request.gates == [request.host.gate] and not self._is_strict and self._may_be_alive(request):
                request.gates.pop().leave()
        self._gate.admit()

    def _may_be_alive(self, overdue: _Request) -> bool:
        """A host that answers nothing gets only one more request than its cap, to find out."""
        host = overdue.host
        is_probed = any(other.host is host and not other.gates for other in self._open)
        return host.answered_at > overdue.started + MIN_OVERDUE_S / 2 or not is_probed

    def _note_refusal(self, request: _Request, pause_s: float) -> None:
        """The host's cap is halved, and grows back with its other answers."""
        host, request.is_refused = request.host, True
        host.gate.limit = max(min(2, self._per_host), host.gate.limit / 2)
        if request.started >= host.refused_at:  # those that were sent together are one refusal
            host.refusals, host.refused_at = host.refusals + 1, time.monotonic()
        host.resumes_at = max(host.resumes_at, time.monotonic() + pause_s)
        if host.refusals >= MAX_REFUSALS and pause_s:
            self._give_up(host, f"it has answered 429 after each of {host.refusals} pauses")

    def _note_answer(self, request: _Request) -> None:
        host, gate = request.host, request.host.gate
        host.answered_at = self._answered_at = time.monotonic()
        host.timeouts = host.refusals = 0
        gate.limit = min(self._per_host, gate.limit + 1 / gate.limit)
        self._durations.append(host.answered_at - request.started)

    def _give_up(self, host: Host, why: str) -> None:
        """Rows that queue for a host which is down would fill the look-ahead, and starve the other hosts' rows."""
        if self._answered_at > host.answered_at:
            host.gate.turn_away(f"its host is down: {why}")
