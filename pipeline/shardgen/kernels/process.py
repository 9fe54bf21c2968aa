"""Settings of the whole process that the engines run faster with."""

import ctypes
import gc
import os
import platform

import torch

from shardgen.kernels.machine import usable_cores

CACHED_SHAPES = 64
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # as in glibc


def tune_process() -> None:
    """For the commands and the endpoint handler. A `Generator` leaves its caller's process as it is."""
    # A window's rows are thousands of small objects without cycles. By default, each 700 of them start a collection.
    gc.set_threshold(20_000)
    # torch counts the host's cores, not the container's share.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    # Embeddings live long, and would otherwise split the blocks that a large step's activations need.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # oneDNN keeps code for its last 1,024 shapes, a gigabyte of it, and nearly every prefill has a new shape.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at first use; the second by torch
        os.environ.setdefault(name, str(CACHED_SHAPES))
    # A CPU's decoding reads all over its KV cache. With huge pages, torch's large tensors cost fewer TLB misses.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc hands a layer's activations back to the kernel, and the next layer then pays a fault for every page.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
