"""The output folder's layout, and the few ways in which anything is written to it."""

import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

from shardgen.errors import BadJobError, JobError, is_passing
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

Item = TypeVar("Item")
Output = TypeVar("Output")
Part = Literal["manifest", "checkpoints", "ledger", "running", "crashes", "events", "tmp"]
OWN_FOLDER = "_shardgen"
REQUESTS_AT_ONCE = 16


class Listed(NamedTuple):
    place: Location
    entry: Entry


class OutputFolder:
    def __init__(self, place: Location) -> None:
        self.place, self.own = place, place / OWN_FOLDER
        self._written = False

    def results(self) -> list[Listed]:
        """Every file that a reader of the folder would take for one, ours or not."""
        with self._reading():
            if (entry := self.place.stat()) and not entry.is_folder:
                raise BadJobError(f"output {self.place} is a file, not a folder")
            return _files(self.place, lambda name: name.endswith(".parquet") and not name.startswith(("_", ".")))

    def files(self, part: Part) -> list[Listed]:
        suffix = {"checkpoints": ".checkpoint", "events": ".jsonl", "tmp": ".tmp"}.get(part, ".json")
        with self._reading():
            return _files(self.own / part, lambda name: name.endswith(suffix) and not name.startswith("."))

    def read_json(self, place: Location) -> Any:
        """None for a file that is damaged, or that another worker has just deleted."""
        with self._reading(), suppress(FileNotFoundError, ValueError):
            return json.loads(place.read())
        return None

    def write_json(self, place: Location, value: Any, replace: bool = True) -> None:
        self.put(place, io.BytesIO(json.dumps(value).encode()), replace)

    def put(self, place: Location, content: IO[bytes], replace: bool = True) -> None:
        with self.writing():
            place.put(content, self.own / "tmp", replace)
        self._written = True

    def delete(self, places: Iterable[Location]) -> None:
        with self.writing():
            map_requests(Location.delete, list(places), self.place)

    def temporary_file(self) -> IO[bytes]:
        """Nameless, so that even SIGKILL leaves nothing. On a disk it takes the output's room, not the pod's."""
        scratch = None if self.place.origin else Path((self.own / "tmp").path)
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=scratch)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A folder that has never taken a write is a wrong setting. One that stops taking them is a fault."""
        try:
            yield
        except FileExistsError:
            raise
        except OSError as error:
            kind = JobError if self._written or is_passing(error) else BadJobError
            raise kind(f"cannot write to output {self.place}: {error.strerror or error}") from error

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadJobError(f"cannot read output {self.place}: {error.strerror or error}") from error


def map_requests(work: Callable[[Item], Output], items: list[Item], near: Location) -> list[Output]:
    """Many at once in a store, where each waits for a server. On a disk, threads would only contend."""
    if not near.origin or len(items) < 2:
        return list(map(work, items))
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, "request")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _files(folder: Location, wanted: Callable[[str], bool]) -> list[Listed]:
    return [Listed(folder / entry.name, entry) for entry in folder.entries(wanted) if not entry.is_folder]
