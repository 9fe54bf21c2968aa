"""Runs our calls to fla and causal-conv1d through those packages' own Python code, with no GPU.

fla's convolutions run as they are, under Triton's interpreter. Its chunk kernel cannot, so its arguments are
checked against the real signature and handed to fla's recurrent kernel. causal-conv1d's compiled core is replaced
by the package's own reference. Prints the kernels that were used.
"""

import inspect
import json
import sys
from types import SimpleNamespace

import torch

from support import kernel_cases as cases


def compiled_update(x, state, weight, bias, out, silu, lengths, slots):
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_update_ref

    assert state.dtype == x.dtype and slots.dtype == torch.int32 and slots.stride() == (1,)  # as its C++ demands
    own = state[slots]
    out.copy_(causal_conv1d_update_ref(x, own, weight, bias, "silu" if silu else None, lengths))
    state[slots] = own


def main():
    sys.modules["causal_conv1d_cuda"] = SimpleNamespace(causal_conv1d_update=compiled_update)
    import fla.ops.gated_delta_rule as rule
    from fla.ops.utils import prepare_chunk_indices
    from triton.runtime.autotuner import Autotuner

    from shardgen.kernels.gpu.fused import FusedKernels
    from shardgen.kernels.portable import Kernels

    signature = inspect.signature(rule.chunk_gated_delta_rule)

    def chunk(*arguments, **named):
        bound = signature.bind(*arguments, **named).arguments
        assert "kwargs" not in bound, "fla would take an unknown name in silence"
        assert torch.equal(bound.pop("chunk_indices"), prepare_chunk_indices(bound["cu_seqlens"], 64))
        return rule.fused_recurrent_gated_delta_rule(**bound)

    rule.chunk_gated_delta_rule = chunk
    Autotuner._bench = lambda *_, **__: [0.0] * 3  # timing needs a GPU
    for hidden in ({}, {"causal_conv1d": None}):
        sys.modules.update(hidden)
        kernels, where = FusedKernels(delta_rule=True), (torch.device("cpu"), torch.float32)
        outputs = (cases.delta_layer(each, (1, 16, 2, 16), *where) for each in (kernels, Kernels()))
        cases.assert_same(*outputs, torch.float32)
        print(json.dumps(kernels.names))


if __name__ == "__main__":
    main()
