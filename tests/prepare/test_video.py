import io
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from shardgen.errors import InvalidRowError
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import Reach
from shardgen.media.timeline import Timeline
from shardgen.media.video import FrameSampling
from shardgen.stores.location import Stores
from support.media import clip, encoded, picture
from support.preparing import load_video

HERE = MediaPolicy(Reach(Stores().at(".")))


def numbered(count):
    return [Image.new("RGB", (32, 16), (6 * number,) * 3) for number in range(count)]


def numbers(sampled):
    return [round(float(np.mean(frame)) / 6) for frame in sampled.frames]


@pytest.mark.parametrize(("format", "codec"), [("matroska", "ffv1"), ("mp4", "libx264"), ("avi", "mpeg4")])
@pytest.mark.parametrize(
    ("fps", "most", "expected"), [(1, 8, [5, 15, 25, 35]), (1, 2, [10, 30]), (0.01, 8, [20]), (99, 99, range(40))]
)
def test_frames_are_spread_over_the_clip(format, codec, fps, most, expected):
    sampled = load_video(clip(numbered(40), format=format, codec=codec), HERE, FrameSampling(fps, most))
    assert numbers(sampled) == list(expected) and sampled.duration == pytest.approx(4)
    assert sampled.times == pytest.approx([number / 10 for number in expected])


def test_frames_are_chosen_by_time_when_the_rate_varies():
    sampled = load_video(clip(numbered(12), stamps=[*range(10), 30, 55]), HERE, FrameSampling(1, 3))
    assert numbers(sampled) == [9, 10] and sampled.times == pytest.approx([0.9, 3])


def test_a_one_frame_clip():
    assert len(load_video(clip(numbered(1)), HERE, FrameSampling(1, 8)).frames) == 1


def test_sound_alone_is_invalid():
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with pytest.raises(InvalidRowError, match="no video stream"):
        load_video(buffer.getvalue(), HERE, FrameSampling(1, 8))


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("matroska", "libx264"),
        ("mpegts", "libx264"),
        ("h264", "libx264"),
        ("avi", "mpeg4"),
        ("gif", "gif"),
    ],
)
def test_seeking_finds_the_frames_that_decoding_everything_does(format, codec):
    data = clip(
        [picture(n, (32, 16)) for n in range(300)],
        format=format,
        codec=codec,
        options={"g": "25", "bf": "2"} if codec != "gif" else None,
    )
    with av.open(io.BytesIO(data)) as container:
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    sampled = load_video(data, HERE, FrameSampling(100, 4))
    assert np.array_equal(sampled.frames, [every[n] for n in (37, 112, 187, 262)])
    assert sampled.times == pytest.approx([3.7, 11.2, 18.7, 26.2])


def test_a_longer_clip_has_no_more_frames_decoded(monkeypatch):
    decoded, real = [], Timeline._timed
    monkeypatch.setattr(Timeline, "_timed", lambda self, frames: real(self, (decoded.append(1) or f for f in frames)))
    load_video(clip(numbered(40) * 50, format="mp4", codec="libx264", options={"g": "10"}), HERE, FrameSampling(1, 8))
    assert 8 < len(decoded) < 8 * 12 + 4


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_is_applied(degrees):
    upright = Image.new("RGB", (32, 16))
    upright.paste("white", (0, 0, 16, 8))
    data = clip([upright.rotate(-degrees, expand=True)], format="mp4", codec="libx264", rotation=degrees)
    assert np.array_equal(load_video(data, HERE, FrameSampling(1, 1)).frames[0] > 128, np.asarray(upright) > 128)


def test_a_wrong_duration_in_the_header_is_not_believed():
    data = clip(numbered(40))
    start = data.index(b"\x44\x89\x88") + 3  # Matroska's Duration element
    for wrong in (0.0, 500.0, 1e7):
        patched = data[:start] + np.array(wrong, ">f8").tobytes() + data[start + 8 :]
        assert numbers(load_video(patched, HERE, FrameSampling(1, 8))) == [5, 15, 25, 35]


def test_a_cut_off_mp4_is_invalid(tmp_path):
    with av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", width=48, height=40)
        for seed in range(30):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(seed))))
    data = (tmp_path / "a.mp4").read_bytes()
    assert load_video(data, HERE, FrameSampling(1, 1)).duration > 1
    with pytest.raises(InvalidRowError, match="cut off"):
        load_video(data[: len(data) * 2 // 3], HERE, FrameSampling(1, 1))


def test_an_animated_avif_is_not_just_its_still():
    first, *rest = numbered(4)
    assert (
        len(
            load_video(
                encoded(first, "AVIF", save_all=True, append_images=rest, duration=500), HERE, FrameSampling(2, 8)
            ).frames
        )
        == 4
    )


def test_a_gifs_own_delays_count():
    first, *rest = numbered(3)
    sampled = load_video(
        encoded(first, "GIF", save_all=True, append_images=rest, duration=[100, 2000, 900]), HERE, FrameSampling(1, 8)
    )
    assert numbers(sampled) == [1, 2] and sampled.times == pytest.approx([0.1, 2.1])


def yuv_clip(planes, size, codec, format, pixel_format="yuv420p", count=1, **tags):
    with av.open(buffer := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=1, options={"auto-alt-ref": "0", "g": "4"} if "vpx" in codec else {})
        (stream.width, stream.height), stream.pix_fmt = size, pixel_format
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for number in range(count):
            frame = av.VideoFrame(*size, pixel_format)
            for plane, value in zip(frame.planes, planes, strict=True):
                plane.update(bytes([value]) * plane.buffer_size)
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
@pytest.mark.parametrize(("alpha", "grey"), [(0, 255), (255, 0)])
def test_transparent_webm_is_shown_on_white(codec, alpha, grey):
    data = yuv_clip((16, 128, 128, alpha), (64, 48), codec, "webm", "yuva420p", count=20)
    frames = load_video(data, HERE, FrameSampling(1, 3)).frames
    assert len(frames) == 3 and np.abs(frames.astype(int) - grey).max() < 6


RED_601, RED_709 = (81, 90, 240), (63, 102, 240)


@pytest.mark.parametrize(
    ("size", "tags", "red"),
    [
        ((1280, 720), {}, RED_709),
        ((720, 1280), {}, RED_709),
        ((720, 576), {}, RED_601),
        ((1280, 720), {"colorspace": 6}, RED_601),
        ((640, 360), {"colorspace": 1}, RED_709),
    ],
)
def test_colours_follow_the_tag_or_else_the_size(size, tags, red):
    frame = load_video(yuv_clip(red, size, "libx264", "mp4", **tags), HERE, FrameSampling(1, 1)).frames[0]
    assert np.abs(frame[9, 9].astype(int) - (255, 0, 0)).max() < 5


def test_a_stretch_is_timed_from_its_own_start():
    data = clip(numbered(40), format="mp4", codec="libx264", options={"g": "5"})
    sampled = load_video(data, HERE, FrameSampling(2, 8, first_second=Fraction(2), end=Fraction(3)))
    assert (numbers(sampled), sampled.duration) == ([22, 27], 1)
    assert sampled.times == pytest.approx([0.2, 0.7])
    with pytest.raises(InvalidRowError, match="video_end is 9 s, and the clip ends at 4 s"):
        load_video(data, HERE, FrameSampling(1, 8, first_second=Fraction(3), end=Fraction(9)))
    with pytest.raises(InvalidRowError, match="video_start is 4 s, and the clip ends at 4 s"):
        load_video(data, HERE, FrameSampling(1, 8, first_second=Fraction(4)))
