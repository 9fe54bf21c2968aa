"""Choosing the device that a model runs on, and asking about its memory and health."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardgen.errors import BrokenDeviceError, UnfitMachineError
from shardgen.kernels.machine import free_host_memory
from shardgen.types.prepared import Normalisation

# Records a function. Each call of what it returns repeats the work on the same memory, and gives the same tensor.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def choose_devices(name: str) -> list[torch.device]:
    """One device, except for cuda:all."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return [torch.device("cpu")]
    if not torch.cuda.is_available():
        raise UnfitMachineError(f"device {name} was asked for, but torch {torch.__version__} sees no CUDA device")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "cuda:all":
        return gpus
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= len(gpus):
        raise UnfitMachineError(f"device {name} was asked for, but there are {len(gpus)} GPUs")
    return [gpus[index]]


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton kernels and CUDA graphs go to the current device, not to their arguments'. No kernel takes autocast."""
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor from which a copy to `device` does not make the host wait."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


class Download:
    """A copy of a tensor to the host, which waits only for the work that was launched before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._done = tensor, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)  # into pinned memory
            self._done = torch.cuda.Event(blocking=True)  # a spinning wait would take a core from preparation
            self._done.record()

    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def wait(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor.tolist()


def pixels_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A single dimension holds something else, such as a video's frame times, which rounding would move."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor


def normalised(pixels: Tensor, how: Normalisation | None, dtype: torch.dtype) -> Tensor:
    """In float32 first, as the processor does it."""
    if how is None:
        return pixels_as(pixels, dtype)
    mean, std = upload(torch.tensor([how.mean, how.std], dtype=torch.float32)[..., None], pixels.device)
    values = pixels.reshape(-1, len(mean), how.run).float()
    values = values if how.factor == 1 else values.mul_(how.factor)
    return values.sub_(mean).div_(std).view(pixels.shape).to(dtype)


def inputs_for(model: Any, tensors: Mapping[str, Tensor], how: Mapping[str, Normalisation]) -> dict[str, Tensor]:
    """Host tensors as a transformers model takes them."""
    return {name: normalised(upload(x, model.device), how.get(name), model.dtype) for name, x in tensors.items()}


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out a few streams in turn. A new one could be the vision tower's, and share its cuBLAS workspace."""
    return torch.cuda.Stream(device)


def cuda_capture(device: torch.device) -> Capture:
    # Only one graph runs at a time, so they share memory, and that needs one stream.
    pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles and tunes kernels, which cannot be done while recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = work()

        def replay(inputs: object = work) -> Tensor:  # the graph has only their addresses, so this keeps them alive
            graph.replay()
            return output

        return replay

    return capture


def reserved_gpu_memory(device: torch.device) -> int | None:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else None


def measure_peak(device: torch.device, work: Callable[[], object]) -> int:
    """The GPU memory that `work` takes at its height, with what the allocator wastes."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_reserved(device) - before


def recover(device: torch.device) -> None:
    """After a failed attempt: frees what it held, and ends the worker if the device no longer works."""
    gc.collect()
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:
            raise BrokenDeviceError(error) from error
