"""Choosing the device that a model runs on, and asking about its memory and health."""

import gc
import os

import torch

from shardgen.errors import JobError, UnfitMachineError, describe
from shardgen.kernels.machine import free_host_memory, usable_cores


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnfitMachineError(f"device {name} was asked for, but torch {torch.__version__} sees no CUDA device")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise UnfitMachineError(f"device {name} was asked for, but there are {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def use_all_cores() -> None:
    """torch counts the host's cores, not the container's share. An explicit OMP_NUM_THREADS still wins."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def recover(device: torch.device) -> None:
    """After a failed attempt: frees what it held, and ends the worker if the device no longer works."""
    gc.collect()
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:
            raise JobError(f"the CUDA context is broken, so this worker stops: {describe(error)}") from error
