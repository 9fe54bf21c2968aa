"""Compiling the C kernels for this machine, which takes a second or two, and calling it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardgen.kernels.layers import PAGE_SIZE

# No fast math, whatever CC says: NaN must reach the logits, and the exponential relies on the order of its sums.
FLAGS = (
    "-O2 -ftree-vectorize -march=native -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-strict-aliasing "
    f"-fopenmp -shared -fPIC -DPAGE={PAGE_SIZE}"
)
PATIENCE_S = 120
PLAIN, DTYPES = (int, float, type(None)), (torch.float32, torch.int32)
_COMPILING = threading.Lock()


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self.lanes, self.panel = int(self._functions.lanes()), int(self._functions.panel())

    def call(self, name: str, *arguments: Any) -> int:
        """A tensor or None goes as an address, an int as a long and a float as a double. Few return anything."""
        function = getattr(self._functions, name)
        if function.argtypes is None:
            function.argtypes = [ctypes.c_double if type(value) is float else ctypes.c_void_p for value in arguments]
        return int(function(*[value if type(value) in PLAIN else _address(value) for value in arguments]))


def _address(tensor: Tensor) -> int:
    if tensor.dtype not in DTYPES or not tensor.is_cpu:  # a kernel would write past its end
        raise TypeError(f"the C kernels take no {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def compile_ahead() -> None:
    """On another core, while this one imports transformers."""
    threading.Thread(target=compiled, name="compiler", daemon=True).start()


def compiled() -> Library | None:
    """None without a C compiler that has OpenMP. It is never kept: a cache could outlive the processor it was for."""
    with _COMPILING:
        return _compile(os.environ.get("CC") or "cc")


@cache
def _compile(compiler: str) -> Library | None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            sources, target = sorted(Path(__file__).parent.glob("*.c")), Path(folder, "kernels.so")
            command = [*shlex.split(compiler), *FLAGS.split(), *map(str, sources), "-o", str(target), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE_S)
            return Library(target)
    except (OSError, ValueError, AttributeError, subprocess.SubprocessError):
        return None
