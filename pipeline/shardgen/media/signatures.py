"""Knowing a file that cannot be read by its first bytes, so that a message can say what it is."""

import re

OTHER_MEDIA = {"array": rb"\x93NUMPY"}
# Downloads and checkouts leave these in the place of a table, a picture or a clip.
OTHER_FORMATS = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL picture, which needs `pip install pillow-jxl-plugin`, or is damaged",
    rb"%PDF": "a PDF, which belongs in the column document",
    rb"PK\x03\x04": "an Excel workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV UTF-8",
    rb"\x1f\x8b": "compressed; unpack it, or if it is a table, end its name with .gz",
    rb"v/1\x01": "an OpenEXR picture; convert it to PNG or TIFF",
    rb"#\?RADIANCE": "a Radiance HDR picture; convert it to PNG or TIFF",
    rb"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
    rb"#EXTM3U|ffconcat": "a playlist, and the files that it names are never opened",
}


def other_format(head: bytes) -> str | None:
    return next((name for start, name in OTHER_FORMATS.items() if re.match(start, head)), None)
