"""The samples of a WebDataset tar, read as a stream. A member's name is only ever a name, and never a path."""

import re
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import xxhash

from shardgen.errors import BadJobError, escaped, is_transient, one_line
from shardgen.inputs.readers.base import STORE_BUFFER_BYTES
from shardgen.inputs.readers.compression import DAMAGE, codec_of, decompressed, suffix_of
from shardgen.migration import Rules
from shardgen.stores.location import Location

# A key runs up to the first dot of the file's name.
MEMBER_NAME = re.compile(r"(?P<key>(?:.*/)?[^./][^./]*)\.(?P<field>[^/]+)", re.DOTALL)
MAX_SAMPLE_BYTES = 2**30
PIECE_BYTES = 16 << 20  # in which members are read. No header is as long
DISK_BUFFER_BYTES = 32 << 10  # so that skipping a picture does not read it
RECORD_BYTES = 10240  # to which writers pad the end, unless they are told otherwise
END_BLOCK = bytes(tarfile.BLOCKSIZE)


class DamagedTarError(BadJobError):
    """The samples before the damage have been read."""


class UnsortedTarError(DamagedTarError):
    pass


class Member(NamedTuple):
    field: str  # in lower case, such as jpg or seg.png
    header: tarfile.TarInfo
    data: bytes | None  # None if it was not kept, is a link, or its sample is too large


class TarSample(NamedTuple):
    key: str
    members: list[Member]
    digest: Any  # of its members' names and bytes. Output folders store what comes of it, so it must stay as it is

    def has_text(self, field: str) -> bool:
        own = (member for member in self.members if member.field == field.lower())
        return any(member.header.size if member.data is None else member.data.strip() for member in own)


def is_tar(name: str) -> bool:
    return suffix_of(name) == ".tar"


def read_samples(
    location: Location,
    size: int,
    is_read: Callable[[str], bool] = bool,
    is_kept: Callable[[str, int], bool] = lambda field, size: True,
    rules: Rules = Rules(),
    piece_bytes: int = STORE_BUFFER_BYTES,
) -> Generator[TarSample, None, None]:
    """By its field, a member is passed over, read only for the digest, or kept. Only whole samples are yielded."""
    sample, held, fields_of = TarSample("", [], None), 0, dict[int, frozenset[str]]()  # by each earlier key's hash
    field_sets: dict[frozenset[str], frozenset[str]] = {}  # so that equal ones are one object
    with (
        _damage_named(location),
        location.in_pieces(size, piece_bytes if location.origin else DISK_BUFFER_BYTES) as file,
    ):
        stream = _Forward(file, codec_of(location.name))
        for header, pieces in _members(stream):
            name, is_link = MEMBER_NAME.fullmatch(header.name), (header.islnk() or header.issym()) and rules.checks_tars
            if not (header.isreg() or is_link) or not name or re.match("__.*__(/|$)", header.name):
                continue
            field = name["field"].lower()
            if name["key"] != sample.key:
                if sample.members:
                    yield sample
                    fields = frozenset(member.field for member in sample.members)
                    fields_of[hash(sample.key)] = field_sets.setdefault(fields, fields)
                # A whole sample may come again. A member that its sample lacked has been parted from it.
                if rules.checks_tars and field not in fields_of.get(hash(name["key"]), [field]):
                    raise UnsortedTarError(
                        f"{location} is not sorted: {escaped(header.name):.100} is apart from the rest of its sample; "
                        "pack it with tar --sort=name"
                    )
                sample, held = TarSample(name["key"], [], xxhash.xxh3_128()), 0
            sample.digest.update(f"{header.name} {header.size}\n".encode(errors="surrogateescape"))
            held, data = held + header.size, None
            if held <= MAX_SAMPLE_BYTES and not is_link and is_read(field):
                kept, keeps = list[bytes](), is_kept(field, header.size)
                for piece in pieces:
                    sample.digest.update(piece)
                    kept.append(piece if keeps else b"")
                data = b"".join(kept) if keeps else None
            sample.members.append(Member(field, header, data))
        _require_end(stream)
    if sample.members:
        yield sample


def _members(stream: "_Forward") -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
    def pieces(header: tarfile.TarInfo) -> Iterator[bytes]:
        file: Any = archive.extractfile(header)
        for start in range(0, header.size, PIECE_BYTES):
            yield file.read(min(PIECE_BYTES, header.size - start))

    with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:  # type: ignore[arg-type]
        while header := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            yield header, pieces(header)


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
    except (tarfile.TarError, RecursionError, *DAMAGE) as error:
        if is_transient(error) or isinstance(error, BadJobError):
            raise
        reason = (
            "it is cut off" if "unexpected end" in str(error) or isinstance(error, EOFError) else one_line(str(error))
        )
        raise DamagedTarError(f"cannot read {location} as a tar: {reason}") from error


class _Forward:
    """A stream that only moves forwards, which is all that a compressed one can. It remembers its last header."""

    def __init__(self, file: IO[bytes], codec: str | None) -> None:
        self._file = decompressed(file, codec)
        self._is_plain, self._position = not codec, 0
        self.last: bytes = b""

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def read(self, size: int) -> bytes:
        if not 0 <= size <= PIECE_BYTES:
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
