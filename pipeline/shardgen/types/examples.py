"""`--examples`: messages with their media inside them, so that a job depends on no other file."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from shardgen.errors import shown
from shardgen.values import read_json_file

MAX_BYTES = 32 << 20  # of one picture or clip
MEDIA_KEYS = ("image", "video", "audio", "image_url", "video_url", "audio_url", "url", "path", "bytes")


def read_examples(value: Any) -> Any:
    """From a JSON file, whose media paths start at its folder, or from a list."""
    folder = Path(value).parent if isinstance(value, str | os.PathLike) else Path()
    messages = read_json_file(value)
    if messages is not None and not (messages and isinstance(messages, list | tuple)):
        raise ValueError("must be a list of messages, each with a role and a content")
    return _inlined(messages, folder)


def _inlined(value: Any, folder: Path, is_media: bool = False) -> Any:
    if isinstance(value, Mapping):
        is_part = is_media or str(value.get("type")).removeprefix("input_").startswith(("image", "video", "audio"))
        return {key: _inlined(inner, folder, is_part and key in MEDIA_KEYS) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_inlined(inner, folder, is_media) for inner in value]
    if not is_media or not value or (isinstance(value, str) and value.startswith("data:")):
        return value
    return f"data:;base64,{base64.b64encode(_bytes_of(value, folder)).decode()}"


def _bytes_of(value: Any, folder: Path) -> bytes:
    if isinstance(value, bytes):
        return value
    if hasattr(value, "save"):  # a PIL image
        value.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if "://" in str(value):
        raise ValueError(f"names a URL, {shown(value):.200}; download it, and give its path")
    try:
        if (path := folder / str(value)).stat().st_size > MAX_BYTES:
            raise ValueError(f"names a file of over {MAX_BYTES >> 20} MiB, {path}")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"names media that cannot be read, {path}: {error.strerror}") from None


Examples = Annotated[list[Any] | None, BeforeValidator(read_examples)]
