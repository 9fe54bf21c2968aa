"""The `progress` event, sent from its own thread so that a long step or download does not silence it."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shardgen.errors import JobError
from shardgen.kernels.machine import resident_memory
from shardgen.records import Emit
from shardgen.runner.tally import NOTHING_MEASURED, Tally

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference


class Progress:
    def __init__(self, tally: Tally, emit: Emit, interval: float) -> None:
        self._tally, self._emit, self._interval = tally, emit, interval
        self._inference: Inference | None = None
        self._started = self._stopped = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="progress", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def start_timing(self, inference: "Inference") -> None:
        self._started, self._stopped, self._inference = self._started or time.perf_counter(), 0, inference

    def stop_timing(self) -> None:
        self._stopped = self._stopped or time.perf_counter()

    def stop(self) -> None:
        self.stop_timing()
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def generation_s(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started if self._inference else 0.0

    def measured(self) -> dict[str, float]:
        drafts = self._inference.draft_counts if self._inference else {}
        return {**NOTHING_MEASURED, **drafts, "generation_s": round(self.generation_s, 3)}

    def speeds(self) -> tuple[float, float]:
        """Rows and tokens a second, since the model loaded."""
        if not self._inference or not (seconds := self.generation_s):
            return 0, 0
        return self._tally.answered / seconds, self._inference.generated_tokens / seconds

    def report(self) -> None:
        left, seconds, (rows_speed, token_speed) = self._tally.rows_left, self.generation_s, self.speeds()
        of_model: dict[str, Any] = dict.fromkeys(
            ("tokens_per_second", "seconds_left", "input_wait_share", "gpu_memory_bytes")
        )
        if self._inference and seconds:
            of_model["tokens_per_second"] = round(token_speed, 1)
            of_model["seconds_left"] = round(left / rows_speed, 1) if rows_speed else None
            of_model["input_wait_share"] = round(min(1, self._inference.input_wait_s / seconds), 3)
            of_model["gpu_memory_bytes"] = self._inference.gpu_memory_bytes
            of_model |= self._inference.draft_counts
        rows_done = max(0, self._tally.rows - left)
        self._emit("progress", rows_done=rows_done, rows_left=left, memory_bytes=resident_memory(), **of_model)

    def _tick(self) -> None:
        with suppress(JobError):  # a closed log: the main thread meets it too, and reports it
            while not self._done.wait(self._interval):
                self.report()
