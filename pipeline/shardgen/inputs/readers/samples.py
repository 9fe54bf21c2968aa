"""Which members of a WebDataset sample are its media, and in what order."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardgen.errors import escaped
from shardgen.inputs.readers.tar import Member, TarSample
from shardgen.media.modalities import MODALITIES, media_kind

# What comes between the key and the suffix, in a name that a program has made: seg, left, image_2, frames.10 or 7.
PART = re.compile(r"(?P<words>(?:[a-z][a-z_-]*\.)*[a-z_-]*)(?P<number>\d*)")


class SampleMedia(NamedTuple):
    images: Sequence[Member] = ()
    videos: Sequence[Member] = ()
    frames: Sequence[Member] = ()  # of one clip
    audios: Sequence[Member] = ()
    documents: Sequence[Member] = ()


def media_of(sample: TarSample, named: Mapping[str, str]) -> SampleMedia:
    """`named` has, by kind, what a flag has picked. Without one, a field such as `seg.png` beside `jpg` is a label."""
    if named:
        images, videos, *others = (_picked(sample, named.get(kind, "").lower()) for kind in MODALITIES)
        is_frames = len(videos) > 1 and all(_kind(member) == "image" for member in videos)
        return SampleMedia(images, (), videos, *others) if is_frames else SampleMedia(images, videos, (), *others)
    media = _all_media(sample)
    media = _in_order([member for member in media if "." not in member.field] or media)
    images, videos, *others = ([member for member in media if _kind(member) == kind] for kind in MODALITIES)
    if len(images) > 1 and all(re.fullmatch(r"frames?[._-]?\d+", _stem(member)) for member in images):
        return SampleMedia(videos=videos, frames=images)
    return SampleMedia(images, videos, (), *others)


def merged_names(sample: TarSample) -> str | None:
    """A key ends at a name's first dot, so files whose own names have dots may fall into one sample. Says which."""
    media = _all_media(sample)
    if len(media) < 2 or not (dotted := [member for member in media if "." in member.field]):
        return None
    parts = [part for member in dotted if (part := PART.fullmatch(_stem(member)))]
    others = {_stem(member) for member in sample.members if not _kind(member)}
    numbers = [int(part["number"]) for part in parts if part["number"] and not part["words"]]
    # Bare numbers are a sample's pictures if it has a member for them all, or is numbered itself. Not so cat.1.jpg.
    is_one_set = len(dotted) == len(media) and (
        "" in others or (min(numbers, default=0) <= 1 and re.search(r"\d", sample.key.rpartition("/")[2]))
    )
    if len(parts) == len(dotted) and others.isdisjoint(map(_stem, dotted)) and (is_one_set or not numbers):
        return None
    first, second = (escaped(member.header.name) for member in media[:2])
    return f"{first:.100} and {second:.100} fall into one sample, as a key ends at a name's first dot; rename them"


def _picked(sample: TarSample, name: str) -> list[Member]:
    """By the whole field, such as `seg.png`, or by what numbered ones start with, such as `frames`."""
    numbered = re.compile(rf"{re.escape(name)}[._-]?\d+")
    found = (one for one in sample.members if one.field == name or (_kind(one) and numbered.fullmatch(_stem(one))))
    return _in_order(list(found)) if name else []


def _in_order(members: list[Member]) -> list[Member]:
    """Numbered ones by their numbers, as writers sort 10 before 2. Others stay in the tar's order."""
    if len(members) < 2 or not all(re.search(r"\d", _stem(member)) for member in members):
        return members
    return sorted(members, key=lambda member: re.sub(r"\d+", lambda number: number[0].zfill(20), member.field))


def _all_media(sample: TarSample) -> list[Member]:
    """Beside a picture or a clip, a sound or a PDF is only its source, or its track."""
    media = [member for member in sample.members if _kind(member)]
    return [member for member in media if _kind(member) in ("image", "video")] or media


def _kind(member: Member) -> str | None:
    return media_kind(f"a.{member.field}")


def _stem(member: Member) -> str:
    return member.field.rpartition(".")[0]
