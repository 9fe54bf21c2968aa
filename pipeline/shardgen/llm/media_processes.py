"""Preparing media in other processes, so that it does not take the interpreter's lock from the engine's thread.

A server process imports the processor once, and forks a helper for each of the prefetcher's threads. A thread sends its
helper a request and sleeps until the answer comes. The pixels come back through shared memory.
"""

import ctypes
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardgen.errors import JobError, describe
from shardgen.kernels.process import tune_process
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.prefetch import Prepared
from shardgen.media.budget import FREE_PIXELS
from shardgen.media.opening import NOTHING_READY, RowMedia
from shardgen.monitoring.library_warnings import report_warning, warnings_as_events
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.prepare.warmup import warmup_requests
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.events import Emit
from shardgen.types.params import RequestParams
from shardgen.types.request import GenerationRequest

# Helpers never touch the GPU, and each keeps to one core.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
SERVER = f"from {__name__} import main; main()"
MFD_CLOEXEC = 1
DIED = "the process that prepared this row died twice; check its media and its size"


class HelperConfig(NamedTuple):
    """What a helper makes its `Preparer` from."""

    model: ModelInputs
    settings: GeneratorSettings
    usual: RequestParams  # for its warm-up
    store_retry_seconds: float


class SharedTensor(NamedTuple):
    """Stands for a tensor whose bytes are in a helper's shared memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int


class Call(NamedTuple):
    """A helper asks its thread in the worker to do something, and waits for the outcome."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Helper(NamedTuple):
    connection: Connection
    memory: int  # a descriptor


class MediaProcesses:
    """The `LLM`'s pool of helper processes, which end with this process. `outcomes` is safe on many threads."""

    def __init__(self, config: HelperConfig, pins_memory: bool, emit: Emit, in_flight: InFlightRows) -> None:
        """Returns while the server is still starting. Raises if the processor cannot be pickled."""
        self._config, self._pins_memory, self._emit, self._in_flight = (
            pickle.dumps(config),
            pins_memory,
            emit,
            in_flight,
        )
        self._idle: list[Helper] = []
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # a Ctrl-C is for the worker, which then ends them
            )

    def wait_until_ready(self) -> None:
        """Raises OSError or EOFError if the server could not start."""
        with Connection(os.dup(self._control.fileno())) as control:
            control.send_bytes(self._config)
            control.recv()

    def outcomes(self, requests: Sequence[GenerationRequest], row: RowMedia = NOTHING_READY) -> Prepared:
        """As `Preparer.outcomes`. A helper can be killed for another's fault, so a row gets a second one."""
        for _ in range(2):
            helper = self._take_helper()
            try:
                answer = self._ask(helper, requests, row)
            except (EOFError, ConnectionError):
                _close(helper)
                continue
            self._idle.append(helper)
            if isinstance(answer, BaseException):
                raise answer
            return answer
        return [Failure("crash", DIED)] * len(requests)

    def close(self) -> None:
        self._control.close()
        self._server.wait()
        while self._idle:
            _close(self._idle.pop())

    def _take_helper(self) -> Helper:
        with suppress(IndexError):
            return self._idle.pop()
        (ours, theirs), memory = socket.socketpair(), _shared_memory()
        with theirs:
            try:
                socket.send_fds(self._control, [b"!"], [theirs.fileno(), memory])
            except OSError as error:
                raise JobError(f"the processes that prepare media have died ({describe(error)})") from error
        return Helper(Connection(ours.detach()), memory)

    def _ask(self, helper: Helper, requests: Sequence[GenerationRequest], row: RowMedia) -> Prepared | BaseException:
        helper.connection.send((requests, row.downloads, bool(row.clips)))
        with ExitStack() as waiting:
            functions: dict[str, Any] = {
                "begin_waiting": lambda: waiting.enter_context(self._in_flight.waiting()),
                "end_waiting": waiting.close,
                "reserve": row.reserve,  # the budget is for all helpers together
                "clips": row.clips,
                "warn": report_warning,  # each kind once, however many helpers meet it
                "emit": self._emit,
            }
            while isinstance(message := helper.connection.recv(), Call):
                try:
                    reply = functions[message.name](*message.arguments, **message.keywords)
                except (OSError, JobError) as error:
                    reply = error
                helper.connection.send(reply)
        if isinstance(message, BaseException):
            return message
        return _with_tensors(message, cache(partial(self._read, helper.memory)))

    def _read(self, memory: int, shared: Any) -> Tensor:
        tensor = torch.empty(shared.shape, dtype=shared.dtype, pin_memory=self._pins_memory)
        target, done = _bytes_of(tensor), 0
        while done < len(target):
            done += os.preadv(memory, [target[done:]], shared.offset + done)
        return tensor


