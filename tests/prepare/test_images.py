import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from shardgen.errors import InvalidRowError
from shardgen.media import image as images
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import Reach
from shardgen.stores.location import Stores
from support.media import encoded, picture
from support.preparing import load_image

HERE = MediaPolicy(Reach(Stores().at(".")))
PLAIN = picture().quantize(200).convert("RGB")  # few enough colours for a palette
GREY = Image.linear_gradient("L").resize((48, 40))
pillow_heif.register_heif_opener()


def pixels(data):
    return np.asarray(load_image(data, HERE))


def png(width, height, depth, colour_type, rows=b"", **chunks):
    """Forms that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    named = (name.encode() + data for name, data in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in named)


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        *((PLAIN, format, {}) for format in ("PNG", "BMP", "TIFF", "GIF", "JPEG2000")),
        (PLAIN, "TIFF", {"compression": "tiff_lzw"}),
        (PLAIN, "WEBP", {"lossless": True}),
        (PLAIN, "HEIF", {"quality": -1, "chroma": 444, "matrix_coefficients": 0}),
        (PLAIN.convert("RGBA"), "PNG", {}),
        (picture().quantize(200), "PNG", {}),
        (PLAIN.convert("CMYK"), "TIFF", {}),
        *(
            (PLAIN, format, {"save_all": True, "append_images": [picture(1)], "lossless": True})
            for format in ("GIF", "PNG", "WEBP")
        ),
    ],
)
def test_lossless_forms_give_the_plain_pixels(image, format, options):
    assert np.array_equal(pixels(encoded(image, format, **options)), PLAIN)


@pytest.mark.parametrize(
    ("format", "scale"), [("PNG", np.uint16(257)), ("TIFF", np.uint16(256)), ("TIFF", np.float32(1 / 255))]
)
def test_deep_values_are_scaled(format, scale):
    deep = Image.fromarray(np.asarray(GREY) * scale)
    assert np.array_equal(pixels(encoded(deep, format)), GREY.convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (7, "TRANSVERSE")])
def test_orientation_is_applied_once(format, orientation, stored):
    upright, exif = Image.new("RGB", (128, 64)), Image.Exif()
    upright.paste("white", (0, 0, 64, 32))
    exif[0x0112] = orientation
    data = encoded(upright.transpose(Image.Transpose[stored]), format, exif=exif.tobytes())
    assert np.array_equal(pixels(data) > 128, np.asarray(upright) > 128)


@pytest.mark.parametrize(
    "data",
    [
        encoded(Image.new("RGBA", (1, 1))),
        encoded(Image.new("LA", (1, 1))),
        encoded(Image.new("P", (1, 1)), "GIF", transparency=0),
        png(1, 1, 4, 0, b"\0\x30", tRNS=b"\0\3"),
        png(1, 1, 16, 0, b"\0\x12\x34", tRNS=b"\x12\x34"),
        png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3, tRNS=b"\x12\x34" * 3),
    ],
)
def test_what_is_transparent_is_white(data):
    assert pixels(data).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_cut_off_file_is_invalid_with_its_name(tmp_path, format):
    data = encoded(picture(size=(128, 128)), format)
    (tmp_path / "cut.img").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(InvalidRowError, match=r"cut\.img"):
        load_image(tmp_path / "cut.img", HERE)


def test_zeros_after_a_jpeg_are_padding_and_zeros_in_it_are_a_gap():
    data = encoded(picture(size=(128, 128)), "JPEG")
    assert np.array_equal(pixels(data + bytes(999)), pixels(data))
    with pytest.raises(InvalidRowError, match="cut off"):
        pixels(data[:1000] + bytes(99_999))


def test_a_deep_tiff_in_which_zero_is_white():
    data = encoded(Image.fromarray(np.asarray(GREY) * np.uint16(257)), "TIFF", tiffinfo={262: 0})
    assert np.array_equal(pixels(data), 255 - np.asarray(GREY.convert("RGB")))


@pytest.mark.parametrize("side", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(InvalidRowError, match=r"too large.* 268,435,456"):
        pixels(png(side, side, 8, 2))


def test_a_png_may_hold_megabytes_of_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "node " * 1_000_000, zip=True)
    assert load_image(encoded(picture(), pnginfo=info), HERE).tobytes() == picture().tobytes()


def test_jpeg_xl_is_read_through_its_plug_in_or_named(monkeypatch):
    formats = images._formats()
    data = encoded(picture(), "JXL", lossless=True)
    assert load_image(data, HERE).tobytes() == picture().tobytes()
    monkeypatch.setattr(images, "_formats", lambda: [name for name in formats if name != "JXL"])
    with pytest.raises(InvalidRowError, match=r"JPEG XL.*pillow-jxl-plugin"):
        load_image(data, HERE)
