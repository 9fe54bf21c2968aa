"""Sampling a clip's frames evenly over its real running time, as a player would show them."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardgen.prepare.images import on_white, padded
from shardgen.prepare.limits import MAX_PIXELS
from shardgen.prepare.media import MediaPolicy, open_media

if TYPE_CHECKING:
    import av


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    times: list[float]  # seconds from the first frame
    duration: float

    def filled_to(self, multiple: int) -> "Clip":
        """With its last frame repeated until their number is a multiple."""
        if not (missing := -len(self.times) % multiple):
            return self
        picks = [*range(len(self.times)), *[-1] * missing]
        return replace(self, frames=self.frames[picks], times=[self.times[pick] for pick in picks])

    def padded(self) -> "Clip":
        return replace(self, frames=np.stack([np.asarray(padded(Image.fromarray(frame))) for frame in self.frames]))


def load_video(value: Any, policy: MediaPolicy, fps: float, max_frames: int, most_pixels: int = MAX_PIXELS) -> Clip:
    """The frames are shrunk if together they would have over `most_pixels`. Processors keep far fewer than that."""
    from shardgen.prepare.timeline import Timeline  # a job without clips runs without PyAV

    with open_media(value, policy, "video") as stream, closing(Timeline(stream)) as timeline:
        duration, first = timeline.duration, timeline.first
        count = max(1, min(round(duration * fps), max_frames))
        shown_width = first.width * float(timeline.pixel_aspect)
        scale = min(1, math.sqrt(most_pixels / (count * shown_width * first.height)))
        size = max(1, round(shown_width * scale)), max(1, round(first.height * scale))
        frames, times = np.empty((count, size[1], size[0], 3), np.uint8), list[float]()
        for part in range(count):
            # The middle of each of `count` equal parts: a clip's very first and last frames are often blank.
            time, frame = timeline.at(duration * (2 * part + 1) / (2 * count))
            if not times or float(time) > times[-1]:
                frames[len(times)] = _pixels(frame, *size)
                times.append(float(time))
        return Clip(_upright(frames[: len(times)], first), times, float(duration))


def _pixels(frame: "av.VideoFrame", width: int, height: int) -> NDArray[Any]:
    """At one size, as a stream may change its own."""
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        return np.asarray(on_white(Image.fromarray(frame.to_ndarray(format="rgba", width=width, height=height))))
    return frame.to_ndarray(format="rgb24", width=width, height=height)


def _upright(frames: NDArray[np.uint8], first: "av.VideoFrame") -> NDArray[np.uint8]:
    """By the display matrix, which may mirror as well as turn: a stored (x, y) is shown at (ax + cy, bx + dy)."""
    if (matrix := first.side_data.get("DISPLAYMATRIX")) is None:
        return frames
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        frames, a, d = frames.swapaxes(1, 2), c, b
    return np.ascontiguousarray(frames[:, :: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
