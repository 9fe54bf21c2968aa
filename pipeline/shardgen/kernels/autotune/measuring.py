"""Checking and timing candidates in a child process, as a kernel that crashes takes its process or its GPU with it."""

import os
import pickle
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import torch

from shardgen.errors import describe, is_out_of_memory
from shardgen.kernels.autotune.trials import CASES, Bind, Case, Random, Trial
from shardgen.kernels.checking import TOLERANCE, OperationCheck, relative_error
from shardgen.kernels.device import cuda_capture, on_device, recover
from shardgen.kernels.portable import EAGER, Kernels

CHILD = f"from {__name__} import main; main()"
ROUNDS = 7
# For one candidate to compile and run.
PATIENCE_S = 300
# Written before each timed call on a GPU, so that its inputs do not come from the L2 cache.
FLUSH_BYTES = 256 << 20


class Timing(NamedTuple):
    """One candidate in one trial."""

    seconds: float | None
    fault: str | None = None
    may_pass: bool = False  # whether the fault may be the moment's, as a lack of memory is


Timings = dict[Trial, dict[str, Timing]]  # and then by candidate, in their order


def measure(kernels: Kernels, trials: Sequence[Trial], device: torch.device, dtype: torch.dtype) -> Timings:
    """A candidate that fails one trial is not run in its operation's later ones."""
    names = {operation: list(named) for operation, named in kernels.candidates().items()}
    seconds: dict[Trial, dict[str, float]] = {}
    faults: dict[tuple[str, str], Timing] = {}  # by operation and candidate

    def left(trial: Trial) -> list[str]:
        return (
            [] if trial in seconds else [one for one in names[trial.operation] if (trial.operation, one) not in faults]
        )

    if device.type == "cuda":  # the child cannot use the memory that this process has cached
        recover(device)
    while untimed := [(trial, left(trial)) for trial in trials if left(trial)]:
        # A child that dies before its first trial would do so again. One that dies making inputs spoils only those.
        suspects, is_certain = [(trial.operation, name) for trial, own in untimed for name in own], False
        with closing(_from_a_child((kernels, untimed, device, dtype, torch.get_num_threads()))) as messages:
            for kind, *details in messages:
                if kind == "trying":
                    suspects, is_certain = details
                elif kind == "timed":
                    seconds[details[0]], suspects = details[1], []
                else:
                    fault = Timing(None, details[0], details[1] or not is_certain)
                    faults, suspects = faults | dict.fromkeys(suspects, fault), []
    return {
        trial: {
            name: faults.get((trial.operation, name)) or Timing(seconds[trial][name]) for name in names[trial.operation]
        }
        for trial in trials
    }


def _from_a_child(job: tuple[Any, ...]) -> Generator[tuple[Any, ...], None, None]:
    """Yields its messages. The last says how it ended."""
    ours, theirs = Pipe()
    with ours, theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", CHILD, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # a Ctrl-C is for the job, which then ends it
        )
        theirs.close()
        with child:
            try:
                ours.send_bytes(pickle.dumps(job))
                while ours.poll(PATIENCE_S):
                    yield ours.recv()
                yield "failed", f"it gave no result in {PATIENCE_S} s", True
            except (EOFError, ConnectionError):
                code = child.wait()
                how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                yield "failed", f"it ended its process ({how})", code in (-signal.SIGKILL, -signal.SIGTERM)
            finally:
                child.kill()


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    # Standard input closes when the job dies, however that happens.
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
    kernels, untimed, device, dtype, threads = pickle.loads(connection.recv_bytes())
    torch.set_num_threads(threads)
    failed: set[tuple[str, str]] = set()
    with torch.inference_mode(), on_device(device):
        for trial, names in untimed:
            names = [name for name in names if (trial.operation, name) not in failed]
            seconds = _run_trial(kernels, trial, names, Random(device, dtype), connection.send)
            connection.send(("timed", trial, seconds))
            failed |= {(trial.operation, name) for name in names if name not in seconds}
            if device.type == "cuda":
                recover(device)
    os._exit(0)  # unloading torch would take half a second


def _run_trial(
    kernels: Kernels, trial: Trial, names: list[str], random: Random, send: Callable[[Any], None]
) -> dict[str, float]:
    """The candidates take turns, so that a busy spell of the machine slows all alike."""

    @contextmanager
    def trying(*suspects: str, is_certain: bool = True) -> Iterator[None]:
        send(("trying", [(trial.operation, name) for name in suspects], is_certain))
        try:
            yield
        except Exception as error:  # Triton has many ways to say that a kernel does not build
            may_pass = is_out_of_memory(error) or isinstance(error, OSError)  # as from a full cache folder
            send(("failed", str(error) if isinstance(error, _WrongError) else describe(error), may_pass))
            recover(random.device)  # raises if the GPU is broken, and a new child then goes on

    bind: Bind | None = None
    timers: dict[str, Callable[[], float]] = {}
    with trying(*names, is_certain=False):
        bind = CASES[trial.operation](random, trial.tokens, *trial.shape)
    if bind is None:
        return {}
    for name in names:
        with trying(name):
            (own := deepcopy(kernels)).use(trial.operation, {trial.tokens: name})
            _check(own, case := bind(own), random.dtype)
            timers[name] = timer(case.run, random.device, trial.operation not in EAGER)
    times: dict[str, list[float]] = {name: [] for name in timers}
    for name in [*timers] * ROUNDS:
        with trying(name):
            times[name].append(timers[name]())
    return {name: statistics.median(own) for name, own in times.items() if len(own) == ROUNDS}


class _WrongError(Exception):
    pass


def _check(kernels: Kernels, case: Case, dtype: torch.dtype) -> None:
    if case.expected:
        if (error := relative_error(case.run(), case.expected())) > TOLERANCE[dtype]:
            raise _WrongError(f"it differs from torch's by {error:.2g}, where rounding explains {TOLERANCE[dtype]}")
        return
    with (check := OperationCheck(kernels, dtype)).watching():
        case.run()
    if check.fault:
        raise _WrongError(check.fault)


def timer(run: Callable[[], Any], device: torch.device, in_graph: bool) -> Callable[[], float]:
    """Each call of what it returns runs the work once, and gives its seconds."""

    def on_cpu() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    def on_gpu() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.zeros(FLUSH_BYTES, dtype=torch.uint8, device=device)
        start.record()
        launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    launch = cuda_capture(device)(run) if in_graph and device.type == "cuda" else run
    return on_gpu if device.type == "cuda" else on_cpu
