"""Bringing colours to sRGB, as a viewer does on an ordinary screen: profiles, wide primaries and HDR."""

import io
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

# The numbers of transfer functions and primaries are those of ITU-T H.273, which video, HEIF and AVIF share.
PQ, HLG, BT2020 = 16, 18, 9
FROM_BT2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
FROM_DISPLAY_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983))
TO_BT709 = {BT2020: FROM_BT2020, 12: FROM_DISPLAY_P3}
LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)  # of BT.2020's primaries
# By ITU-R BT.2408, a white page is 203 nits, and HLG is made for a screen of 1,000.
WHITE_NITS, PQ_NITS, HLG_NITS = 203, 10_000, 1000
# Light up to this share of white is kept. All that is brighter is pressed into the rest.
KNEE = 0.75
LEVELS = 2**16
ROWS_AT_ONCE = 256


def with_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Like a viewer, it ignores a profile that is damaged or is for other channels."""
    if not (profile and image.mode in ("RGB", "L", "CMYK") and (transform := _transform(profile, image.mode))):
        return image
    return ImageCms.applyTransform(image, transform) or image


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for the many variants of sRGB, whose pictures are left exactly as they are."""
    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        source, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # Without its cache of the last pixel, threads may share it.
        transform = ImageCms.buildTransform(source, screen, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
        trial = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)).convert(mode)
        changes = np.asarray(ImageCms.applyTransform(trial, transform), int) - np.asarray(trial.convert("RGB"))
        return transform if np.abs(changes).max() > 2 else None
    return None


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in TO_BT709


def mapped(pixels: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """`pixels` are [height, width, 3], on the full scale of 16 bits."""
    is_untagged_hdr = transfer in (PQ, HLG) and primaries in (0, 2)
    matrix = np.array(TO_BT709.get(BT2020 if is_untagged_hdr else primaries, np.eye(3)), np.float32)
    shown = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), ROWS_AT_ONCE):
        light = _to_light(transfer)[pixels[top : top + ROWS_AT_ONCE]]  # 1 is white
        if transfer == HLG:  # it stores the scene's light, to which a screen adds a gamma of 1.2
            light *= HLG_NITS / WHITE_NITS * (light @ LUMINANCE)[..., None] ** 0.2
        light = np.maximum(light @ matrix.T, 0)
        if transfer in (PQ, HLG):  # by the brightest channel, so that hues stay
            peak = np.maximum(light.max(-1, keepdims=True), KNEE)
            light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
        shown[top : top + ROWS_AT_ONCE] = _to_srgb()[(np.minimum(light, 1) * (LEVELS - 1)).astype(np.uint16)]
    return shown


@cache
def _to_light(transfer: int) -> NDArray[Any]:
    signal = np.linspace(0, 1, LEVELS)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light *= PQ_NITS / WHITE_NITS
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@cache
def _to_srgb() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)
