"""A call of each kernel at the shapes of real models, on inputs that are slices, as a fused projection gives."""

import numpy as np
import torch

from shardgen.kernels import fp8
from shardgen.kernels.batch import Pictures
from shardgen.kernels.layers import BUFFERED_UPDATES, PAGE_SIZE, DeltaLayer, Experts, KVLayer, Norm, Rotation
from shardgen.kernels.packer import Packer
from shardgen.kernels.sampling import Filters
from shardgen.kernels.step import SCRATCH, Chunk, Decodes, TableWrite
from shardgen.types.prepared import EmbeddedMedia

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
# Heads, KV heads, head size, rotary sections.
TOWERS = {"SmolVLM": (12, 12, 64, 1), "Qwen3.5": (16, 16, 72, 1), "Gemma 4": (16, 16, 72, 2), "tiny": (4, 2, 8, 2)}
TOWERS["Qwen2.5-VL"] = (16, 16, 80, 1)
# Experts, those chosen for a token, hidden size, an expert's width, activation, token counts.
EXPERTS = {
    "Qwen3.5-35B": (256, 8, 2048, 512, "silu", [3, 512, 4096]),
    "Gemma 4 26B": (128, 8, 2816, 704, "gelu_tanh", [3, 512, 2048]),
    "uneven": (6, 2, 200, 136, "gelu_tanh", [1, 70, 300]),
}
# Outputs, inputs, token counts.
FP8_PRODUCTS = {
    "Qwen3-VL-8B down": (4096, 12288, [1, 200, 1100]),
    "Gemma 4 31B gate and up": (43008, 5376, [3, 300]),
    "uneven": (200, 328, [1, 70, 300]),
}
FILTERS = [
    Filters(1.0),
    Filters(0.7, top_p=0.9),
    Filters(1.5, top_k=40),
    Filters(2.0, min_p=0.05),
    Filters(1.3, top_k=300, top_p=0.6, min_p=0.001),
    Filters(1e-40, top_k=10**10, top_p=1e-9),
]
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
    yield kernels.add_norm(x, 2 + random(3, width), norm._replace(bias=random(width, dtype=torch.float32)))
    for activation in ("silu", "gelu_tanh"):
        yield kernels.gate(3 * random(3, width), random(3, width), activation)
    yield kernels.gate(random(3, 10, 256)[:, 1::2], random(3, 5, 256), "sigmoid")


