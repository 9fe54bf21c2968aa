"""Finding a clip's file that is cut off, or that has another joined to it. FFmpeg reads a part of either, and stops."""

import io
import re
import struct
from typing import IO

CUT = "it is cut off: its header says that it is longer"
JOINED = "it is several files joined end to end; join them with ffmpeg's concat instead"
MATROSKA = b"\x1a\x45\xdf\xa3"
MAX_BOXES = 64
# Where a header has its file's size, and how that is packed.
STATED_SIZES = {
    "flv": (rb"\x08filesize\0(.{8})", ">d"),
    "asf": (rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", "<Q"),
}


def require_whole(stream: IO[bytes], form: str) -> None:
    """`form` is FFmpeg's name for the container."""
    position, size = stream.tell(), stream.seek(0, io.SEEK_END)

    def read(start: int, count: int) -> bytes:
        stream.seek(start)
        return stream.read(count)

    end, is_joined = size, False
    if "mp4" in form:
        end, kinds = 0, list[bytes]()
        # A fragmented file has a box for every few seconds, and reaching them all would read all of it.
        while len(kinds) < MAX_BOXES and re.fullmatch(rb"....[\w ]{4}.*", box := read(end, 16), re.DOTALL):
            length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
            if length < 8 or (end + length > size and box[4:8] not in (b"mdat", b"moof")):
                break
            end, kinds = end + length, [*kinds, box[4:8]]
        is_joined = kinds.count(b"moov") > 1
    elif "matroska" in form:
        head = read(0, 256)
        segment = _element_end(head, 0) or 0
        end = _element_end(head, segment) or size
        is_joined = read(end, 4) == MATROSKA
    elif form == "avi" and (length := int.from_bytes(read(4, 4), "little")) not in (0, 2**32 - 1):
        end = 8 + length
        is_joined = re.fullmatch(rb"RIFF....AVI ", read(end + end % 2, 12), re.DOTALL) is not None
    elif form in STATED_SIZES and (stated := re.search(STATED_SIZES[form][0], read(0, 4096), re.DOTALL)):
        end = int(struct.unpack(STATED_SIZES[form][1], stated[1])[0]) or size
        is_joined = end < size and read(end, 4)[:3] == read(0, 3)
    stream.seek(position)
    if end > size or is_joined:
        raise ValueError(JOINED if is_joined else CUT)


def _element_end(head: bytes, start: int) -> int | None:
    """Of a Matroska element whose id has four bytes. None if it has no length, as in a live recording."""
    width = 9 - int.from_bytes(head[start + 4 : start + 5]).bit_length()
    length = int.from_bytes(head[start + 4 : start + 4 + width]) & (unknown := (1 << 7 * width) - 1)
    return None if length == unknown or width > 8 else start + 4 + width + length
