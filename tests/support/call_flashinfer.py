"""Runs our call to FlashInfer through its own Python code and checks, and compiles its kernel for sm_90, with no GPU.

In place of the launch, the recurrence of its documentation runs on the tensors that the kernel would get.
"""

import json
import os
import site
from types import SimpleNamespace

import torch

from support import kernel_cases as cases


def launch(q, k, v, o, alpha, beta, state, before, _indices, _checkpoints, _starts, _maps, bounds, scale, *_):
    """q: [tokens, size, heads]; k, v, o: [size, tokens, heads]; states: [prompts, heads, value size, key size]."""
    group, bounds = v.shape[2] // k.shape[2], bounds.tolist()
    q, k = (x.float().repeat_interleave(group, 1) for x in (q.permute(0, 2, 1), k.permute(1, 2, 0)))
    v, o, alpha, beta = v.permute(1, 2, 0), o.permute(1, 2, 0), *(x.view(len(q), -1, 1) for x in (alpha, beta))
    for prompt, own in enumerate(state.copy_(before)):
        for token in range(bounds[prompt], bounds[prompt + 1]):
            own *= alpha[token, ..., None]
            write = beta[token] * (v[token] - (own @ k[token, ..., None])[..., 0])
            own += write[..., None] * k[token, :, None]
            o[token] = scale * (own @ q[token, ..., None])[..., 0]


def aligned_buffer(name, size, device):
    room = torch.empty(size + 128, dtype=torch.uint8)
    return room[-room.data_ptr() % 128 :][:size]


def main():
    site.addsitedir(os.environ["FLASHINFER_FOLDER"])
    from flashinfer import gdn_prefill
    from flashinfer.gdn_kernels.delta_rule_dsl import delta_rule_sm90 as sm90

    from shardgen.kernels.gpu.fused import FusedKernels
    from shardgen.kernels.portable import Kernels

    compile_kernel, compiled = sm90.cached_compile, []
    gdn_prefill.get_compute_capability, gdn_prefill.get_device_name = lambda _: (9, 0), lambda _: "NVIDIA H200"
    gdn_prefill.get_device_sm_count = sm90.get_device_sm_count = lambda _: 132
    torch.cuda.current_stream = lambda *_: SimpleNamespace(cuda_stream=0)
    sm90._get_cache_buf = aligned_buffer
    sm90.get_cached_compile = lambda *_: launch if compiled else None
    sm90.cached_compile = lambda *some, **named: compiled.append(compile_kernel(*some, **named)) or launch

    ours = cases.using(FusedKernels(delta_rule=False), cases.delta_prefill, "flashinfer")
    outputs = (
        cases.delta_prefill(own, (1, 128, 2, 128), torch.device("cpu"), torch.float16) for own in (ours, Kernels())
    )
    cases.assert_same(*outputs, torch.float16)
    print(json.dumps({"compiled": len(compiled)}))


if __name__ == "__main__":
    main()
