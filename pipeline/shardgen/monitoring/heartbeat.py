"""A file for a liveness probe."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from shardgen.errors import BadJobError

BEAT_S = 5
# Times --stall-seconds, so that the supervisor's restart of a hung worker comes first.
STALL_FACTOR = 1.5


class Heartbeat:
    """Touches `--heartbeat-file` every few seconds, unless a worker with a loaded model has stalled."""

    def __init__(self, stall_seconds: float) -> None:
        self._timeout, self._closing = STALL_FACTOR * stall_seconds, threading.Event()
        self._last_progress: dict[int, float] = {}  # by worker
        self.has_stalled = False  # at any time

    def start(self, path: str) -> None:
        try:
            Path(path).touch()
        except OSError as error:
            raise BadJobError(f"cannot write heartbeat_file (--heartbeat-file) {path}: {error.strerror}") from None
        threading.Thread(target=self._beat, args=[Path(path)], name="heartbeat", daemon=True).start()

    def record(self, worker: int, stalled_s: float | None) -> None:
        """None says that the worker has ended."""
        if stalled_s is None:
            self._last_progress.pop(worker, None)
        else:
            self._last_progress[worker] = time.monotonic() - stalled_s

    def close(self) -> None:
        self._closing.set()

    def _beat(self, path: Path) -> None:
        while not self._closing.wait(min(BEAT_S, self._timeout / 2)):
            if any(time.monotonic() - last >= self._timeout for last in list(self._last_progress.values())):
                self.has_stalled = True
            else:
                with suppress(OSError):
                    path.touch()
