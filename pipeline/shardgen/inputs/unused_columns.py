"""Finding the columns that a job only carries, although they look as if the model were meant to get them."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers.base import folded, is_reserved, python_values
from shardgen.inputs.sources import media_kind
from shardgen.records import MEDIA_FIELDS

MEDIA_NAME = re.compile(
    r"(image|img|photo|picture|video|clip)s?(_?(path|url|uri|link|file|bytes|name)s?)?|file_name|jpe?g|png|webp|mp4"
)
MEDIA_WORD = re.compile("image|img|photo|picture|thumb|video", re.IGNORECASE)
NUMBERED = re.compile(r"(image|img|video)_?(\d+|[a-d])")
URL_NAME = re.compile(r"(url|uri|link)s?")
REQUEST_NAME = re.compile(
    r"tools|functions|audios?|system_(prompt|message)|max_(completion_|output_)?tokens|response_format"
    r"|video_(start|end)|chat_template_kwargs|instructions|history|conversations|max_pixels|nframes"
)
MEDIA_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....(WEBP|AVI )|....ftyp|\x1a\x45\xdf\xa3", re.DOTALL)
SAMPLED_ROWS = 256


class ColumnWarning(NamedTuple):
    event: str
    text: str
    columns: list[str] | None = None


def warnings_of_unused(
    source: str, schema: pa.Schema, columns: Columns, first_rows: Callable[[list[str]], list[dict[str, Any]]]
) -> Iterator[ColumnWarning]:
    """`first_rows` reads a few rows of the given columns."""
    used, names = columns.used(schema), [name for name in schema.names if not is_reserved(name)]
    is_overruled = columns.has_default_prompt and "prompt" not in columns.fields
    unused = [
        name
        for name in names
        if name not in used and (REQUEST_NAME.fullmatch(folded(name)) or (is_overruled and name == "prompt"))
    ]
    if unused:
        text = f"{source} has columns that are only carried, and do not reach the model: {', '.join(unused)}"
        yield ColumnWarning("columns_unused", text, unused)
    has_prompts, media = columns.present(schema, "prompt", "messages"), columns.present(schema, *MEDIA_FIELDS)
    if any(map(is_reserved, media)):  # its layout says which the media is
        return
    others = [name for name in names if name not in columns.fields.values()]
    rows = first_rows(others + media) if others else []
    takes_video = bool(columns.present(schema, "video", "videos"))

    def is_left_out(name: str, row: dict[str, Any]) -> bool:
        """Beside a row's media, another column mostly says where that came from."""
        if not (kind := _media_kind(row.get(name), bool(MEDIA_WORD.search(name)))):
            return False
        is_more = NUMBERED.fullmatch(folded(name)) or (kind == "video" and not takes_video)
        return bool(is_more) or not any(row.get(column) for column in media)

    likely = [name for name in others if any(is_left_out(name, row) for row in rows)]
    # Crawled pictures' URLs often have no suffix. A row with a prompt of its own is likelier to just cite a page.
    for pattern in [] if media else [MEDIA_NAME] if has_prompts else [MEDIA_NAME, URL_NAME]:
        likely += [name for name in others if pattern.fullmatch(folded(name)) and name not in likely]
    if likely:
        text = (
            f"the model does not see what the column {likely[0]} of {source} holds or points to; "
            f"if that is media, give --image-column {likely[0]} or --video-column {likely[0]}"
        )
        yield ColumnWarning("media_column_unused", text, likely)
    if not columns.in_templates and not has_prompts and not media:
        yield ColumnWarning(
            "same_prompt_for_all",
            f"every row of {source} gets the same prompt and no media; it has the columns {', '.join(names)}. "
            "Is --image-column or --video-column missing?",
        )


def first_rows_of(file: InputFile, names: list[str]) -> list[dict[str, Any]]:
    with suppress(BadJobError, StopIteration), closing(file.batches()) as batches:
        batch = next(batches)[1].slice(0, SAMPLED_ROWS)
        values = {name: python_values(batch[name]) for name in names if name in batch.schema.names}
        return [{name: column[row] for name, column in values.items()} for row in range(len(batch))]
    return []


def _media_kind(value: Any, any_url_counts: bool) -> str | None:
    if isinstance(value, list | dict):
        inner = (list(value.values()) if isinstance(value, dict) else value)[:4]
        return next(filter(None, (_media_kind(one, any_url_counts) for one in inner)), None)
    if isinstance(value, bytes):
        return "image" if MEDIA_BYTES.match(value) else None
    if not isinstance(value, str):
        return "image" if type(value).__module__.startswith("PIL.") else None
    if value.startswith(("data:image/", "data:video/")):
        return value[5:10]
    path = value[:2000].partition("?")[0].rstrip('"]')
    is_url = any_url_counts and value.startswith(("http://", "https://"))
    return (media_kind(path) if path.count(" ") < 3 else None) or ("image" if is_url else None)
