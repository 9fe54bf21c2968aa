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
from typing import Any

from shardgen.runner.board import BEAT, STOP, Board
from shardgen.runner.context import Run
from shardgen.runner.monitoring.libraries import warnings_as_events
from shardgen.runner.steps import take_steps
from shardgen.runner.stop import SIGNALS, Stop

PR_SET_PDEATHSIG = 1
PULSE_S = 0.25


def main(parent: int, pipe: int, board_file: int) -> None:
    if sys.platform == "linux":  # this holds even while native code hangs with the interpreter's lock
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    os.set_inheritable(pipe, False)
    board, stream, lock = Board(board_file), os.fdopen(pipe, "wb", buffering=0), threading.RLock()
    threading.Thread(target=_pulse, args=(parent, board), name="pulse", daemon=True).start()

    def tell(kind: str, content: Any) -> None:
        # A stop can cut a line short, so each starts afresh.
        line = memoryview(f"\n{json.dumps([kind, content], default=str)}\n".encode())
        with lock:
            while line:
                line = line[stream.write(line) :]

    def emit(event: str, level: str = "info", **fields: Any) -> None:
        tell("event", {"event": event, "level": level, **fields})

    def claim(shard: int) -> bool:
        tell("claim", shard)
        return bool(pickle.load(sys.stdin.buffer))

    spec, run_id, progress_interval, worker, neighbours, in_pool = pickle.load(sys.stdin.buffer)
    stop = Stop(lambda: bool(board.cells[STOP]))
    run = Run(spec, run_id, emit, stop, progress_interval, board, tell, worker=worker, neighbours=neighbours)
    run.claim, run.is_supervised = claim if in_pool else None, True
    with stop.watching(deadline=None), warnings_as_events(emit):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        ending = take_steps(run)
        tell("ending", ending)
        sys.stderr.flush()
        os._exit(ending.code)  # a decoder's thread may be stuck, and an orderly exit would wait for it


def _pulse(parent: int, board: Board) -> None:
    """Beats while the main thread gets on. A prefill can take an hour on a CPU, but no single operation does."""
    before = None
    while os.getppid() == parent:
        now = _position(sys._current_frames().get(threading.main_thread().ident or 0))
        if now != before:
            board.cells[BEAT] += 1
        before = now
        time.sleep(PULSE_S)
    os.kill(os.getpid(), signal.SIGKILL)


def _position(frame: FrameType | None) -> list[tuple[int, int]]:
    return [] if frame is None else [(id(frame.f_code), frame.f_lasti), *_position(frame.f_back)]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
