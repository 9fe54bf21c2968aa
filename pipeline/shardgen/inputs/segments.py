"""Times beside a clip: the ways in which tables write a stretch, and the names that they give it."""

import re
from collections.abc import Mapping, Sequence
from datetime import time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

from shardgen.inputs.readers.base import folded
from shardgen.types.cells import media_values

UNIT = "(time|s|secs?|seconds|ms|frame)?"
NAMES = {
    "start_column": re.compile(rf"(.*_)?(t?start|begin|onset){UNIT}(_.*)?|(t|time)_?(0|from|in)|from(_time|_sec)?"),
    "end_column": re.compile(rf"(.*_)?(t?end|stop){UNIT}(_.*)?|(t|time)_?(1|to|out)|to(_time|_sec)?"),
    "segment_column": re.compile(
        r"(.*_)?(span|segment|clip|interval|range|time|timestamp|timecode|window|moment|t)s?(_.*)?"
    ),
}
NOT_SECONDS = re.compile(r"(.*_|start|end)?(frames?|ms|millis|milliseconds|idx|index)(_.*)?")
LENGTH = re.compile(r"(.*_)?(duration|dur|length)(_.*)?")
TIME = re.compile(r"(\d+ days?,? )?(\d+:){0,2}\d{1,7}([.,]\d*)?")
RANGE = re.compile(r"\s*([\d:.,]+)\s*(?:-|-->|\u2013|to)\s*([\d:.,]+)\s*")


def segment_times(cell: Any) -> list[Any]:
    """The times in a cell such as [1, 3], (1, 3), 00:01-00:03 or {"start": 1, "end": 3}."""
    if isinstance(cell, str) and (written := RANGE.fullmatch(cell[:200])):
        return list(written.groups())
    if isinstance(cell, str) and cell.startswith("(") and cell.endswith(")"):  # a tuple, as pandas writes it
        cell = f"[{cell[1:-1]}]"
    times = media_values(cell.tolist() if hasattr(cell, "tolist") else cell)
    if len(times) == 1 and isinstance(times[0], Mapping):
        keys = [key for end in ("start_column", "end_column") for key in times[0] if NAMES[end].fullmatch(folded(key))]
        return [times[0][key] for key in keys] if len(keys) == 2 and are_seconds(keys, ()) else times
    return media_values(times[0]) if len(times) == 1 and isinstance(times[0], list) else times


def time_columns(cells: Mapping[str, Sequence[Any]], given: Sequence[str]) -> dict[str, str]:
    """By the setting that would read it: a column that looks like times. `given` are the settings that have one."""
    found: dict[str, str] = {}
    for name, values in cells.items():
        word, pairs = folded(name), [cell for cell in values if _is_pair(cell)]
        if pairs and not given:
            if NAMES["segment_column"].fullmatch(word) or re.search("[:{]", str(pairs[0])):
                found.setdefault("segment_column", name)
        elif values and all(map(_is_time, values)):
            is_end = NAMES["end_column"].fullmatch(word) or (word == "offset" and "onset" in map(folded, cells))
            is_start = NAMES["start_column"].fullmatch(word) or word in ("timestamp", "time", "offset")
            if (is_end or is_start) and (setting := "end_column" if is_end else "start_column") not in given:
                found.setdefault(setting, name)
    return found


def are_seconds(names: Sequence[str], others: Sequence[str]) -> bool:
    """Not if they count frames, or if a lone start has its length among the `others`."""
    has_length = len(names) == 1 and any(LENGTH.fullmatch(folded(name)) for name in others)
    return not has_length and not any(NOT_SECONDS.fullmatch(folded(name)) for name in names)


def _is_time(value: Any) -> bool:
    """A date as a number is too large to be one."""
    if isinstance(value, str):
        return bool(TIME.fullmatch(value.strip()))
    return isinstance(value, timedelta | time) or (isinstance(value, Real | Decimal) and 0 <= float(value) < 10**7)


def _is_pair(cell: Any) -> bool:
    times = segment_times(cell)
    times = segment_times(times[0]) if times and isinstance(times[0], list | Mapping) else times
    return len(times) == 2 and all(map(_is_time, times))
