"""Finding a clip's frames by time, while decoding as few others as its key frames allow."""

import io
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import dropwhile
from typing import IO, Any, NamedTuple

import av
from av.container import InputContainer

from shardgen.media.containers import require_whole
from shardgen.media.limits import MAX_PIXELS
from shardgen.media.opening import explain_unknown

# Assumed for a stream that has neither timestamps nor a frame rate.
FALLBACK_RATE = 25
# Beyond any clip's end, and far from overflowing a timestamp.
FAR_FUTURE_S = 10**6
# In a broadcast's format, a longer step between two frames is a new clock. A shorter one is a gap in the recording.
LONGEST_GAP_S = 60
DISCONTINUOUS = 0x200  # FFmpeg's AVFMT_TS_DISCONT
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Shown(NamedTuple):
    time: Fraction  # seconds, on the stream's own clock
    frame: av.VideoFrame


class Timeline:
    """Trusts only the packets' own timestamps: headers often lack a duration and a frame count, or are wrong."""

    def __init__(self, stream: IO[bytes], from_file_start: bool = False, digest: str = "") -> None:
        """Times count from the first frame, or else as on a player's clock, where the sound may start earlier.

        Finding the end can take reading the whole file. With a `digest`, that is done once for all of its parts.
        """
        self._stream, self._container = stream, open_container(stream)
        self.can_seek = True  # unless it lacks timestamps, or they start again
        self._shown: Shown
        self._next: Shown | None
        self._worth_seeking = Fraction(1)  # seconds ahead; it grows with the key frames' distance
        try:
            self._rewind()
            self._require_whole()
            self.first, self.pixel_aspect = self._shown.frame, self._video.sample_aspect_ratio or Fraction(1)
            self._origin = self._shown.time
            file_start = Fraction(self._container.start_time or 0, av.time_base)
            declared = Fraction(self._container.duration or 0, av.time_base)
            own = self._seconds(self._video.duration or 0) or declared  # silence after the last frame is zeros too
            known = _ends(digest) if digest else []
            known[:] = known or [self._find_end(), self._origin, self.can_seek]
            end, self._origin, self.can_seek = known
            self.duration = end - self._origin
            if max(own, self._video.frames * self._step) > self.duration + 1 and self._ends_in_zeros():
                raise ValueError("it is cut off, and ends in zeros")
            if from_file_start and self.can_seek and file_start < self._origin:
                self.duration, self._origin = self.duration + self._origin - file_start, file_start
            self.file_duration = max(declared, self.duration)  # the sound may also end later
            self._rewind()
        except BaseException:
            self.close()
            raise

    @property
    def rate(self) -> Fraction:
        return 1 / self._step

    def close(self) -> None:
        self._container.close()

    def at(self, seconds: Fraction) -> Shown:
        """The frame on screen at that time, and when it appeared. Times must be asked for in order."""
        target, before = self._origin + seconds, self._shown.time
        if self.can_seek and self._next and target - self._next.time > self._worth_seeking:
            self._seek(target)
            if self._shown.time <= before:  # it only led back
                self._worth_seeking = target - self._shown.time
        while self._next and self._next.time <= target:
            self._shown, self._next = self._next, next(self._frames, None)
        return Shown(self._shown.time - self._origin, self._shown.frame)

    def frames(self, start: Fraction) -> Iterator[Shown]:
        """Every frame, from the one that is on screen at `start`."""
        yield self.at(start)
        while self._next:
            self._shown, self._next = self._next, next(self._frames, None)
            yield Shown(self._shown.time - self._origin, self._shown.frame)

    def _require_whole(self) -> None:
        if "mp4" in self._container.format.name and len(index := self._video.index_entries):
            position, size = self._stream.tell(), self._stream.seek(0, io.SEEK_END)
            self._stream.seek(position)
            if (last := index[len(index) - 1]).pos + last.size > size:
                raise ValueError("it is cut off: its index lists frames beyond its end")
        require_whole(self._stream, self._container.format.name)

    def _ends_in_zeros(self) -> bool:
        """A download reserves its file's size in zeros."""
        self._stream.seek(max(0, self._stream.seek(0, io.SEEK_END) - 256))
        return not any(self._stream.read())

    def _reopen(self) -> None:
        """Not every format can seek, even to its start."""
        self._container.close()
        self._container = open_container(self._stream)
        self._video = _video_stream(self._container)
        self._step = 1 / Fraction(self._video.guessed_rate or FALLBACK_RATE)

    def _rewind(self) -> None:
        self._reopen()
        if not self._start_decoding(self._container.demux(self._video)):
            raise ValueError("none of its frames can be decoded")

    def _seek(self, target: Fraction) -> None:
        """To a key frame at or before `target`. Formats with no index land anywhere, so go back until one is met."""
        margin = 0
        with suppress(av.FFmpegError):
            while target - margin > self._origin:
                self._container.seek(self._ticks(target - margin), stream=self._video)
                packets = dropwhile(lambda packet: not packet.is_keyframe, self._container.demux(self._video))
                if self._start_decoding(packets, from_key_frame=True) and self._shown.time <= target:
                    return
                margin = 2 * margin or 1
        self._rewind()

    def _start_decoding(self, packets: Iterator[Any], from_key_frame: bool = False) -> bool:
        decoder = _decoder_with_alpha(self._video) or self._video
        frames: Iterator[av.VideoFrame] = (frame for packet in packets for frame in decoder.decode(packet))
        if from_key_frame:  # frames that are shown before it may lean on ones that were not decoded
            frames = dropwhile(lambda frame: not frame.key_frame or frame.best_effort_timestamp is None, frames)
        self._frames = self._timed(frames)
        if (first := next(self._frames, None)) is None:
            return False
        self._shown, self._next = first, next(self._frames, None)
        return True

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[Shown]:
        time = -self._step
        for frame in frames:
            stamp = frame.best_effort_timestamp if self.can_seek else None
            time = time + self._step if stamp is None else self._seconds(stamp)
            yield Shown(time, frame)

    def _find_end(self) -> Fraction:
        """From the packets after the last key frame. A format whose clock may start again is read whole."""
        form, has_clock = self._container.format, self.first.best_effort_timestamp is not None
        may_jump = bool(form.flags & DISCONTINUOUS)
        if has_clock and not may_jump and self._container.duration:
            with suppress(av.FFmpegError):
                self._container.seek(self._ticks(self._origin + FAR_FUTURE_S), stream=self._video)
                if (end := self._read_to_end(False)[0]) > self._origin:
                    return end
        self._reopen()
        end, count, has_jumped = self._read_to_end(may_jump)
        if end > self._origin and has_clock and not has_jumped:
            return end
        self.can_seek, self._origin = False, Fraction(0)
        return max(1, count) * self._step

    def _read_to_end(self, may_jump: bool) -> tuple[Fraction, int, bool]:
        """When the last of the remaining frames leaves the screen, their number, and whether the clock started again.

        Nothing is decoded.
        """
        last, count, has_jumped = None, 0, False
        ahead = self._ticks(max(Fraction(LONGEST_GAP_S), 2 * self._step))
        for packet in self._container.demux(self._video):
            if packet.size and not packet.is_discard:
                count += 1
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None and last is not None:
                    # Other frames than key frames are stored out of order.
                    has_jumped |= (may_jump and stamp > last[0] + ahead) or (packet.is_keyframe and stamp < last[0])
                if stamp is not None and (last is None or stamp > last[0]):
                    last = stamp, packet.duration or 0
        end = self._origin if last is None else self._seconds(last[0]) + (self._seconds(last[1]) or self._step)
        return end, count, has_jumped

    def _seconds(self, ticks: int) -> Fraction:
        return ticks * (self._video.time_base or self._step)

    def _ticks(self, seconds: Fraction) -> int:
        return int(seconds / self._seconds(1))


