"""The output folder's layout, and the few ways in which anything is written to it."""

import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from shardgen.errors import BadJobError, JobError, is_transient
from shardgen.stores.base import Entry
from shardgen.stores.location import METADATA_FOLDER, Location, map_requests

Part = Literal[
    "manifest", "listing", "checkpoints", "ledger", "running", "crashes", "events", "exports", "kernels", "tmp"
]


class ListedFile(NamedTuple):
    location: Location
    entry: Entry


class OutputFolder:
    """Lists, reads and writes the files of `--output`, and turns a store's errors into the job's."""

    def __init__(self, location: Location) -> None:
        self.location, self.metadata_folder = location, location / METADATA_FOLDER
        self._written = False

    def results(self) -> list[ListedFile]:
        """Lists every file that a Parquet reader would take for a result, whoever wrote it."""
        with self._reading():
            if (entry := self.location.stat()) and not entry.is_folder:
                raise BadJobError(f"output {self.location} is a file, not a folder")
            return _files(self.location, lambda name: name.endswith(".parquet") and not name.startswith(("_", ".")))

    def files(self, part: Part) -> list[ListedFile]:
        suffix = {"checkpoints": ".checkpoint", "events": ".jsonl", "tmp": ".tmp"}.get(part, ".json")
        with self._reading():
            return _files(self.metadata_folder / part, lambda name: name.endswith(suffix) and not name.startswith("."))

    def read_json(self, location: Location) -> Any:
        """None for a file that is damaged, or that another worker has just deleted."""
        with self._reading(), suppress(FileNotFoundError, ValueError):
            return json.loads(location.read())
        return None

    def write_json(self, location: Location, value: Any, replace: bool = True) -> None:
        self.put(location, io.BytesIO(json.dumps(value).encode()), replace)

    def first_value(self, part: Part, name: str, make: Callable[[], Any]) -> Any:
        """What the first worker to ask has stored. None if that file is damaged."""
        if (value := self.read_json(location := self.metadata_folder / part / f"{name}.json")) is not None:
            return value
        try:
            self.write_json(location, value := make(), replace=False)
        except FileExistsError:
            return self.read_json(location)
        return value

    def put(self, location: Location, content: IO[bytes], replace: bool = True) -> None:
        with self.writing():
            location.put(content, self.metadata_folder / "tmp", replace)
        self._written = True

    def delete(self, locations: Iterable[Location]) -> None:
        with self.writing():
            map_requests(Location.delete, list(locations), self.location)

    def temporary_file(self) -> IO[bytes]:
        """The file has no name, so even SIGKILL leaves nothing. On a disk it uses the output's volume."""
        scratch = None if self.location.origin else Path((self.metadata_folder / "tmp").path)
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=scratch)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """If the very first write fails, `--output` is wrong (exit 2). A later failure is a fault (exit 1)."""
        try:
            yield
        except FileExistsError:
            raise
        except OSError as error:
            kind = JobError if self._written or is_transient(error) else BadJobError
            raise kind(f"cannot write to output {self.location}: {error.strerror or error}") from error

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadJobError(f"cannot read output {self.location}: {error.strerror or error}") from error


def _files(folder: Location, wanted: Callable[[str], bool]) -> list[ListedFile]:
    return [ListedFile(folder / entry.name, entry) for entry in folder.entries(wanted) if not entry.is_folder]
