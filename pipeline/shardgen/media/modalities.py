"""The kinds of media. docs/development/extending.md says how to add one."""

import base64
import posixpath
import re
from contextlib import suppress

from shardgen.media.image import IMAGE
from shardgen.media.signatures import OTHER_MEDIA
from shardgen.media.video import VIDEO

MODALITIES = {modality.name: modality for modality in (IMAGE, VIDEO)}

MEDIA_FIELDS = tuple(column for modality in MODALITIES.values() for column in modality.columns)  # of a `Request`
BY_SUFFIX = {suffix: name for name, modality in MODALITIES.items() for suffix in modality.suffixes}
# Also those that no model here takes, so that a column of them is noticed.
SIGNATURES = {name: modality.signature for name, modality in MODALITIES.items()} | OTHER_MEDIA
# No path is so long without a dot.
BASE64 = re.compile(r"[\w+/\r\n-]{48,}={0,2}\s*", re.ASCII)


def media_kind(name: str) -> str | None:
    return BY_SUFFIX.get(posixpath.splitext(name)[1].lower())


def kind_of_bytes(data: bytes) -> str | None:
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def kind_of_base64(text: str) -> str | None:
    with suppress(ValueError):
        if BASE64.fullmatch(text[:1024]):
            return kind_of_bytes(base64.urlsafe_b64decode(text[:48]))
    return None
