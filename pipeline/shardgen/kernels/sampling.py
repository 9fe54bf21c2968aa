"""Sampling in plain torch, with transformers' meaning and order of the filters. The C and Triton kernels draw alike."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardgen.kernels.device import upload
from shardgen.kernels.step import NO_TOKEN

# A token is drawn in two rounds, a block and then its member, which needs far fewer random numbers than one each.
BLOCK = 256
# Nearly always these best tokens hold top-p's share, and the rest need no sorting.
LIKELY_NUCLEUS = 512
MIN_TEMPERATURE = 1e-30


class Filters(NamedTuple):
    """Each is one number for all lines, or an array with one for each."""

    temperature: Any
    top_k: Any = 0
    top_p: Any = 1
    min_p: Any = 0

    def by_line(self, lines: int, vocabulary: int) -> NDArray[Any]:
        """[4, lines] in float64. A top-k that keeps all is 0."""
        table = np.empty((4, lines))
        table[0], table[1], table[2], table[3] = np.maximum(self.temperature, MIN_TEMPERATURE), *self[1:]
        table[1, table[1] >= vocabulary] = 0
        return table


def greedy(logits: Tensor) -> Tensor:
    """NaN counts as the best. On a CPU, numpy finds it several times as fast."""
    if logits.device.type != "cpu" or logits.dtype != torch.float32:
        best, tokens = logits.max(-1)
    else:
        tokens = torch.from_numpy(logits.numpy().argmax(-1))
        best = logits.gather(1, tokens[:, None])[:, 0]
    return torch.where(best.isfinite(), tokens, NO_TOKEN).int()


def sample(logits: Tensor, filters: Filters, places: NDArray[Any]) -> Tensor:
    finite = logits.to(torch.float32, copy=True).nan_to_num_(0, 0, -torch.inf)
    kinds, kind_of_line = np.unique(filters.by_line(*logits.shape), axis=1, return_inverse=True)
    for kind, (temperature, top_k, top_p, min_p) in enumerate(kinds.T.tolist()):
        lines = upload(torch.from_numpy(np.flatnonzero(kind_of_line == kind)), logits.device)
        finite[lines] = filtered(finite[lines], Filters(temperature, int(top_k), top_p, min_p))
    return torch.where(logits.amax(-1).isfinite(), draw(finite, places), NO_TOKEN).int()


def filtered(logits: Tensor, filters: Filters) -> Tensor:
    """Tempered alike, with the best at 0 and -inf for what is filtered out. Tokens that tie stay or go together."""
    logits = (logits - logits.amax(-1, keepdim=True)).div_(max(filters.temperature, MIN_TEMPERATURE))
    vocabulary = logits.shape[1]
    if 0 < filters.top_k < vocabulary:
        logits.masked_fill_(logits < logits.topk(filters.top_k).values[:, -1:], -torch.inf)
    if filters.top_p < 1:
        totals = logits.logsumexp(-1, keepdim=True)
        floor = logits.new_empty(len(logits), 1)
        rows = torch.arange(len(logits), device=logits.device)
        for count in (min(LIKELY_NUCLEUS, vocabulary), vocabulary):
            best = (logits if len(rows) == len(logits) else logits[rows]).topk(count).values
            last = ((best - totals[rows]).exp().cumsum(-1) < filters.top_p).sum(-1, keepdim=True)
            floor[rows] = best.gather(1, last.clamp(max=count - 1))
            if not len(rows := rows[last[:, 0] == count]):
                break
        logits.masked_fill_(logits < floor, -torch.inf)
    if filters.min_p:
        logits.masked_fill_(logits < np.log(filters.min_p), -torch.inf)
    return logits


def draw(logits: Tensor, places: NDArray[Any]) -> Tensor:
    """By the Gumbel-max trick. Unlike a cumulative sum, it lets rounding change a draw only at a near tie."""
    blocks = F.pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf).unflatten(1, (-1, BLOCK))
    noise = upload(_gumbel(places, BLOCK + blocks.shape[1]), logits.device)
    block = (blocks.logsumexp(-1) + noise[:, BLOCK:]).argmax(-1)
    members = blocks[torch.arange(len(blocks), device=logits.device), block]
    return torch.add((members + noise[:, :BLOCK]).argmax(-1), block, alpha=BLOCK)


def _gumbel(places: NDArray[Any], count: int) -> Tensor:
    """[lines, count], from SplitMix64 at a counter made of the line's seed, its position and the number's index."""
    seeds, positions = places[..., None]
    x = seeds + ((positions << np.uint64(24)) + np.arange(count, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((x >> np.uint64(12)) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log(uniform))).float()