def _shared_memory() -> int:
    """Not in /dev/shm, which a container keeps small. conda's Python has no `os.memfd_create`, so this calls libc."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"pixels", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _close(helper: Helper) -> None:
    helper.connection.close()
    os.close(helper.memory)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _serve(control: socket.socket) -> None:
    with Connection(os.dup(control.fileno())) as connection:
        config: HelperConfig = connection.recv()
        tune_process()
        # What the libraries do at first use is then done once.
        warmup_requests(Preparer(config.model, config.settings, Stores()), config.usual)
        gc.freeze()  # a collection in a helper would copy every page that it shares
        connection.send("ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # helpers that have ended are reaped
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if not os.fork():
            control.close()
            try:
                _help(config, Helper(Connection(descriptors[0]), descriptors[1]))
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)


def _help(config: HelperConfig, helper: Helper) -> None:
    def call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
        helper.connection.send(Call(name, arguments, keywords))
        if isinstance(reply := helper.connection.recv(), Exception):
            raise reply
        return reply

    def forward_warning(event: str, level: str = "info", **fields: Any) -> None:
        call("warn", fields["library"], fields["message"])

    @contextmanager
    def waiting() -> Iterator[None]:
        call("begin_waiting")
        try:
            yield
        finally:
            call("end_waiting")

    def reserve(pixels: int) -> None:
        if pixels > FREE_PIXELS:
            call("reserve", pixels)

    stores = Stores(config.store_retry_seconds, partial(call, "emit"), time.sleep, waiting)
    preparer = Preparer(config.model, config.settings, stores)
    with warnings_as_events(forward_warning):
        while True:
            requests, downloads, has_clips = helper.connection.recv()
            try:
                row = RowMedia(downloads, reserve, partial(call, "clips") if has_clips else None)
                helper.connection.send(_shared(preparer.outcomes(requests, row), helper.memory))
            except Exception as error:
                helper.connection.send(error if isinstance(error, JobError) else JobError(describe(error)))


def _shared(outcomes: Prepared, memory: int) -> Prepared:
    """With a `SharedTensor` for each tensor. Those of the helper's last answer are overwritten."""
    with os.fdopen(memory, "wb", closefd=False) as file:
        file.seek(0)
        written: dict[int, SharedTensor] = {}

        def write(tensor: Tensor) -> Any:
            if id(tensor) not in written:
                written[id(tensor)] = SharedTensor(tuple(tensor.shape), tensor.dtype, file.tell())
                file.write(_bytes_of(tensor.contiguous()))
            return written[id(tensor)]

        return _with_tensors(outcomes, write)


def _with_tensors(outcomes: Prepared, change: Callable[[Any], Any]) -> Prepared:
    def changed(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: change(tensor) for name, tensor in tensors.items()}

    return [
        one if isinstance(one, Failure) else replace(one, media=changed(one.media), per_token=changed(one.per_token))
        for one in outcomes
    ]


def main() -> None:
    with suppress(EOFError, ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)  # the worker has gone, and a helper may be stuck in a decoder
