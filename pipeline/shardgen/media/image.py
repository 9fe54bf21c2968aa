"""Pictures, and decoding one to the RGB pixels that a person would see."""

import io
import math
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice
from typing import IO, Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError

from shardgen.errors import InvalidRowError
from shardgen.media.colours import mapped, needs_mapping, with_profile
from shardgen.media.limits import MAX_PIXELS, MAX_PNG_TEXT_BYTES, MAX_ROW_PIXELS, require_within
from shardgen.media.modality import Fit, Modality, Wanted
from shardgen.media.opening import MediaPolicy, explain_unknown, open_media
from shardgen.types.media import MediaRef, MediaSize
from shardgen.types.parts import MAX_PARTS
from shardgen.values import Range

MAX_BYTES = 2**30
Transpose = Image.Transpose
TURNS = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# Pillow brings these PNG values to 8 bits, but leaves their transparent colour as it was stored.
PNG_KEY_SCALES = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}
GAP_BYTES = 256
# Where these formats state their primaries and transfer function, which Pillow does not read.
COLOUR_TAGS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}
COLOUR_TAGS_WITHIN_BYTES = 1 << 16
# A JPEG is decoded at a half, a quarter or an eighth if that is still so many times as wide as it is wanted.
# Its decoder's scaling is coarser than a resize, which then hides that.
DRAFT_MARGIN = 1.4
FITTED = "fitted"  # a key of `info`, for a picture that has the size at which the model is to see it

# Padding makes a picture at least this large, and no longer than this many times its breadth.
PADDED_SIDE, PADDED_RATIO, LONGEST_PADDED = 32, 100, 16384

# An image from `Image.open` reads its file on first use, and several requests may share it.
_LOADING = threading.Lock()


def decode(ref: MediaRef, policy: MediaPolicy, wanted: Wanted, pixels_before: int) -> Image.Image:
    if not (most := ref.options.max_pixels):
        return load_image(ref, policy, pixels_before, wanted.fit)
    image = load_image(ref, policy, pixels_before)
    return image.resize(fitted_size(*image.size, most, wanted.side_multiple))


def load_image(ref: MediaRef, policy: MediaPolicy, pixels_before: int = 0, fit: Fit | None = None) -> Image.Image:
    """`pixels_before` are those of the row's earlier pictures."""
    if isinstance(value := ref.data, Image.Image):
        policy.row.reserve(pixels_before + value.width * value.height)
        with _LOADING:
            return _in_srgb(_as_seen(value), value.info)
    with open_media(ref, policy, MAX_BYTES) as stream:
        _turn_to(image := _identify(stream), ref.page)
        if (pixels := image.width * image.height) > MAX_PIXELS:
            raise ValueError(
                f"it is too large: {image.width} by {image.height} pixels, and the limit is {MAX_PIXELS:,}"
            )
        require_within(pixels_before + pixels, MAX_ROW_PIXELS, "pixels or more", "the row's set of pictures")
        policy.row.reserve(pixels_before + pixels)
        if image.format == "JPEG":
            _require_no_gap(stream)
        if image.format in COLOUR_TAGS:
            _read_colour_tags(image, stream, COLOUR_TAGS[image.format])
        if fit and image.format in ("JPEG", "MPO") and (size := fit.of(*image.size)):
            image.draft(None, (math.ceil(size[0] * DRAFT_MARGIN), math.ceil(size[1] * DRAFT_MARGIN)))
            seen = _as_seen(image)
            fitted = _in_srgb(fit.resize(seen, size if seen.size == image.size else size[::-1]), image.info).copy()
            fitted.info = {FITTED: True}
            return fitted
        seen = _in_srgb(_as_seen(image), image.info)
        # Pixels alone may be kept for other rows: a file's decoder and metadata can be far larger.
        plain = seen.copy() if seen is image else seen
        plain.info = {}
        return plain


