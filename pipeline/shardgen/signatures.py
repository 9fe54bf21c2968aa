"""Knowing media by its first bytes, also when those are written as base64."""

import base64
import re
from contextlib import suppress

# In the order in which they are tried.
SIGNATURES = {
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|\xff\x0a|....(JXL |jP  )"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1)",
    "sound": rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xfb\xf3]|....ftypM4A",
    "video": rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01\xba|G.{187}G.{187}G",
    "array": rb"\x93NUMPY",
    "document": rb"%PDF-",
}
# No path is so long without a dot.
BASE64 = re.compile(r"[\w+/\r\n-]{48,}={0,2}\s*", re.ASCII)


def kind_of_bytes(data: bytes) -> str | None:
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def kind_of_base64(text: str) -> str | None:
    with suppress(ValueError):
        if BASE64.fullmatch(text[:1024]):
            return kind_of_bytes(base64.urlsafe_b64decode(text[:48]))
    return None
