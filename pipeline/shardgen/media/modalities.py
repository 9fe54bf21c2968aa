"""The kinds of media. docs/development/extending.md says how to add one."""

import base64
import posixpath
import re
from contextlib import suppress

from shardgen.media.audio import AUDIO
from shardgen.media.document import DOCUMENT
from shardgen.media.image import IMAGE
from shardgen.media.modality import Modality
from shardgen.media.signatures import OTHER_MEDIA
from shardgen.media.video import VIDEO
from shardgen.types.media import MediaRef

MODEL_MODALITIES = {modality.name: modality for modality in (IMAGE, VIDEO, AUDIO)}  # those that a model gets
MODALITIES = MODEL_MODALITIES | {DOCUMENT.name: DOCUMENT}

MEDIA_FIELDS = tuple(column for modality in MODALITIES.values() for column in modality.columns)  # of a `Request`
BY_SUFFIX = {suffix: name for name, modality in MODALITIES.items() for suffix in modality.suffixes}
# Also those that no model here takes, so that a column of them is noticed.
SIGNATURES = {name: modality.signature for name, modality in MODALITIES.items()} | OTHER_MEDIA
# No path is so long without a dot.
BASE64 = re.compile(r"[\w+/\r\n-]{48,}={0,2}\s*", re.ASCII)
TIFF_SUFFIXES, TIFF_STARTS = (".tif", ".tiff"), (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", "SUkqA", "TU0AK")


def modality_of(ref: MediaRef) -> Modality:
    """That which decodes it."""
    return DOCUMENT if ref.page else MODALITIES[ref.modality]


def is_tiff(value: object) -> bool:
    """By its name, or by its first bytes, which may be in base64."""
    if isinstance(value, str) and value[:4096].partition("?")[0].lower().endswith(TIFF_SUFFIXES):
        return True
    return isinstance(value, str | bytes) and value[: 5 if isinstance(value, str) else 4] in TIFF_STARTS


def media_kind(name: str) -> str | None:
    return BY_SUFFIX.get(posixpath.splitext(name)[1].lower())


def kind_of_bytes(data: bytes) -> str | None:
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def kind_of_base64(text: str) -> str | None:
    with suppress(ValueError):
        if BASE64.fullmatch(text[:1024]):
            return kind_of_bytes(base64.urlsafe_b64decode(text[:48]))
    return None