@lru_cache(maxsize=256)
def _ends(digest: str) -> list[Any]:
    """For a `Timeline` to fill."""
    return []


def open_container(stream: IO[bytes], noun: str = "a video") -> InputContainer:
    stream.seek(0)
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        return av.open(stream, "r", options=options, metadata_errors="ignore")
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise explain_unknown(stream, noun) from None


def _decoder_with_alpha(video: av.VideoStream) -> Any:
    """WebM keeps transparency in a second stream of packets, which only libvpx reads."""
    name = ALPHA_DECODERS.get(video.codec_context.name, "")
    if name not in av.codecs_available or not any(key.lower() == "alpha_mode" for key in video.metadata):
        return None
    decoder = av.CodecContext.create(name, "r")
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_PIXELS)}
    return decoder


def _video_stream(container: InputContainer) -> av.VideoStream:
    # An album's cover is stored as a video stream.
    videos = [video for video in container.streams.video if not video.disposition & video.disposition.attached_pic]
    if not videos:
        raise ValueError(
            "it has no video stream"
            + (", only sound, which belongs in a table's column audio" if container.streams.audio else "")
        )
    video = next((video for video in videos if video.frames != 1), videos[0])  # an animated AVIF starts with a still
    if video.codec_context is None:
        raise ValueError("there is no decoder for its codec")
    if video.width * video.height > MAX_PIXELS:
        raise ValueError(f"it is too large: {video.width} by {video.height} pixels, and the limit is {MAX_PIXELS:,}")
    video.codec_context.thread_count = 1  # rows are spread over the cores already
    return video
