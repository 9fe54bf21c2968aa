"""The `progress` event, sent from its own thread so that a long step or download does not silence it."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from shardgen.errors import JobError
from shardgen.kernels.machine import resident_memory
from shardgen.records import Emit
from shardgen.runner.tally import NOTHING_MEASURED, SAVINGS, Tally

if TYPE_CHECKING:
    from shardgen.runner.inference import Inference

RECENT_S = 30
# When the model has nothing to do for more than this share of the time, the input is the bottleneck.
INPUT_BOUND_SHARE = 0.2
WHILE_LOADING: dict[str, Any] = {
    **dict.fromkeys(("seconds_left", "rows_per_second", "tokens_per_second", "input_wait_share", "bottleneck")),
    **dict.fromkeys(("recent_tokens_per_second", "recent_input_wait_share", "gpu_memory_bytes")),
    **dict.fromkeys(SAVINGS, 0),
    "stalled_s": 0,
    "slow_fallback": False,
}


class Reading(NamedTuple):
    seconds: float = 0
    tokens: int = 0
    waited: float = 0
    steps: int = 0


class Progress:
    def __init__(self, tally: Tally, emit: Emit, interval: float) -> None:
        self._tally, self._emit, self._interval = tally, emit, interval
        self._inference: Inference | None = None
        self._started = self._stopped = 0.0
        self._readings, self._moved_at, self._reported = deque([Reading()]), 0.0, (0, 0, 0)
        self._lock = threading.Lock()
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
        savings = self._inference.savings if self._inference else {}
        return {**NOTHING_MEASURED, **savings, "generation_s": round(self.generation_s, 3)}

    def speeds(self) -> tuple[float, float]:
        """Rows and tokens a second, since the model loaded."""
        if not self._inference or not (seconds := self.generation_s):
            return 0, 0
        return self._tally.answered / seconds, self._inference.generated_tokens / seconds

    def report(self) -> None:
        with self._lock:
            tally, inference = self._tally, self._inference
            counts = tally.answered, tally.failed, tally.truncated
            new = (count - before for count, before in zip(counts, self._reported, strict=True))
            self._reported = counts
            self._emit(
                "progress",
                "info",
                phase="generating" if inference else "loading",
                rows_done=max(0, tally.rows - tally.rows_left),
                rows_left=tally.rows_left,
                rows_unsaved=tally.unsaved,
                **dict(zip(("new_rows", "new_failed", "new_truncated"), new, strict=True)),
                memory_bytes=resident_memory(),
                **(self._of_model(inference) if inference else WHILE_LOADING),
            )

    def _of_model(self, inference: "Inference") -> dict[str, Any]:
        seconds, (rows_speed, token_speed) = max(self.generation_s, 1e-9), self.speeds()
        now = Reading(
            seconds,
            inference.generated_tokens,
            max(0, seconds - inference.busy_s),
            self._tally.answered + inference.steps,
        )
        if (now.tokens, now.steps) != (self._readings[-1].tokens, self._readings[-1].steps):
            self._moved_at = seconds
        while len(self._readings) > 1 and self._readings[1].seconds <= seconds - RECENT_S:
            self._readings.popleft()
        before = self._readings[0]
        self._readings.append(now)
        span = max(seconds - before.seconds, 1e-9)
        waiting = min(1, max(0, now.waited - before.waited) / span)
        return {
            "seconds_left": round(self._tally.rows_left / rows_speed, 1) if rows_speed else None,
            "rows_per_second": round(rows_speed, 3),
            "tokens_per_second": round(token_speed, 1),
            "input_wait_share": round(min(1, now.waited / seconds), 3),
            "recent_tokens_per_second": round((now.tokens - before.tokens) / span, 1),
            "recent_input_wait_share": round(waiting, 3),
            "bottleneck": "input" if waiting > INPUT_BOUND_SHARE else "model",
            "stalled_s": round(seconds - self._moved_at, 1),
            "slow_fallback": inference.is_slow_fallback,
            "gpu_memory_bytes": inference.gpu_memory_bytes,
            **inference.savings,
        }

    def _tick(self) -> None:
        with suppress(JobError):  # a closed log: the main thread meets it too, and reports it
            while not self._done.wait(self._interval):
                self.report()
