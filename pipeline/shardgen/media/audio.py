"""Sound, and decoding a stretch of it to the mono samples at 16 kHz that the models take."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardgen.errors import InvalidRowError
from shardgen.media.modality import Modality, Wanted
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.media.video import END_SLACK_S, MAX_BYTES
from shardgen.types.media import MediaRef, MediaSize

if TYPE_CHECKING:
    from shardgen.media.track import Track

RATE = 16_000
FULL_SCALE = 2**15
# Gemma's processor drops all after this without a word. It is also the usual length of a part.
USUAL_SECONDS = 30
LEAST_SAMPLES = RATE // 10  # a shorter sound is padded with silence, as it would get no token
LEVELS_A_SECOND = 10
MAX_SECONDS = 100 * 3600
WAVEFORM_SIZE = 200, 48


def decode(ref: MediaRef, policy: MediaPolicy, wanted: Wanted, pixels_before: int) -> NDArray[np.float32]:
    most = round(wanted.max_seconds * RATE)
    first, stop = _sample_range(ref)
    samples, end = np.zeros(min(most, stop - first), np.float32), 0
    with _opened(ref, policy) as track:
        for position, piece in track.pieces(RATE, start=first / RATE if ref.can_seek else 0):
            if position >= stop:
                end = stop
                break
            if (end := min(stop, position + len(piece))) > first + most + 1:  # its two ends may round apart
                problem = f"this model hears {wanted.max_seconds:g} s at a time, and the sound is longer"
                raise InvalidRowError("too_large", f"{problem}; it is split only where a row has no other")
            if (low := max(first, position)) < (high := min(end, first + len(samples))):
                samples[low - first : high - first] = piece[low - position : high - position, 0]
    if not ref.is_part:
        require_stretch(ref, end / RATE)
    heard = samples[: max(0, end - first)] / np.float32(FULL_SCALE)
    return np.pad(heard, (0, max(0, LEAST_SAMPLES - len(heard)))).astype(np.float32)


def levels_of(track: "Track", ref: MediaRef, beat: Callable[[], None]) -> tuple[NDArray[Any], float]:
    """The root mean square of each tenth of a second, from 0 to 1, and the time at which the sound ends.

    It reads from the file's start, and up to the end of the stretch that is asked for.
    """
    window, stop, end = RATE // LEVELS_A_SECOND, _sample_range(ref)[1], 0
    energy = list[float]()
    for position, piece in track.pieces(RATE):
        beat()
        if (end := position + len(piece)) > MAX_SECONDS * RATE:
            raise InvalidRowError("too_large", f"the sound is too long: the limit is {MAX_SECONDS // 3600} hours")
        energy += [0] * (math.ceil(end / window) - len(energy))
        values = piece[:, 0].astype(np.float32)
        for number in range(max(0, position // window), len(energy)):
            own = values[max(0, number * window - position) : (number + 1) * window - position]
            energy[number] += float(own @ own)
        if end >= stop:
            break
    return np.sqrt(np.array(energy) / window) / FULL_SCALE, min(end, stop) / RATE


def require_stretch(ref: MediaRef, end: float) -> None:
    """`end` is the sound's, or the stretch's if that is earlier."""
    start, wanted = ref.options.video_start or 0, ref.options.video_end or 0
    if end <= 0 and not start:
        raise InvalidRowError("media_undecodable", "the sound has no samples")
    if start >= end or wanted > end + END_SLACK_S:
        name, time = ("video_start", start) if start >= end else ("video_end", wanted)
        raise InvalidRowError("bad_value", f"{name} is {float(time):g} s, and the sound ends before that")


def measure(ref: MediaRef, policy: MediaPolicy) -> MediaSize:
    """A header's duration is often a guess, so the sound is read."""
    start, end = ref.options.video_start or 0, float(ref.options.video_end or 0)
    if not ref.is_part:
        with _opened(ref, policy) as track:
            require_stretch(ref, end := levels_of(track, ref, policy.row.beat)[1])
    return MediaSize(0, 0, end - start)


def waveform(ref: MediaRef, policy: MediaPolicy) -> Image.Image:
    """Of the stretch's first half minute."""
    start = ref.options.video_start or 0
    end = min(ref.options.video_end or math.inf, start + USUAL_SECONDS)
    shown = ref.between(float(start), float(end))
    width, height = WAVEFORM_SIZE
    peaks = np.array([abs(one).max() for one in np.array_split(decode(shown, policy, Wanted(), 0), width)])
    is_wave = abs(np.linspace(-1, 1, height))[:, None] <= peaks / (peaks.max() or 1) + 1 / height
    return Image.fromarray(np.where(is_wave, np.uint8(90), np.uint8(245))).convert("RGB")


def _sample_range(ref: MediaRef) -> tuple[int, int]:
    start, end = ref.options.video_start or 0, ref.options.video_end or 2 * MAX_SECONDS
    return round(start * RATE), round(end * RATE)


@contextmanager
def _opened(ref: MediaRef, policy: MediaPolicy) -> Iterator["Track"]:
    from shardgen.media.track import Track

    with open_media(ref, policy, MAX_BYTES) as stream, closing(Track(stream)) as track:
        if track.stream is None:
            raise ValueError("it has no sound")
        yield track


AUDIO = Modality(
    name="audio",
    plural="sound",
    suffixes=(
        ".wav",
        ".mp3",
        ".flac",
        ".ogg",
        ".oga",
        ".opus",
        ".aac",
        ".m4a",
        ".m4b",
        ".mka",
        ".aiff",
        ".aif",
        ".wma",
    ),
    signature=rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xfb\xf3]|....ftypM4[AB]|FORM....AIF",
    part_types=("audio_url", "input_audio"),
    options={},
    has_times=True,
    decode=decode,
    measure=measure,
    preview=waveform,
    shape=lambda samples: (1, 1, len(samples)),
    padded=lambda samples: samples,
    for_processor=lambda sounds: (list(sounds), {"sampling_rate": RATE}),
    processor="feature_extractor",
    argument="audio",
)
