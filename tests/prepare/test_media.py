import io
import wave

import numpy as np
import pytest
from PIL import Image

from shardgen.errors import InvalidRowError
from shardgen.prepare.images import load_image
from shardgen.prepare.media import Reach
from shardgen.prepare.video import load_video
from shardgen.stores.location import Stores
from support.media import clip, encoded, picture

HERE = Reach(Stores().at("."))


def test_every_form_of_a_value_gives_the_same_picture(tmp_path):
    data = encoded(picture())
    (tmp_path / "a.png").write_bytes(data)
    forms = [data, "a.png", tmp_path / "a.png", {"bytes": data, "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    assert {load_image(form, Reach(HERE.folder / str(tmp_path))).tobytes() for form in [*forms, picture()]} == {
        picture().tobytes()
    }


def test_pictures_are_upright_on_white_and_not_clipped():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(picture().transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert load_image(sideways, HERE).tobytes() == picture().tobytes()
    assert load_image(encoded(Image.new("RGBA", (2, 2))), HERE).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(encoded(Image.new("I;16", (2, 2), 0x8000)), HERE).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("load", [load_image, lambda value, folder: load_video(value, folder, 1, 4)])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "is empty"),
        ("", "is empty"),
        ({"bytes": None, "path": None}, "is empty"),
        ("empty.bin", "empty.bin is empty"),
        ("gone.jpg", "not found: .*gone.jpg"),
        (".", "not a file"),
        ("page.jpg", "cannot read .* page.jpg"),
        (b"junk" * 99, "cannot read .* bytes"),
        ("http://127.0.0.1:9/a.jpg?token=secret", "^the .* is a URL [^?]*$"),
        ("sftp://user:secret@127.0.0.1:9/a.jpg", "^the .* is a URL [^@]*$"),
        ("memory://a/b::http://127.0.0.1:9/a.jpg", "is a URL"),
        (7, "must be bytes, a path"),
    ],
)
def test_bad_media_is_invalid_with_the_cause(tmp_path, load, value, message):
    (tmp_path / "empty.bin").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    with pytest.raises(InvalidRowError, match=message):
        load(value, Reach(HERE.folder / str(tmp_path)))


def test_a_cut_off_picture_is_invalid():
    with pytest.raises(InvalidRowError, match="truncated"):
        load_image(encoded(picture(), "JPEG")[:900], HERE)


def numbered(count):
    return [Image.new("RGB", (32, 16), (6 * number,) * 3) for number in range(count)]


def numbers(sampled):
    return [round(float(np.mean(frame)) / 6) for frame in sampled.frames]


@pytest.mark.parametrize(("format", "codec"), [("matroska", "ffv1"), ("mp4", "libx264"), ("avi", "mpeg4")])
@pytest.mark.parametrize(
    ("fps", "most", "expected"), [(1, 8, [5, 15, 25, 35]), (1, 2, [10, 30]), (0.01, 8, [20]), (99, 99, range(40))]
)
def test_frames_are_spread_over_the_clip(format, codec, fps, most, expected):
    sampled = load_video(clip(numbered(40), format=format, codec=codec), HERE, fps, most)
    assert numbers(sampled) == list(expected) and sampled.duration == pytest.approx(4)
    assert sampled.times == pytest.approx([number / 10 for number in expected])


def test_frames_are_chosen_by_time_when_the_rate_varies():
    sampled = load_video(clip(numbered(12), stamps=[*range(10), 30, 55]), HERE, 1, 3)
    assert numbers(sampled) == [9, 10] and sampled.times == pytest.approx([0.9, 3])


def test_a_one_frame_clip():
    assert len(load_video(clip(numbered(1)), HERE, 1, 8).frames) == 1


def test_sound_alone_is_invalid():
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with pytest.raises(InvalidRowError, match="no video stream"):
        load_video(buffer.getvalue(), HERE, 1, 8)


def test_a_playlist_cannot_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.mkv").write_bytes(clip(numbered(5)))
    with pytest.raises(InvalidRowError, match="cannot read"):
        load_video(b"ffconcat version 1.0\nfile real.mkv\n", Reach(HERE.folder / str(tmp_path)), 1, 8)
