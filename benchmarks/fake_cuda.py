"""Runs the CUDA path with no GPU, on fake tensors that have shapes and no values, and counts each launch.

Whatever would make the host wait for the device, or mix host and device tensors, raises. The patches are for good, so
this needs a process of its own.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

DEVICE = torch.device("cuda", 0)
KERNEL_PACKAGES = Path(__file__).parents[1] / ".venv/kernel-packages"
NO_LAUNCH = {
    "empty",
    "new_empty",
    "empty_like",
    "empty_strided",
    "new_empty_strided",
    "_unsafe_view",
    "device",
    "lift_fresh",
}
# Of their first argument, these touch only as much as they gather or scatter.
GATHERS, SCATTERS = {"embedding", "index", "index_select", "gather"}, {"index_put_", "index_copy_", "scatter_"}
# Our kernels' arguments of which a step reads only a part, that depends on its rows' lengths.
CACHES = {"keys", "values", "cached_keys", "cached_values", "tables", "states", "recent", "writes", "decays"}
FP8_SPEEDUP = 2  # of the tensor cores, by their maker's figures


class HostWaitError(Exception):
    pass


class Launch(NamedTuple):
    name: str
    is_triton: bool
    nbytes: int  # read and written, apart from the caches
    operations: int  # of matrix products, apart from attention's. Those in FP8 count half


def _bytes_of(values: Any) -> int:
    """A broadcast tensor is read once."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, FakeTensor))
    return sum(
        x.itemsize * torch.Size(n for n, step in zip(x.shape, x.stride(), strict=True) if step).numel() for x in tensors
    )


class FakeCuda(TorchDispatchMode):
    """Tensors on the host stay real."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._pinned: set[int] = set()
        self._is_counting = False  # setting a model up may wait

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        self._pinned.add(tensor.untyped_storage().data_ptr())
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name == "device":
            return op(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        on_host = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor)]
        devices = {value.type for value in tree_leaves((args, kwargs)) if isinstance(value, torch.device)}
        if len(on_host) == len(tensors) and "cuda" not in devices:
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        with self:  # in inference mode, operations such as `linear` and `to` arrive whole
            if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
        if name in ("_to_copy", "copy_"):
            self._check_copy(on_host, args, kwargs)
        elif any(tensor.ndim for tensor in on_host):
            raise HostWaitError(f"{op} mixes host and device tensors")
        output = op(*args, **kwargs)  # the fake mode raises for a result whose value or shape the host would need
        if not op.is_view and name not in NO_LAUNCH:
            nbytes = _bytes_of((args, [value for key, value in kwargs.items() if key != "out"], output))
            if name in GATHERS | SCATTERS:
                nbytes = 2 * _bytes_of(output if name in GATHERS else args[1:])
            count = flop_registry.get(op.overloadpacket, lambda *_, **__: 0)
            operations = count(*args, **kwargs, out_val=output) // (FP8_SPEEDUP if "scaled_mm" in name else 1)
            self.launches.append(Launch(name, False, nbytes, operations))
        return output

    def _check_copy(self, on_host: list[torch.Tensor], args: Any, kwargs: Any) -> None:
        if self._is_counting and (on_host or getattr(kwargs.get("device"), "type", None) == "cpu"):
            is_pinned = all(tensor.untyped_storage().data_ptr() in self._pinned for tensor in on_host)
            if not (is_pinned and (kwargs.get("non_blocking") or args[2:] == (True,))):
                raise HostWaitError("a copy between host and device must be non-blocking, and use pinned memory")

    def launch(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        if any(torch.is_tensor(value) and not isinstance(value, FakeTensor) for value in named.values()):
            raise HostWaitError(f"{kernel.fn.__name__} was given a host tensor")
        nbytes = _bytes_of([value for name, value in named.items() if name not in CACHES])
        # Each row of a product's output is multiplied by one matrix, which may be an expert's.
        operations = 0
        if (matrix := named.get("experts", named.get("matrix"))) is not None:
            operations = (
                2 * len(named["out"]) * matrix.shape[-2:].numel() // (FP8_SPEEDUP if matrix.itemsize == 1 else 1)
            )
        self.launches.append(Launch(kernel.fn.__name__, True, nbytes, operations))

    @contextmanager
    def counting(self) -> Iterator[list[Launch]]:
        self.launches, self._is_counting = [], True
        try:
            with torch.inference_mode():
                yield self.launches
        finally:
            self._is_counting = False


@contextmanager
def fake_cuda() -> Iterator[FakeCuda]:
    """Build models on `meta` before this, and bring them over with `to_fake`."""
    mode = FakeCuda()
    _import_kernel_packages()
    triton.JITFunction.run = lambda *args, **kwargs: mode.launch(*args, **kwargs)
    torch.Tensor.pin_memory = lambda tensor: mode.pin(tensor)
    torch.cuda.device = lambda device: nullcontext()
    torch.cuda.Event = lambda **_: SimpleNamespace(record=lambda: None)
    with FakeTensorMode(allow_non_fake_inputs=True), mode:
        yield mode


def to_fake(model: Any) -> Any:
    made: dict[int, torch.nn.Parameter] = {}  # tied weights stay tied
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                empty = torch.empty(weight.shape, dtype=weight.dtype, device=DEVICE)
                module._parameters[name] = made.setdefault(id(weight), torch.nn.Parameter(empty, requires_grad=False))
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=DEVICE)
    return model


def _import_kernel_packages() -> None:
    """Their own Python code runs. A kernel that would have to be tuned raises."""

    def untuned(tuner: Any, *args: Any, **kwargs: Any) -> None:
        (config,) = tuner.configs
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    sys.path.append(str(KERNEL_PACKAGES))
    triton.runtime.Autotuner.run = untuned
