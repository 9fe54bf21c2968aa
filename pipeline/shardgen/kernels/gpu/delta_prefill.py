"""Packed prompts through the delta rule: our convolution, and then FlashInfer's or fla's chunked kernel."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardgen.kernels.batch import Prompts
from shardgen.kernels.delta import fla_borders
from shardgen.kernels.gpu.recurrent import EPSILON
from shardgen.kernels.layers import DeltaLayer

TOKENS = 32
# From q, k, v, g, beta, the states before the chunks and `fla_borders`, to the outputs and the states after them.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, Tensor]]


@triton.jit
def _inputs_at(channels, before, place, channel, real, channels_stride, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """A negative place is among the inputs before the chunk."""
    new = tl.load(channels + place * channels_stride + channel, real & (place >= 0), other=0.0)
    old = tl.load(before + (WIDTH + place) * CHANNELS + channel, real & (place < 0), other=0.0)
    return tl.where(place >= 0, new, old)


@triton.jit
def _convolve_prompts(channels, weight, before, after, bounds, out, channels_stride, FIRST: tl.constexpr,
                      CHANNELS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
                      NORMALISE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip
    """A block of one chunk's tokens, for one head. before, after: [chunks, WIDTH, CHANNELS], the latest inputs."""
    block, head, chunk = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(bounds + chunk).to(tl.int64)
    length = (tl.load(bounds + chunk + 1) - start).to(tl.int32)
    if block * BLOCK_T >= length:
        return
    place, column = (block * BLOCK_T + tl.arange(0, BLOCK_T))[:, None].to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    channel, real = FIRST + head * SIZE + column, (place < length) & (column < SIZE)
    channels += start * channels_stride
    before += chunk * (WIDTH * CHANNELS)

    total = tl.zeros([BLOCK_T, BLOCK_D], tl.float32)
    for lag in tl.static_range(WIDTH):
        x = _inputs_at(channels, before, place - lag, channel, real, channels_stride, WIDTH, CHANNELS)
        tap = tl.load(weight + channel * WIDTH + WIDTH - 1 - lag, column < SIZE, other=0.0)
        total += x.to(tl.float32) * tap.to(tl.float32)
    total *= tl.sigmoid(total)
    if NORMALISE:
        total *= tl.rsqrt(tl.sum(total * total, 1) + EPSILON)[:, None]
    tl.store(out + ((start + place) * HEADS + head) * SIZE + column, total.to(out.dtype.element_ty), real)

    if block == 0:
        line = tl.arange(0, BLOCK_T)[:, None].to(tl.int64)
        is_kept = (line < WIDTH) & (column < SIZE)
        latest = _inputs_at(channels, before, length - WIDTH + line, channel, is_kept, channels_stride, WIDTH, CHANNELS)
        tl.store(after + (chunk * WIDTH + line) * CHANNELS + channel, latest, is_kept)


def delta_prompts(channels: Tensor, a: Tensor, b: Tensor, layer: DeltaLayer, prompts: Prompts, rule: Rule) -> Tensor:
    if "borders" not in prompts.memo:
        prompts.memo["borders"] = fla_borders(prompts.lengths, channels.device)
    # Also where no chunk has a past: without a state, the packages would compile their kernels a second time.
    recent, state = layer.at_start(prompts)
    before, (size, width), first, parts = recent.mT.contiguous(), layer.conv_weight.shape, 0, list[Tensor]()
    after = torch.empty_like(before)
    for part in layer.split(channels):  # each comes out contiguous, and q and k normalised, as the packages take them
        (_, heads, head_size), out = part.shape, part.new_empty(part.shape)
        _convolve_prompts[triton.cdiv(max(prompts.lengths), TOKENS), heads, len(prompts.lengths)](
            *(channels, layer.conv_weight.contiguous(), before, after, prompts.bounds, out, channels.stride(0)),
            *(first, size, heads, head_size, width, len(parts) < 2, TOKENS, triton.next_power_of_2(head_size)),
        )
        parts.append(out)
        first += heads * head_size
    q, k, v = parts
    output, state = rule(q, k, v, *layer.gates(a, b), state, prompts.memo["borders"])
    layer.at_end(prompts, after.mT, state)
    return output


def fla_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, borders: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, state = chunk_gated_delta_rule(
        q[None], k[None], v[None], g=g[None], beta=beta[None], initial_state=state, output_final_state=True, **borders
    )
    return output[0], state


def flashinfer_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, borders: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Its decay is not a logarithm, and its state is the transpose of ours."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    output, state = chunk_gated_delta_rule(
        *(q, k, v, g.exp().contiguous(), beta.float().contiguous()),
        initial_state=state.mT.contiguous(),
        output_final_state=True,
        cu_seqlens=borders["cu_seqlens"],
        use_cp=False,  # or it would take other kernels, which nothing has checked, for some lengths
    )
    return output, state.mT
