"""The process in which a supervised job's work is done. It reports in JSON lines, and dies with its supervisor."""

import ctypes
import faulthandler
import json
import os
import pickle
import signal
import sys
import threading
import time
from types import FrameType

from shardgen.job.cancellation import SIGNALS, Cancellation
from shardgen.job.context import RunContext
from shardgen.job.lifecycle import run_lifecycle
from shardgen.job.messages import Channel, Message
from shardgen.job.worker import Worker
from shardgen.llm.in_flight import BEAT, STOP, InFlightRows
from shardgen.monitoring.library_warnings import warnings_as_events

PR_SET_PDEATHSIG = 1
PULSE_S = 0.25


def main(parent: int, pipe: int, shared_memory: int) -> None:
    if sys.platform == "linux":  # this holds even while native code hangs with the interpreter's lock
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    os.set_inheritable(pipe, False)
    in_flight, stream, lock = InFlightRows(shared_memory), os.fdopen(pipe, "wb", buffering=0), threading.RLock()
    threading.Thread(target=_pulse, args=(parent, in_flight), name="pulse", daemon=True).start()

    def send(message: Message) -> None:
        # A stop can cut a line short, so each starts with a line break.
        line = memoryview(f"\n{json.dumps([type(message).__name__, *message], default=str)}\n".encode())
        with lock:
            while line:
                line = line[stream.write(line) :]

    spec, worker = pickle.load(sys.stdin.buffer)
    channel = Channel(send, lambda: bool(pickle.load(sys.stdin.buffer)))
    cancellation = Cancellation(lambda: bool(in_flight.cells[STOP]))
    run = RunContext(spec, worker, channel.emit, cancellation, send, channel.claim, in_flight, is_supervised=True)
    with cancellation.watching(deadline=None), warnings_as_events(run.emit):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        send(status := run_lifecycle(run, Worker(run)))
        sys.stderr.flush()
        os._exit(status.code)  # a media decoder may be stuck, and an orderly exit would wait for it


def _pulse(parent: int, in_flight: InFlightRows) -> None:
    """Increments BEAT whenever the main thread's stack changes, so that a long prefill is not taken for a hang."""
    before = None
    while os.getppid() == parent:
        now = _position(sys._current_frames().get(threading.main_thread().ident or 0))
        if now != before:
            in_flight.cells[BEAT] += 1
        before = now
        time.sleep(PULSE_S)
    os.kill(os.getpid(), signal.SIGKILL)


def _position(frame: FrameType | None) -> list[tuple[int, int]]:
    return [] if frame is None else [(id(frame.f_code), frame.f_lasti), *_position(frame.f_back)]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
