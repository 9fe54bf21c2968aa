"""Reading a media value, in any of the forms that rows have, as a `MediaRef`. Nothing else takes one apart."""

import io
import math
import os
import re
import wave
from collections.abc import Mapping, Sequence
from datetime import time, timedelta
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from shardgen.errors import InvalidRowError
from shardgen.media.modalities import MODALITIES, kind_of_base64, kind_of_bytes
from shardgen.media.modality import Modality
from shardgen.types.cells import is_missing, media_values
from shardgen.types.media import MediaOptions, MediaRef
from shardgen.values import Range

TIMES = ("video_start", "video_end")
# The days are as pandas writes them.
CLOCK = re.compile(
    r"(?:(?P<days>\d{1,3}) days?,? )?(?:(?:(?P<hours>\d{1,6}):)?(?P<minutes>\d{1,6}):(?=[0-5]\d(?!\d)))?"
    r"(?P<seconds>(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE]-\d{1,3})?)"
)
LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI's API shows a picture at the detail "low"
# vLLM's way to send a clip: its frames, with commas between them.
FRAMES_URL = re.compile(r"data:video/(jpeg|png|webp);base64,")


DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,")
# Some Parquet writers do not mark text as text.
PATH_AS_BYTES = re.compile(rb"[^\x00-\x1f<>]{1,4096}\.[A-Za-z0-9]{2,5}|https?://[!-~]+")
STILLS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")

Folder = str | os.PathLike[str]


def parse_media(
    modality: str, value: Any, folder: Folder = ".", keys: Mapping[str, Any] = {}
) -> tuple[MediaRef, list[str]]:
    """`keys` stand beside the value in its message part or its row. Also returns those that are not supported."""
    if modality == "audio" and isinstance(value, Mapping):
        value = _as_file(value)
    if isinstance(value, Mapping):
        keys = {name: inner for name, inner in {**value, **keys}.items() if name not in ("url", "bytes", "path")}
    options, unused = _options(MODALITIES[modality], keys)
    if modality == "video" and (frames := _frames(value)) is not None:
        if not frames:
            raise InvalidRowError("missing_value", "the video is an empty list of frames")
        pictures = tuple(MediaRef("image", *_data_and_path(frame, "image"), folder) for frame in frames)
        return MediaRef(modality, None, None, folder, options, pictures), unused
    return MediaRef(modality, *_data_and_path(value, modality), folder, options), unused


def values_in(modality: str, one: Any, several: Any) -> list[Any]:
    """The values in a row's two columns for a modality. In the column for one video, pictures are its frames."""
    values = media_values(one)
    is_frames = modality == "video" and len(values) > 1 and all(map(_is_still, values))
    return ([values] if is_frames else values) + media_values(several)


def _as_file(sound: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's `input_audio` has base64 `data`, and `datasets` decodes sound to an `array`."""
    rest = {key: value for key, value in sound.items() if key not in ("data", "format", "array", "sampling_rate")}
    if sound.get("array") is None:
        return rest | ({"bytes": sound["data"]} if sound.get("data") else {})
    samples = np.asarray(sound["array"])
    if samples.ndim != 1 or samples.dtype.kind != "f" or not sound.get("sampling_rate"):
        raise InvalidRowError("bad_value", "the audio's array must be one channel of floats, with a sampling_rate")
    return rest | {"bytes": as_wav(samples, int(sound["sampling_rate"]))}


def as_wav(samples: NDArray[Any], rate: int) -> bytes:
    """From one channel of floats. They are scaled down only if they would clip."""
    peak = max(1, np.abs(samples := np.nan_to_num(samples)).max(initial=0))
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples / peak * 2**15).clip(max=2**15 - 1).astype("<i2").tobytes())
    return buffer.getvalue()


def _is_still(value: Any) -> bool:
    if isinstance(value, bytes):
        return kind_of_bytes(value) == "image" and not value.startswith(b"GIF")
    return isinstance(value, Image) or (isinstance(value, str) and value.lower().endswith(STILLS))


def _frames(value: Any) -> Sequence[Any] | None:
    value = value.get("url") if isinstance(value, Mapping) else value
    if isinstance(value, str) and (start := FRAMES_URL.match(value)):
        return [{"bytes": frame} for frame in value[start.end() :].split(",")]
    return value if isinstance(value, list | tuple) else None


def _data_and_path(value: Any, modality: str) -> tuple[Any, str | None]:
    data, path = None, value
    if isinstance(value, Mapping):
        data, path = (None, value["url"]) if value.get("url") else (value.get("bytes"), value.get("path"))
    data, path = (None if is_missing(one) else one for one in (data, path))
    if isinstance(path, bytes) and PATH_AS_BYTES.fullmatch(path):
        path = os.fsdecode(path)
    elif (
        isinstance(path, bytes | bytearray | memoryview)
        or (isinstance(path, Image) and modality == "image")
        or (isinstance(path, str) and (DATA_URL.match(path) or kind_of_base64(path)))
    ):
        data, path = path, None
    if not isinstance(path, str | os.PathLike | None):
        problem = f"the {modality} must be bytes, a path or {{bytes, path}}, not {type(path).__name__}"
        raise InvalidRowError("bad_value", problem)
    if not data and not path:
        raise InvalidRowError("missing_value", f"the {modality} is empty")
    if isinstance(data, str) and (start := DATA_URL.match(data)):
        data = data[start.end() :] or "="
    return data or None, os.fspath(path) if path else None


def _options(modality: Modality, keys: Mapping[str, Any]) -> tuple[MediaOptions, list[str]]:
    given = {name: value for name, value in keys.items() if not is_missing(value)}
    if given.get("detail") in ("auto", "high", "low") and given.pop("detail") == "low":
        given.setdefault("max_pixels", LOW_DETAIL_PIXELS)
    options = {
        name: _number(name, given.pop(name), limits) for name, limits in modality.options.items() if name in given
    }
    options |= {name: seconds(name, given.pop(name)) for name in TIMES if modality.has_times and name in given}
    if "video_end" in options and options["video_end"] <= options.get("video_start", 0):
        raise InvalidRowError("bad_value", "video_end must be later than video_start")
    return MediaOptions(**options), list(given)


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
