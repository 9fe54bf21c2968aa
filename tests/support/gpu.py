"""The CUDA path's tests run on a GPU where there is one, and else on the CPU, under Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardgen.models.graphs import cuda_capture

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter's `tl.dot` is wrong in bfloat16.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")

# These make the host wait for the device, or bring host data to it. Neither can be recorded in a graph.
NOT_RECORDABLE = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "is_nonzero", "equal", "lift_fresh")


class RecordableOnly(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket.__name__ not in NOT_RECORDABLE, f"{operation} cannot be in a CUDA graph"
        return operation(*arguments, **(options or {}))


def replay_on_cpu(work):
    """What a CUDA graph promises: the same work on the same tensors, with the result always in one place."""
    with RecordableOnly():
        output = work()
    return lambda: output.copy_(work())


def capture():
    return cuda_capture(DEVICE) if ON_GPU else replay_on_cpu
