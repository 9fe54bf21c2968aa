"""Where to cut a clip or a recording. Each function gives borders in seconds, including both ends."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardgen.media.audio import LEVELS_A_SECOND
from shardgen.media.limits import require_within
from shardgen.types.parts import MAX_PARTS

# A last stretch shorter than this may have no frame, so it stays with the one before it.
SHORTEST_S = 0.1
# A cut in sound is made in the last third of what is allowed, and leaves at least this much after it.
SEARCHED_SHARE, LEAST_REST_S = 1 / 3, 1
PAUSE_LEVELS = 3  # a pause between words is longer than the hush inside one
ROUNDING_S = 1e-6


def every(seconds: float, start: float, end: float) -> list[float]:
    count = max(1, math.ceil((end - start - SHORTEST_S) / seconds))
    require_within(count, MAX_PARTS, "parts", "the row")
    return [*(start + number * seconds for number in range(count)), end]


def scenes(cuts: Sequence[float], start: float, end: float, least: float) -> list[float]:
    """A scene shorter than `least` is joined to the next one, or at the end to the one before."""
    borders = [start]
    for cut in cuts:
        if min(cut - borders[-1], end - cut) >= least - ROUNDING_S:
            borders.append(cut)
    return [*borders, end]


def at_most(seconds: float, borders: Sequence[float], levels: NDArray[Any] | None) -> list[float]:
    """Longer stretches are cut at the quietest points of their sound's `levels`, or without sound into equal parts."""
    found = list(borders[:1])
    for start, end in pairwise(borders):
        count = math.ceil((end - start - ROUNDING_S) / seconds)
        require_within(len(found) - 1 + count, MAX_PARTS, "parts or more", "the row")
        if levels is None:
            found += [start + (end - start) * number / count for number in range(1, count)]
        while end - found[-1] > seconds + ROUNDING_S and levels is not None:
            latest = min(found[-1] + seconds, end - min(LEAST_REST_S, seconds / 2))
            found.append(_quietest(levels, latest - seconds * SEARCHED_SHARE, latest))
        found.append(end)
    return found


def _quietest(levels: NDArray[Any], earliest: float, latest: float) -> float:
    first, stop = math.ceil(earliest * LEVELS_A_SECOND), math.floor(latest * LEVELS_A_SECOND)
    if len(searched := levels[first:stop]) < PAUSE_LEVELS:  # the sound has ended, or the stretch is very short
        return latest
    sums = np.convolve(searched, np.ones(PAUSE_LEVELS), "valid")
    last_least = len(sums) - 1 - int(sums[::-1].argmin())
    return (first + last_least + PAUSE_LEVELS / 2) / LEVELS_A_SECOND
