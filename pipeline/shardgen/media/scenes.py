"""Finding a clip's cuts with FFmpeg's `scdet`, in one pass over its frames."""

from collections.abc import Callable
from fractions import Fraction

import av

from shardgen.media.timeline import Timeline

# `scdet` gets frames this small, which is fast and averages out grain. In RGB it sees a change of colour too.
WIDTH, HEIGHT = 64, 36
# The share of full scale, in percent, by which a frame changes more than the one before it did.
THRESHOLD = 6


def find_cuts(timeline: Timeline, start: Fraction, end: Fraction, beat: Callable[[], None]) -> list[float]:
    """The times of the frames that begin a scene, after `start` and before `end`."""
    graph, scaler, cuts = av.filter.Graph(), av.video.reformatter.VideoReformatter(), list[float]()
    source = graph.add_buffer(width=WIDTH, height=HEIGHT, format=av.VideoFormat("rgb24"), time_base=Fraction(1))
    graph.link_nodes(source, graph.add("scdet", "threshold=100"), graph.add("buffersink")).configure()
    for time, frame in timeline.frames(start):
        if time >= end:
            break
        beat()
        # Only differences count, so its colour tags do not matter, and the scaler refuses some.
        frame.colorspace = frame.color_trc = frame.color_primaries = 2
        graph.vpush(scaler.reformat(frame, WIDTH, HEIGHT, "rgb24", interpolation="AREA", threads=1))
        if float(graph.vpull().metadata["lavfi.scd.score"]) >= THRESHOLD and time > start:
            cuts.append(float(time))
    return cuts
