"""Sampling a clip's frames evenly over its real running time."""

from dataclasses import dataclass, replace
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shardgen.prepare.media import open_media
from shardgen.stores.location import Location

# Assumed for a stream that has neither timestamps nor a frame rate.
FALLBACK_RATE = 25


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]  # [frames, height, width, 3]
    times: list[float]  # seconds from the first frame
    duration: float
    total_frames: int

    def filled_to(self, multiple: int) -> "Clip":
        """With its last frame repeated until their number is a multiple."""
        picks = [*range(len(self.times)), *[-1] * (-len(self.times) % multiple)]
        return replace(self, frames=self.frames[picks], times=[self.times[pick] for pick in picks])


def load_video(value: Any, folder: Location, fps: float, max_frames: int) -> Clip:
    with open_media(value, folder, "video") as stream:
        total, duration = _measure(stream)
        count = max(1, min(round(duration * fps), max_frames, total))
        # The middle of each of `count` equal parts: a clip's very first and last frames are often blank.
        frames, times = _decode_at(stream, [(part + 0.5) * duration / count for part in range(count)])
        return Clip(np.stack(frames), times, duration, total)


def _open(stream: IO[bytes]) -> InputContainer:
    stream.seek(0)
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
    container = av.open(stream, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")
    if not container.streams.video:
        container.close()
        raise ValueError("it has no video stream")
    return container


def _measure(stream: IO[bytes]) -> tuple[int, float]:
    """Frame count and duration, from the packets: headers often lack them, or are wrong."""
    with _open(stream) as container:
        video = container.streams.video[0]
        stamps = [packet.pts for packet in container.demux(video) if packet.size and not packet.is_discard]
        if not stamps:
            raise ValueError("it has no frames")
        known = [stamp for stamp in stamps if stamp is not None]
        if len(known) == len(stamps) > 1 and video.time_base and max(known) > min(known):
            first_to_last = float((max(known) - min(known)) * video.time_base)
            return len(stamps), first_to_last * len(stamps) / (len(stamps) - 1)
        return len(stamps), len(stamps) / float(video.guessed_rate or FALLBACK_RATE)


def _decode_at(stream: IO[bytes], targets: list[float]) -> tuple[list[NDArray[Any]], list[float]]:
    """The frame on screen at each target time, once each, and when each one appeared."""
    chosen: list[tuple[av.VideoFrame, float]] = []
    with _open(stream) as container:
        video = container.streams.video[0]
        rate = float(video.guessed_rate or FALLBACK_RATE)
        shown, origin = None, None
        for index, frame in enumerate(container.decode(video)):
            time = index / rate if frame.pts is None else frame.time
            origin = time if origin is None else origin
            if shown and time - origin > targets[0]:
                chosen.append(shown)
                targets = [target for target in targets if target >= time - origin]
                if not targets:
                    break
            shown = (frame, time - origin)
        else:
            if shown is None:
                raise ValueError("none of its frames can be decoded")
            chosen.append(shown)
    first = chosen[0][0]  # a stream may change size, and the frames must stack
    pictures = [frame.to_ndarray(format="rgb24", width=first.width, height=first.height) for frame, _ in chosen]
    return [np.rot90(picture, round(first.rotation / 90)) for picture in pictures], [time for _, time in chosen]
