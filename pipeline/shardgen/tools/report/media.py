"""How a row's picture or clip is shown: as a thumbnail, with its link, or its file and times."""

import base64
import io
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from urllib.parse import urlsplit

from shardgen.errors import InvalidRowError, shown
from shardgen.fetch.links import Link
from shardgen.media.modalities import modality_of
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import UNTIDY_URL, Reach
from shardgen.types.media import MediaRef

THUMBNAIL_SIZE, PAGE_SIZE = (200, 200), (400, 400)
LONGEST_NAME = 2000


@dataclass
class ShownMedia:
    name: str = ""  # of its file, if it has one
    link: str = ""
    times: str = ""
    thumbnail: str = ""  # a data URL

    @classmethod
    def of(cls, ref: MediaRef, reach: Reach) -> "ShownMedia":
        path, start, end = ref.files[0].path or "", ref.options.video_start, ref.options.video_end
        times = "" if start is None and end is None else f"{_clock(start or 0)} to {_clock(end) if end else 'the end'}"
        url = path if UNTIDY_URL.fullmatch(path) else ""
        with suppress(InvalidRowError):  # this tidies a URL as the job did, and asks no host
            if path and isinstance(place := replace(reach, hosts=["*"]).locate(path, ref.modality), Link):
                url = place.url
        if url:
            return cls(link_to(url) or "a URL that is not valid", link_to(url), times)
        return cls(shown(path)[:LONGEST_NAME], "", times)


def identity(ref: MediaRef) -> Hashable:
    """The same for one picture or stretch in every job. It does not keep the bytes alive."""
    return hash(tuple(one.content for one in ref.files)), ref.options.video_start, ref.options.video_end


def thumbnail(ref: MediaRef, reach: Reach) -> str:
    """Empty if the media cannot be read. The policy has no downloads, so no URL is fetched."""
    try:
        image = modality_of(ref).preview(ref, MediaPolicy(reach))
    except InvalidRowError:
        return ""
    image.thumbnail(PAGE_SIZE if ref.page else THUMBNAIL_SIZE)
    image.save(buffer := io.BytesIO(), "WEBP", quality=65)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def link_to(url: str) -> str:
    """Without the parts that may hold a secret, as a report gets passed around. Empty unless it is http(s)."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port is None else f":{parts.port}"
    except ValueError:  # as when a password has a slash
        return ""
    if parts.scheme not in ("http", "https") or not (host := parts.hostname):
        return ""
    link = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}{parts.path}"
    return link if len(link) <= LONGEST_NAME else ""


def _clock(seconds: Fraction | int) -> str:
    minutes, thousandths = divmod(round(seconds * 1000), 60_000)
    start = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{start}:{thousandths / 1000:06.3f}".rstrip("0").rstrip(".")
