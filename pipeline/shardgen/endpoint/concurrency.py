"""How many requests may be open. As in TCP, that grows with each answer, and shrinks when the server is overloaded."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

FIRST_LIMIT = 64
# What is kept after an overload. The limit then grows by this share in each round of answers, or at least by one.
KEPT_SHARE, GROWTH = 0.7, 0.05


class Concurrency:
    """For one event loop. Requests get their turns in order."""

    def __init__(self, most: int) -> None:
        self.limit, self.open, self._most = float(min(most, FIRST_LIMIT)), 0, most
        self._shrunk_at = self._resumes_at = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[float]:
        """Gives the time at which it began."""
        self._waiting.append(granted := asyncio.get_running_loop().create_future())
        self._grant()
        try:
            await granted
            while (pause := self._resumes_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            yield time.monotonic()
        finally:
            self.open -= not granted.cancelled()
            self._grant()

    def grow(self) -> None:
        """It doubles in each round until the first overload. A limit that is not in use proves nothing."""
        if self.open >= self.limit / 2:
            self.limit = min(self._most, self.limit + (max(GROWTH, 1 / self.limit) if self._shrunk_at else 1))

    def shrink(self, started: float) -> bool:
        """False if the request had begun before the last time, and so tells nothing new."""
        if is_new := started > self._shrunk_at:
            self.limit, self._shrunk_at = max(1, KEPT_SHARE * min(self.limit, self.open)), time.monotonic()
        return is_new

    def pause(self, seconds: float) -> None:
        self._resumes_at = max(self._resumes_at, time.monotonic() + seconds)

    def _grant(self) -> None:
        while self._waiting and self.open < int(self.limit):
            if not (granted := self._waiting.popleft()).cancelled():
                self.open += 1
                granted.set_result(None)
