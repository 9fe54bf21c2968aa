"""Splitting a document into pages, and a clip or a recording into stretches. No page is rendered here."""

import uuid
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

from numpy.typing import NDArray

from shardgen.errors import InvalidRowError
from shardgen.fetch.links import IN_MEMORY_BYTES, Body, Link
from shardgen.media import audio, document, stretches, video
from shardgen.media.limits import require_within
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.media.pdf import Pdf, is_pdf
from shardgen.stores.digests import BLOCK_BYTES, digest_of_stream
from shardgen.types.answer import Failure
from shardgen.types.media import MediaRef
from shardgen.types.parts import MAX_PARTS, Part, Split, SplitRequest

# Sound that never rises above this share of full scale, which is -70 dB, is silence.
SILENCE = 3e-4


@dataclass(frozen=True)
class Splitter:
    """Its first fields are the settings of the same names."""

    pages: Collection[range] | None
    split: str | float | None
    min_scene: float
    max_scene: float
    sound: bool
    heard_seconds: float  # the most that the model takes at a time

    def __call__(self, request: SplitRequest, policy: MediaPolicy) -> Split:
        """Raises InvalidRowError."""
        whole = _kept(request.ref, policy)
        split = self._pages if whole.modality in ("document", "image") else self._stretches
        found = split(request._replace(ref=whole), policy)
        return found._replace(reads=policy.reads)

    def _pages(self, request: SplitRequest, policy: MediaPolicy) -> Split:
        ref, texts = request.ref, dict[Part, str]()
        with open_media(ref, policy, document.MAX_BYTES) as stream:
            may_be_picture = not (self.pages or request.named)
            if ref.modality == "image" and (
                is_pdf(stream) or (may_be_picture and document.count_pages(stream, "") == 1)
            ):
                return Split(ref, {})
            digest = digest_of_stream(stream, policy.row.beat)
            require_within(count := document.count_pages(stream, digest), MAX_PARTS, "pages", "the document")
            numbers = [n for n in range(1, count + 1) if not self.pages or any(n in one for one in self.pages)]
            if not numbers:
                raise InvalidRowError("no_pages", "")
            parts: dict[Part, MediaRef | Failure] = {
                Part(n - 1, n): ref._replace(modality="image", page=n, digest=digest, is_part=True) for n in numbers
            }
            for part in parts if "text" in request.named and is_pdf(stream) else ():
                policy.row.beat()
                try:
                    texts[part] = Pdf(stream, digest).text(part.index + 1)
                except ValueError as error:
                    parts[part] = Failure("media_undecodable", f"cannot read the text of {part.name}: {error}")
        return Split(ref, parts, texts=texts)

    def _stretches(self, request: SplitRequest, policy: MediaPolicy) -> Split:
        ref, levels, pictures_end, sound_end = request.ref, None, 0.0, 0.0
        start, cuts = float(ref.options.video_start or 0), list[float]()
        if ref.frames:
            raise InvalidRowError("media_unsupported", "a clip that is given as pictures cannot be split")
        with open_media(ref, policy, video.MAX_BYTES) as stream:
            if ref.modality == "audio" or self.sound:
                levels, sound_end, can_seek = _sound_of(stream, ref, policy)
                ref = ref._replace(can_seek=can_seek)
            if ref.modality == "video":
                ref = ref._replace(digest=uuid.uuid4().hex)
                pictures_end, cuts = _pictures_of(stream, ref, policy, self.split == "scenes" and not request.stored)
        if not (parts := [Part(one.index, None, one.start, one.end) for one in request.stored]):
            borders = self._borders(start, max(pictures_end, sound_end), cuts, levels)
            # A clip's sound often goes on for a moment after its pictures.
            is_tail = len(borders) > 2 and borders[-2] >= pictures_end > borders[-1] - stretches.LEAST_REST_S
            if is_tail and borders[-1] - borders[-3] <= self.heard_seconds:
                del borders[-2]
            require_within(len(borders) - 1, MAX_PARTS, "parts", "the row")
            parts = [Part(index, None, *pair) for index, pair in enumerate(pairwise(round(t, 6) for t in borders))]

        def media_of(start: Any, end: Any) -> MediaRef | Failure:
            """Either of a clip's pictures and its sound may end first."""
            if start < pictures_end:
                return ref.between(start, end)._replace(with_sound=start < sound_end)
            assert levels is not None
            heard = levels[int(start * audio.LEVELS_A_SECOND) : int(end * audio.LEVELS_A_SECOND) + 1]
            is_silent = heard.max(initial=0) < SILENCE
            return Failure("blank", "") if is_silent else ref.between(start, end)._replace(modality="audio")

        return Split(ref, {part: media_of(part.start, part.end) for part in parts})

    def _borders(self, start: float, end: float, cuts: list[float], levels: NDArray[Any] | None) -> list[float]:
        heard = float("inf") if levels is None else self.heard_seconds
        if self.split == "scenes":
            return stretches.at_most(
                min(self.max_scene, heard), stretches.scenes(cuts, start, end, self.min_scene), levels
            )
        borders = stretches.every(float(self.split), start, end) if self.split else [start, end]
        if levels is None:
            return borders
        return stretches.at_most(heard if self.split else min(heard, audio.USUAL_SECONDS), borders, levels)


def _sound_of(stream: IO[bytes], ref: MediaRef, policy: MediaPolicy) -> tuple[NDArray[Any] | None, float, bool]:
    """Its levels, its end, and whether it can be entered midway. A clip may have no sound."""
    from shardgen.media.track import Track

    with closing(Track(stream)) as track:
        if track.stream is None and ref.modality == "audio":
            raise ValueError("it has no sound")
        if track.stream is None:
            return None, 0, True
        levels, end = audio.levels_of(track, ref, policy.row.beat)
        if ref.modality == "audio":
            audio.require_stretch(ref, end)
        return levels, end, track.can_seek


def _pictures_of(stream: IO[bytes], ref: MediaRef, policy: MediaPolicy, finds_cuts: bool) -> tuple[float, list[float]]:
    """Their end, and their cuts."""
    from shardgen.media.scenes import find_cuts
    from shardgen.media.timeline import Timeline

    sampling = video.FrameSampling.for_one_frame(ref)
    with closing(Timeline(stream, True, ref.digest)) as timeline:
        end = sampling.start + sampling.stretch(timeline.duration, timeline.file_duration)
        return float(end), find_cuts(timeline, sampling.start, end, policy.row.beat) if finds_cuts else []


def _kept(ref: MediaRef, policy: MediaPolicy) -> MediaRef:
    """A download stays with its row. Bytes of the row's own are decoded once, and many are not copied for each part."""
    if ref.file_path:
        place = policy.reach.locate(ref.file_path, ref.modality)
        body = policy.row.downloads.get(place) if isinstance(place, Link) else None
        return ref._replace(data=body) if isinstance(body, Body) else ref
    if not (isinstance(ref.data, str) or (isinstance(ref.data, bytes) and len(ref.data) > IN_MEMORY_BYTES)):
        return ref
    with open_media(ref, policy, video.MAX_BYTES) as stream:
        body = Body()
        while piece := stream.read(BLOCK_BYTES):
            body.append(piece)
    return ref._replace(data=body)
