"""`--workers`: a supervised process for each worker, on this machine."""

import os
import subprocess
import sys
from functools import partial

from shardgen.errors import BadJobError, UnfitMachineError
from shardgen.executors.pool import WorkerLauncher
from shardgen.executors.supervisor import supervise
from shardgen.kernels.machine import usable_cores
from shardgen.settings import JobSpec


def local_launchers(spec: JobSpec) -> list[WorkerLauncher]:
    gpus = [] if spec.device == "cpu" or spec.endpoint else visible_gpus()
    count = spec.workers if isinstance(spec.workers, int) else len(gpus) or 1
    if spec.device == "cuda" and not gpus:
        raise UnfitMachineError("device cuda was asked for, but torch sees no CUDA device")
    if not gpus:
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // count))}
        return [WorkerLauncher(partial(supervise, environment=threads), count)] * count
    if count > len(gpus):
        raise BadJobError(f"workers (--workers) must be from 1 to {len(gpus)}, as each fills a GPU, not {count}")
    return [
        WorkerLauncher(partial(supervise, environment={"CUDA_VISIBLE_DEVICES": gpu}), count) for gpu in gpus[:count]
    ]


def visible_gpus() -> list[str]:
    """Counted in a process of its own, so that the pool holds neither torch nor a CUDA context."""
    probe = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"], capture_output=True, text=True
    )
    if probe.returncode:
        raise UnfitMachineError(f"torch cannot count the GPUs: {probe.stderr.strip()[-300:]}")
    count, named = int(probe.stdout.split()[-1]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))
