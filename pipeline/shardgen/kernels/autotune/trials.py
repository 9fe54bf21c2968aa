"""Random inputs of a job's real sizes, on which an operation's candidates are checked and timed."""

from collections.abc import Callable
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.kernels import fp8
from shardgen.kernels.batch import Pictures
from shardgen.kernels.device import upload
from shardgen.kernels.layers import PAGE_SIZE, DeltaLayer, Experts, KVLayer
from shardgen.kernels.packer import Packer
from shardgen.kernels.portable import Kernels
from shardgen.kernels.step import Chunk, Decodes, TableWrite

PROMPT_TOKENS = 800
# A CPU's products are timed over so many weights, which is more than its caches hold, and so many tokens of prefill.
CPU_WEIGHTS, CPU_PREFILL_TOKENS = 2**24, 512
# A library may build a plan for each new shape. A job keeps bringing those, so each timed call has other lengths.
VARIANTS = 32
# So many layers of a tower run beside as many of a decode step.
OVERLAPPED_LAYERS = 4


class Trial(NamedTuple):
    operation: str
    tokens: int
    shape: tuple[Any, ...]  # the other arguments of its function below


class Case(NamedTuple):
    run: Callable[[], Any]
    expected: Callable[[], Tensor] | None = None  # for what `OperationCheck` does not check


Bind = Callable[[Kernels], Case]  # all candidates share the large inputs


class Random:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=self.dtype)

    def weight(self, width: int, depth: int) -> Tensor:
        """Rounded to bfloat16, as most checkpoints are. A few rows repeat, each with its own factor, to save time."""
        rows = self(min(width, 61), depth)[torch.arange(width, device=self.device) % min(width, 61)]
        return rows.mul_(self(width, 1) * depth**-0.5).bfloat16().to(self.dtype)


