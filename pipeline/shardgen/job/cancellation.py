"""Ending a run early, from a signal, the deadline or any thread's failure."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardgen.errors import JobError, Stopped, StoppedError

# Slurm and other batch schedulers send the last two as a warning that time is nearly up.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
# After a stop, a failing store gets this long to take the last checkpoint.
GRACE_S = 3.0
POLL_S = 0.05


class Cancellation:
    """A request to end the run, which all of its threads can see. The first cause becomes the exit status."""

    def __init__(self, requested_elsewhere: Callable[[], bool] = lambda: False) -> None:
        self.cause: BaseException | None = None  # the first
        self.is_told_to_stop = False  # by a signal or the deadline, even after another cause
        self.on_request: Callable[[], None] = lambda: None
        self._requested_elsewhere, self._requested_at = requested_elsewhere, 0.0
        self._handles_signals = self._interruptible = False

    @property
    def requested(self) -> bool:
        if self.cause is None and self._requested_elsewhere():
            self.request(_stopped_by("a signal"))
        return self.cause is not None

    @property
    def age(self) -> float:
        return time.monotonic() - self._requested_at if self.requested else 0.0

    def request(self, cause: BaseException) -> None:
        self.is_told_to_stop |= isinstance(cause, StoppedError)
        if self.cause is None:
            self._requested_at, self.cause = time.monotonic(), cause
            self.on_request()
            if self._handles_signals and self._interruptible and isinstance(cause, StoppedError):
                _thread.interrupt_main(signal.SIGTERM)

    def check(self) -> None:
        if self.requested:
            raise Stopped

    def pause(self, seconds: float) -> None:
        """Sleeps between two tries of a store."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if self.age > GRACE_S:
                raise Stopped
            time.sleep(min(left, POLL_S))

    @contextmanager
    def watching(self, deadline: float | None) -> Iterator[None]:
        """Takes the signals that the program has no handler for. Only the main thread can."""
        in_main = threading.current_thread() is threading.main_thread()
        unhandled = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)
        before = {
            number: signal.signal(number, self._on_signal)
            for number in SIGNALS
            if in_main and signal.getsignal(number) in unhandled
        }
        self._handles_signals = signal.SIGTERM in before
        timer = threading.Timer(deadline or 0, self.request, [_stopped_by(f"--deadline {deadline or 0:g}")])
        if deadline:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._handles_signals = False
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, a stop raises Stopped between any two operations. So nothing that is saved may be written here."""
        try:
            self._interruptible = True
            self.check()
            yield
        finally:
            self._interruptible = False

    def _on_signal(self, *_: object) -> None:
        interrupt, self._interruptible = (
            self._interruptible,
            False,
        )  # once, so that a second signal cannot interrupt the clean-up
        self.request(_stopped_by("a signal"))
        if interrupt:
            raise Stopped


def _stopped_by(what: str) -> JobError:
    return StoppedError(f"stopped by {what}. Finished rows are saved; run again to do the rest")
