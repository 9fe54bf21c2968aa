"""The CUDA path's tests run on a GPU where there is one, and else on the CPU, under Triton's interpreter."""

import pytest
import torch

from shardgen.kernels.device import cuda_capture

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter's `tl.dot` is wrong in bfloat16.
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")


def replay_on_cpu(work):
    """What a CUDA graph promises: the same work on the same tensors, with the result always in one place."""
    output = work()
    return lambda: output.copy_(work())


def call_again(work):
    """For the torch kernels. They keep indices on the batch, which a replay must not reuse."""
    return lambda: work.args[0].decodes.memo.clear() or work()


def capture():
    return cuda_capture(DEVICE) if ON_GPU else replay_on_cpu


def round_to_fp8_as_a_gpu_does(monkeypatch):
    """Triton's interpreter has a cast of its own, which is wrong where rounding carries into the exponent."""
    from triton.runtime import interpreter

    def convert(data, source, target, rounding):
        if str(target) != "fp8e4nv":
            return its_own(data, source, target, rounding)
        return torch.from_numpy(data.copy()).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    its_own = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", convert)
