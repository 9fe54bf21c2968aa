"""Cuts are found in real clips, and in films that are joined from them at known frames."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgen.media import stretches
from shardgen.media.opening import MediaPolicy
from shardgen.media.parsing import parse_media
from shardgen.media.splitting import Splitter
from shardgen.types.parts import SplitRequest
from support.films import BIKES, BIKES_CUTS, BUNNY, CAR, SHOTS, join
from support.programs import needs


def borders(path, least=0, most=60, **options):
    request = SplitRequest(0, parse_media("video", {"bytes": path.read_bytes(), **options})[0])
    parts = list(Splitter(None, "scenes", least, most, False, 30)(request, MediaPolicy(None)).parts)
    assert all(a.end == b.start for a, b in pairwise(parts))
    return [parts[0].start, *(part.end for part in parts)]


def test_real_clips_have_their_cuts_and_no_others():
    assert borders(BIKES) == pytest.approx([0, *BIKES_CUTS, 10])
    assert len(borders(BUNNY)) == len(borders(CAR)) == 2


@needs("ffmpeg")
@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("a.mp4", "null"),
        ("a.ts", "null"),  # whose clock does not start at 0, and whose sound starts first
        ("grey.mkv", "hue=s=0"),
        ("grainy.mp4", "noise=alls=30:allf=t"),
        ("dark.mp4", "colorchannelmixer=0.3:0:0:0:0:0.3:0:0:0:0:0.3"),
        ("flash.mp4", "eq=brightness='0.6*eq(n,30)':eval=frame"),
        ("barred.mp4", "pad=320:480:0:150"),
    ],
)
def test_a_joined_film_is_cut_at_its_joins(tmp_path, name, after):
    cuts = join(tmp_path / name, SHOTS, after=after)
    assert borders(tmp_path / name)[1:-1] == pytest.approx(cuts, abs=0.001 if name.endswith("mp4") else 0.03)


@needs("ffmpeg")
def test_a_film_that_holds_each_picture_for_three_frames_has_no_more_cuts(tmp_path):
    cuts = join(tmp_path / "a.mp4", SHOTS, after="fps=8,fps=25")
    assert borders(tmp_path / "a.mp4")[1:-1] == pytest.approx(cuts, abs=0.1)


def test_short_scenes_are_joined_and_long_ones_cut():
    assert borders(BIKES, least=2) == pytest.approx([0, 3.04, 5.48, 7.48, 10])
    assert borders(CAR, most=1.5) == pytest.approx(np.linspace(0, 4.004, 4), abs=0.001)


def test_only_a_rows_own_segment_is_split():
    assert borders(BIKES, video_start=2, video_end=6) == pytest.approx([2, 3.04, 5.48, 6])


@given(st.lists(st.integers(1, 999), unique=True), st.floats(0, 10), st.floats(10, 40), st.booleans())
def test_parts_cover_the_film_and_keep_to_their_limits(tenths, least, most, has_sound):
    levels = np.random.default_rng(len(tenths)).random(1000) if has_sound else None
    scenes = stretches.scenes([tenth / 10 for tenth in sorted(tenths)], 0, 100, least)
    found = stretches.at_most(most, scenes, levels)
    assert (found[0], found[-1]) == (0, 100) and set(scenes) <= set(found) and min(np.diff(scenes)) > least - 1e-5
    assert min(np.diff(found)) > 0 and max(np.diff(found)) < most + 1e-5
