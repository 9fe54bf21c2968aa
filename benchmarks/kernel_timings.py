"""Checks and times a true-size model's candidate kernels, with cuBLAS in bfloat16 beside each product.

Without a model it times the kernels that have no rival of ours, beside torch's. It exits 1 if a candidate fails.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import torch
import torch.nn.functional as F
from random_models import MODELS, save_without_weights

from shardgen.engine.build import MAX_ROWS
from shardgen.kernels.autotune.choosing import winner
from shardgen.kernels.autotune.measuring import ROUNDS, timer
from shardgen.kernels.autotune.trials import PROMPT_TOKENS, Random, Trial
from shardgen.kernels.cpu.native import native_kernels
from shardgen.kernels.layers import PAGE_SIZE, KVLayer, Norm, Rotation
from shardgen.kernels.packer import Packer
from shardgen.kernels.portable import Kernels
from shardgen.kernels.step import Chunk, Decodes, TableWrite
from shardgen.models.backend import Backend
from shardgen.models.families import has_delta_layers
from shardgen.models.loading import ModelName, load_meta_model
from shardgen.models.trials import MAX_STEP_TOKENS, tuning_for

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if ON_GPU else (torch.device("cpu"), torch.float32)


def our_kernels(delta_rule: bool) -> Kernels:
    if not ON_GPU:
        return native_kernels(DTYPE) or Kernels()
    from shardgen.kernels.gpu.fused import FusedKernels

    return FusedKernels(delta_rule)


def seconds_of(run: Callable[[], object]) -> float:
    run()
    timed = timer(run, DEVICE, in_graph=True)
    return statistics.median(timed() for _ in range(ROUNDS))


def in_cublas(trial: Trial, random: Random) -> Callable[[], object] | None:
    """The same arithmetic as dense products. For experts, the tokens are spread evenly and need no sorting."""
    if trial.operation == "linear_fp8":
        pairs = [(random(trial.tokens, depth), random(width, depth)) for width, depth in trial.shape]
        return lambda: [F.linear(*pair) for pair in pairs]
    if trial.operation in ("experts", "mix_experts_fp8"):
        count, top_k, hidden, width, _ = trial.shape
        each = -(-trial.tokens * top_k // count)
        pairs = [(random(count, each, k), random(count, n, k).mT) for n, k in ((2 * width, hidden), (hidden, width))]
        return lambda: [torch.bmm(*pair) for pair in pairs]
    return None


def candidates(name: str, tiny: bool) -> bool:
    """Returns whether all passed. A job with that model on this machine then finds its choice cached."""
    with tempfile.TemporaryDirectory() as folder:
        model = load_meta_model(ModelName(str(save_without_weights(name, Path(folder), tiny))), DTYPE).model
    backend = Backend(our_kernels(has_delta_layers(model.config)), pack=False)
    timings = tuning_for(model, backend, MAX_ROWS[DEVICE.type], MAX_STEP_TOKENS, DEVICE).measured_anew()
    for trial, named in timings.items():
        rival = in_cublas(trial, Random(DEVICE, DTYPE))
        cells = [
            f"{kernel} {1000 * one.seconds:.3f}{'*' * (kernel == winner(named))}" if one.seconds else f"{kernel} FAILED"
            for kernel, one in named.items()
        ]
        cells += [f"(cuBLAS in bfloat16 {1000 * seconds_of(rival):.3f})"] if rival else []
        print(f"{trial.operation} at {trial.tokens} tokens, ms: {', '.join(cells)}", flush=True)
    faults = {f"{kernel}: {one.fault}" for named in timings.values() for kernel, one in named.items() if one.fault}
    print(*sorted(faults), "* is the choice", sep="\n")
    return not faults


def others(rows: int, prompts: int) -> Iterator[tuple[str, Callable[[], object], Callable[[], object], int]]:
    """At Qwen3-VL-8B's sizes: a name, our call, torch's, and the bytes that must move."""
    kernels, random, tokens = our_kernels(False), Random(DEVICE, DTYPE), prompts * PROMPT_TOKENS
    x, q, (k, v) = random(tokens, 4096), random(tokens, 32, 128), random(2, tokens, 8, 128)
    norm, rotation = Norm(random(4096).float(), 1e-6), Rotation(*random(2, tokens, 128))
    for name, arguments, nbytes in (
        ("norm", (x, norm), 2 * x.nbytes),
        ("gate", (x, x.clone(), "silu"), 3 * x.nbytes),
        ("rotate", (q, Norm(random(128).float(), 1e-6), rotation), 2 * q.nbytes),
    ):
        yield name, *(partial(getattr(own, name), *arguments) for own in (kernels, Kernels())), nbytes

    pages, kv = PROMPT_TOKENS // PAGE_SIZE + 1, KVLayer(8, 128, None)
    kv.allocate(rows * pages, x, kernels.transposed_keys)
    kv.keys.normal_(), kv.values.normal_()
    packer = Packer({None: rows * pages}, rows, rows, PROMPT_TOKENS, DEVICE)
    packer.write_tables([TableWrite(0, row, 0, range(row * pages, (row + 1) * pages)) for row in range(rows)])
    batch, attend = (
        packer.pack([Chunk([0] * PROMPT_TOKENS, 0, n) for n in range(prompts)], None),
        F.scaled_dot_product_attention,
    )
    dense = [one.unflatten(0, (prompts, -1)).transpose(1, 2) for one in (q, k, v)]
    ours = partial(kernels.attend_prompts, q, k, v, kv, batch.prompts, 0.1)
    yield "attend_prompts", ours, partial(attend, *dense, is_causal=True, enable_gqa=True), 2 * (q.nbytes + k.nbytes)

    decodes, cache = (
        packer.pack([], Decodes.of(range(rows), [PROMPT_TOKENS] * rows)).decodes,
        random(2, rows, 8, PROMPT_TOKENS, 128),
    )
    ours = partial(kernels.attend_pages, q[:rows], kv, decodes, 0.1)
    yield "attend_pages", ours, partial(attend, q[:rows].view(rows, 8, 4, 128), *cache), cache.nbytes


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(list(MODELS)), required=False)
@click.option("--tiny", is_flag=True, help="Shrink the sizes, to try this script on a CPU.")
def main(model: str | None, tiny: bool) -> None:
    with torch.inference_mode():
        if model:
            sys.exit(not candidates(model, tiny))
        for name, ours, theirs, nbytes in others(*((2, 1) if tiny else (640, 20))):
            seconds, rival = seconds_of(ours), seconds_of(theirs)
            print(
                f"{name}, ms: ours {1000 * seconds:.3f} ({nbytes / seconds / 1e12:.2f} TB/s), torch {1000 * rival:.3f}"
            )


if __name__ == "__main__":
    main()