def pixels_of(ref: MediaRef, policy: MediaPolicy) -> int:
    """From its header alone."""
    if isinstance(value := ref.data, Image.Image):
        return value.width * value.height
    with open_media(ref, policy, MAX_BYTES) as stream:
        return math.prod(_identify(stream).size)


def measure(ref: MediaRef, policy: MediaPolicy) -> MediaSize:
    with ExitStack() as stack:
        is_open = isinstance(ref.data, Image.Image)
        image = ref.data if is_open else _identify(stack.enter_context(open_media(ref, policy, MAX_BYTES)))
        if ref.page:
            _turn_to(image, ref.page)
        turn = None
        # Pillow decodes a whole PNG to look for EXIF after its pixels, and has turned a TIFF's size already.
        if image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info):
            with suppress(Exception):
                turn = image.getexif().get(ExifTags.Base.Orientation)
        return MediaSize(*(image.size[::-1] if turn in (5, 6, 7, 8) else image.size))


def fitted_size(width: float, height: float, most_pixels: float, multiple: int = 1) -> tuple[int, int]:
    """The same shape with no more pixels. If it shrinks, its sides are multiples, which a processor leaves alone."""
    if width * height <= most_pixels:
        return max(1, round(width)), max(1, round(height))
    scale = math.sqrt(most_pixels / (width * height))
    across, down = (int(side * scale) // multiple * multiple or max(1, int(side * scale)) for side in (width, height))
    return across, down


def needs_padding(size: Sequence[int]) -> bool:
    return min(size) < max(PADDED_SIDE, max(size) / PADDED_RATIO)


def padded(image: Image.Image) -> Image.Image:
    """A dot or a strip, centred on enough white for any processor. Another picture is returned as it is."""
    if not needs_padding(image.size):
        return image
    image = image.reduce(-(-max(image.size) // LONGEST_PADDED))
    least = max(PADDED_SIDE, -(-max(image.size) // PADDED_RATIO))
    canvas = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _require_no_gap(stream: IO[bytes]) -> None:
    """A download reserves its file's size in zeros, which a JPEG decoder may turn into a picture."""
    position, size = stream.tell(), stream.seek(0, io.SEEK_END)
    stream.seek(max(0, size - GAP_BYTES))
    if not any(stream.read()):
        stream.seek(0)
        if b"\xff\xd9" not in (data := stream.read())[max(0, data.rfind(b"\xff\xda")) :]:
            raise ValueError("it is cut off, and ends in zeros")
    stream.seek(position)


def _read_colour_tags(image: Image.Image, stream: IO[bytes], pattern: bytes) -> None:
    position, _ = stream.tell(), stream.seek(0)
    tags = re.search(pattern, stream.read(COLOUR_TAGS_WITHIN_BYTES), re.DOTALL)
    stream.seek(position)
    if tags and (image.format == "PNG" or not image.info.get("icc_profile")):
        image.info["nclx_profile"] = {"color_primaries": ord(tags[1]), "transfer_characteristics": ord(tags[2])}


def count_pages(stream: IO[bytes]) -> int:
    stream.seek(0)
    return len(_page_frames(_identify(stream)))


def _page_frames(image: Image.Image, most: int = MAX_PARTS + 1) -> list[int]:
    """A TIFF's further pictures may also be smaller copies or masks of a page, which it then marks as such."""
    frames = list[int]()
    try:
        for frame in islice(ImageSequence.Iterator(image), 4 * MAX_PARTS) if image.format == "TIFF" else ():
            if not frame.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:  # type: ignore[attr-defined]
                frames.append(image.tell())
            if len(frames) == most:
                break
    except (OSError, SyntaxError, TypeError):  # the next header is damaged. Among pages, that one is a page which fails
        frames += [frames[-1] + 1] if len(frames) > 1 else []
    return frames or [0]


def _turn_to(image: Image.Image, page: int | None) -> None:
    if image.format == "TIFF":
        frames = _page_frames(image, page or 2)
        if not page and len(frames) > 1:
            problem = "the image is a TIFF of several pages; give it as the row's only one, or in the column document"
            raise InvalidRowError("media_unsupported", problem)
        image.seek(frames[page - 1] if page else 0)


def _identify(stream: IO[bytes]) -> Image.Image:
    try:
        return Image.open(stream, formats=_formats())
    except UnidentifiedImageError:  # its own message shows only the stream's address in memory
        raise explain_unknown(stream, "an image") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is too large: the limit is {MAX_PIXELS:,} pixels") from None


@cache
def _formats() -> list[str]:
    """Also readies Pillow, which has only process-wide switches for this."""
    Image.preinit()  # so that the common formats are tried first
    Image.init()
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
    with suppress(ImportError):
        import pillow_jxl  # noqa: F401
    # Image generators store their whole workflow as text.
    for limit in ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"):
        setattr(PngImagePlugin, limit, max(getattr(PngImagePlugin, limit), MAX_PNG_TEXT_BYTES))
    if Image.MAX_IMAGE_PIXELS and Image.MAX_IMAGE_PIXELS < MAX_PIXELS:
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return [name for name in Image.ID if name != "EPS"]  # that is a program, which Pillow has Ghostscript run


def _as_seen(image: Image.Image) -> Image.Image:
    tiles = getattr(image, "tile", None) if image.format == "PNG" else None
    key_scale = PNG_KEY_SCALES.get(tiles[0].args) if tiles else None
    image.load()
    turn = None
    with suppress(Exception):  # viewers show a picture whose EXIF is damaged
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))

    key = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _to_8_bits(values)
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            grey = 255 - grey
        image = Image.fromarray(np.where(values == key, np.uint8(255), grey))
    elif key is not None and key_scale:
        values = np.atleast_3d(np.array(image))
        values[(values == (np.array(key) * key_scale).astype(int)).all(-1)] = 255
        image = Image.fromarray(np.broadcast_to(values, (*values.shape[:2], 3)))
    elif image.has_transparency_data:
        image = on_white(image.convert("LA") if image.mode == "La" else image)
    if image.mode in ("L", "CMYK"):
        image = with_profile(image, image.info.get("icc_profile"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _in_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """`info` is that of the file from which this RGB picture came."""
    tags = info.get("nclx_profile") or {}
    if needs_mapping(*(codes := (tags.get("transfer_characteristics", 0), tags.get("color_primaries", 0)))):
        return Image.fromarray(mapped(np.asarray(image) * np.uint16(257), *codes))
    return with_profile(image, info.get("icc_profile"))


def _to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Pillow's `convert` would clip nearly every value to white."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind != "f" and low >= 0 and high < 2**16:
        # Cameras and scanners store 8 to 12 bits unscaled, which on the full scale would be a black picture.
        is_unscaled = high < 2**12 and (values % 257).any() and (values % 256).any()
        return np.asarray(values >> (max(0, high.bit_length() - 8) if is_unscaled else 8), np.uint8)
    if low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    return np.asarray(np.rint((values.astype(np.float32) - low) * (255 / (high - low or 1))), np.uint8)


IMAGE = Modality(
    name="image",
    plural="pictures",
    # The last three are listed so that each such file gets a row that says whether it can be read.
    suffixes=(
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".avifs", ".heic", ".heif", ".hif"),
        *(".tif", ".tiff", ".bmp", ".gif", ".mpo", ".jp2", ".jxl", ".svg", ".psd"),
    ),
    signature=rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|\xff\x0a|....(JXL |jP  )"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1)",
    part_types=("image_url", "input_image"),
    options={"max_pixels": Range(int, 1)},
    has_times=False,
    decode=decode,
    measure=measure,
    preview=load_image,
    shape=lambda image: (1, image.height, image.width),
    padded=padded,
    for_processor=lambda images: ([list(images)], {}),
    processor="image_processor",
    argument="images",
)
