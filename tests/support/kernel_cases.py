"""A call of each kernel at the shapes of real models, on inputs that are slices, as a fused projection gives."""

from types import SimpleNamespace

import numpy as np
import torch

from shardgen.kernels.batch import Packer
from shardgen.kernels.layers import PAGE_SIZE, DeltaLayer, KVLayer, Norm, Rotation
from shardgen.records import SCRATCH, EmbeddedMedia, Past, Span

# Query heads, KV heads, head size, rotary size, window, whether heads are normalised.
ATTENTION = {
    "SmolLM2": (9, 3, 64, 64, None, False),
    "head size 96": (4, 4, 96, 96, None, False),
    "Qwen3-8B": (32, 8, 128, 128, None, True),
    "Qwen3.5-27B": (24, 4, 256, 64, None, True),
    "Qwen3.5-35B": (16, 2, 256, 64, None, True),
    "Gemma 4 E4B sliding": (8, 2, 256, 256, 40, True),
    "Gemma 4 E4B global": (8, 2, 512, 512, None, True),
    "Gemma 4 31B sliding": (32, 16, 256, 256, 40, True),
    "Gemma 4 31B global": (32, 4, 512, 512, None, True),
}
# Key heads, key size, value heads, value size.
DELTA = {"Qwen3.5-9B": (16, 128, 32, 128), "Qwen3.5-27B": (16, 128, 48, 128), "uneven": (2, 24, 6, 40)}
WIDTHS = [576, 2560, 5376]
PROMPTS = [1, 33, 140]
PAGES = 5  # a row


def randoms(device, dtype):
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(*shape[:-1], 2 * shape[-1], generator=generator).to(device, dtype)[..., : shape[-1]]

    return random


def pointwise(kernels, width, device, dtype):
    random = randoms(device, dtype)
    norm, x = Norm(random(width, dtype=torch.float32), 1e-6), random(3, width).contiguous()
    yield kernels.norm(random(3, width), norm)
    yield kernels.norm(random(3, 5, 24) * 1e-3, Norm(None, 1e-6))
    yield kernels.add_norm(x, random(3, width), norm, 0.5)
    yield x
    for activation in ("silu", "gelu_tanh"):
        yield kernels.gate(3 * random(3, width), random(3, width), activation)
    yield kernels.gate(random(3, 10, 256)[:, 1::2], random(3, 5, 256), "sigmoid")


def attention(kernels, shape, device, dtype):
    heads, kv_heads, size, rotary, window, normed = shape
    random, pages = randoms(device, dtype), PAGES * (len(PROMPTS) + 1)
    kv = KVLayer(kv_heads, size, window)
    kv.allocate(pages, random(1), kernels.transposed_keys)
    kv.keys[:-1] = kv.values[:-1] = torch.nan
    norm = Norm(random(size, dtype=torch.float32), 1e-6) if normed else None
    tables = np.random.default_rng(0).permutation(pages).reshape(-1, PAGES).tolist()
    spare = tables.pop()
    if window:
        behind = (135 - window) // PAGE_SIZE
        tables[2][:behind] = [SCRATCH] * behind
    # Two pictures, of which the second is longer than the window and crosses a block of queries.
    pictures = EmbeddedMedia(np.r_[3:20, 70:135], torch.zeros(82, 1), two_way=True)
    prompts = [
        Span([0] * n, 0, [table], 0, pictures if n > 135 else None) for n, table in zip(PROMPTS, tables, strict=True)
    ]
    # A fourth row goes on from the third's first 135 tokens, and then decodes beside it, with a draft.
    forked = Span([0] * 9, 135, [[*tables[2][:4], spare[0]]], 0, past=Past(135, [tables[2]], 0))
    decoding = [Span([0], len(own.tokens), own.pages, 0) for own in prompts] + [Span([0] * 4, 144, forked.pages, 0)]
    decoding[2:] = [span._replace(shared_pages=4) for span in decoding[2:]]
    for spans in (prompts, [forked], decoding):
        batch = Packer({window: pages}, 1, device).pack(spans)
        tokens = len(batch.tokens)
        rotation = Rotation(random(tokens, rotary).cos(), random(tokens, rotary).sin())
        q, k, v = random(tokens, heads, size), random(tokens, kv_heads, size), random(tokens, kv_heads, size)
        yield kernels.rotate(k, norm, rotation)
        kv.copy_pages(*batch.page_copies[window].long())
        kernels.store(k, v, kv, batch)
        if batch.prompt_lengths:
            yield kernels.attend_prompts(q, k, v, kv, batch, 2 * size**-0.5)
        yield kernels.attend_newest(batch.at_newest(q), kv, batch, 2 * size**-0.5)
    yield from (cache[:-1].nan_to_num().contiguous() for cache in (kv.keys, kv.values))


def delta_setup(shape, device, dtype):
    key_heads, key_size, value_heads, value_size = shape
    random, channels = randoms(device, dtype), 2 * key_heads * key_size + value_heads * value_size
    rate, bias = -0.05 * random(value_heads).float().abs(), random(value_heads).float()
    layer = DeltaLayer(*shape, random(channels, 4).contiguous(), rate, bias)
    layer.allocate(4)
    layer.recent.copy_(random(*layer.recent.shape)), layer.state.copy_(0.1 * random(*layer.state.shape))

    def inputs(lengths, start, past=None):
        spans = [
            Span([0] * length, start, [], slot, past=past) for length, slot in zip(lengths, [3, 0, 2], strict=False)
        ]
        a, b = (3 * random(sum(lengths), value_heads) for _ in range(2))
        return SimpleNamespace(
            channels=random(sum(lengths), channels), a=a, b=b, batch=Packer({}, 4, device).pack(spans)
        )

    return layer, inputs


def delta_step(kernels, shape, device, dtype):
    layer, inputs = delta_setup(shape, device, dtype)
    step = inputs([1, 1], start=5)
    yield kernels.delta_step(step.channels, step.a, step.b, layer, step.batch)
    yield layer.state.clone()
    drafts = inputs([3, 1], start=6)
    for kept in (None, torch.tensor([2, 1], dtype=torch.int32, device=device)):
        output = kernels.delta_runs(drafts.channels, drafts.a, drafts.b, layer, drafts.batch, kept)
        yield output if kept is None else layer.state


def delta_layer(kernels, shape, device, dtype):
    """A packed prefill and then a step, each with its convolution."""
    layer, inputs = delta_setup(shape, device, dtype)
    prefill, step = inputs([2, 70, 9], start=0), inputs([1, 1, 1], start=70)
    yield kernels.delta_prompts(prefill.channels, prefill.a, prefill.b, layer, prefill.batch)
    yield kernels.delta_step(
        kernels.convolution_step(step.channels, layer, step.batch), step.a, step.b, layer, step.batch
    )
    forks = inputs([5, 3], start=71, past=Past(71, [], 2))
    yield kernels.delta_prompts(forks.channels, forks.a, forks.b, layer, forks.batch)
    yield from (layer.recent, layer.state)


def assert_same(ours, reference, dtype):
    """Row by row, so that one wrong token cannot hide among right ones."""
    tolerance = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    for number, (got, expected) in enumerate(zip(ours, reference, strict=True)):
        assert got.shape == expected.shape and got.dtype == expected.dtype, number
        got, expected = got.float().flatten(1), expected.float().flatten(1)
        error = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
        assert error.max() <= tolerance, f"output {number}, row {int(error.argmax())}: {float(error.max())}"
