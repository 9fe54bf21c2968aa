"""Compiling kernels.c for this machine, which takes a second or two, and calling it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch import Tensor

# Not -ffast-math: NaN must reach the logits, and the exponential relies on the order of its sums.
FLAGS = (
    "-O2 -ftree-vectorize -march=native -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -shared -fPIC"
)


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self.lanes, self.panel = int(self._functions.lanes()), int(self._functions.panel())

    def call(self, name: str, *arguments: Tensor | int | float | None) -> None:
        """A tensor goes as its address, an int as a long and a float as a double."""
        getattr(self._functions, name)(*map(_as_argument, arguments))


def _as_argument(value: Tensor | int | float | None) -> ctypes.c_long | ctypes.c_double:
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_long(value.data_ptr() if isinstance(value, Tensor) else value or 0)


@cache
def compiled() -> Library | None:
    """None without a C compiler that has OpenMP. It is never kept: a cache could outlive the processor it was for."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(__file__).with_name("kernels.c"), Path(folder, "kernels.so")
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, *FLAGS.split(), source, "-o", target], check=True, capture_output=True)
            return Library(target)
    except (OSError, subprocess.CalledProcessError):
        return None
