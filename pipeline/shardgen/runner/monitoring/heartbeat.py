"""A file that stays fresh unless an engine has stalled, for a liveness probe."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from shardgen.errors import BadJobError
from shardgen.runner.monitoring.events import Event

BEAT_S = 5
# Times --stall-seconds, so that the job's own restart of a hung worker comes first.
PATIENCE = 1.5


class Heartbeat:
    def __init__(self, path: str, stall_seconds: float) -> None:
        self._path, self._patience = Path(path), PATIENCE * stall_seconds
        self._moved: dict[int, float] = {}  # by worker whose model is loaded: when it last got on
        self.has_stalled = False  # at any time
        self._closing = threading.Event()

    def start(self) -> None:
        try:
            self._path.touch()
        except OSError as error:
            raise BadJobError(
                f"cannot write heartbeat_file (--heartbeat-file) {self._path}: {error.strerror}"
            ) from None
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def __call__(self, event: Event) -> None:
        if event["event"] == "model_loaded" or (event["event"] == "progress" and event["phase"] == "generating"):
            self._moved[event["worker"]] = time.monotonic() - event.get("stalled_s", 0)
        elif event["event"] in ("worker_died", "worker_end"):
            self._moved.pop(event["worker"], None)

    @property
    def is_stalled(self) -> bool:
        return any(time.monotonic() - moved >= self._patience for moved in list(self._moved.values()))

    def close(self) -> None:
        self._closing.set()

    def _beat(self) -> None:
        while not self._closing.wait(min(BEAT_S, self._patience / 2)):
            self.has_stalled |= self.is_stalled
            if not self.is_stalled:
                with suppress(OSError):
                    self._path.touch()
