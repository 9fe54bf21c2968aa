import base64

import pytest

from shardgen.errors import InvalidRowError
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import Reach
from shardgen.media.video import FrameSampling
from shardgen.stores.location import Stores
from support.media import encoded, noise_clip, picture
from support.preparing import load_image, load_video

HERE = MediaPolicy(Reach(Stores().at(".")))


def in_folder(path, **more):
    return MediaPolicy(Reach(Stores().at(str(path)), **more))


def test_every_form_of_a_value_gives_the_same_picture(tmp_path):
    data = encoded(picture())
    (tmp_path / "a.png").write_bytes(data)
    forms = [data, "a.png", tmp_path / "a.png", {"bytes": data, "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    forms += [b"a.png", f"data:image/png;base64,{base64.b64encode(data).decode()}"]
    forms += [base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")]
    forms += [base64.encodebytes(data).decode()]
    assert {load_image(form, in_folder(tmp_path)).tobytes() for form in [*forms, picture()]} == {picture().tobytes()}


@pytest.mark.parametrize("load", [load_image, lambda value, folder: load_video(value, folder, FrameSampling(1, 4))])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (b"", "is empty"),
        ("", "is empty"),
        ({"bytes": None, "path": None}, "is empty"),
        ("empty.bin", "empty.bin is empty"),
        ("gone.jpg", "not found: .*gone.jpg"),
        (".", "not a file"),
        ("page.jpg", "cannot read .* page.jpg: it is an HTML"),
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
        load(value, in_folder(tmp_path))


def test_the_limit_on_bytes_holds_before_the_file_is_read(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InvalidRowError, match=r"too large: it has 1,073,741,825 bytes"):
        load_image(str(tmp_path / "huge.png"), HERE)


@pytest.mark.parametrize(
    "path", ["../outside.png", "link.png", "{tmp}/outside.png", "file://{tmp}/outside.png", "../root2/a.png"]
)
def test_a_media_root_confines_paths(tmp_path, path):
    for name in ("root/inside.png", "root2/a.png", "outside.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture().save(tmp_path / name)
    (tmp_path / "root/link.png").symlink_to(tmp_path / "outside.png")
    root, path = Stores().at(str(tmp_path / "root")), path.format(tmp=tmp_path)
    assert load_image("inside.png", in_folder(root, roots=[root])) == load_image(path, in_folder(root))
    with pytest.raises(InvalidRowError, match="outside --media-root"):
        load_image(path, in_folder(root, roots=[root]))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{host}/a.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile http://{host}/a.ts\n",
        "ffconcat version 1.0\nfile real.mkv\n",
    ],
)
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, web, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.mkv").write_bytes(noise_clip())
    (tmp_path / "a.m3u8").write_text(text.format(host=web.host))
    with pytest.raises(InvalidRowError, match="playlist"):
        load_video("a.m3u8", in_folder(tmp_path, hosts=[web.host]), FrameSampling(1, 8))
    assert not web.asked
