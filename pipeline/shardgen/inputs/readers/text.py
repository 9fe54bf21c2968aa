"""What the readers of text share: encodings, and making batches of parsed rows."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import filterfalse, islice
from types import MappingProxyType
from typing import IO, Any, NamedTuple, TypeVar

import chardet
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
from shardgen.inputs.readers.compression import codec_of, decompressed
from shardgen.media.signatures import other_format
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

Raw = TypeVar("Raw")
MAX_LINE_CHARACTERS = 2**28
UNDECODED = re.compile("[\ud800-\udfff]")
HEAD_BYTES = 4096
SAMPLED_LINES, SAMPLED_LINE_BYTES = 1000, 2000
# What spreadsheets and editors save, where they do not save Unicode.
CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)), "gb18030", "big5", "euc_jp"]
CODE_PAGES += ["iso8859-2", "koi8-r", "mac_roman"]
RARE = ("MacRoman", "ISO-8859-2", "KOI8-R", "EUC-JP")  # these lose a tie, as few programs still write them
TIED = 0.98  # of the likeliest code page's score


class Parsed(NamedTuple):
    values: dict[str, Any]
    characters: int
    problem: str | None = None
    reserved: Mapping[str, str] = MappingProxyType({})  # its values in the reserved columns


def scan_text(location: Location, entry: Entry, named: str | None, scan: Callable[[str], Layout]) -> Layout:
    """`scan` reads the whole file in the encoding that it is given. `named` is that of --encoding."""
    with _bytes(location, entry) as stream:
        head = stream.read(HEAD_BYTES)
    if form := other_format(head):
        raise ValueError(f"it is {form}")
    encoding: str = json.detect_encoding(head)  # by a byte-order mark or by zeros, which leave no doubt
    encoding = named if named and encoding == "utf-8" else encoding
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
        if encoding.startswith(("utf-16", "utf-32")):
            raise ValueError(f"it is {encoding.upper()} that is cut off or damaged") from None
    if encoding != "utf-8" or named or not (code_page := _code_page(location, entry, head)):
        return scan(f"{encoding}:surrogateescape")  # its damaged rows are invalid
    layout = scan(f"{code_page}:surrogateescape")
    return replace(layout, remarks=[f"is not UTF-8, and is read as {code_page}", *layout.remarks])


@contextmanager
def text_of(location: Location, entry: Entry, encoding: str) -> Iterator[IO[str]]:
    codec, _, errors = encoding.partition(":")
    with _bytes(location, entry) as stream:
        yield io.TextIOWrapper(stream, codec, errors or "strict")


@contextmanager
def lines_of(location: Location, entry: Entry, encoding: str) -> Iterator[Iterator[str]]:
    """Whichever way they end in the file, they end in a line feed here."""

    def lines(text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters; give media as paths")
            # Joined files keep their marks, and DOS tools end with Ctrl-Z.
            yield line.removeprefix("\ufeff") if line.endswith("\n") else line.strip("\ufeff\x1a\0")

    with text_of(location, entry, encoding) as text:
        yield lines(text)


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
                    problems[index] = (
                        problems[index]
                        or f"the row's {field.name} is not valid UTF-8, or the file has another --encoding"
                    )
            columns[field.name] = pa.array(values, field.type)
    for name in {name for row in rows for name in row.reserved}:
        columns[name] = pa.array([row.reserved.get(name) for row in rows], pa.string())
    return pa.record_batch(columns | {PROBLEM: pa.array(problems, pa.string())})


def _code_page(location: Location, entry: Entry, head: bytes) -> str | None:
    """None for UTF-8 that has some damaged lines, which a code page would garble the others to explain."""
    with lines_of(location, entry, "utf-8:surrogateescape") as lines:
        sample = [_around_accent(line) for line in islice(filterfalse(str.isascii, lines), SAMPLED_LINES)]
    if 10 * sum(not UNDECODED.search(line) for line in sample) >= len(sample):
        return None
    data = b"\n".join([*filter(bytes.isascii, head.splitlines()[:2]), "".join(sample).encode(errors="surrogateescape")])
    found = chardet.detect_all(data, ignore_threshold=True, include_encodings=CODE_PAGES)
    best = [one["encoding"] or "cp1252" for one in found if one["confidence"] >= TIED * found[0]["confidence"]]
    first, *others = [name for name in best if name not in RARE] or best
    for other in others:
        if data.decode(other, "replace") != data.decode(first, "replace"):
            raise ValueError(f"it may be in either of two code pages; add --encoding {first} or --encoding {other}")
    return first


def _around_accent(line: str) -> str:
    """A line may be long, as with base64 in it. It is cut between words, which no character spans."""
    if len(line) <= SAMPLED_LINE_BYTES:
        return line
    return " ".join(islice(filterfalse(str.isascii, line.split(" ")), SAMPLED_LINE_BYTES // 10)) + "\n"


@contextmanager
def _bytes(location: Location, entry: Entry) -> Iterator[IO[bytes]]:
    with location.in_pieces(entry.size, buffer_bytes(location)) as stream:
        yield decompressed(stream, codec_of(location.name))
