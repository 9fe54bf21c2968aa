"""Filtering and drawing a token for each line of logits, in one kernel.

Nothing is sorted: top-k and top-p each find the least score that they keep by bisection. The random numbers are those
of `kernels/sampling.py`, so a seed gives the same draws on every device.
"""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.device import on_device, upload
from shardgen.kernels.sampling import BLOCK, Filters
from shardgen.kernels.step import NO_TOKEN

BLOCKS_AT_ONCE = 16
# The weight of a score below this is 0 in float32.
MIN_SCORE = -88.0


@triton.jit
def _scores(line, token, best, scale, SIZE: tl.constexpr):
    return (tl.load(line + token, token < SIZE, other=-float("inf")).to(tl.float32) - best) * scale


@triton.jit
def _threshold(line, best, scale, low, target, WEIGHTED: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """The largest score from `low` up at which those at or above it weigh, or count, `target` or more.

    Each pass halves the range, and then narrows it to scores that occur. 16-bit logits take about eight passes.
    """
    high = tl.zeros([], tl.float32)
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where(pivot < high, pivot, low)
        mass, above, below = (
            tl.zeros([TILE], tl.float32),
            tl.zeros([TILE], tl.float32),
            tl.zeros([TILE], tl.float32) + low,
        )
        for first in range(0, SIZE, TILE):
            scores = _scores(line, first + tl.arange(0, TILE), best, scale, SIZE)
            is_above = scores > pivot
            mass += tl.where(is_above, tl.exp(scores) if WEIGHTED else 1.0, 0.0)
            above = tl.where(is_above, tl.minimum(above, scores), above)
            below = tl.where(is_above, below, tl.maximum(below, scores))
        is_enough = tl.sum(mass, 0) >= target
        low, high = tl.where(is_enough, tl.min(above, 0), low), tl.where(is_enough, high, tl.max(below, 0))
    return low


@triton.jit
def _gumbel(seed, position, index):
    x = seed + ((position << 24) + index.to(tl.uint64)) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) / 4503599627370496.0
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _sample(logits, places, filters, tokens, stride, MIN_SCORE: tl.constexpr, NO_TOKEN: tl.constexpr,
            SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):  # fmt: skip
    row, offset = tl.program_id(0), tl.arange(0, BLOCKS * BLOCK)
    own = filters + 5 * row
    scale, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    top_p_start, min_score = tl.load(own + 3), tl.load(own + 4)
    line = logits + row.to(tl.int64) * stride
    bests = tl.full([BLOCKS * BLOCK], -float("inf"), tl.float32)
    for first in range(0, SIZE, BLOCKS * BLOCK):
        values = _scores(line, first + offset, 0.0, 1.0, SIZE)
        bests = tl.maximum(bests, tl.where(values == values, values, float("inf")))
    best = tl.max(bests, 0)
    if tl.abs(best) == float("inf"):
        tl.store(tokens + row, NO_TOKEN)
        return

    floor = tl.full([], MIN_SCORE, tl.float32)
    if top_k > 0:
        floor = _threshold(line, best, scale, floor, top_k, False, SIZE, BLOCKS * BLOCK)
    if top_p < 1:
        mass = tl.zeros([BLOCKS * BLOCK], tl.float32)
        for first in range(0, SIZE, BLOCKS * BLOCK):
            scores = _scores(line, first + offset, best, scale, SIZE)
            mass += tl.where(scores >= floor, tl.exp(scores), 0.0)
        low = tl.maximum(floor, top_p_start)
        floor = _threshold(line, best, scale, low, top_p * tl.sum(mass, 0), True, SIZE, BLOCKS * BLOCK)
    floor = tl.maximum(floor, min_score)

    seed, position = tl.load(places + row).to(tl.uint64), tl.load(places + tl.num_programs(0) + row).to(tl.uint64)
    member = tl.arange(0, BLOCK)
    tops, top_blocks = tl.full([BLOCKS], -float("inf"), tl.float32), tl.zeros([BLOCKS], tl.int32)
    for first in range(0, tl.cdiv(SIZE, BLOCK), BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        members = _scores(line, block[:, None] * BLOCK + member[None, :], best, scale, SIZE)
        masses = tl.sum(tl.where(members >= floor, tl.exp(members), 0.0), 1)
        drawn = tl.where(masses > 0, tl.log(tl.maximum(masses, 1e-37)), -float("inf"))
        drawn += _gumbel(seed, position, BLOCK + block)
        tops, top_blocks = tl.maximum(tops, drawn), tl.where(drawn > tops, block, top_blocks)
    chosen = tl.max(tl.where(tops == tl.max(tops, 0), top_blocks, 0), 0) * BLOCK
    kept = _scores(line, chosen + member, best, scale, SIZE)
    kept = tl.where(kept >= floor, kept + _gumbel(seed, position, member), -float("inf"))
    tl.store(tokens + row, chosen + tl.argmax(kept, 0))


def sample(logits: Tensor, filters: Filters, places: NDArray[Any]) -> Tensor:
    (lines, size), (temperature, top_k, top_p, min_p) = logits.shape, filters.by_line(*logits.shape)
    # All the scores below the first weigh less than 1 - top_p together, so top-p's search starts there.
    floors = np.log(np.maximum([(1 - top_p) / size, min_p], math.exp(MIN_SCORE)))
    table = np.stack([1 / temperature, top_k, top_p, *floors], 1).astype(np.float32)
    arrays, tokens = (np.ascontiguousarray(places).view(np.int64), table), logits.new_empty(lines, dtype=torch.int32)
    with on_device(logits.device):  # the only kernel that is launched from outside the decoder
        _sample[(lines,)](
            *(logits, *(upload(torch.from_numpy(array), logits.device) for array in arrays), tokens),
            *(logits.stride(0), MIN_SCORE, NO_TOKEN, size, BLOCK, BLOCKS_AT_ONCE),
            num_warps=8,
        )
    return tokens
