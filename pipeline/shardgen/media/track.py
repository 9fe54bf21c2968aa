"""Reading a file's sound in order, with each piece at its place on a player's clock."""

import io
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import IO, Any

import av
from numpy.typing import NDArray

from shardgen.media.containers import require_whole
from shardgen.media.timeline import LONGEST_GAP_S, open_container

# Containers round their timestamps, so samples are counted. A larger step than this is a gap in the recording.
SHORTEST_GAP_S = 0.05
# A decoder needs some sound before it gives the right samples.
LEAD_S = 1


class Track:
    """The sound that a player would choose. `stream` is None if the file has none."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._container = file, open_container(file, "a recording")
        self._origin = Fraction(self._container.start_time or 0, av.time_base)
        self.can_seek = True  # until `pieces` meets a clock that starts again, as in files that were joined
        try:
            require_whole(file, self._container.format.name)
            if self.stream and self.stream.codec_context is None:
                raise ValueError("there is no decoder for its sound")
        except BaseException:
            self.close()
            raise

    @property
    def stream(self) -> Any:
        return self._container.streams.best("audio")

    def close(self) -> None:
        self._container.close()

    def pieces(self, rate: int, layout: str = "mono", start: float = 0) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields [samples, channels] of int16, each with its first sample's number. They may begin before `start`."""
        position, shift = None, 0.0  # the next sample, and what puts the file's clock on ours
        # A stream may change its rate or its channels, which a resampler cannot.
        for _, frames in groupby(self._frames(start), lambda one: (one.format.name, one.layout.name, one.rate)):
            # In 16 bits FFmpeg scales a mix of channels so that it cannot clip.
            resampler, due = av.AudioResampler("s16", layout, rate), None if position is None else position / rate
            for frame in chain(frames, [None]):
                if frame is not None:
                    time = None if frame.time is None else frame.time - float(self._origin) + shift
                    if due is None or position is None:
                        position = round((due := time or 0) * rate)
                    elif time is not None and abs(step := time - due) > SHORTEST_GAP_S:
                        if 0 < step <= LONGEST_GAP_S:
                            position, due = position + round(step * rate), time
                        else:
                            shift, self.can_seek = shift - step, False
                    due, frame.pts = due + frame.samples / frame.rate, None
                for piece in resampler.resample(frame):
                    assert position is not None
                    yield position, piece.to_ndarray().reshape(piece.samples, -1)
                    position += piece.samples
        if (position or 0) / rate < self._stated_s() - LEAD_S:
            raise ValueError("it is cut off")

    def _stated_s(self) -> float:
        """The length that its header has, where that is no guess. FFmpeg's for a WAV is that of what is there."""
        form, stream = self._container.format.name, self.stream
        if form == "flac" or (form == "mp3" and stream.start_time):  # only a Xing header gives an MP3 a start
            return float((stream.duration or 0) * stream.time_base)
        self._file.seek(0)
        stated = int.from_bytes(head[4:], "little") if (head := self._file.read(8))[:4] == b"RIFF" else 0
        return 8 * stated / stream.bit_rate - 1 if form == "wav" and stream.bit_rate and self._is_short(stated) else 0

    def _is_short(self, stated: int) -> bool:
        """A WAV that was written to a pipe states about 2 or 4 GiB."""
        return self._file.seek(0, io.SEEK_END) < stated < 2**31 - 2**20

    def _frames(self, start: float) -> Iterator[av.AudioFrame]:
        if start > LEAD_S:
            with suppress(av.FFmpegError, StopIteration):
                self._container.seek(int((self._origin + start - LEAD_S) / self.stream.time_base), stream=self.stream)
                first = next(frames := self._decoded())
                if first.time is not None and first.time - self._origin <= start - LEAD_S / 4:
                    return chain([first], frames)
            self._container.close()  # not every format can seek
            self._container = open_container(self._file, "a recording")
        return self._decoded()

    def _decoded(self) -> Iterator[av.AudioFrame]:
        """Like a player, it passes over a packet that is no sound, such as a tag in the middle of an MP3."""
        skipped_s = 0.0
        for packet in self._container.demux(self.stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if (skipped_s := skipped_s + float((packet.duration or 0) * (packet.time_base or 0)) + 0.01) > LEAD_S:
                    raise ValueError("its sound is damaged") from None
            else:
                yield from frames
