"""The `progress` event, sent from its own thread so that a long step or download does not silence it."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from shardgen.errors import JobError
from shardgen.job.context import RunContext
from shardgen.job.messages import Liveness
from shardgen.job.stats import NOTHING_MEASURED
from shardgen.kernels.machine import resident_memory
from shardgen.types.events import SAVINGS

if TYPE_CHECKING:
    from shardgen.endpoint.server import Server
    from shardgen.llm.llm import LLM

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


class Snapshot(NamedTuple):
    seconds: float = 0
    tokens: int = 0
    waited: float = 0
    steps: int = 0


class ProgressReporter:
    """Measures a `Worker`'s speed, and reports it at intervals."""

    def __init__(self, run: RunContext) -> None:
        self._run, self._stats = run, run.stats
        self._llm: LLM | Server | None = None
        self._started = self._stopped = 0.0
        self._snapshots, self._moved_at, self._reported = deque([Snapshot()]), 0.0, (0, 0, 0)
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="progress", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def start_timing(self, llm: "LLM | Server") -> None:
        self._started, self._stopped, self._llm = self._started or time.perf_counter(), 0, llm
        self._run.send(Liveness(self._run.worker.index, 0))

    def stop_timing(self) -> None:
        self._stopped = self._stopped or time.perf_counter()

    def stop(self) -> None:
        self.stop_timing()
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def generation_s(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started if self._llm else 0.0

    def measured(self) -> dict[str, float]:
        savings = self._llm.savings if self._llm else {}
        return {**NOTHING_MEASURED, **savings, "generation_s": round(self.generation_s, 3)}

    def speeds(self) -> tuple[float, float]:
        """Rows and tokens a second, since the model loaded."""
        if not self._llm or not (seconds := self.generation_s):
            return 0, 0
        rows = self._stats.answered + self._stats.parts.open_share - self._stats.parts.earlier_share
        return max(0, rows) / seconds, self._llm.generated_tokens / seconds

    def report(self) -> None:
        with self._lock:
            stats, llm = self._stats, self._llm
            counts = stats.answered, stats.failed, stats.truncated
            new = (count - before for count, before in zip(counts, self._reported, strict=True))
            self._reported = counts
            measured = self._of_model(llm) if llm else WHILE_LOADING
            if llm:
                self._run.send(Liveness(self._run.worker.index, measured["stalled_s"]))
            self._run.emit(
                "progress",
                "info",
                phase="generating" if llm else "loading",
                rows_done=max(0, stats.rows - stats.rows_left),
                rows_left=stats.rows_left,
                rows_unsaved=stats.unsaved,
                parts_done=stats.parts.done,
                parts_left=stats.parts.left,
                **dict(zip(("new_rows", "new_failed", "new_truncated"), new, strict=True)),
                memory_bytes=resident_memory(),
                **measured,
            )

    def _of_model(self, llm: "LLM | Server") -> dict[str, Any]:
        seconds, (rows_speed, token_speed) = max(self.generation_s, 1e-9), self.speeds()
        now = Snapshot(
            seconds,
            llm.generated_tokens,
            max(0, seconds - llm.clock.seconds),
            self._stats.answered + self._stats.parts.answered + llm.clock.steps,
        )
        has_moved = (now.tokens, now.steps) != (self._snapshots[-1].tokens, self._snapshots[-1].steps)
        if has_moved or llm.is_waiting_for_downloads:
            self._moved_at = seconds
        while len(self._snapshots) > 1 and self._snapshots[1].seconds <= seconds - RECENT_S:
            self._snapshots.popleft()
        before = self._snapshots[0]
        self._snapshots.append(now)
        span = max(seconds - before.seconds, 1e-9)
        waiting = min(1, max(0, now.waited - before.waited) / span)
        return {
            "seconds_left": round(max(0, self._stats.rows_left - self._stats.parts.open_share) / rows_speed, 1)
            if rows_speed
            else None,
            "rows_per_second": round(rows_speed, 3),
            "tokens_per_second": round(token_speed, 1),
            "input_wait_share": round(min(1, now.waited / seconds), 3),
            "recent_tokens_per_second": round((now.tokens - before.tokens) / span, 1),
            "recent_input_wait_share": round(waiting, 3),
            "bottleneck": "input" if waiting > INPUT_BOUND_SHARE else "model",
            "stalled_s": round(seconds - self._moved_at, 1),
            "slow_fallback": llm.has_slow_paths,
            "gpu_memory_bytes": llm.gpu_memory_bytes,
            **llm.savings,
        }

    def _tick(self) -> None:
        with suppress(JobError):  # a closed log: the main thread meets it too, and reports it
            while not self._done.wait(self._run.worker.progress_interval):
                self.report()
