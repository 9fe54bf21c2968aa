"""A copy of the events in the output folder, where they outlive the pod."""

import io
import json
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from shardgen.errors import JobError
from shardgen.monitoring.events import Event, as_json
from shardgen.outputs.folder import OutputFolder
from shardgen.stores.location import Stores

SAVE_INTERVAL_S = 30
PROGRESS_INTERVAL_S = 5
# A store cannot append, so a file is put again and again until it has this size.
FILE_BYTES = 1 << 20
MAX_UNSAVED = 50_000
LAST_WAIT_S = 2


class EventArchive:
    """The sink that `shardgen report` reads. A run that starts no work writes nothing, and write errors are ignored."""

    def __init__(self, output: str, name: str) -> None:
        self._output, self._name = output, f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{name}"
        self._lines: list[str] = []
        self._saved, self._files = b"", 0
        self._progress_due: dict[int, float] = {}  # by worker
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="archive", daemon=True)

    def __call__(self, event: Event) -> None:
        if event["event"] == "progress":  # a terminal gets many more than are worth keeping
            if time.monotonic() < self._progress_due.get(event["worker"], 0) and event["rows_left"]:
                return
            self._progress_due[event["worker"]] = time.monotonic() + PROGRESS_INTERVAL_S
        if len(self._lines) < MAX_UNSAVED or event["event"] == "job_end":
            self._lines.append(as_json(event))
        if event["event"] in ("kernel_check", "endpoint_ready") and event["level"] == "info" and not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident:
            self._thread.join(LAST_WAIT_S)

    def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(SAVE_INTERVAL_S)
            if lines := self._lines[:]:
                with suppress(JobError):
                    output = OutputFolder(Stores(retry_seconds=0).at(self._output))
                    content = self._saved + "".join(f"{line}\n" for line in lines).encode()
                    output.put(
                        output.metadata_folder / "events" / f"{self._name}-{self._files:05}.jsonl", io.BytesIO(content)
                    )
                    del self._lines[: len(lines)]
                    self._saved, self._files = (
                        (b"", self._files + 1) if len(content) > FILE_BYTES else (content, self._files)
                    )


def read_archive(output: OutputFolder, names: Collection[str]) -> Iterator[Event]:
    """The events of those names, each run's in order."""
    starts = tuple(f'{{"event":"{name}"'.encode() for name in names)
    for file in output.files("events"):
        for line in file.location.read().splitlines():
            with suppress(ValueError):
                yield from [json.loads(line)] if line.startswith(starts) else ()
