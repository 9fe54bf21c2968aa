"""Is this machine ready for the fast kernels?

transformers binds them at import and falls back quietly, so an import proves nothing. The gate runs each
kernel and compares its numbers with a reference.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from shardgen.errors import UnfitMachineError, describe
from shardgen.kernels import delta
from shardgen.kernels.device import choose_devices, on_device
from shardgen.kernels.fla import pin_configs

HOPPER = (9, 0)
# Error relative to the reference's norm. bfloat16 rounding stays under a hundredth.
TOLERANCE = 0.03
PACKAGES = (
    *("shardgen", "torch", "transformers", "triton"),
    *("flash-linear-attention", "causal-conv1d", "flashinfer-python"),
)

# Runs a package's kernels on a device, and yields each one's name, output and reference.
Trial = Callable[[Any, torch.device], Iterator[tuple[str, Tensor, Tensor]]]


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}" + (f". Fix: {self.fix}" if self.fix else "")


def versions() -> dict[str, str | None]:
    found = dict.fromkeys(PACKAGES) | {"cuda": torch.version.cuda, "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def inspect_machine(
    device_name: str, engine: str = "padded", has_delta_layers: Callable[[], bool] = lambda: True
) -> list[Finding]:
    """One finding for each thing that a job will use, and by default for all. A missing one does not hide the others.

    Only delta layers use the packages. The model is asked about them only if the machine is otherwise fit.
    """
    cuda, gpus = _find_gpus(device_name)
    findings, gpu = [cuda, _check_capability(gpus)], gpus[0] if gpus else None
    if all(finding.ok for finding in findings) and not has_delta_layers():
        return findings
    fix = "pip install flash-linear-attention (Triton also needs a C compiler and a writable cache folder)"
    findings.append(check_package("flash-linear-attention", "fla.ops.gated_delta_rule", try_delta_rule, gpu, fix))
    if engine == "padded":
        fix = "build it against this torch, with nvcc: pip install --no-build-isolation causal-conv1d"
        findings.append(check_package("causal-conv1d", "causal_conv1d", try_convolution, gpu, fix))
    return findings


def refuse_unless_ready(findings: list[Finding]) -> None:
    if missing := [f"\n  {finding}" for finding in findings if not finding.ok]:
        raise UnfitMachineError("this machine is not ready for the fast kernels:" + "".join(missing))


def _find_gpus(device_name: str) -> tuple[Finding, list[torch.device]]:
    fix = "run on an NVIDIA GPU, with its driver and a CUDA build of torch"
    try:
        devices = choose_devices(device_name)
    except UnfitMachineError as error:
        return Finding("CUDA", False, str(error), fix), []
    if devices[0].type == "cuda":
        names = ", ".join(f"{gpu} is {torch.cuda.get_device_name(gpu)}" for gpu in devices)
        return Finding("CUDA", True, names), devices
    if torch.cuda.is_available():
        return Finding("CUDA", False, "the device in use is the CPU", "pass --device cuda"), []
    return Finding("CUDA", False, f"torch {torch.__version__} sees no CUDA device", fix), []


def _check_capability(gpus: list[torch.device]) -> Finding:
    found = {gpu: torch.cuda.get_device_capability(gpu) for gpu in gpus}
    ok = set(found.values()) == {HOPPER}
    detail = ", ".join(f"{gpu} has {major}.{minor}" for gpu, (major, minor) in found.items())
    fix = "use a Hopper GPU (H100 or H200), and name it with --device cuda:N"
    return Finding("compute capability 9.0", ok, detail or "there is no GPU in use", None if ok else fix)


def check_package(name: str, module_name: str, trial: Trial, device: torch.device | None, fix: str) -> Finding:
    try:
        module = import_module(module_name)
    except Exception as error:  # a broken binary raises far more than ImportError
        return Finding(name, False, f"does not import ({describe(error)})", fix)
    if device is None:
        return Finding(name, False, "imports, but its kernels cannot be tried without a GPU", "see CUDA")
    try:
        with torch.inference_mode(), on_device(device):
            for kernel, output, reference in trial(module, device):
                off_by = float((output.float() - reference).norm() / reference.norm())
                if not off_by <= TOLERANCE:
                    return Finding(name, False, f"{kernel} gives wrong numbers (relative error {off_by:.2g})", fix)
    except Exception as error:
        return Finding(name, False, f"its kernels do not run ({describe(error)})", fix)
    return Finding(name, True, "its kernels match the reference")


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def try_delta_rule(fla: Any, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """At the sizes of most Qwen3.5 models, and packed as the engine packs."""
    pin_configs()
    lengths, tokens = [80, 16], 96  # the first prompt crosses a 64-token chunk
    q, k, v, g, beta = _random(device, *[(1, tokens, 16, 128)] * 2, (1, tokens, 32, 128), *[(1, tokens, 32)] * 2)
    g, beta = -0.05 * g.float().abs(), beta.sigmoid()  # a slow decay, or a lost state would not show
    outputs, states = zip(*map(delta.delta_rule, *(x[0].split(lengths) for x in (q, k, v, g, beta))), strict=True)
    borders = delta.fla_borders(lengths, device)
    for kernel, packing in (
        ("chunk_gated_delta_rule", borders | {"initial_state": torch.zeros_like(torch.stack(states))}),
        ("fused_recurrent_gated_delta_rule", {"cu_seqlens": borders["cu_seqlens"]}),
    ):
        output, state = getattr(fla, kernel)(
            q, k, v, g=g, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=True, **packing
        )
        yield kernel, output[0], torch.cat(outputs)
        yield kernel, state, torch.stack(states)


def try_convolution(conv: Any, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    x, weight = _random(device, (2, 64, 24), (64, 4))
    expected = delta.convolve(x.mT, weight).mT
    yield "causal_conv1d_fn", conv.causal_conv1d_fn(x, weight, activation="silu"), expected
    state = x[..., -5:-1].contiguous()
    output = conv.causal_conv1d_update(x[..., -1:].contiguous(), state, weight, activation="silu")
    yield "causal_conv1d_update", output, expected[..., -1:]
    yield "causal_conv1d_update", state, x[..., -4:].float()
