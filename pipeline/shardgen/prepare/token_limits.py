"""`--max-image-tokens` and `--max-video-tokens`: what each family's processor needs in order to keep to them.

Media that the processor would leave within the limit is not touched.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from shardgen.errors import InvalidRowError
from shardgen.media.document import MAX_PAGE_PIXELS, scaled
from shardgen.media.image import FITTED, fitted_size
from shardgen.media.modality import TOKEN_PIXELS, Fit, Size
from shardgen.media.video import Clip

Media = Image.Image | Clip
# How many tokens the processor gives a picture or a clip alone.
Count = Callable[[Media], int]
SMALLEST_PIXELS = 14 * 14


class TokenLimit:
    """For any processor. Its output is counted, and media that is over the limit is made smaller until it fits."""

    fit: Fit | None = None  # for the decoders, where the size that the limit allows is known beforehand
    is_exact = False  # whether `apply` keeps to the limit, so that nothing needs to be counted

    def __init__(self, processor: Any, kind: str, tokens: int, options: Mapping[str, Any], must_hold: bool) -> None:
        """Without `must_hold`, media that no size would bring within the limit goes as it is."""
        self.tokens, self._kind, self._must_hold = tokens, kind, must_hold
        self._processor, self._part, self._options = processor, getattr(processor, f"{kind}_processor"), options

    def apply(self, media: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """A row's pictures or clips, and options for the processor."""
        return media, {}

    def page_size(self, width: float, height: float) -> Size:
        """At which to render a page of that shape, so that it has all the detail that the model will get."""
        return scaled(width, height, min(self.tokens * TOKEN_PIXELS, MAX_PAGE_PIXELS))

    def shrunk(self, media: Media, count: Count) -> Media:
        """A picture loses pixels, and a clip frames."""
        smaller, least = media, count(media)
        while (tokens := count(smaller)) > self.tokens:
            least = min(least, tokens)
            if isinstance(smaller, Clip) and len(smaller.times) > 1:
                smaller = smaller.thinned(max(1, len(smaller.times) * self.tokens // tokens))
            elif isinstance(media, Image.Image) and (pixels := math.prod(_size_of(smaller))) > SMALLEST_PIXELS:
                fewer = min(pixels * min(self.tokens / tokens, 0.8), self.tokens * TOKEN_PIXELS)
                smaller = resized(media, fitted_size(*media.size, fewer), Image.Resampling.BICUBIC)
            else:
                self._cannot_hold(least)
                return media
        return smaller

    def _own(self, name: str) -> Any:
        return self._options.get(name, getattr(self._part, name, None))

    def _cannot_hold(self, least: int) -> None:
        if self._must_hold:
            problem = f"--max-{self._kind}-tokens is {self.tokens}, and this model needs {least} for this {self._kind}"
            raise InvalidRowError("too_large", problem)


class Grid(TokenLimit):
    """A token for each square of patches, at any size. Over the limit, we resize in the processor's place."""

    is_exact = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._side: int = self._own("patch_size") * (self._own("merge_size") or self._own("pooling_kernel_size"))
        self._frames_a_token: int = self._own("temporal_patch_size") or 1
        self._resize = partial(resized, resample=self._own("resample"))
        self.fit = Fit(self._fitted, self._resize)

    def _natural(self, width: int, height: int, frames: int) -> Size:
        """The size that the processor would choose. Raises ValueError for a shape that it refuses."""
        module, size = sys.modules[type(self._part).__module__], self._own("size")
        if pooling := self._own("pooling_kernel_size"):  # Gemma 4
            patches = self._own("max_soft_tokens") * pooling**2
            down, across = module.get_aspect_ratio_preserving_size(
                height, width, self._own("patch_size"), patches, pooling
            )
            return across, down
        named = {"factor": self._side, "min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        if type(self._part).__name__.startswith("Qwen3VLVideo"):  # its sizes are those of all frames together
            named |= {"num_frames": frames + -frames % self._frames_a_token, "temporal_factor": self._frames_a_token}
        down, across = module.smart_resize(height=height, width=width, **named)
        return across, down

    def page_size(self, width: float, height: float) -> Size:
        largest = scaled(width, height, MAX_PAGE_PIXELS)
        with suppress(ValueError):  # a strip, which will be padded
            return self._fitted(*largest, 1) or self._natural(*largest, 1)
        return super().page_size(width, height)

    def _fitted(self, width: int, height: int, frames: int) -> Size | None:
        side, each = self._side, max(1, self.tokens // -(-frames // self._frames_a_token))
        if math.prod(self._natural(width, height, frames)) <= each * side**2:
            return None
        across = min(each, max(1, int(math.sqrt(each * width / height))))
        return across * side, min(each // across, max(1, int(math.sqrt(each * height / width)))) * side

    def apply(self, media: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        most = self.tokens * self._frames_a_token
        media = [one.thinned(most) if isinstance(one, Clip) else one for one in media]
        shapes = [(*_size_of(one), len(one.times) if isinstance(one, Clip) else 1) for one in media]
        sizes = [
            shape[:2] if _is_fitted(one) else self._fitted(*shape) for one, shape in zip(media, shapes, strict=True)
        ]
        if not any(sizes):
            return media, {}
        sizes = [size or self._natural(*shape) for size, shape in zip(sizes, shapes, strict=True)]
        pairs = zip(media, filter(None, sizes), strict=True)
        return [self._resize(one, size) for one, size in pairs], {"do_resize": False}


class SmolVLMTiles(TokenLimit):
    """The longer edge is scaled to so many tiles, and one more tile shows the whole. A frame is one tile."""

    is_exact = True

    def apply(self, media: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if not (most := self.tokens // self._processor.image_seq_len):
            self._cannot_hold(self._processor.image_seq_len)
            return media, {}
        if self._kind == "video":
            return [clip.thinned(most) for clip in media], {}
        tile = self._own("max_image_size")["longest_edge"]
        usual = along = -(-self._own("size")["longest_edge"] // tile)
        share = max(min(image.size) / max(image.size) for image in media)
        while self._own("do_image_splitting") and along > 1 and along * _tiles_across(along, share, tile) + 1 > most:
            along -= 1
        return media, {"size": {"longest_edge": along * tile}} if along < usual else {}

    def page_size(self, width: float, height: float) -> Size:
        shape = Image.new("1", scaled(width, height, 2**20))
        longest = self.apply([shape])[1].get("size", self._own("size"))["longest_edge"]
        if not self._own("do_image_splitting"):  # the one tile is square, so the shorter edge has to fill it
            longest = min(longest, self._own("max_image_size")["longest_edge"] * max(width / height, height / width))
        scale = longest / max(width, height)
        return max(1, round(width * scale)), max(1, round(height * scale))


class InternVLTiles(TokenLimit):
    """Up to `max_patches` tiles, and with several, one more that shows the whole."""

    def apply(self, media: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        most = max(1, self.tokens // self._processor.image_seq_length - 1)
        return media, {"max_patches": most} if most < self._own("max_patches") else {}


# By the start of the name of the image or video processor's class.
FAMILIES: dict[tuple[str, ...], type[TokenLimit]] = {
    ("Qwen2VLImage", "Qwen2VLVideo", "Qwen3VLVideo", "Gemma4Image", "Gemma4Video"): Grid,
    ("Gemma4UnifiedImage", "Gemma4UnifiedVideo"): Grid,
    ("SmolVLMImage", "SmolVLMVideo", "Idefics3Image"): SmolVLMTiles,
}


def token_limit(processor: Any, kind: str, tokens: int, options: Mapping[str, Any], must_hold: bool) -> TokenLimit:
    name = type(part := getattr(processor, f"{kind}_processor")).__name__
    family = next((one for names, one in FAMILIES.items() if name.startswith(names)), TokenLimit)
    if kind == "image" and type(processor).__name__ == "InternVLProcessor":
        family = InternVLTiles
    if options.get("cap_pixels_per_frame", getattr(part, "cap_pixels_per_frame", None)):  # `Grid` has no such cap
        family = TokenLimit
    return family(processor, kind, tokens, options, must_hold)


def resized(media: Any, size: Size, resample: Any) -> Any:
    """In bytes, and with the function that the processors use."""
    if _size_of(media) == size:
        return media
    pixels = torch.from_numpy(media.frames if isinstance(media, Clip) else np.array(media)).movedim(-1, -3)
    smaller = functional.resize(pixels, [size[1], size[0]], int(resample), antialias=True).movedim(-3, -1).numpy()
    return replace(media, frames=smaller) if isinstance(media, Clip) else Image.fromarray(smaller)


def _tiles_across(along: int, share: float, tile: int) -> int:
    """The processor makes the shorter edge even before it rounds that up to whole tiles."""
    shorter = int(along * tile * share)
    return max(1, -(-(shorter + shorter % 2) // tile))


def _size_of(media: Media) -> Size:
    return (media.frames.shape[2], media.frames.shape[1]) if isinstance(media, Clip) else media.size


def _is_fitted(media: Media) -> bool:
    return media.is_fitted if isinstance(media, Clip) else FITTED in media.info
