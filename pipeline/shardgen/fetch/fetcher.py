"""The stage that downloads rows' media. It runs an event loop on a thread of its own, and rows finish in any order."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from weakref import WeakValueDictionary

from shardgen.fetch.download import Downloader
from shardgen.fetch.links import Body, Downloads, Link
from shardgen.fetch.slots import OVERDUE_PER_SLOT, Slots
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure

# No download starts while this much waits to be decoded.
MAX_WAITING_BYTES = 256 << 20
SWEEP_S = 0.05
CLOSING_S = 1

Fetched = dict[Link, "asyncio.Task[Body | Failure]"]  # a row's finished downloads


class Fetcher:
    def __init__(self, settings: GeneratorSettings, stores: Stores) -> None:
        total, self._waiting_bytes = settings.fetch_concurrency, 0
        self._slots = Slots(total, settings.fetch_per_host, lambda: self._waiting_bytes < MAX_WAITING_BYTES)
        # Rows that want one URL at the same time share its download.
        self._tasks: WeakValueDictionary[Link, asyncio.Task[Body | Failure]] = WeakValueDictionary()
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        # Names are resolved on these, and a dead domain can hold one for many seconds.
        self._loop.set_default_executor(ThreadPoolExecutor((1 + OVERDUE_PER_SLOT) * total, "resolve"))
        self._main = self._loop.create_task(self._serve(settings, stores))
        self._thread = threading.Thread(target=self._run, name="fetch", daemon=True)
        self._thread.start()

    def fetch(self, links: Sequence[Link]) -> Future[Fetched]:
        """Pass the outcome to `taking`."""
        return asyncio.run_coroutine_threadsafe(self._fetch(links), self._loop)

    @contextmanager
    def taking(self, fetched: Fetched) -> Iterator[Downloads]:
        try:
            yield {link: task.result() for link, task in fetched.items()}
        finally:
            self._count(fetched, -1)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._main.cancel)
        self._thread.join(CLOSING_S)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(asyncio.wait([self._main]))
        finally:
            self._loop.close()

    async def _serve(self, settings: GeneratorSettings, stores: Stores) -> None:
        self._downloader = Downloader(settings, stores, self._slots)
        try:
            while True:
                await asyncio.sleep(SWEEP_S)
                self._slots.sweep()
        finally:
            ours = [task for task in asyncio.all_tasks() if task.get_name() == "download"]
            for task in ours:
                task.cancel()
            await asyncio.gather(*ours, return_exceptions=True)
            await self._downloader.close()

    async def _fetch(self, links: Sequence[Link]) -> Fetched:
        fetched: Fetched = {}
        for link in links:
            fetched[link] = self._tasks[link] = self._tasks.get(link) or asyncio.create_task(
                self._downloader.download(link), name="download"
            )
        await asyncio.gather(*fetched.values())
        self._count(fetched, 1)
        return fetched

    def _count(self, fetched: Fetched, sign: int) -> None:
        with self._lock:
            bodies = (task.result() for task in fetched.values())
            self._waiting_bytes += sign * sum(body.size for body in bodies if isinstance(body, Body))
