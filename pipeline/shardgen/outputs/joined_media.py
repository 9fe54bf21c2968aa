"""A row's media in one form, whatever form its input had: as Arrow values that `parse_media` reads back."""

import base64
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardgen.errors import is_utf8
from shardgen.media.reach import UNTIDY_URL
from shardgen.stores.location import URL, Location, Stores
from shardgen.types.media import MediaOptions, MediaRef

FILE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
OPTIONS = {option.name: pa.float64() for option in fields(MediaOptions)}
# The frames of a clip that is given as pictures are its `url`, as in a message.
MEDIA_TYPE = pa.list_(pa.struct([*FILE, *OPTIONS.items(), ("url", pa.list_(FILE))]))

MediaValue = dict[str, Any]


def media_value(ref: MediaRef, stores: Stores) -> MediaValue:
    """Its path is absolute, so it does not matter which folder the reader starts from."""
    options = {name: float(one) if isinstance(one, Fraction) else one for name, one in asdict(ref.options).items()}
    return options | ({"url": [_file(frame, stores) for frame in ref.frames]} if ref.frames else _file(ref, stores))


def digest_of_media(values: Sequence[MediaValue]) -> str:
    """Of what the row itself holds. Files are left out, as each answer has a digest of those that it read."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr([(name, value[name]) for name in sorted(OPTIONS) if value.get(name)]).encode())
        for file in value.get("url") or [value]:
            digest.update(hashlib.sha256(file["bytes"] or b"").digest())
    return digest.hexdigest()


def path_text(location: Location) -> str:
    """Only a URL can spell a name that is not UTF-8."""
    return str(location) if is_utf8(location.path) else Path(location.path).as_uri()


def _file(ref: MediaRef, stores: Stores) -> MediaValue:
    data, path = ref.data, ref.path
    if isinstance(data, str):
        text, data = data, data.encode(errors="replace")  # what is no base64 fails where it is decoded
        with suppress(ValueError):
            data = base64.urlsafe_b64decode(text + "==")
    elif data is None and path and not (URL.fullmatch(path) or UNTIDY_URL.fullmatch(path)):
        folder = stores.at(os.fspath(ref.folder))
        path = path_text(Location("", path, stores) if path.startswith("/") else folder / path)
    return {"bytes": data, "path": path}
