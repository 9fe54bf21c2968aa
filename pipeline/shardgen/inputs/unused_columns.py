"""Finding the columns that a job only carries, although they look as if the model were meant to get them."""

import re
from contextlib import closing, suppress
from typing import Any

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers.base import folded, python_values
from shardgen.inputs.sources import media_kind

MEDIA_NAME = re.compile(
    r"(image|img|photo|picture|video|clip)s?(_?(path|url|uri|link|file|bytes|name)s?)?|file_name|jpe?g|png|webp|mp4"
)
URL_NAME = re.compile(r"(url|uri|link)s?")
REQUEST_NAME = re.compile(
    r"tools|functions|audios?|system_(prompt|message)|max_(completion_|output_)?tokens|response_format"
    r"|video_(start|end)|chat_template_kwargs"
)
MEDIA_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....(WEBP|AVI )|....ftyp|\x1a\x45\xdf\xa3", re.DOTALL)
SAMPLED_ROWS = 32


def like_requests(file: InputFile, columns: Columns) -> list[str]:
    used = columns.used(file.schema)
    return [name for name in file.schema.names if REQUEST_NAME.fullmatch(folded(name)) and name not in used]


def like_media(file: InputFile, columns: Columns) -> list[str]:
    """By their first values, and then by their names."""
    names = [name for name in file.schema.names if name not in columns.fields.values()]
    found = []
    with suppress(BadJobError, StopIteration), closing(file.batches()) as batches:
        batch = next(batches)[1].slice(0, SAMPLED_ROWS)
        found = [name for name in names if any(map(_is_media, python_values(batch[name])))]
    # Crawled pictures' URLs often have no suffix. A row with a prompt of its own is likelier to just cite a page.
    patterns = [MEDIA_NAME] if columns.present(file.schema, "prompt", "messages") else [MEDIA_NAME, URL_NAME]
    named = [name for pattern in patterns for name in names if pattern.fullmatch(folded(name))]
    return list(dict.fromkeys(found + named))


def _is_media(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_media, (list(value.values()) if isinstance(value, dict) else value)[:4]))
    if isinstance(value, bytes):
        return bool(MEDIA_BYTES.match(value))
    if not isinstance(value, str):
        return False
    path = value[:2000].partition("?")[0].rstrip('"]')
    return value.startswith(("data:image/", "data:video/")) or (path.count(" ") < 3 and bool(media_kind(path)))
