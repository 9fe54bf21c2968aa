"""Reading a PDF through processes of their own, so that a page which hangs or crashes PDFium costs only itself."""

import atexit
import io
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from PIL import Image

from shardgen.errors import UnfitMachineError

PROGRAM = Path(__file__).with_name("pdfium_process.py")
MAX_PAGE_S = 30  # of processor time
MAX_PAGE_POINTS = 14_400  # a side of 200 inches, as in Acrobat
HEADER_WITHIN_BYTES = 1024


class Pdf:
    """Each method raises ValueError with the cause. Pages count from 1."""

    def __init__(self, stream: IO[bytes], digest: str = "") -> None:
        """With the file's `digest`, a process that has it open already goes on with that."""
        self._stream, self._digest, self._bytes = stream, digest, stream.seek(0, io.SEEK_END)

    def count(self) -> int:
        return int(self._call("count", 0))

    def size(self, page: int) -> tuple[float, float]:
        """In points, as it is shown."""
        width, height = self._call("size", page)
        if max(width, height) > MAX_PAGE_POINTS:
            raise ValueError(f"it is too large: {width:.0f} by {height:.0f} points, and a side's limit is 14,400")
        return width, height

    def text(self, page: int) -> str:
        return str(self._call("text", page))

    def render(self, page: int, size: tuple[int, int]) -> Image.Image:
        return Image.frombytes("RGB", size, self._call("pixels", page, *size), "raw", "RGBX")

    def _call(self, *call: Any) -> Any:
        for is_second in (False, True):  # a process can be killed for another's fault
            process = _Process() if is_second else _take_process()
            try:
                outcome, value = process.ask((self._digest, self._bytes, MAX_PAGE_S, *call), self._stream)
            except BaseException as error:
                code = process.end()
                if not isinstance(error, _DiedError):
                    raise
                if code == -signal.SIGPROF:
                    raise ValueError(f"it takes over {MAX_PAGE_S:g} s to render") from None
                if is_second:
                    raise ValueError("it crashes PDFium, or needs over 4 GiB of memory") from None
                continue
            _idle.append(process)
            if outcome == "failed":
                raise ValueError(value)
            return value
        raise AssertionError


def is_pdf(stream: IO[bytes]) -> bool:
    """Viewers allow some bytes before the header."""
    stream.seek(0)
    found = b"%PDF-" in stream.read(HEADER_WITHIN_BYTES)
    stream.seek(0)
    return found


class _DiedError(Exception):
    pass


class _Process:
    """It ends when its connection closes, and so also when this process is killed."""

    def __init__(self) -> None:
        if not find_spec("pypdfium2"):
            raise UnfitMachineError("reading a PDF needs pypdfium2; install it")
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(PROGRAM), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # a Ctrl-C is for the job, and must not look like a bad page
            )
        self._connection = Connection(ours.detach())

    def ask(self, call: tuple[Any, ...], stream: IO[bytes]) -> tuple[str, Any]:
        reply = self._exchange(self._connection.send, call)
        while reply[0] == "read":
            start, count = reply[1]
            stream.seek(start)
            reply = self._exchange(self._connection.send_bytes, stream.read(count))
        return reply

    def end(self) -> int:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(0.5)
        self._process.kill()
        return self._process.wait()

    def _exchange(self, send: Any, message: Any) -> tuple[str, Any]:
        try:
            send(message)
            reply: tuple[str, Any] = self._connection.recv()
        except (EOFError, OSError):
            raise _DiedError from None
        return reply


_idle: list[_Process] = []
os.register_at_fork(after_in_child=_idle.clear)


def _take_process() -> _Process:
    with suppress(IndexError):
        return _idle.pop()
    return _Process()


@atexit.register
def _end_processes() -> None:
    while _idle:
        _idle.pop().end()
