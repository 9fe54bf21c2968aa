"""Making a second prompt about the same media from the first one's tokens, so that the processor runs only once."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch.nn.functional as F

from shardgen.types.prepared import PreparedRequest


def spliced(
    first: PreparedRequest, first_plain: list[int], plain: list[int], special: Collection[int], media: Sequence[int]
) -> PreparedRequest | None:
    """Returns `first` with another ending, or None unless that is surely what the processor would give.

    The plain tokens are those of the two prompts before the processor has expanded their placeholders, `media`.
    """
    differing = (index for index, pair in enumerate(zip(first_plain, plain, strict=False)) if pair[0] != pair[1])
    shared = next(differing, min(len(first_plain), len(plain)))
    old, new = first_plain[shared:], plain[shared:]
    kept = first.length - len(old)
    if not media or any(token in media for token in old + new) or kept < 1 or first.tokens[kept:] != old:
        return None
    # What a processor writes for a picture may end in text, which could merge with the start of the new ending.
    if first.tokens[kept - 1] not in special and first.tokens[kept - 1] != plain[shared - 1]:
        return None
    if any(tensor.ndim != 2 or tensor[:, kept:].any() for tensor in first.per_token.values()):
        return None
    per_token = {name: F.pad(tensor[:, :kept], (0, len(new))) for name, tensor in first.per_token.items()}
    return replace(first, tokens=first.tokens[:kept] + new, per_token=per_token)
