"""Before any row trusts the GPU's kernels, their logits are held against the model's own forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardgen.engine.pages import Allocator
from shardgen.engine.sizing import CacheSize
from shardgen.kernels.device import inputs_for
from shardgen.models.paged import PagedDecoder
from shardgen.records import Past, Prepared, Span

DECODE_STEPS = 4
DRAFT_TOKENS = 12  # enough queries for shared pages to get their own pass
# For the mean of `logit_errors`. docs/gpu.md has the rounding noise and the faults that this lies between.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}


class CanaryError(Exception):
    """The decoder does not compute the model."""


def check_decoder(decoder: PagedDecoder, size: CacheSize, model: Any, samples: Sequence[Prepared]) -> float:
    """Returns the worst sample's error."""
    trials: list[tuple[Prepared, tuple[list[int], Tensor]]] = []
    for first in range(0, len(samples), size.rows):
        together = samples[first : first + size.rows]
        trials += zip(together, _decode(decoder, size, together), strict=True)
    longest = max(samples, key=lambda sample: sample.length * (not sample.media))
    trials += [(longest, outcome) for outcome in _from_a_prefix(decoder, size, longest)]
    worst = 0.0
    for sample, (tokens, logits) in trials:
        error = float(logit_errors(logits, own_logits(model, sample, tokens)).mean())
        if not error <= TOLERANCE[model.dtype]:
            raise CanaryError(
                f"its logits for a trial of {sample.length} tokens{' with a picture' if sample.media else ''} "
                f"differ from the model's own by {error:.2g}, where rounding explains {TOLERANCE[model.dtype]}"
            )
        worst = max(worst, error)
    return worst


def logit_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each position, the difference as a share of the logits' spread. A common offset changes no choice."""
    return (ours.float() - theirs.float()).std(-1) / theirs.float().std(-1)


@torch.inference_mode()
def own_logits(model: Any, request: Prepared, generated: Sequence[int]) -> Tensor:
    """[len(generated) + 1, vocabulary]: after the prompt, and after each generated token."""
    tokens = torch.tensor([[*request.tokens, *generated]])
    per_token = {name: F.pad(tensor, (0, len(generated))) for name, tensor in request.per_token.items()}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **per_token, **request.media}
    logits: Tensor = model(**inputs_for(model, inputs), use_cache=False, logits_to_keep=len(generated) + 1).logits[0]
    return logits


def _decode(decoder: PagedDecoder, size: CacheSize, samples: Sequence[Prepared]) -> list[tuple[list[int], Tensor]]:
    """Runs the samples as one group, the way the engine would. Gives each one's new tokens and its logits."""
    allocator = Allocator(decoder.spec, size.pages, size.rows)
    holdings = [holding for sample in samples if (holding := allocator.take(sample.length))]
    media = [decoder.embed_media([sample])[0] if sample.media else None for sample in samples]
    rows, steps = [list(sample.tokens) for sample in samples], []
    for step in range(1 + DECODE_STEPS):
        if len(holdings) < len(rows) or not all(map(allocator.extend, holdings, map(len, rows))):
            raise MemoryError("the cache cannot hold a few short requests")
        starts = [len(row) - 1 if step else 0 for row in rows]
        spans = [
            Span(row[start:], start, holding.tables, holding.slot, own)
            for row, start, holding, own in zip(rows, starts, holdings, media, strict=True)
        ]
        steps.append(decoder.logits(spans))
        # The prompt's ending again: the model's own choice could be a media placeholder, which its forward refuses.
        for row, sample in zip(rows, samples, strict=True):
            row.append(sample.tokens[max(-DECODE_STEPS + step, -sample.length)])
    logits = torch.stack(steps, dim=1)
    return [(row[sample.length : -1], own) for row, sample, own in zip(rows, samples, logits, strict=True)]


def _from_a_prefix(decoder: PagedDecoder, size: CacheSize, sample: Prepared) -> list[tuple[list[int], Tensor]]:
    """The same for rows that go on from the sample's start, and then check a draft. None if there is no room."""
    allocator = Allocator(decoder.spec, size.pages, size.rows)
    cut, draft = sample.length - 3, sample.tokens[-DRAFT_TOKENS:]
    if sample.media or cut < 1 or not (prefix := allocator.take(cut, for_prefix=True)):
        return []
    past = Past(cut, prefix.tables, prefix.slot)
    rows = [own for _ in range(2) if (own := allocator.take(sample.length, past=past))]
    if not rows or not all(allocator.extend(own, sample.length, len(draft)) for own in rows):
        return []
    decoder.logits([Span(sample.tokens[:cut], 0, prefix.tables, prefix.slot)])
    firsts = decoder.logits([Span(sample.tokens[cut:], cut, own.tables, own.slot, past=past) for own in rows])
    shared = cut // decoder.spec.page_size
    rest = decoder.logits([Span(draft, sample.length, own.tables, own.slot, shared_pages=shared) for own in rows])
    return [(draft, torch.cat(pair)) for pair in zip(firsts.split(1), rest.split(len(draft)), strict=True)]
