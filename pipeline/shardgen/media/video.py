"""Clips, and sampling one's frames evenly over its real running time, as a player would show them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardgen.errors import InvalidRowError
from shardgen.media.colours import mapped, needs_mapping
from shardgen.media.image import IMAGE, fitted_size, load_image, on_white, padded
from shardgen.media.limits import MAX_PIXELS
from shardgen.media.modality import Fit, Modality, Wanted
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.types.media import MAX_FRAMES, MediaRef, MediaSize
from shardgen.values import Range

if TYPE_CHECKING:
    import av

UNSPECIFIED_COLOURS, YCGCO, FULL_RANGE = 2, 8, 2  # as in FFmpeg
# Lists of segments round their times, so an end this far past the clip's is no mistake.
END_SLACK_S = 1
MAX_BYTES = 2**36
# Processors work out times as a frame's number over a constant rate. With this one, they get the real times.
TICKS_PER_SECOND = 1000
# For a model that names no sampling of its own.
DEFAULT_FPS, DEFAULT_MAX_FRAMES = 1, 32


class FrameSampling(NamedTuple):
    """Which frames of a clip to take, and how large."""

    fps: float
    max_frames: int
    frames: int | None = None  # exactly so many, whatever the two above say
    first_second: Fraction | None = None
    end: Fraction | None = None
    frame_pixels: int = MAX_PIXELS
    total_pixels: int = MAX_PIXELS  # processors keep far fewer than this
    side_multiple: int = 1
    fit: Fit | None = None
    is_part: bool = False  # which may end with the clip's sound, long after its last frame

    @classmethod
    def for_one_frame(cls, ref: MediaRef) -> "FrameSampling":
        return cls(1, 1, None, ref.options.video_start, ref.options.video_end, is_part=ref.is_part)

    @property
    def start(self) -> Fraction:
        return self.first_second or Fraction(0)

    def stretch(self, duration: Fraction, file_duration: Fraction) -> Fraction:
        """The length of what is shown of a clip. Its file may go on, with sound alone."""
        is_late = (self.end or 0) > file_duration + END_SLACK_S and not self.is_part
        if self.start >= duration or is_late:
            name, time = ("video_start", self.start) if self.start >= duration else ("video_end", self.end or 0)
            raise InvalidRowError(
                "bad_value", f"{name} is {float(time):g} s, and the clip ends at {float(duration):g} s"
            )
        return min(duration, self.end or duration) - self.start

    def moments(self, length: Fraction) -> list[Fraction]:
        """The middle of each of several equal parts: a clip's very first and last frames are often blank."""
        count = self.frames or max(1, min(round(length * self.fps), self.max_frames))
        return [self.start + length * (2 * part + 1) / (2 * count) for part in range(count)]

    def size(self, width: float, height: float, count: int) -> tuple[int, int]:
        return fitted_size(width, height, min(self.frame_pixels, self.total_pixels / count), self.side_multiple)


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    times: list[float]  # seconds from the start of the stretch that is shown
    duration: float
    is_fitted: bool = False  # whether its frames have the size at which the model is to see them

    def thinned(self, most: int) -> "Clip":
        """With the middle frame of each of so many equal parts."""
        if (count := len(self.times)) <= most:
            return self
        return self._with([count * (2 * part + 1) // (2 * most) for part in range(most)])

    def filled_to(self, multiple: int) -> "Clip":
        """With its last frame repeated until their number is a multiple."""
        if not (missing := -len(self.times) % multiple):
            return self
        return self._with([*range(len(self.times)), *[-1] * missing])

    def _with(self, picks: list[int]) -> "Clip":
        return replace(self, frames=self.frames[picks], times=[self.times[pick] for pick in picks])

    def padded(self) -> "Clip":
        return replace(self, frames=np.stack([np.asarray(padded(Image.fromarray(frame))) for frame in self.frames]))


def decode(ref: MediaRef, policy: MediaPolicy, wanted: Wanted, pixels_before: int) -> Clip:
    """A part's own options beat the job's."""
    options = ref.options
    sampling = FrameSampling(
        options.fps or wanted.fps,
        min(options.max_frames or wanted.max_frames, MAX_FRAMES // wanted.in_row),
        options.nframes,
        options.video_start,
        options.video_end,
        options.max_pixels or MAX_PIXELS,
        min(options.total_pixels or MAX_PIXELS, MAX_PIXELS // wanted.in_row),
        wanted.side_multiple if options.max_pixels or options.total_pixels else 1,
        wanted.fit,
        ref.is_part,
    )
    return load_video(ref, policy, sampling, pixels_before).filled_to(wanted.frame_multiple)


def measure(ref: MediaRef, policy: MediaPolicy) -> MediaSize:
    """A clip that is given as pictures has a duration only with its own `fps`."""
    from shardgen.media.timeline import Timeline

    options = ref.options
    if ref.frames:
        size = IMAGE.measure(ref.frames[0], policy)
        return size._replace(duration=options.fps and len(ref.frames) / options.fps)
    sampling = FrameSampling.for_one_frame(ref)
    is_segment = options.video_start is not None or options.video_end is not None
    with open_media(ref, policy, MAX_BYTES) as stream, closing(Timeline(stream, is_segment, ref.digest)) as timeline:
        first, length = timeline.first, sampling.stretch(timeline.duration, timeline.file_duration)
        sides = round(first.width * timeline.pixel_aspect), first.height
        return MediaSize(*(sides[::-1] if round(first.rotation / 90) % 2 else sides), float(length))


def middle_frame(ref: MediaRef, policy: MediaPolicy) -> Image.Image:
    sampling = FrameSampling.for_one_frame(ref)
    return Image.fromarray(load_video(ref, policy, sampling).frames[0])


def load_video(ref: MediaRef, policy: MediaPolicy, sampling: FrameSampling, pixels_before: int = 0) -> Clip:
    """`pixels_before` are those of the row's earlier media."""
    if ref.frames:
        return _from_pictures(ref.frames, policy, sampling, pixels_before)
    clip, moments = _decoded(ref, policy, sampling, pixels_before)
    if clip.is_fitted and len(clip.times) < moments:  # as in a slideshow. Its few frames may each be larger
        clip, _ = _decoded(ref, policy, sampling, pixels_before, len(clip.times))
    return clip


def _decoded(
    ref: MediaRef, policy: MediaPolicy, sampling: FrameSampling, pixels_before: int, distinct_frames: int = 0
) -> tuple[Clip, int]:
    """Also returns the number of moments that were sampled."""
    from shardgen.media.timeline import Timeline

    is_segment = sampling.first_second is not None or sampling.end is not None
    with open_media(ref, policy, MAX_BYTES) as stream, closing(Timeline(stream, is_segment, ref.digest)) as timeline:
        length, first = sampling.stretch(timeline.duration, timeline.file_duration), timeline.first
        moments = sampling.moments(length)
        size = sampling.size(first.width * float(timeline.pixel_aspect), first.height, len(moments))
        size = (fitted := sampling.fit and sampling.fit.of(*size, distinct_frames or len(moments))) or size
        policy.row.reserve(pixels_before + len(moments) * size[0] * size[1] + first.width * first.height)
        frames, times = np.empty((len(moments), size[1], size[0], 3), np.uint8), list[float]()
        for moment in moments:
            time, frame = timeline.at(moment)
            if (shown := max(0, float(time - sampling.start))) > (times[-1] if times else -1):
                frames[len(times)] = _pixels(frame, *size)
                times.append(shown)
        upright = _upright(frames[: len(times)], first)
        return Clip(upright, times, float(length), bool(fitted)), len(moments)


def _from_pictures(
    values: Sequence[MediaRef], policy: MediaPolicy, sampling: FrameSampling, pixels_before: int
) -> Clip:
    """A clip that is given as pictures, which are taken to have been sampled at the same rate."""
    step = 1 / Fraction(sampling.fps).limit_denominator()
    length, frames = sampling.stretch(len(values) * step, len(values) * step), list[NDArray[np.uint8]]()
    numbers = sorted({int(moment / step) for moment in sampling.moments(length)})
    size = 0, 0
    for number in numbers:
        image = load_image(values[number], policy, pixels_before + len(numbers) * size[0] * size[1])
        size = size if frames else sampling.size(*image.size, len(numbers))
        frames.append(np.asarray(image.resize(size)))
    times = [max(0, float(number * step - sampling.start)) for number in numbers]
    return Clip(np.stack(frames), times, float(length))


def _pixels(frame: "av.VideoFrame", width: int, height: int) -> NDArray[Any]:
    """At one size, as a stream may change its own."""
    options: dict[str, Any] = {"width": width, "height": height}
    if frame.colorspace == YCGCO:
        return _from_ycgco(frame, width, height)
    if needs_mapping(frame.color_trc, frame.color_primaries):
        deep: NDArray[Any] = frame.to_ndarray(format="rgb48le", **options)
        return mapped(deep, frame.color_trc, frame.color_primaries)
    # Players take an untagged clip that is larger than a DVD's for BT.709. FFmpeg takes every one for BT.601.
    if frame.colorspace == UNSPECIFIED_COLOURS and not frame.format.is_rgb and is_hd(frame.width, frame.height):
        options["src_colorspace"] = "ITU709"
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        return np.asarray(on_white(Image.fromarray(frame.to_ndarray(format="rgba", **options))))
    return frame.to_ndarray(format="rgb24", **options)


def _from_ycgco(frame: "av.VideoFrame", width: int, height: int) -> NDArray[np.uint8]:
    """FFmpeg's scaler has no such matrix, so it only scales the planes."""
    frame.colorspace = UNSPECIFIED_COLOURS
    planes = frame.to_ndarray(format="yuv444p", width=width, height=height).astype(np.float32)
    frame.colorspace = YCGCO
    luma, green, orange = planes[0], planes[1] - 128, planes[2] - 128
    if frame.color_range != FULL_RANGE:
        luma, green, orange = (luma - 16) * 255 / 219, green * 255 / 224, orange * 255 / 224
    channels = np.stack([luma - green + orange, luma + green, luma - green - orange], -1)
    return np.asarray(np.rint(channels.clip(0, 255)), np.uint8)


def is_hd(width: int, height: int) -> bool:
    return max(width, height) >= 1280 or min(width, height) > 576


def _upright(frames: NDArray[np.uint8], first: "av.VideoFrame") -> NDArray[np.uint8]:
    """By the display matrix, which may mirror as well as turn: a stored (x, y) is shown at (ax + cy, bx + dy)."""
    if (matrix := first.side_data.get("DISPLAYMATRIX")) is None:
        return frames
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        frames, a, d = frames.swapaxes(1, 2), c, b
    return np.ascontiguousarray(frames[:, :: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _for_processor(clips: Sequence[Clip]) -> tuple[list[Any], dict[str, Any]]:
    def metadata(clip: Clip) -> dict[str, Any]:
        ticks = [round(time * TICKS_PER_SECOND) for time in clip.times]
        total = max(round(clip.duration * TICKS_PER_SECOND), ticks[-1] + 1)
        return {"total_num_frames": total, "fps": TICKS_PER_SECOND, "duration": clip.duration, "frames_indices": ticks}

    # Channels first: that is how a processor reads a shape that could be either, such as three rows of pixels.
    frames = [clip.frames.transpose(0, 3, 1, 2) for clip in clips]
    return [frames], {"video_metadata": list(map(metadata, clips)), "do_sample_frames": False}


VIDEO = Modality(
    name="video",
    plural="clips",
    suffixes=(
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
        *(".wmv", ".flv", ".3gp", ".ogv"),
    ),
    signature=rb"....ftyp(?!M4[AB])|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01\xba|G.{187}G.{187}G",
    part_types=("video_url",),
    options={  # the names are those of Qwen's message format
        "max_pixels": Range(int, 1),
        "total_pixels": Range(int, 1),
        "nframes": Range(int, 1, MAX_FRAMES),
        "max_frames": Range(int, 1, MAX_FRAMES),
        "fps": Range(float, 0.001, 1000),
    },
    has_times=True,
    decode=decode,
    measure=measure,
    preview=middle_frame,
    shape=lambda clip: clip.frames.shape[:3],
    padded=Clip.padded,
    for_processor=_for_processor,
    processor="video_processor",
    argument="videos",
)
