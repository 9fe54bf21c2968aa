"""Telling the time that a model works from the time that it waits for rows."""

import time


class StepClock:
    """Counts steps, and the seconds spent in them. The rest of the time, the engine waited for rows."""

    def __init__(self) -> None:
        self.steps = 0
        self._state: tuple[float, float | None] = 0, None  # the seconds before this step, and when it began

    @property
    def is_running(self) -> bool:
        return self._state[1] is not None

    @property
    def seconds(self) -> float:
        before, since = self._state
        return before + (0 if since is None else time.perf_counter() - since)

    def start(self) -> None:
        self._state = self.seconds, time.perf_counter()

    def stop(self) -> None:
        self.steps += self.is_running
        self._state = self.seconds, None
