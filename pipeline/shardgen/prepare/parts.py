"""A picture or a clip in a request, with what its row says about how to show it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import time, timedelta
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.records import is_missing
from shardgen.settings import MAX_FRAMES
from shardgen.values import Range

# The names are those of Qwen's message format.
NUMBERS = {
    "image": {"max_pixels": Range(int, 1)},
    "video": {
        "max_pixels": Range(int, 1),
        "total_pixels": Range(int, 1),
        "nframes": Range(int, 1, MAX_FRAMES),
        "max_frames": Range(int, 1, MAX_FRAMES),
        "fps": Range(float, 0.001, 1000),
    },
}
TIMES = ("video_start", "video_end")
# The days are as pandas writes them.
CLOCK = re.compile(
    r"(?:(?P<days>\d{1,3}) days?,? )?(?:(?:(?P<hours>\d{1,6}):)?(?P<minutes>\d{1,6}):(?=[0-5]\d(?!\d)))?"
    r"(?P<seconds>(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE]-\d{1,3})?)"
)
LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI's API shows a picture at the detail "low"
# vLLM's way to send a clip: its frames, with commas between them.
FRAMES_URL = re.compile(r"data:video/(jpeg|png|webp);base64,")


@dataclass(frozen=True)
class MediaOptions:
    max_pixels: int | None = None  # of a picture, or of each frame
    total_pixels: int | None = None
    nframes: int | None = None
    max_frames: int | None = None
    fps: float | None = None
    video_start: Fraction | None = None  # seconds
    video_end: Fraction | None = None


@dataclass(frozen=True)
class MediaPart:
    kind: str  # image or video
    value: Any  # bytes, a path or the like. A clip may also be a list of those, which are its frames
    options: MediaOptions = MediaOptions()

    @property
    def is_frames(self) -> bool:
        return self.kind == "video" and isinstance(self.value, list | tuple)

    @property
    def files(self) -> list[tuple[str, Any]]:
        """What has to be opened, each with its kind."""
        return [("image", frame) for frame in self.value] if self.is_frames else [(self.kind, self.value)]


def media_part(
    kind: str, value: Any, keys: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[MediaPart, list[str]]:
    """`keys` stand beside the value, and `defaults` in its row. Also returns those that are not used."""
    if isinstance(value, Mapping):
        keys = {**value, **keys}
        value = value["url"] if value.get("url") else {name: value.get(name) for name in ("bytes", "path")}
        keys = {name: inner for name, inner in keys.items() if name not in ("url", "bytes", "path")}
    if kind == "video" and isinstance(value, str) and (start := FRAMES_URL.match(value)):
        value = [{"bytes": frame} for frame in value[start.end() :].split(",")]
    given = {**defaults, **{name: inner for name, inner in keys.items() if not is_missing(inner)}}
    if given.get("detail") in ("auto", "high", "low") and given.pop("detail") == "low":
        given.setdefault("max_pixels", LOW_DETAIL_PIXELS)
    options = {name: _number(name, given.pop(name), limits) for name, limits in NUMBERS[kind].items() if name in given}
    options |= {name: seconds(name, given.pop(name)) for name in TIMES if kind == "video" and name in given}
    if "video_end" in options and options["video_end"] <= options.get("video_start", 0):
        raise InvalidRowError("bad_value", "video_end must be later than video_start")
    return MediaPart(kind, value, MediaOptions(**options)), list(given)


def seconds(name: str, value: Any) -> Fraction:
    if isinstance(value, str):  # as spreadsheets and subtitles write a fraction; 1,500 could be either
        value = re.sub(r"(?<=:\d\d),|,(?=\d\d?\s*$)", ".", value)
    if isinstance(value, timedelta | time):
        value = value.total_seconds() if isinstance(value, timedelta) else value.isoformat()
    if isinstance(value, str) and (clock := CLOCK.fullmatch(value.strip())):
        days, hours, minutes = (int(clock[unit] or 0) for unit in ("days", "hours", "minutes"))
        value = 60 * (60 * (24 * days + hours) + minutes) + float(clock["seconds"])
    if isinstance(value, Real | Decimal) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
        return Fraction(round(float(value) * 10**6), 10**6)
    raise InvalidRowError("bad_value", f"{name} must be seconds from 0 up, or [HH:]MM:SS, not {value!r:.40}")


def _number(name: str, value: Any, limits: Range) -> Any:
    try:  # a column with gaps holds its whole numbers as floats
        return limits.check(int(value) if isinstance(value, float) and value.is_integer() else value)
    except ValueError:
        raise InvalidRowError("bad_value", f"{name} must be {limits}, not {value!r:.40}") from None
