"""What the readers of text share: compression, encodings, and making batches of parsed rows."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa

from shardgen.inputs.readers.base import (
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
    reserved: Mapping[str, str] = MappingProxyType({})  # its values in the reserved columns


def suffix_of(name: str) -> str:
    """In lower case, and without that of any compression."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in CODECS else path).suffix


def scan_text(location: Location, entry: Entry, scan: Callable[[str], Layout]) -> Layout:
    """`scan` reads the whole file in the encoding that it is given."""
    with _bytes(location, entry) as stream:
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
    if encoding == "utf-8-sig" or not _is_windows_1252(location, entry):
        return scan(f"{encoding}:surrogateescape")  # its damaged rows are invalid
    layout = scan("cp1252:surrogateescape")
    return replace(layout, remarks=["is not UTF-8, and is read as Windows-1252", *layout.remarks])


@contextmanager
def lines_of(location: Location, entry: Entry, encoding: str) -> Iterator[Iterator[str]]:
    """Whichever way they end in the file, they end in a line feed here."""

    def lines(text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters; give media as paths")
            # Joined files keep their marks, and DOS tools end with Ctrl-Z.
            yield line.removeprefix("\ufeff") if line.endswith("\n") else line.strip("\ufeff\x1a\0")

    codec, _, errors = encoding.partition(":")
    with _bytes(location, entry) as stream:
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
    for name in {name for row in rows for name in row.reserved}:
        columns[name] = pa.array([row.reserved.get(name) for row in rows], pa.string())
    return pa.record_batch(columns | {PROBLEM: pa.array(problems, pa.string())})


def _is_windows_1252(location: Location, entry: Entry) -> bool:
    """Decides between Windows-1252 and damaged UTF-8. Other code pages cannot be told apart, and are refused."""
    valid_lines = invalid_bytes = bytes_in_runs = 0
    with lines_of(location, entry, "utf-8:surrogateescape") as lines:
        for line in filterfalse(str.isascii, lines):
            invalid = len(UNDECODED.findall(line))
            valid_lines, invalid_bytes = valid_lines + (not invalid), invalid_bytes + invalid
            # Western languages have their accents between plain letters, and other alphabets come in runs.
            bytes_in_runs += sum(map(len, re.findall("[^\0-\x7f]{3,}", line))) if invalid else 0
            if invalid_bytes > 100_000:
                break
    if bytes_in_runs > invalid_bytes / 2 and not valid_lines:
        raise ValueError("it is in a code page other than UTF-8, UTF-16 and Windows-1252; save it as UTF-8")
    return not valid_lines or valid_lines * 20 < invalid_bytes


@contextmanager
def _bytes(location: Location, entry: Entry) -> Iterator[IO[bytes]]:
    codec = CODECS.get(PurePosixPath(location.name).suffix.lower())
    with location.in_pieces(entry.size, buffer_bytes(location)) as stream:
        yield pa.CompressedInputStream(pa.PythonFile(stream, "r"), codec) if codec else stream
