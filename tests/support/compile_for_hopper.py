"""Compiles each kernel launch of the real-shape cases for sm_90 in bfloat16, with no GPU. Prints one line a kernel."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardgen.kernels.gpu.fused import FusedKernels
from support import kernel_cases as cases

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}


def compile_instead_of_running(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            signature[parameter.name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0 and not parameter.do_not_specialize:
                hints[index,] = [["tt.divisibility", 16]]  # as a launch would, which decides pipelining
    source = ASTSource(kernel, signature, constants, hints)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    report = {"kernel": kernel.__name__, "size": constants.get("SIZE"), "shared": built.metadata.shared}
    print(json.dumps(report | {"binary_bytes": len(built.asm["cubin"])}))


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead_of_running
    shapes = {
        cases.pointwise: cases.WIDTHS,
        cases.attention: cases.ATTENTION.values(),
        cases.delta_step: cases.DELTA.values(),
    }
    for case, own in shapes.items():
        for shape in own:
            list(case(FusedKernels(delta_rule=False), shape, torch.device("cpu"), torch.bfloat16))
