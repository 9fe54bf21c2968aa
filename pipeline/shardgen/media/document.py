"""Documents: PDFs, and TIFFs of several pages. The model never gets one whole, but each page as a picture."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import IO

import numpy as np
from PIL import Image

from shardgen.errors import InvalidRowError
from shardgen.media import image
from shardgen.media.modality import Size, Wanted
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.media.pdf import Pdf, is_pdf
from shardgen.types.media import MediaRef, MediaSize

MAX_BYTES = 2**32
# Without a limit on tokens, a page is rendered at 200 dots an inch, in up to so many pixels.
DOTS_A_POINT, MAX_PAGE_PIXELS = 200 / 72, 2**24
PREVIEW_PIXELS = 2**18
# Ink differs from the paper by this many of 255 levels, once a scan's noise is averaged out. A page is blank with less
# than this share of ink, which is about one full stop. A lone page number is more.
INK_LEVELS, BLANK_SHARE = 24, 1e-5


def decode(ref: MediaRef, policy: MediaPolicy, wanted: Wanted, pixels_before: int) -> Image.Image:
    """A page, at the size at which the model is to see it."""
    size_of = wanted.page_size or _at_usual_resolution
    if most := ref.options.max_pixels:
        size_of = lambda width, height: scaled(width, height, most, wanted.side_multiple)  # noqa: E731
    page = _load(ref, policy, size_of, pixels_before)
    if _is_blank(page):
        raise InvalidRowError("blank", "")
    return page.resize(image.fitted_size(*page.size, most, wanted.side_multiple)) if most else page


def measure(ref: MediaRef, policy: MediaPolicy) -> MediaSize:
    """Of a page: in points for a PDF, and in pixels for a TIFF."""
    with open_media(ref, policy, MAX_BYTES) as stream:
        if is_pdf(stream):
            return MediaSize(*map(round, Pdf(stream, ref.digest).size(ref.page or 1)))
    return image.measure(ref, policy)


def preview(ref: MediaRef, policy: MediaPolicy) -> Image.Image:
    return _load(ref, policy, lambda width, height: scaled(width, height, PREVIEW_PIXELS))


def count_pages(stream: IO[bytes], digest: str) -> int:
    return Pdf(stream, digest).count() if is_pdf(stream) else image.count_pages(stream)


def scaled(width: float, height: float, pixels: float, multiple: int = 1) -> Size:
    """The same shape with about so many pixels. A drawing has no resolution of its own, so it may also grow."""
    scale = 2 * math.sqrt(pixels / (width * height))
    return image.fitted_size(width * scale, height * scale, pixels, multiple)


def _load(
    ref: MediaRef,
    policy: MediaPolicy,
    size_of: Callable[[float, float], Size],
    pixels_before: int = 0,
) -> Image.Image:
    with open_media(ref, policy, MAX_BYTES) as stream:
        if is_pdf(stream):
            pdf, number = Pdf(stream, ref.digest), ref.page or 1
            size = size_of(*pdf.size(number))
            policy.row.reserve(pixels_before + math.prod(size))
            return pdf.render(number, size)
    return image.load_image(ref, policy, pixels_before)


def _at_usual_resolution(width: float, height: float) -> Size:
    return image.fitted_size(width * DOTS_A_POINT, height * DOTS_A_POINT, MAX_PAGE_PIXELS)


def _is_blank(page: Image.Image) -> bool:
    """By each channel, as coloured text may be as bright as its paper."""
    small = page.reduce(2)
    counts, pixels = np.reshape(small.histogram(), (3, 256)), small.width * small.height
    paper = (counts.cumsum(1) < pixels / 2).sum(1)  # the median
    is_ink = abs(np.arange(256) - paper[:, None]) > INK_LEVELS
    return bool((counts * is_ink).sum(1).max() <= BLANK_SHARE * pixels)


DOCUMENT = replace(
    image.IMAGE,
    name="document",
    plural="documents",
    suffixes=(".pdf",),
    signature=rb"%PDF-",
    part_types=(),
    decode=decode,
    measure=measure,
    preview=preview,
)
