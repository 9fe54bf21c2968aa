"""The model sees what a viewer shows: the colours, all of a file, and the player's clock."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from skimage import data

from shardgen.errors import InvalidRowError
from shardgen.media.modality import Fit
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import Reach
from shardgen.media.video import FrameSampling
from shardgen.stores.location import Stores
from support.media import clip, encoded, picture
from support.preparing import load_image, load_video

HERE = MediaPolicy(Reach(Stores().at(".")))
CUP = Image.fromarray(data.coffee()).resize((96, 64))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def distance(pixels, expected=CUP):
    return np.abs(np.asarray(pixels, float) - np.asarray(expected)).mean()


def prophoto():
    """sRGB's profile, with ProPhoto's primaries."""
    profile = bytearray(SRGB.tobytes())
    for tag, xyz in ((b"rXYZ", (0.7977, 0.2880, 0)), (b"gXYZ", (0.1352, 0.7119, 0)), (b"bXYZ", (0.0313, 0, 0.8249))):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGB"), ("TIFF", "RGB")])
def test_a_colour_profile_is_applied(format, mode):
    stored = ImageCms.profileToProfile(CUP, SRGB, ImageCms.ImageCmsProfile(io.BytesIO(prophoto())))
    file = encoded(stored.convert(mode), format, icc_profile=prophoto(), **{"quality": 99} if format != "TIFF" else {})
    halved = Fit(lambda *_: (48, 32), Image.Image.resize)
    assert distance(stored) > 10 and distance(load_image(file, HERE)) < 5
    assert distance(load_image(file, HERE, fit=halved).resize((48, 32)), CUP.resize((48, 32))) < 5


@pytest.mark.parametrize("profile", [SRGB.tobytes(), b"damaged"])
def test_srgb_and_a_damaged_profile_change_nothing(profile):
    assert distance(load_image(encoded(CUP, icc_profile=profile), HERE)) == 0


def planar_clip(planes, codec, format, pixel_format, **tags):
    with av.open(buffer := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 2)
        stream.width, stream.height, stream.pix_fmt = *CUP.size, pixel_format
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame(*CUP.size, pixel_format)
        for plane, values in zip(frame.planes, planes, strict=True):
            kind = np.dtype("<u2" if "10" in pixel_format else "u1")
            rows = np.zeros((plane.height, plane.line_size // kind.itemsize), kind)
            rows[:, : plane.width] = values.round()
            plane.update(rows.tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(transfer):
    """By ITU-R BT.2087 and BT.2100, with white at 203 nits."""
    signal = np.asarray(CUP) / 255
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    nits = 203 * light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    weights = np.array([0.2627, 0.6780, 0.0593])
    if transfer == 16:
        power = (nits / 10000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * np.maximum(nits @ weights / 1000, 1e-9)[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    luma = signal @ weights
    planes = [64 + 876 * luma, *(512 + 896 * (signal[..., n] - luma) / (2 - 2 * weights[n]) for n in (2, 0))]
    tags = {"color_primaries": 9, "color_trc": transfer, "colorspace": 9, "color_range": 1}
    file = planar_clip(planes, "ffv1", "matroska", "yuv444p10le", **tags)
    assert distance(255 * signal) > 10 and distance(load_video(file, HERE, FrameSampling(1, 1)).frames[0]) < 3


@pytest.mark.parametrize("format", ["PNG", "AVIF"])
def test_a_pictures_own_hdr_tags_are_read(format):
    """By ITU-R BT.2408, a white page is 58% of PQ's signal."""
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 16, 0, 1]))
    file = encoded(Image.new("RGB", (16, 16), (148,) * 3), format, pnginfo=chunks)
    file = file.replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0\x10")
    assert np.asarray(load_image(file, HERE)).min() > 230


def test_ycgco():
    red, green, blue = np.asarray(CUP, float).transpose(2, 0, 1)
    planes = [(red + 2 * green + blue) / 4, 128 + (2 * green - red - blue) / 4, 128 + (red - blue) / 2]
    file = planar_clip(planes, "ffv1", "matroska", "yuv444p", colorspace=8, color_range=2)
    assert distance(load_video(file, HERE, FrameSampling(1, 1)).frames[0]) < 2


def test_a_tiff_of_several_pages_is_no_picture_and_one_with_a_thumbnail_is():
    with pytest.raises(InvalidRowError, match="TIFF of several pages"):
        load_image(encoded(CUP, "TIFF", save_all=True, append_images=[picture()]), HERE)
    (small := CUP.resize((8, 8))).encoderinfo = {"tiffinfo": {254: 1}}
    assert distance(load_image(encoded(CUP, "TIFF", save_all=True, append_images=[small]), HERE)) == 0


def grey(level, format, codec):
    return clip([Image.new("RGB", (64, 64), (level,) * 3)] * 50, rate=25, format=format, codec=codec)


@pytest.mark.parametrize(("format", "codec"), [("mpegts", "libx264"), ("mpeg", "mpeg2video")])
def test_streams_that_were_joined_are_shown_whole(format, codec):
    shown = load_video(b"".join(grey(level, format, codec) for level in (40, 120, 200)), HERE, FrameSampling(0.5, 8))
    assert shown.frames.mean((1, 2, 3)) == pytest.approx([40, 120, 200], abs=6)


def test_a_gap_in_a_broadcast_keeps_its_time():
    with av.open(buffer := io.BytesIO(), "w", format="mpegts") as container:
        video = container.add_stream("libx264", 10)
        video.width, video.height, video.pix_fmt = *picture().size, "yuv420p"
        for tenth in [*range(20), *range(180, 200)]:
            frame = av.VideoFrame.from_image(picture())
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    assert load_video(buffer.getvalue(), HERE, FrameSampling(1, 4)).duration == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize(
    ("format", "codec"), [("matroska", "ffv1"), ("mp4", "libx264"), ("avi", "mpeg4"), ("flv", "flv"), ("asf", "wmv2")]
)
def test_files_that_are_joined_or_cut_off_are_refused(format, codec):
    file = clip([picture(seed) for seed in range(60)], format=format, codec=codec)
    assert load_video(file, HERE, FrameSampling(1, 8)).duration == pytest.approx(6)
    half = file[: len(file) * 2 // 3]
    for damaged, message in [(file + file, "joined"), (half, "cut off"), (half.ljust(len(file), b"\0"), "cut off")]:
        with pytest.raises(InvalidRowError, match=message):
            load_video(damaged, HERE, FrameSampling(1, 8))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_segments_times_are_the_players_when_the_sound_starts_first(format):
    with av.open(buffer := io.BytesIO(), "w", format=format) as container:
        video, sound = container.add_stream("libx264", 10), container.add_stream("aac", 16000, layout="mono")
        video.width, video.height, video.pix_fmt = 64, 64, "yuv420p"
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000 * 8), "float32"), "fltp", "mono")
        silence.sample_rate, silence.pts = 16000, 0
        container.mux([*sound.encode(silence), *sound.encode()])
        for tenth in range(20, 80):  # its grey level is 20 times the second
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 64), (2 * tenth,) * 3))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    for start in (4, 7):
        shown = load_video(buffer.getvalue(), HERE, FrameSampling(1, 1, None, Fraction(start), Fraction(start + 1)))
        assert shown.frames.mean() == pytest.approx(20 * start + 10, abs=4)
