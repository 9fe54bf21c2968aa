"""What the rest of the package needs to know of a kind of media."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from shardgen.media.opening import MediaPolicy
from shardgen.types.media import MediaRef, MediaSize
from shardgen.values import Range

Size = tuple[int, int]
# The pixels that make a token, as in Qwen3.5. It is the guess for a model whose processor does not say.
TOKEN_PIXELS = 32 * 32


class Fit(NamedTuple):
    """How to shrink media as it is decoded."""

    size: Callable[[int, int, int], Size | None]  # from its width, height and frames. None leaves it as it is
    resize: Callable[[Image.Image, Size], Image.Image]

    def of(self, width: int, height: int, frames: int = 1) -> Size | None:
        with suppress(ValueError):  # a strip, which will be padded
            return self.size(width, height, frames)
        return None


class Wanted(NamedTuple):
    """How the model takes one modality. Decoded media is reused only where this is equal."""

    fit: Fit | None = None
    side_multiple: int = 1  # processors round each side to this
    fps: float = 1
    max_frames: int = 1
    frame_multiple: int = 1
    in_row: int = 1  # how many the row has. They share its limits
    page_size: Callable[[float, float], Size] | None = None  # at which to render a page of this shape
    max_seconds: float = 30  # of sound


@dataclass(frozen=True)
class Modality:
    """Its name is also its column, its type of message part, and its placeholder."""

    name: str
    plural: str  # as messages call them
    suffixes: Collection[str]
    signature: bytes  # a pattern for a file's first bytes
    part_types: Collection[str]  # what OpenAI's formats call its message parts
    options: Mapping[str, Range]  # that a message part may have, by their names in `MediaOptions`
    has_times: bool  # whether a row may choose a stretch of it
    # The last argument is the number of pixels that the row has decoded before.
    decode: Callable[[MediaRef, MediaPolicy, Wanted, int], Any]
    measure: Callable[[MediaRef, MediaPolicy], MediaSize]
    preview: Callable[[MediaRef, MediaPolicy], Image.Image]  # for the report
    shape: Callable[[Any], tuple[int, int, int]]  # of what was decoded: frames, height and width
    padded: Callable[[Any], Any]  # the same, made large enough for any processor
    for_processor: Callable[[Sequence[Any]], tuple[list[Any], dict[str, Any]]]  # its argument, and options for that
    processor: str  # the attribute of a model's processor that takes it
    argument: str  # and its keyword there

    @property
    def columns(self) -> tuple[str, str]:
        return self.name, f"{self.name}s"
