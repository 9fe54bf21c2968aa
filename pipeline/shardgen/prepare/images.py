"""Decoding a picture to the RGB pixels that a person would see."""

import threading
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardgen.prepare.media import open_media
from shardgen.stores.location import Location

# An image from `Image.open` reads its file on first use, and several requests may share it.
_LOADING = threading.Lock()


def load_image(value: Any, folder: Location) -> Image.Image:
    if isinstance(value, Image.Image):
        with _LOADING:
            value.load()
        return _as_seen(value)
    with open_media(value, folder, "image") as stream:
        try:
            return _as_seen(Image.open(stream))
        except UnidentifiedImageError:  # its own message shows only the stream's address in memory
            raise ValueError("not an image in any known format") from None


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip nearly every value to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
