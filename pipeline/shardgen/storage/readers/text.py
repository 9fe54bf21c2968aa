"""What the readers of text share: compression, encodings, and making batches of parsed rows."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa

from shardgen.storage.readers.base import (
    BATCH_BYTES,
    BATCH_ROWS,
    PROBLEM,
    Batches,
    Cursor,
    Layout,
    buffer_bytes,
)
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

Raw = TypeVar("Raw")
CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
MAX_LINE_CHARACTERS = 2**28
UNDECODED = re.compile("[\ud800-\udfff]")
HEAD_BYTES = 4096
NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV UTF-8",
    b"\x1f\x8b": "compressed; end its name with .gz",
    b"%PDF": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}


class Parsed(NamedTuple):
    values: dict[str, Any]
    characters: int
    problem: str | None = None


def suffix_of(name: str) -> str:
    """In lower case, and without that of any compression."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in CODECS else path).suffix


def scan_text(place: Location, entry: Entry, scan: Callable[[str], Layout]) -> Layout:
    """`scan` reads the whole file in the encoding that it is given."""
    with _bytes(place, entry) as stream:
        head = stream.read(HEAD_BYTES)
    if form := next((form for magic, form in NOT_TEXT.items() if head.startswith(magic)), None):
        raise ValueError(f"it is {form}")
    encoding = json.detect_encoding(head)
    start = head.decode(encoding, errors="ignore")
    if len(head) < HEAD_BYTES and not start.strip():
        return Layout(0, pa.schema([]), f"{entry.size}:blank", remarks=["has no rows"])
    if start.rstrip("\0").count("\0") > len(start) / 20 or not start.strip("\0"):
        raise ValueError("it is not text")
    if start.lstrip().lower().startswith(("<!doctype", "<html", "<?xml")):
        raise ValueError("it is an HTML or XML page")
    try:
        return scan(encoding)
    except UnicodeError:
        if not encoding.startswith("utf-8"):
            raise ValueError(f"it is {encoding.upper()} that is cut off or damaged") from None
    if encoding == "utf-8-sig" or not _is_windows_1252(place, entry):
        return scan(f"{encoding}:surrogateescape")  # its damaged rows are invalid
    layout = scan("cp1252:surrogateescape")
    return replace(layout, remarks=["is not UTF-8, and is read as Windows-1252", *layout.remarks])


@contextmanager
def lines_of(place: Location, entry: Entry, encoding: str) -> Iterator[Iterator[str]]:
    """Whichever way they end in the file, they end in a line feed here."""

    def lines(text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters; give media as paths")
            # Joined files keep their marks, and DOS tools end with Ctrl-Z.
            yield line.removeprefix("\ufeff") if line.endswith("\n") else line.strip("\ufeff\x1a\0")

    codec, _, errors = encoding.partition(":")
    with _bytes(place, entry) as stream:
        yield lines(io.TextIOWrapper(stream, codec, errors or "strict"))


def batches_of(rows: Iterable[Raw], parse: Callable[[Raw], Parsed], schema: pa.Schema, cursor: Cursor) -> Batches:
    """Rows before the cursor are not parsed."""
    held: list[Parsed] = []
    characters = number = 0
    for number, row in enumerate(rows, 1):
        if held or number > cursor():
            held.append(parse(row))
            characters += held[-1].characters
            if len(held) == BATCH_ROWS or characters > BATCH_BYTES:
                yield number - len(held), _batch(held, schema)
                held, characters = [], 0
    if held:
        yield number - len(held), _batch(held, schema)


def _batch(rows: list[Parsed], schema: pa.Schema) -> pa.RecordBatch:
    problems, columns = [row.problem for row in rows], {}
    for field in schema:
        values = [row.values.get(field.name) for row in rows]
        try:
            columns[field.name] = pa.array(values, field.type)
        except UnicodeError:
            for index, value in enumerate(values):
                if value and UNDECODED.search(value):
                    values[index] = UNDECODED.sub("\ufffd", value)
                    problems[index] = problems[index] or f"the row's {field.name} is not valid UTF-8"
            columns[field.name] = pa.array(values, field.type)
    return pa.record_batch(columns | {PROBLEM: pa.array(problems, pa.string())})


def _is_windows_1252(place: Location, entry: Entry) -> bool:
    """Or else it is UTF-8 with some damage. Other code pages cannot be told apart, and are refused."""
    sound = unsound = in_runs = 0
    with lines_of(place, entry, "utf-8:surrogateescape") as lines:
        for line in lines:
            if not line.isascii():
                bad = len(UNDECODED.findall(line))
                sound, unsound = sound + (not bad), unsound + bad
                # Western languages have their accents between plain letters.
                in_runs += sum(map(len, re.findall("[^\0-\x7f]{3,}", line))) if bad else 0
            if unsound > 100_000:
                break
    if in_runs > unsound / 2 and not sound:
        raise ValueError("it is in a code page other than UTF-8, UTF-16 and Windows-1252; save it as UTF-8")
    return sound * 20 < unsound if sound else True


@contextmanager
def _bytes(place: Location, entry: Entry) -> Iterator[IO[bytes]]:
    codec = CODECS.get(PurePosixPath(place.name).suffix.lower())
    with place.in_pieces(entry.size, buffer_bytes(place)) as stream:
        yield pa.CompressedInputStream(pa.PythonFile(stream, "r"), codec) if codec else stream
