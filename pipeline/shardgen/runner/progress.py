"""The `progress` event, sent from its own thread so that a long step or download does not silence it."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shardgen.errors import JobError
from shardgen.kernels.machine import resident_memory
from shardgen.records import Emit
from shardgen.runner.tally import Tally

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference


class Progress:
    def __init__(self, tally: Tally, emit: Emit, interval: float) -> None:
        self._tally, self._emit, self._interval = tally, emit, interval
        self._inference: Inference | None = None
        self._rows_left = 0
        self._started = self._stopped = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="progress", daemon=True)

    def start(self, rows_to_do: int) -> None:
        self._rows_left = rows_to_do
        self._thread.start()

    def start_timing(self, inference: "Inference") -> None:
        self._started, self._inference = time.perf_counter(), inference

    def stop(self) -> None:
        self._stopped = self._stopped or time.perf_counter()
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def generation_s(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started if self._inference else 0.0

    def report(self) -> None:
        done = sum(self._tally.counts.values()) - self._tally.earlier.total()
        left, seconds = self._rows_left - done, self.generation_s
        of_model: dict[str, Any] = dict.fromkeys(
            ("tokens_per_second", "seconds_left", "input_wait_share", "gpu_memory_bytes")
        )
        if self._inference and seconds:
            of_model["tokens_per_second"] = round(self._inference.generated_tokens / seconds, 1)
            of_model["seconds_left"] = round(left * seconds / done, 1) if done else None
            of_model["input_wait_share"] = round(min(1, self._inference.input_wait_s / seconds), 3)
            of_model["gpu_memory_bytes"] = self._inference.gpu_memory_bytes
        rows_done = self._tally.earlier.total() + done
        self._emit("progress", rows_done=rows_done, rows_left=left, memory_bytes=resident_memory(), **of_model)

    def _tick(self) -> None:
        with suppress(JobError):  # a closed log: the main thread meets it too, and reports it
            while not self._done.wait(self._interval):
                self.report()
