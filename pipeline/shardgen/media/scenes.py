"""Finding a clip's cuts, from the differences between frames that FFmpeg's `scdet` measures in one pass."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardgen.media.timeline import Timeline

# `scdet` gets frames this small, which is fast and averages out grain. In RGB it sees a change of colour too.
WIDTH, HEIGHT = 64, 36
# A cut changes the picture by so many percent of full scale, and so many times as much as any frame nearby does.
# `scdet`'s own threshold looks back only one frame, so it cuts animation, which holds each drawing for several.
LEAST_CHANGE, LEAST_RATIO, NEARBY_FRAMES = 4, 2, 4


def find_cuts(timeline: Timeline, start: Fraction, end: Fraction, beat: Callable[[], None]) -> list[float]:
    """The times of the frames that begin a scene, after `start` and before `end`."""
    times, changes = np.fromiter(_changes(timeline, start, end, beat), (float, 2)).T
    windows = sliding_window_view(np.pad(changes, NEARBY_FRAMES), 2 * NEARBY_FRAMES + 1)
    nearby = np.maximum(windows[:, :NEARBY_FRAMES].max(1), windows[:, -NEARBY_FRAMES:].max(1))
    return [float(time) for time in times[changes >= np.maximum(LEAST_CHANGE, LEAST_RATIO * nearby)]]


def _changes(
    timeline: Timeline, start: Fraction, end: Fraction, beat: Callable[[], None]
) -> Iterator[tuple[float, float]]:
    """Each frame's time, and its mean difference from the one before. The first one's is 0."""
    graph, scaler = av.filter.Graph(), av.video.reformatter.VideoReformatter()
    source = graph.add_buffer(width=WIDTH, height=HEIGHT, format=av.VideoFormat("rgb24"), time_base=Fraction(1))
    graph.link_nodes(source, graph.add("scdet", "threshold=100"), graph.add("buffersink")).configure()
    for number, (time, frame) in enumerate(timeline.frames(start)):
        if number and time >= end:
            break
        beat()
        # Only differences count, so its colour tags do not matter, and the scaler refuses some.
        frame.colorspace = frame.color_trc = frame.color_primaries = 2
        graph.vpush(scaler.reformat(frame, WIDTH, HEIGHT, "rgb24", interpolation="AREA", threads=1))
        yield float(time), float(graph.vpull().metadata["lavfi.scd.mafd"])
