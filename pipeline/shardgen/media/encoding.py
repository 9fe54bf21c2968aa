"""Writing a stretch as a file of its own. It is encoded anew, as a copy could start only at a key frame."""

from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, pairwise, takewhile
from typing import IO, Any

import av
import numpy as np

from shardgen.media.audio import levels_of
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.media.stretches import SHORTEST_S
from shardgen.media.timeline import Shown, Timeline
from shardgen.media.track import Track
from shardgen.media.video import MAX_BYTES, UNSPECIFIED_COLOURS, FrameSampling, is_hd
from shardgen.types.media import MediaRef

TICK = Fraction(1, 90_000)
X264 = {"crf": "17", "preset": "veryfast"}
ROUNDING_S = Fraction(1, 10**5)  # a part's times are stored in microseconds, and may lie just beside their frames'
AAC_RATES, USUAL_RATE = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000), 48000
COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
BT709 = 1


def write_clip(ref: MediaRef, policy: MediaPolicy, file: IO[bytes]) -> None:
    """As H.264 and AAC in MP4, with the frames that appear from its start until just before its end."""
    sampling = FrameSampling.for_one_frame(ref)
    with (
        open_media(ref, policy, MAX_BYTES) as pictures,
        closing(Timeline(pictures, True, ref.digest)) as timeline,
        open_media(ref, policy, MAX_BYTES) as sounds,
        closing(Track(sounds)) as track,
        av.open(file, "w", "mp4") as container,
    ):
        start, end = sampling.start, sampling.start + sampling.stretch(timeline.duration, timeline.file_duration)
        video, audio = container.add_stream("libx264", timeline.rate, X264), None
        if track.stream:
            rate = track.stream.rate if track.stream.rate in AAC_RATES else USUAL_RATE
            audio = container.add_stream("aac", rate, layout=_layout(track))
        for packet in _video_packets(video, timeline, start, end):
            container.mux(packet)
        for packet in _sound_packets(audio, track, start, end, timeline.can_seek) if audio else ():
            container.mux(packet)


def write_sound(ref: MediaRef, policy: MediaPolicy, file: IO[bytes]) -> None:
    """As 16-bit WAV, at its own rate."""
    with (
        open_media(ref, policy, MAX_BYTES) as stream,
        closing(Track(stream)) as track,
        av.open(file, "w", "wav") as container,
    ):
        audio = container.add_stream("pcm_s16le", track.stream.rate, layout=_layout(track))
        start, end = ref.options.video_start or Fraction(0), ref.options.video_end
        for packet in _sound_packets(audio, track, start, end, ref.can_seek):
            container.mux(packet)


def can_seek_in(ref: MediaRef, policy: MediaPolicy) -> bool:
    with open_media(ref, policy, MAX_BYTES) as stream, closing(Track(stream)) as track:
        levels_of(track, ref, policy.row.beat)
        return track.can_seek


def _layout(track: Track) -> str:
    return "mono" if track.stream.layout.nb_channels == 1 else "stereo"


def _video_packets(video: Any, timeline: Timeline, start: Fraction, end: Fraction) -> Iterator[Any]:
    first, context, durations = timeline.first, video.codec_context, dict[int, int]()
    size = max(2, first.width // 2 * 2), max(2, first.height // 2 * 2)  # as 4:2:0 needs
    video.width, video.height, video.pix_fmt = *size, "yuv420p"
    context.time_base, context.sample_aspect_ratio = TICK, timeline.pixel_aspect
    if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
        video.set_display_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())

    def encoded(frame: av.VideoFrame | None) -> Iterator[Any]:
        for packet in video.encode(frame):
            packet.duration = durations.pop(packet.pts)
            yield packet

    ticks = 0
    for (_, frame), (until, _) in pairwise(chain(_frames(timeline, start, end), [Shown(end, first)])):
        is_rgb = frame.format.is_rgb or frame.format.has_palette
        frame = frame.reformat(*size, "yuv420p", dst_colorspace="ITU709" if is_rgb else None)
        for tag in COLOUR_TAGS if not ticks else ():
            setattr(context, tag, getattr(frame, tag))
        if not ticks and frame.colorspace == UNSPECIFIED_COLOURS and is_hd(first.width, first.height):
            context.colorspace = BT709  # as players take it, though cutting it to even sides made it smaller
        frame.pts, frame.time_base, frame.pict_type = ticks, TICK, av.video.frame.PictureType.NONE
        durations[ticks] = max(1, round((until - start) / TICK) - ticks)
        ticks += durations[ticks]
        yield from encoded(frame)
    yield from encoded(None)


def _frames(timeline: Timeline, start: Fraction, end: Fraction) -> Iterator[Shown]:
    frames = timeline.frames(start + ROUNDING_S)
    on_screen, rest = next(frames), takewhile(lambda shown: shown.time < end - ROUNDING_S, frames)
    second = next(rest, None)
    # A frame that appeared earlier belongs to the stretch before, unless it stays, as a slide does.
    if on_screen.time >= start - ROUNDING_S or not second or second.time > start + Fraction(SHORTEST_S):
        yield on_screen
    yield from chain([second], rest) if second else ()


def _sound_packets(audio: Any, track: Track, start: Fraction, end: Fraction | None, can_seek: bool) -> Iterator[Any]:
    rate, layout = audio.rate, audio.layout.name
    first, stop, written = round(start * rate), round(end * rate) if end else 2**62, 0
    for position, piece in track.pieces(rate, layout, float(start) if can_seek else 0):
        if position >= stop:
            break
        # Silence fills a gap, and the time before a track that starts late.
        gap = np.zeros((max(0, position - first - written), piece.shape[1]), np.int16)
        if len(samples := np.concatenate([gap, piece[max(0, first + written - position) : stop - position]])):
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
            frame.rate, frame.pts, frame.time_base = rate, written, Fraction(1, rate)
            written += len(samples)
            yield from audio.encode(frame)
    yield from audio.encode(None)
