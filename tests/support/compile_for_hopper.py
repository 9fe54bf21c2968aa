"""Compiles each kernel launch of the real-shape cases for sm_90 in bfloat16, with no GPU. Prints one line a kernel."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardgen.kernels.gpu import delta_prefill
from shardgen.kernels.gpu.fused import FusedKernels
from support import kernel_cases as cases
from support.wgmma_hazards import hazards

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
POINTERS[torch.float8_e4m3fn] = "*fp8e4nv"
seen = set()


def compile_instead_of_running(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or is_one:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            signature[parameter.name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            if (value.data_ptr() if torch.is_tensor(value) else value) % 16 == 0 and not parameter.do_not_specialize:
                hints[index,] = [["tt.divisibility", 16]]  # as a launch would, which decides pipelining
    if (key := repr((kernel.__name__, signature, constants, hints, options))) not in seen:
        seen.add(key)
        source = ASTSource(kernel, signature, constants, hints)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        report = {"kernel": kernel.__name__, "size": constants.get("SIZE"), "shared": built.metadata.shared}
        print(json.dumps(report | {"tile_rows": constants.get("BLOCK_M") or constants.get("BLOCK_Q")} | inspect(built)))


def inspect(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "registers": registers,
        "spilled_bytes": stack,
        "hazards": hazards(sass),
        "narrow_loads": len(re.findall(r"ld\.global\.b16", built.asm["ptx"])),
        "wgmma": bool(products := re.findall(r"wgmma.mma_async\S+", built.asm["ptx"])),
    } | {"in_fp8": any("e4m3" in one for one in products)}


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead_of_running
    torch._scaled_mm = lambda *_, **__: None  # torch's own, and slow on a CPU
    delta_prefill.fla_rule = lambda q, k, v, g, beta, state, borders: (v, state)
    shapes = {
        cases.pointwise: cases.WIDTHS,
        cases.attention: cases.ATTENTION.values(),
        cases.delta_step: cases.DELTA.values(),
        cases.tower: cases.TOWERS.values(),
        cases.experts: [shape for name, shape in cases.EXPERTS.items() if name != "uneven"],
        cases.quantizing: [*cases.WIDTHS, 21504],
        cases.products_in_fp8: [shape for name, shape in cases.FP8_PRODUCTS.items() if name != "uneven"],
        cases.experts_in_fp8: [shape for name, shape in cases.EXPERTS.items() if name != "uneven"],
        cases.routing: [shape for name, shape in cases.EXPERTS.items() if name != "uneven"],
        cases.delta_prefill: [cases.DELTA["Qwen3.5-9B"]],
        cases.sampling: [248320],
    }
    for case, real_shapes in shapes.items():
        for shape in real_shapes:
            for name in cases.OUR_CANDIDATES.get(case, [None]):
                (kernels := FusedKernels(delta_rule=False))._has_fla = True
                list(case(cases.using(kernels, case, name), shape, torch.device("cpu"), torch.bfloat16))
