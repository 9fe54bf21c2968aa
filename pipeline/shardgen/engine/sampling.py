"""From logits to tokens, with transformers' meaning and order of the filters.

A draw depends only on its row's seed and its place in the output, so it is the same in any batch, engine or draft.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.engine.answers import Answer, Sampling
from shardgen.kernels.device import upload
from shardgen.models.decoder import NO_TOKEN

# A token is drawn in two rounds, a block and then its member, which needs far fewer random numbers than one each.
BLOCK = 256
# Nearly always these best tokens hold top-p's share, and the rest need no sorting.
LIKELY_NUCLEUS = 512

Drafts = Sequence[Sequence[int]]


def choose(answers: Sequence[Answer], drafts: Drafts, logits: Tensor) -> list[int]:
    """`logits` has a line for each answer's next token, followed by one for each token of its draft.

    The answers share their rules, and are not changed.
    """
    rules = answers[0].rules
    sampling, (best, tokens) = rules.sampling, _best(logits)
    if sampling.temperature or sampling.repetition_penalty != 1 or rules.grammar:
        logits = logits.to(torch.float32, copy=True).nan_to_num_(0, 0, -torch.inf)
        if sampling.repetition_penalty != 1:
            _penalise(logits, answers, drafts, sampling.repetition_penalty)
        if rules.grammar:
            _forbid(logits, [mask for own, draft in zip(answers, drafts, strict=True) for mask in own.masks(draft)])
        if sampling.temperature:
            places = [
                (own.seed, len(own.tokens) + ahead)
                for own, draft in zip(answers, drafts, strict=True)
                for ahead in range(len(draft) + 1)
            ]
            tokens = draw(filtered(logits, sampling), places)
        else:
            tokens = logits.argmax(-1)
    return torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()


def filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    """Tempered, with the best at 0 and -inf for what is filtered out. Tokens that tie stay or go together."""
    logits = (logits - logits.amax(-1, keepdim=True)).div_(max(sampling.temperature, 1e-30))
    vocabulary = logits.shape[1]
    if 0 < sampling.top_k < vocabulary:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        totals = logits.logsumexp(-1, keepdim=True)
        floor = logits.new_empty(len(logits), 1)
        rows = torch.arange(len(logits), device=logits.device)
        for count in (min(LIKELY_NUCLEUS, vocabulary), vocabulary):
            best = (logits if len(rows) == len(logits) else logits[rows]).topk(count).values
            last = ((best - totals[rows]).exp().cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
            floor[rows] = best.gather(1, last.clamp(max=count - 1))
            if not len(rows := rows[last[:, 0] == count]):
                break
        logits.masked_fill_(logits < floor, -torch.inf)
    if sampling.min_p:
        logits.masked_fill_(logits < np.log(sampling.min_p), -torch.inf)
    return logits


def draw(logits: Tensor, places: Sequence[tuple[int, int]]) -> Tensor:
    """By the Gumbel-max trick. Unlike a cumulative sum, it lets rounding change a draw only at a near tie."""
    blocks = F.pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf).unflatten(1, (-1, BLOCK))
    noise = upload(_gumbel(places, BLOCK + blocks.shape[1]), logits.device)
    block = (blocks.logsumexp(-1) + noise[:, BLOCK:]).argmax(-1)
    members = blocks[torch.arange(len(blocks), device=logits.device), block]
    return torch.add((members + noise[:, :BLOCK]).argmax(-1), block, alpha=BLOCK)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """NaN counts as the best. On a CPU, numpy finds it several times as fast."""
    if logits.device.type != "cpu" or logits.dtype != torch.float32:
        tokens = logits.argmax(-1)
    else:
        tokens = torch.from_numpy(logits.numpy().argmax(-1))
    return logits.gather(1, tokens[:, None])[:, 0], tokens


def _gumbel(places: Sequence[tuple[int, int]], count: int) -> Tensor:
    """[places, count], from SplitMix64 at a counter made of the place. Made on the host, so alike on all devices."""
    seeds, positions = np.array(places, np.uint64).T[..., None]
    x = seeds + ((positions << np.uint64(24)) + np.arange(count, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((x >> np.uint64(12)) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log(uniform))).float()


def _penalise(logits: Tensor, answers: Sequence[Answer], drafts: Drafts, penalty: float) -> None:
    seen = [
        np.concatenate([np.frombuffer(own.distinct, np.int64), np.array(draft[:ahead], np.int64)])
        for own, draft in zip(answers, drafts, strict=True)
        for ahead in range(len(draft) + 1)
    ]
    lines = np.repeat(np.arange(len(seen)), list(map(len, seen)))
    where = tuple(upload(torch.from_numpy(np.stack([lines, np.concatenate(seen)])), logits.device))
    values = logits[where]
    logits[where] = torch.where(values < 0, values * penalty, values / penalty)


def _forbid(logits: Tensor, masks: Sequence[bytearray | None]) -> None:
    size = -(-logits.shape[1] // 8)
    packed = bytearray().join(b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks)
    bits = upload(torch.frombuffer(packed, dtype=torch.uint8), logits.device).view(len(masks), size, 1)
    allowed = bits >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