def linear(random: Random, rows: int, *shapes: tuple[int, int]) -> Bind:
    """A full and a small decode step over several layers, and a prefill of one.

    A large layer has only some of its outputs.
    """
    size = sum(width * depth for width, depth in shapes)
    share, copies = min(1, CPU_WEIGHTS / 2 / size), max(2, min(8, CPU_WEIGHTS // size))
    weights = [random.weight(-(-int(width * share) // 64) * 64 or 64, depth) for width, depth in shapes]
    inputs = [random(max(rows, CPU_PREFILL_TOKENS), depth) for _, depth in shapes]

    def bind(kernels: Kernels) -> Case:
        layers = [[kernels.packed(weight, None) for weight in weights] for _ in range(copies)]

        def run() -> Tensor:
            for product, x in zip(layers[0], inputs, strict=True):
                product(x[:CPU_PREFILL_TOKENS])
            for count in (-(-rows // 8), rows):
                for layer in layers:
                    outputs = [product(x[:count]) for product, x in zip(layer, inputs, strict=True)]
            return torch.cat(outputs, 1)

        pairs = list(zip(inputs, weights, strict=True))
        return Case(run, lambda: torch.cat([F.linear(x[:rows].float(), weight.float()) for x, weight in pairs], 1))

    return bind


def linear_fp8(random: Random, tokens: int, *shapes: tuple[int, int]) -> Bind:
    weights = [fp8.with_block_scales(fp8.quantize_in_squares(random.weight(*shape))) for shape in shapes]
    plain = [random(tokens, depth) * random(depth) for _, depth in shapes]

    def bind(kernels: Kernels) -> Case:
        inputs = [kernels.quantize(x, "block") for x in plain]
        return Case(lambda: [kernels.linear_fp8(x, weight, None) for x, weight in zip(inputs, weights, strict=True)])

    return bind


def experts(
    random: Random, tokens: int, count: int, top_k: int, hidden: int, width: int, scaling: fp8.Scaling | None = None
) -> Bind:
    def stacked(matrix: Tensor) -> Any:
        def rolled(x: Tensor) -> Tensor:  # so that no two experts are alike
            return torch.stack([x.roll(number, 0) for number in range(count)])

        if not scaling:
            return rolled(matrix)
        values, scales, *_ = fp8.quantize(matrix, "row") if scaling == "row" else fp8.quantize_in_squares(matrix)
        each = fp8.Fp8(rolled(values.view(torch.uint8)).view(fp8.E4M3), scales.repeat(count, 1, 1), matrix.dtype)
        return each if each.scaling == "row" or width % fp8.BLOCK else fp8.with_block_scales(each)

    mixture = Experts(stacked(random.weight(2 * width, hidden)), stacked(random.weight(hidden, width)), "silu")
    x, (chosen, weights) = random(tokens, hidden), Kernels().route(random(tokens, count), top_k, True)

    def bind(kernels: Kernels) -> Case:
        if not scaling:
            return Case(lambda: kernels.mix_experts(x, mixture, chosen, weights))
        quantized = kernels.quantize(x, scaling)
        return Case(lambda: kernels.mix_experts_fp8(quantized, mixture, chosen, weights))

    return bind


def router(random: Random, tokens: int, count: int, top_k: int) -> Bind:
    logits = random(tokens, count)
    return lambda kernels: Case(lambda: kernels.route(logits, top_k, True))


def _delta_layer(random: Random, kernels: Kernels, slots: int, sizes: tuple[int, ...]) -> DeltaLayer:
    key_heads, key_size, value_heads, value_size = sizes
    # From heads that forget within a token to heads that hardly forget, as in a trained model.
    rate = -torch.logspace(-3, 2, value_heads, device=random.device)
    weight, bias = random(2 * key_heads * key_size + value_heads * value_size, 4), random(value_heads).float()
    layer = DeltaLayer(key_heads, key_size, value_heads, value_size, weight, rate, bias, kernels.write_interval)
    layer.allocate(slots)
    for cache in layer.caches.values():
        cache.copy_(0.1 * random(*cache.shape))
    layer.decays.abs_().neg_()
    return layer


def _delta_inputs(random: Random, tokens: int, layer: DeltaLayer) -> tuple[Tensor, ...]:
    """Slices of one tensor, as the projection gives."""
    widths = [len(layer.conv_weight), layer.value_heads, layer.value_heads]
    return tuple(random(tokens, sum(widths)).split(widths, 1))


def delta_step(random: Random, rows: int, *sizes: int) -> Bind:
    def bind(kernels: Kernels) -> Case:
        layer = _delta_layer(random, kernels, rows, sizes)
        (channels, a, b), buffered = _delta_inputs(random, rows, layer), 1 + np.arange(rows) % layer.write_interval
        step = Decodes.of(range(rows), [PROMPT_TOKENS] * rows)._replace(buffered=buffered)
        decodes, convolved = Packer({}, rows, rows, 0, random.device).pack([], step).decodes, channels.contiguous()
        assert decodes
        return Case(lambda: kernels.delta_step(convolved, a, b, layer, decodes))

    return bind


def delta_prefill(random: Random, tokens: int, *sizes: int) -> Bind:
    """Every other chunk has a past."""

    def bind(kernels: Kernels) -> Case:
        variants = _lengths(tokens, PROMPT_TOKENS)
        layer = _delta_layer(random, kernels, slots := len(variants[0]), sizes)
        packer, inputs = Packer({}, slots, slots, 0, random.device), _delta_inputs(random, tokens, layer)
        steps = ([Chunk([0] * n, slot % 2 * 70, slot) for slot, n in enumerate(lengths)] for lengths in variants)
        batches = cycle([packer.pack(chunks, None).prompts for chunks in steps])

        def run() -> Tensor:
            prompts = next(batches)
            assert prompts
            channels, a, b = (x[: sum(prompts.lengths)] for x in inputs)
            return kernels.delta_prompts(channels, a, b, layer, prompts)

        return Case(run)

    return bind


def _lengths(tokens: int, usual: int) -> list[list[int]]:
    """VARIANTS ways to fill nearly all of so many tokens."""
    count = max(1, tokens // usual)
    return [[*[usual] * (count - 1), max(1, min(tokens, usual) - less)] for less in range(VARIANTS)]


def _pictures(lengths: list[int], device: torch.device) -> Pictures:
    return Pictures(lengths, upload(torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32), device))


def vision_attention(random: Random, patches: int, each: int, heads: int, size: int) -> Bind:
    q, k, v = random(patches, 3, heads, size).unbind(1)
    variants = [_pictures(lengths, random.device) for lengths in _lengths(patches, each)]

    def bind(kernels: Kernels) -> Case:
        passes = cycle(variants)

        def run() -> Tensor:
            used = sum((pictures := next(passes)).lengths)
            return kernels.attend_pictures(q[:used], k[:used], v[:used], pictures, 2 * size**-0.5)

        return Case(run)

    return bind


def vision_stream(
    random: Random, patches: int, hidden: int, rows: int, text_hidden: int, heads: int, kv_heads: int, size: int
) -> Bind:
    """A tower's products, which are bound by arithmetic, beside a decode step's products and attention."""
    x, up, down = random(patches, hidden), random.weight(4 * hidden, hidden), random.weight(hidden, 4 * hidden)
    q, tokens, matrix = (
        random(rows, heads, size),
        random(rows, text_hidden),
        random.weight(8 * text_hidden, text_hidden),
    )
    pages, kv = PROMPT_TOKENS // PAGE_SIZE + 1, KVLayer(kv_heads, size, None)
    kv.allocate(rows * pages, x, transposed_keys=False)
    kv.keys.copy_(random(*kv.keys.shape[1:])), kv.values.copy_(random(*kv.values.shape[1:]))
    packer = Packer({None: rows * pages}, rows, rows, PROMPT_TOKENS, random.device)
    packer.write_tables([TableWrite(0, row, 0, range(row * pages, (row + 1) * pages)) for row in range(rows)])
    queries = packer.pack([], Decodes.of(range(rows), [PROMPT_TOKENS] * rows)).newest

    def tower() -> Tensor:
        return [F.linear(F.gelu(F.linear(x, up)), down) for _ in range(OVERLAPPED_LAYERS)][-1]

    def bind(kernels: Kernels) -> Case:
        def run() -> Tensor:
            features, ready = kernels.launch_beside(tower)
            for _ in range(OVERLAPPED_LAYERS):
                kernels.attend_pages(q, kv, queries, size**-0.5), F.linear(tokens, matrix)
            if ready:
                ready.wait()
            return features

        return Case(run, tower)

    return bind


CASES: dict[str, Callable[..., Bind]] = {
    **{make.__name__: make for make in (linear, linear_fp8, experts, router, delta_step, delta_prefill)},
    "mix_experts_fp8": experts,
    "vision_attention": vision_attention,
    "vision_stream": vision_stream,
}
