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
PLAIN = (int, float, type(None))
_COMPILING = threading.Lock()


class Library:
    """The kernels for one dtype. It can be pickled, so another process need not compile them again."""

    def __init__(self, binary: bytes, dtype: torch.dtype) -> None:
        self._binary, self.dtype = binary, dtype
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            self._functions = ctypes.CDLL(file.name)
        self.lanes, self.panel = int(self._functions.lanes()), int(self._functions.panel())

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self._binary, self.dtype)

    def __deepcopy__(self, memo: Any) -> "Library":
        return self

    def call(self, name: str, *arguments: Any) -> int:
        """A tensor or None goes as an address, an int as a long and a float as a double. Few return anything."""
        function = getattr(self._functions, name)
        if function.argtypes is None:
            function.argtypes = [ctypes.c_double if type(value) is float else ctypes.c_void_p for value in arguments]
        return int(function(*[value if type(value) in PLAIN else address(value, self.dtype) for value in arguments]))


def address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype not in (dtype, torch.int32) or not tensor.is_cpu:  # a kernel would write past its end
        raise TypeError(f"this C kernel takes no {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def compile_ahead(dtype: torch.dtype) -> None:
    """On another core, while this one imports transformers."""
    threading.Thread(target=lambda: compiled(dtype) or compiled(torch.float32), name="compiler", daemon=True).start()


def compiled(dtype: torch.dtype) -> Library | None:
    """None without a C compiler that has OpenMP, and for a dtype that this processor has no instructions for.

    It is never kept: a cache could outlive the processor it was for.
    """
    with _COMPILING:
        return _compile(os.environ.get("CC") or "cc", dtype) if dtype in (torch.float32, torch.bfloat16) else None


@cache
def _compile(compiler: str, dtype: torch.dtype) -> Library | None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            sources, target = sorted(Path(__file__).parent.glob("*.c")), Path(folder, "kernels.so")
            flags = [*FLAGS.split(), f"-DBFLOAT16={dtype == torch.bfloat16:d}"]
            command = [*shlex.split(compiler), *flags, *map(str, sources), "-o", str(target), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE_S)
            return Library(target.read_bytes(), dtype)
    except (OSError, ValueError, AttributeError, subprocess.SubprocessError):
        return None
