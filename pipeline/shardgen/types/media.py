"""A picture, a clip, a sound or a document in a request, and the files that were read for it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

MAX_FRAMES = 4096  # of a row


@dataclass(frozen=True)
class InputFolder:
    """Where the relative paths of a job's row start, and the folders that its paths may reach without --media-root."""

    path: str
    roots: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class MediaOptions:
    max_pixels: int | None = None  # of a picture, or of each frame
    total_pixels: int | None = None
    nframes: int | None = None
    max_frames: int | None = None
    fps: float | None = None
    video_start: Fraction | None = None  # seconds
    video_end: Fraction | None = None


class MediaRef(NamedTuple):
    """One piece of media, as `parse_media` has read it from a row, or a part of that.

    It has `data`, a `path` or `frames`.
    """

    modality: str  # a key of MODALITIES
    data: Any = None  # bytes, base64 text, a PIL image, or the `Body` of a row that has been split
    path: str | None = None  # or a URL. Beside data, it is only a name for messages
    folder: str | os.PathLike[str] = "."  # where a relative path starts
    options: MediaOptions = MediaOptions()
    frames: tuple["MediaRef", ...] = ()  # of a clip that is given as pictures
    # Splitting sets the rest.
    is_part: bool = False
    page: int | None = None  # from 1. A page of a document is an image
    digest: str = ""  # the same for all parts of a file, so that what is learnt of it can be kept
    with_sound: bool = False  # whether the model gets a clip's own sound too
    can_seek: bool = True  # in its sound

    def between(self, start: float, end: float) -> "MediaRef":
        first, last = (Fraction(round(time * 10**6), 10**6) for time in (start, end))
        return self._replace(options=replace(self.options, video_start=first, video_end=last), is_part=True)

    @property
    def files(self) -> tuple["MediaRef", ...]:
        """What has to be opened."""
        return self.frames or (self,)

    @property
    def file_path(self) -> str | None:
        """The path or URL to open. None if the row holds the data."""
        return self.path if self.data is None else None

    @property
    def content(self) -> str | bytes | None:
        """The bytes or the path by which it is known again."""
        return self.data if isinstance(self.data, str | bytes) else self.file_path


class MediaSize(NamedTuple):
    """Of a picture or a clip as it is shown, from its header."""

    width: int
    height: int
    duration: float | None = None  # seconds, of the stretch that the row asks for


class FileRead(NamedTuple):
    """A file that an answer was made from. Output folders store these."""

    kind: str  # a modality, or sidecar
    path: str  # from the row's folder, if it lies there
    stamp: str  # as `Entry` has it; empty for a sidecar that was not there
    digest: str
    blocks: Sequence[int] = ()  # that were read, if it was not read whole
