"""The program that holds PDFium, which is not thread-safe, and which a page can hang or crash.

It opens no document itself. It asks its parent for the bytes, so it reads them from wherever the parent can.
"""

import ctypes
import io
import math
import os
import resource
import signal
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

MAX_MEMORY_BYTES = 4 << 30
BUFFER_BYTES = 256 << 10
# PDFium keeps what it has parsed of a document, so it is opened anew after so many calls.
CALLS_A_DOCUMENT = 64
ENCRYPTED = {raw.FPDF_ERR_PASSWORD: "it is encrypted, and needs a password", raw.FPDF_ERR_SECURITY: "it is encrypted"}
WHITE = (255, 255, 255, 255)


class ParentsFile(io.RawIOBase):
    def __init__(self, parent: Connection, size: int) -> None:
        self._parent, self._size, self._position = parent, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            self._parent.send(("read", (self._position, len(buffer))))
            data = self._parent.recv_bytes()
        except (EOFError, OSError):  # PDFium would go on without the bytes
            os._exit(0)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def opened(parent: Connection, size: int) -> Any:
    try:
        document = pdfium.PdfDocument(io.BufferedReader(ParentsFile(parent, size), BUFFER_BYTES))
    except pdfium.PdfiumError as error:
        raise ValueError(ENCRYPTED.get(error.err_code, "it is a PDF that is damaged, cut off or empty")) from None
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only ask for another viewer
        raise ValueError("it is an XFA form, which only Adobe's viewers show; print it to a plain PDF")
    document.init_forms()  # before any page is loaded, or filled-in fields are missing
    if document.formenv:  # viewers tint the fields to be filled in, which is no part of the page
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
    return document


def size(page: Any) -> tuple[float, float]:
    """In points, after the page's rotation."""
    width, height = page.get_size()
    if not 0 < width * height < math.inf:
        raise ValueError("it has no size")
    return width, height


def text(page: Any) -> str:
    with closing(page.get_textpage()) as layer:
        # PDFium marks a hyphen at the end of a line with a control character, and joins the lines.
        return str(layer.get_text_bounded()).replace("\r\n", "\n").replace("\x02", "-\n").replace("\0", "")


def pixels(page: Any, width: int, height: int) -> bytes:
    """RGBX. The wrapper's own `render` takes only a scale, and a model wants exact sides."""
    with closing(pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx, rev_byteorder=True)) as bitmap:
        bitmap.fill_rect(WHITE, 0, 0, width, height)
        arguments = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(*arguments)
        if page.formenv:
            raw.FPDF_FFLDraw(page.formenv, *arguments)
        return ctypes.string_at(bitmap.buffer, len(bitmap.buffer))


def main(parent: Connection) -> None:
    with suppress(ValueError):  # there is a lower limit, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    document: Any = None
    page: Any = None
    held, number, calls = "", 0, 0
    while True:
        digest, file_bytes, limit_s, operation, wanted, *arguments = parent.recv()
        # This timer counts processor time, so neither a slow store nor a busy machine is taken for a hang.
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        try:
            if not digest or digest != held or calls >= CALLS_A_DOCUMENT:
                if document is not None:
                    document.close()
                held, number, calls, document = "", 0, 0, None
                document, held = opened(parent, file_bytes), digest
            if wanted and wanted != number:
                if number:
                    page.close()
                number = 0
                page, number = document[wanted - 1], wanted
            calls += 1
            functions: dict[str, Any] = {"size": size, "text": text, "pixels": pixels}
            reply = "done", functions[operation](page, *arguments) if wanted else len(document)
        except (pdfium.PdfiumError, ValueError) as error:
            reply = "failed", str(error) if isinstance(error, ValueError) else "it is damaged"
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(reply)


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # the parent has gone. Closing a document could ask it for more bytes
        os._exit(0)
