"""Telling from a cell's value whether it holds media, and of which kind."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardgen.media.modalities import is_tiff, kind_of_base64, kind_of_bytes, media_kind
from shardgen.types.cells import has_value, media_values


class Media(NamedTuple):
    kind: str  # empty for a URL that does not say
    path: str | None = None  # if it is a file's
    is_url: bool = False


def media_in(value: Any, depth: int = 0) -> Media | None:
    """The first picture, clip or the like that a cell holds or points to."""
    if isinstance(value, str) and value.startswith(("[", "{")) and (inner := media_values(value)) != [value]:
        value = inner
    if isinstance(value, Mapping) and "sampling_rate" in value and "array" in value:
        return Media("audio")
    if isinstance(value, list | tuple | Mapping):
        values = list(value.values() if isinstance(value, Mapping) else value)[:8] if depth < 6 else []
        found = (media for one in values if (media := media_in(one, depth + 1)))
        return next((media for media in found if media.kind or isinstance(value, list)), None)
    if isinstance(value, bytes):
        is_text = len(value) < 4096 and value.isascii()
        return Media(kind) if (kind := kind_of_bytes(value)) else media_in(value.decode()) if is_text else None
    if not isinstance(value, str):
        kind = (
            "image" if type(value).__module__.startswith("PIL.") else ("array" if getattr(value, "ndim", 0) > 2 else "")
        )
        return Media(kind) if kind else media_in(os.fspath(value)) if isinstance(value, os.PathLike) else None
    if inline := re.match(r"data:(?:(image|video|audio)/|application/pdf)", value):
        return Media(inline[1] or "document")
    if kind := kind_of_base64(value):
        return Media(kind)
    text = value[:4096].strip()
    is_url = bool(re.match(r"(?i)(https?:)?//\S+\.|https?://", text))
    name = (re.split("[?#]", text)[0] if is_url else text).lower()
    if "\n" in text or (text.count(" ") > 3 and not (is_url or "/" in text)):  # prose that ends in a file's name
        return None
    kind = "array" if name.endswith((".npy", ".npz")) else media_kind(name)
    kind = None if name.endswith((".ts", ".mts")) else kind  # far more often TypeScript
    return Media(kind or "", None, True) if is_url else Media(kind, text) if kind else None


def are_documents(cells: Iterable[Any]) -> bool:
    """A column of that name often holds an article's text, or says where that came from."""
    found = [(media_in(cell), has_parts(cell)) for cell in cells if has_value(cell)]
    count = sum(has_pages and media.kind != "audio" for media, has_pages in found if media)
    return 4 * count > len(found)  # any text may happen to look like a path


def has_parts(value: Any, depth: int = 0) -> bool:
    """Whether a cell holds or names a sound, a PDF or a TIFF, also inside messages."""
    if isinstance(value, str) and value.startswith(("[", "{")) and (inner := media_values(value)) != [value]:
        value = inner
    if isinstance(value, Mapping) and "audio" in str(value.get("type")):
        return True
    if isinstance(value, list | tuple | Mapping) and "sampling_rate" not in (
        value if isinstance(value, Mapping) else ()
    ):
        values = value.values() if isinstance(value, Mapping) else value
        return depth < 6 and any(has_parts(one, depth + 1) for one in values)
    media = media_in(value)
    return media is not None and (media.kind in ("audio", "document") or is_tiff(media.path or value))
