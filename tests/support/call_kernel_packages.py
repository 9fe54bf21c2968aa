"""Runs our calls to fla through its own Python code, with no GPU.

Its chunk kernel cannot run under Triton's interpreter, so its arguments are checked against the real signature
and handed to fla's recurrent kernel. Prints the kernels that were used.
"""

import inspect
import json

import torch

from support import kernel_cases as cases


def main():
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
    kernels, where = FusedKernels(delta_rule=True), (torch.device("cpu"), torch.float32)
    outputs = (cases.delta_prefill(each, (1, 16, 2, 16), *where) for each in (kernels, Kernels()))
    cases.assert_same(*outputs, torch.float32)
    print(json.dumps(kernels.names))


if __name__ == "__main__":
    main()
