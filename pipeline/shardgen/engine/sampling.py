"""From logits to tokens and log probabilities, on the logits' device and with no wait for it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shardgen.engine.output import SequenceOutput
from shardgen.engine.penalties import penalise
from shardgen.kernels.device import Download, on_device, upload
from shardgen.kernels.portable import Kernels
from shardgen.kernels.sampling import Filters
from shardgen.kernels.step import NO_TOKEN

Drafts = Sequence[Sequence[int]]
# A softmax in float32 takes a copy of its lines, so it gets this many at a time.
SOFTMAX_LINES = 256


def choose(kernels: Kernels, outputs: Sequence[SequenceOutput], drafts: Drafts, logits: Tensor) -> Tensor:
    """`logits` is [positions, vocabulary]: for each output, its next token and then each of its draft tokens.

    There is a draft for each output, or none at all. The outputs are not changed.
    """
    params = outputs[0].params
    if all(output.params is params for output in outputs):
        return _choose_alike(kernels, outputs, drafts, logits, Filters(*params.filters))
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, output in enumerate(outputs):
        groups[output.params.sampler_key].append(index)
    if len(groups) == 1:
        return _choose_alike(kernels, outputs, drafts, logits)
    starts = list(accumulate((len(draft) + 1 for draft in drafts or [()] * len(outputs)), initial=0))
    tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    for indices in groups.values():
        lines = [line for index in indices for line in range(starts[index], starts[index + 1])]
        where, own_drafts = upload(torch.tensor(lines), logits.device), drafts and [drafts[index] for index in indices]
        tokens[where] = _choose_alike(kernels, [outputs[index] for index in indices], own_drafts, logits[where]).int()
    return tokens


def _choose_alike(
    kernels: Kernels, outputs: Sequence[SequenceOutput], drafts: Drafts, logits: Tensor, filters: Filters | None = None
) -> Tensor:
    """The outputs have one `sampler_key`. Without `filters`, each has its own."""
    params, is_finite = outputs[0].params, None
    if params.repetition_penalty != 1 or params.penalises_output or params.grammar:
        pairs = list(zip(outputs, drafts or [()] * len(outputs), strict=True))
        is_finite, logits = logits.amax(-1).isfinite(), logits.to(torch.float32, copy=True)
        penalise(logits, pairs)
        if params.grammar:
            _forbid(logits, [mask for output, draft in pairs for mask in output.masks(draft)])
    if params.temperature:
        # A draw depends only on its sequence's seed and its position in the output: not on the batch, engine or draft.
        seeds_and_positions = np.array(
            [[output.seed for output in outputs], [len(output.tokens) for output in outputs]], np.uint64
        )
        if drafts:
            seeds_and_positions = seeds_and_positions.repeat([len(draft) + 1 for draft in drafts], axis=1)
            seeds_and_positions[1] += np.array(
                [ahead for draft in drafts for ahead in range(len(draft) + 1)], np.uint64
            )
        if filters is None:
            table = np.array([output.params.filters for output in outputs], float)
            filters = Filters(*table.repeat([len(draft) + 1 for draft in drafts] or 1, axis=0).T)
        tokens = kernels.sample(logits, filters, seeds_and_positions)
    else:
        tokens = kernels.greedy(logits)
    return tokens if is_finite is None else torch.where(is_finite, tokens, NO_TOKEN)


def logprobs(logits: Tensor, tokens: Tensor | None, pairs: Sequence[tuple[int, int]], top: int) -> Download:
    """`Logprobs` for each of the first lines' `tokens`, and then for each pair of a line and a token."""
    parts = []
    if tokens is not None:
        parts.append(torch.stack([torch.arange(len(tokens), device=logits.device), tokens.clamp(min=0).long()]))
    if pairs:
        parts.append(upload(torch.tensor(pairs), logits.device).T)
    lines, chosen = torch.cat(parts, 1)
    # log_softmax is one pass, where logsumexp takes several, and keeps the logits' dtype.
    best = torch.cat([part.log_softmax(-1, dtype=torch.float32).amax(-1) for part in logits.split(SOFTMAX_LINES)])
    totals = (logits.amax(-1).float() - best)[lines, None]
    columns = [logits[lines, chosen].float()[:, None] - totals]
    if top:
        values, ids = logits.topk(top)
        columns += [ids[lines].float(), values[lines].float() - totals]  # float32 is exact up to 2**24
    with on_device(logits.device):
        return Download(torch.cat(columns, 1))


def _forbid(logits: Tensor, masks: Sequence[bytearray | None]) -> None:
    size = -(-logits.shape[1] // 8)
    packed = bytearray().join(b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks)
    bits = upload(torch.frombuffer(packed, dtype=torch.uint8), logits.device).view(len(masks), size, 1)
    allowed = bits >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
