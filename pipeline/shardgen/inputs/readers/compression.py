"""Compressed files, which are known by their names' endings."""

import lzma
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
TAR_CODECS = {".tgz": "gzip", ".tzst": "zstd", ".tbz2": "bz2", ".txz": "xz"}
DAMAGE = (pa.ArrowException, lzma.LZMAError, EOFError, OSError, ValueError)  # what a damaged file raises


def suffix_of(name: str) -> str:
    """In lower case, and without that of any compression."""
    path = PurePosixPath(name.lower())
    return ".tar" if path.suffix in TAR_CODECS else (path.with_suffix("") if path.suffix in CODECS else path).suffix


def codec_of(name: str) -> str | None:
    return (CODECS | TAR_CODECS).get(PurePosixPath(name.lower()).suffix)


def decompressed(stream: IO[bytes], codec: str | None) -> Any:
    if codec == "xz":  # which Arrow lacks
        return lzma.LZMAFile(stream)
    return pa.CompressedInputStream(pa.PythonFile(stream, "r"), codec) if codec else stream


def compressing(stream: Any, codec: str | None) -> Any:
    if codec == "xz":
        return lzma.LZMAFile(stream, "w", preset=1)  # media gains nothing from more
    return pa.CompressedOutputStream(pa.PythonFile(stream, "w"), codec) if codec else stream