def quantizing(kernels, width, device, dtype):
    """Blocks differ in size, so that one block's scale cannot do for another. One token is all zeros."""
    random = randoms(device, dtype)
    sizes = (1 + torch.arange(width, device=device) // 128 % 3 * 4).to(dtype)
    for scaling in ("row", "block"):
        x, norm = random(3, width).contiguous(), Norm(sizes.float(), 1e-6, fp8=scaling)
        for quantized in (
            kernels.quantize(random(3, width) * sizes * torch.arange(3, device=device)[:, None], scaling),
            kernels.gate_fp8(3 * random(3, width), random(3, width) * sizes, "silu", scaling),
            kernels.gate_fp8(random(3, 10, 256)[:, 1::2], random(3, 5, 256), "sigmoid", scaling),
            kernels.norm_fp8(random(3, width), None, norm),
            normed := kernels.norm_fp8(x, random(3, width), norm, 0.5),
        ):
            yield from (fp8.dequantize(quantized), quantized.scales)
        yield from (x, normed.plain)


def in_fp8(x, scaling):
    quantized = fp8.quantize(x, scaling)
    factors = 1 + torch.arange(quantized.scales.numel(), device=x.device).view_as(quantized.scales) % 7 / 4
    return quantized._replace(scales=quantized.scales * factors)


def products_in_fp8(kernels, shape, device, dtype):
    (width, depth, token_counts), random = shape, randoms(device, dtype)
    weight = random(8, depth).repeat(width // 8, 1) * random(width, 1)
    squares = fp8.with_block_scales(fp8.quantize_in_squares(weight * random(depth).cumsum(0)))
    bias = random(width).contiguous()
    for quantized, own_bias in ((in_fp8(weight, "row"), bias), (squares, None)):
        for tokens in token_counts:
            yield kernels.linear_fp8(in_fp8(random(tokens, depth), quantized.scaling), quantized, own_bias)
    # As the GPU's quantizers lay it out.
    x, tokens = in_fp8(random(token_counts[1] + -token_counts[1] % 4, depth), "block"), token_counts[1]
    x = x._replace(values=x.values[:tokens], scales=x.scales.T.contiguous().T[:tokens])
    yield from (kernels.linear_fp8(x, own, bias) for own in (squares, in_fp8(weight, "block")))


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
    prompts = [Chunk([0] * n, 0, slot, pictures if n > 135 else None) for slot, n in enumerate(PROMPTS)]
    # A fourth sequence goes on from the third's first 135 tokens, and then decodes beside it, with a draft.
    packer, forked = Packer({window: pages}, 4, 4, PAGES * PAGE_SIZE, device), Chunk([0] * 9, 135, 3)
    tables.append([*tables[2][:4], spare[0]])
    packer.write_tables([TableWrite(0, slot, 0, table) for slot, table in enumerate(tables)])
    decodes = Decodes.of(range(4), [*PROMPTS, 144])._replace(shared_pages=np.array([0, 0, 4, 4]))
    drafted = decodes._replace(drafts=[[], [0], [], [0] * 8])
    for chunks, decoding in ((prompts, None), ([forked], None), ([], decodes), ([], drafted)):
        batch = packer.pack(chunks, decoding)
        tokens = len(batch.tokens)
        rotation = Rotation(random(tokens, rotary).cos(), random(tokens, rotary).sin())
        q, k, v = random(tokens, heads, size), random(tokens, kv_heads, size), random(tokens, kv_heads, size)
        yield kernels.rotate(k, norm, rotation)
        if chunks == [forked]:
            kv.copy_pages(tables[2][4], spare[0])
        kernels.store(k, v, kv, batch.cells[window])
        if batch.prompts:
            yield kernels.attend_prompts(q, k, v, kv, batch.prompts, 2 * size**-0.5)
        yield kernels.attend_pages(batch.at_newest(q), kv, batch.newest, 2 * size**-0.5)
    yield from (cache[:-1].nan_to_num().contiguous() for cache in (kv.keys, kv.values))


def tower(kernels, shape, device, dtype):
    heads, kv_heads, size, sections = shape
    random, lengths = randoms(device, dtype), [4, 140, 64]
    q, k, v = (
        random(sum(lengths), (heads + 2 * kv_heads) * size)
        .unflatten(1, (-1, size))
        .split([heads, kv_heads, kv_heads], 1)
    )
    angles = random(len(q), size, dtype=torch.float32)
    yield kernels.rotate(q, None, Rotation(angles.cos(), angles.sin(), sections))
    bounds = torch.tensor([0, 4, 144, 208], dtype=torch.int32, device=device)
    yield kernels.attend_pictures(q, k, v, Pictures(lengths, bounds), 2 * size**-0.5)


def routing(kernels, shape, device, dtype):
    """No two of a token's scores are equal. One token's are NaN, and it must still get real experts."""
    (count, top_k, *_), random = shape, randoms(device, dtype)
    logits = (random(5, count, dtype=torch.float32).argsort() / 32 - 4).to(dtype)
    for normalise in (True, False):
        yield from kernels.route(logits, top_k, normalise)
    chosen, _ = kernels.route(logits * torch.nan, top_k, True)
    yield ((chosen >= 0) & (chosen < count)).int()


def experts(kernels, shape, device, dtype):
    count, top_k, hidden, width, activation, token_counts = shape
    random = randoms(device, dtype)
    # Each expert has the same matrices turned by its number, which is far quicker to make than random ones.
    matrices = [random(*size) * size[1] ** -0.5 for size in ((2 * width, hidden), (hidden, width))]
    mixture = Experts(*(torch.stack([matrix.roll(n, 0) for n in range(count)]) for matrix in matrices), activation)
    for tokens in token_counts:
        scores = random(tokens, count, dtype=torch.float32)
        scores[:, 0], scores[:, 2] = 9, -9  # one expert gets every token, and one none
        yield kernels.mix_experts(random(tokens, hidden), mixture, scores.topk(top_k).indices, random(tokens, top_k))


def experts_in_fp8(kernels, shape, device, dtype):
    count, top_k, hidden, width, activation, token_counts = shape
    random = randoms(device, dtype)
    for scaling in ("row", "block"):
        matrices = []
        for size in ((2 * width, hidden), (hidden, width)):
            one = in_fp8(random(*size) * size[1] ** -0.5, scaling)
            values, scales = (
                torch.stack([x.roll(n, 0) for n in range(count)]) for x in (one[0].view(torch.uint8), one[1])
            )
            matrices.append(fp8.Fp8(values.view(fp8.E4M3), scales, dtype))
            if scaling == "block" and not width % fp8.BLOCK:  # as in a checkpoint
                squares = scales[:, :: fp8.BLOCK].repeat_interleave(fp8.BLOCK, 1)[:, : size[0]].contiguous()
                matrices[-1] = fp8.with_block_scales(matrices[-1]._replace(scales=squares))
        for tokens in token_counts:
            scores = random(tokens, count, dtype=torch.float32)
            scores[:, 0], scores[:, 2] = 9, -9
            x, chosen = in_fp8(random(tokens, hidden), scaling), scores.topk(top_k).indices
            yield kernels.mix_experts_fp8(x, Experts(*matrices, activation), chosen, random(tokens, top_k))


def sampling(kernels, vocabulary, device, dtype):
    logits, rng = 3 * randoms(device, dtype)(8, vocabulary), np.random.default_rng(0)
    logits[1, 5:], logits[2] = -torch.inf, logits[2].round()  # as a grammar leaves them; many ties
    logits[3, -1], logits[4, 3], logits[5] = torch.nan, torch.inf, -torch.inf
    yield kernels.greedy(logits[[0, 1, 3, 4, 5]])[:, None]
    one_for_each_line = Filters(*np.array([FILTERS[line % len(FILTERS)] for line in range(4, 12)]).T)
    for filters in [*FILTERS, one_for_each_line]:
        places = np.stack([rng.integers(2**64, size=8, dtype=np.uint64), rng.integers(2**24, size=8, dtype=np.uint64)])
        yield kernels.sample(logits, filters, places)[:, None]


def delta_setup(shape, device, dtype, write_interval=BUFFERED_UPDATES):
    key_heads, key_size, value_heads, value_size = shape
    random, channels = randoms(device, dtype), 2 * key_heads * key_size + value_heads * value_size
    rate, bias = -0.05 * random(value_heads).float().abs(), random(value_heads).float()
    layer = DeltaLayer(*shape, random(channels, 4).contiguous(), rate, bias, write_interval, draft_tokens=8)
    layer.allocate(4)
    for name, cache in layer.caches.items():
        cache.copy_(-0.1 * random(*cache.shape).abs() if name == "decays" else 0.1 * random(*cache.shape))

    def inputs(lengths, start, buffered=None):
        """Decodes, if `buffered` is given."""
        packer, slots = Packer({}, 4, 4, 0, device), [3, 0, 2][: len(lengths)]
        if buffered:
            decodes = Decodes.of(slots, [start] * len(slots), [[0] * (n - 1) for n in lengths])
            batch = packer.pack([], decodes._replace(buffered=np.array(buffered))).decodes
        else:
            chunks = [Chunk([0] * n, start, slot) for n, slot in zip(lengths, slots, strict=True)]
            batch = packer.pack(chunks, None).prompts
        a, b = (3 * random(sum(lengths), value_heads) for _ in range(2))
        return random(sum(lengths), channels), a, b, layer, batch

    return layer, inputs


def delta_step(kernels, shape, device, dtype):
    """With empty, partly filled and full buffers. The last wraps round, and is as long as a buffer can be."""
    for full in (BUFFERED_UPDATES, 1):
        layer, inputs = delta_setup(shape, device, dtype, full)
        steps = ([1, 1], 1, [0, 1]), ([1, 2], 27, [full, full - 1]), ([9, 1], 40, [full + 8, 3])
        for lengths, start, buffered in steps:
            channels, a, b, _, decodes = inputs(lengths, start, buffered)
            yield kernels.convolution_step(channels, layer, decodes)
            yield kernels.delta_step(channels, a, b, layer, decodes)
            yield from (cache.clone() for cache in layer.caches.values())


def delta_prefill(kernels, shape, device, dtype):
    layer, inputs = delta_setup(shape, device, dtype)
    yield kernels.delta_prompts(*inputs([2, 70, 9], start=0))
    yield kernels.delta_prompts(*inputs([5, 3], start=70))
    yield from (layer.recent, layer.state)


OPERATION_OF = {
    delta_step: "delta_step",
    tower: "vision_attention",
    experts: "experts",
    experts_in_fp8: "mix_experts_fp8",
    products_in_fp8: "linear_fp8",
    delta_prefill: "delta_prefill",
}
# Those that are written in Triton.
OUR_CANDIDATES = {
    delta_step: ["triton_plain", "triton_buffered"],
    tower: ["triton_capped", "triton"],
    experts: ["triton", "triton_32x128", "triton_64x256", "triton_128x256"],
    experts_in_fp8: ["triton", "triton_32x128", "triton_64x128", "triton_128x128"],
}


def using(kernels, case, candidate):
    if candidate:
        kernels.use(OPERATION_OF[case], {1: candidate})
    return kernels


def assert_same(ours, reference, dtype, tolerance=None):
    """Row by row, so that one wrong token cannot hide among right ones."""
    tolerance = tolerance or {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    for number, (got, expected) in enumerate(zip(ours, reference, strict=True)):
        assert got.shape == expected.shape and got.dtype == expected.dtype, number
        assert got.is_floating_point() or torch.equal(got, expected), number
        got, expected = got.float().flatten(1), expected.float().flatten(1)
        error = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
        assert error.max() <= tolerance, f"output {number}, row {int(error.argmax())}: {float(error.max())}"
