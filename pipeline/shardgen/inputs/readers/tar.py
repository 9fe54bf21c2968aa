"""The samples of a WebDataset tar, read as a stream. A member's name is only ever a name, and never a path."""

import re
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from shardgen.errors import BadJobError, is_transient, one_line
from shardgen.inputs.readers.base import STORE_BUFFER_BYTES
from shardgen.inputs.readers.text import CODECS, suffix_of
from shardgen.stores.location import Location

# A key runs up to the first dot of the file's name.
MEMBER_NAME = re.compile(r"(?P<key>(?:.*/)?[^./][^./]*)\.(?P<field>[^/]+)", re.DOTALL)
MAX_SAMPLE_BYTES = 2**30
DISK_BUFFER_BYTES = 32 << 10  # so that skipping a picture does not read it
RECORD_BYTES = 10240  # to which writers pad the end, unless they are told otherwise
END_BLOCK = bytes(tarfile.BLOCKSIZE)


class DamagedTarError(BadJobError):
    """The samples before the damage have been read."""


class Member(NamedTuple):
    field: str  # in lower case, such as jpg or seg.png
    header: tarfile.TarInfo
    data: bytes | None  # None if it was not wanted, or its sample is too large


class Sample(NamedTuple):
    key: str
    members: list[Member]

    def has_text(self, field: str) -> bool:
        return any(member.field == field.lower() and (member.data or b"").strip() for member in self.members)


def is_tar(name: str) -> bool:
    return suffix_of(name) in (".tar", ".tgz")


def codec_of(name: str) -> str | None:
    return (CODECS | {".tgz": "gzip"}).get(PurePosixPath(name.lower()).suffix)


def read_samples(
    location: Location,
    size: int,
    wanted: Callable[[str], bool] = bool,
    piece_bytes: int = STORE_BUFFER_BYTES,
    on_link: Callable[[str], object] = str,
) -> Generator[Sample, None, None]:
    """`wanted` says by its field whether to read a member. A sample is yielded only once it is known to be whole."""
    sample, held = Sample("", []), 0
    with (
        _damage_named(location),
        location.in_pieces(size, piece_bytes if location.origin else DISK_BUFFER_BYTES) as file,
    ):
        stream = _Forward(file, codec_of(location.name))
        for header, read in _members(stream):
            name = MEMBER_NAME.fullmatch(header.name)
            if name and (header.islnk() or header.issym()):
                on_link(header.name)
            if not header.isreg() or not name or re.match("__.*__(/|$)", header.name):
                continue
            if name["key"] != sample.key:
                yield from [sample] * bool(sample.members)
                sample, held = Sample(name["key"], []), 0
            field, held = name["field"].lower(), held + header.size
            sample.members.append(Member(field, header, read() if held <= MAX_SAMPLE_BYTES and wanted(field) else None))
        _require_end(stream)
    yield from [sample] * bool(sample.members)


def _members(stream: "_Forward") -> Iterator[tuple[tarfile.TarInfo, Callable[[], bytes]]]:
    with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:  # type: ignore[arg-type]
        while header := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            yield header, lambda header=header: archive.extractfile(header).read()  # type: ignore[misc, union-attr]


def _require_end(stream: "_Forward") -> None:
    """tarfile takes any header that it cannot read for the end."""
    if stream.last != END_BLOCK:
        raise ValueError("it is cut off" if len(stream.last) < len(END_BLOCK) else "a member's header is damaged")
    start = stream.tell()
    while data := stream.read(1 << 20):
        if data.count(0) < len(data):
            raise ValueError("it goes on after its end mark; if tars were joined, use tar --concatenate")
    # A download that has reserved its file's size ends in zeros too.
    if (zeros := stream.tell() - start) > RECORD_BYTES + len(END_BLOCK) and stream.tell() % (
        1 << (zeros - 1).bit_length()
    ):
        raise ValueError("it is cut off, and ends in zeros")


@contextmanager
def _damage_named(location: Location) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, pa.ArrowException, OSError, ValueError, RecursionError) as error:
        if is_transient(error) or isinstance(error, BadJobError):
            raise
        reason = "it is cut off" if "unexpected end" in str(error) else one_line(str(error))
        raise DamagedTarError(f"cannot read {location} as a tar: {reason}") from error


class _Forward:
    """A stream that only moves forwards, which is all that a compressed one can. It remembers its last header."""

    def __init__(self, file: IO[bytes], codec: str | None) -> None:
        self._file: Any = pa.CompressedInputStream(pa.PythonFile(file, "r"), codec) if codec else file
        self._is_plain, self._position = not codec, 0
        self.last: bytes = b""

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_SAMPLE_BYTES:
            raise ValueError("a member's header is damaged")
        data: bytes = self._file.read(size)
        self._position, self.last = self._position + len(data), data
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("a member's header is damaged")
        if self._is_plain:
            self._position = self._file.seek(position)
        while self._position < position and self.read(min(1 << 20, position - self._position)):
            pass
