"""CSV and TSV as spreadsheets save them. Every cell is text, so that 007 stays 007."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from shardgen.errors import shown
from shardgen.inputs.readers.base import Batches, Cursor, Layout, ScanOptions, folded, read_as, signature_of_ends
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.text import (
    MAX_LINE_CHARACTERS,
    UNDECODED,
    Parsed,
    batches_of,
    lines_of,
    scan_text,
)
from shardgen.media.modalities import media_kind
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50

Record = tuple[int, list[str]]  # the line on which it starts, and its cells


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


class QuotingError(ValueError):
    pass


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    names = options.names

    def in_encoding(encoding: str) -> Layout:
        with lines_of(location, entry, encoding) as lines:
            header = _find_header(list(islice(lines, HEADER_WITHIN_LINES)), names, suffix_of(location.name))
        is_known = not set(map(folded, names)).isdisjoint(map(folded, header.cells))
        if not is_known and (value := next(filter(_is_media, header.cells), None)):
            raise ValueError(
                f"its first line has {shown(value):.80}, so it is no header; add one, with image or video above that"
            )
        dialect = {"encoding": encoding, "header": header, "names": _column_names(header.cells, names)}
        dialect["used"] = [name for name in names if name != "id"]
        try:
            return with_dialect(dialect | {"quoted": True})
        except QuotingError:
            if header.delimiter != "\t":
                raise
        return with_dialect(dialect | {"quoted": False})  # most programs that write TSV quote nothing

    def with_dialect(dialect: dict[str, Any]) -> Layout:
        rows, header = 0, dialect["header"]
        unused = {index for index, cell in enumerate(header.cells) if not cell.strip()}
        joined = list[int]()
        with lines_of(location, entry, dialect["encoding"]) as lines:
            for line, cells in _rows(lines, dialect):
                rows += 1
                unused -= {index for index in unused if index < len(cells) and cells[index].strip()}
                if not joined and _holds_other_rows(cells, header):
                    joined.append(line)
        if joined:
            raise QuotingError("a quoted cell holds whole rows")
        remarks = [f"has its header on line {header.line}, and what is above is not read"] if header.line > 1 else []
        schema = pa.schema({name: pa.string() for index, name in enumerate(dialect["names"]) if index not in unused})
        return Layout(rows, schema, signature_of_ends(location, entry), dialect, remarks)

    with read_as("CSV", location, entry):
        return scan_text(location, entry, options.encoding, in_encoding)


def is_table(lines: list[str], names: Sequence[str]) -> bool:
    """Whether a text's first lines have a header with one of `names`. A list of prompts may hold such a word too."""
    header = _find_header(lines, names, "")
    below = [len(cells) for line, cells in _records_in_head(lines, header.delimiter) if line > header.line]
    is_regular = 2 * below.count(len(header.cells)) > len(below) if len(header.cells) > 1 else header.line == 1
    is_plain = header.line == 1 and all(re.fullmatch(r"\w*", cell) for cell in header.cells)
    return not set(map(folded, names)).isdisjoint(map(folded, header.cells)) and (is_regular or is_plain)


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    names, delimiter = layout.dialect["names"], Header(*layout.dialect["header"]).delimiter
    schema = layout.schema if columns is None else pa.schema(map(layout.schema.field, columns))

    def parse(checked: tuple[Record, str | None]) -> Parsed:
        (line, cells), problem = checked
        if len(names) == 1:  # a list of prompts, whose commas are their own
            cells = [delimiter.join(cells)]
        elif any(map(str.strip, cells[len(names) :])):
            problem = (
                f"line {line} has {len(cells)} cells for {len(names)} columns; quote those that hold {delimiter!r}"
            )
        return Parsed(
            {name: cell or None for name, cell in zip(names, cells, strict=False)}, sum(map(len, cells)), problem
        )

    with read_as("CSV", location, entry), lines_of(location, entry, layout.dialect["encoding"]) as lines:
        yield from batches_of(_checked_for_breaks(_rows(lines, layout.dialect), layout.dialect), parse, schema, cursor)


def _checked_for_breaks(records: Iterator[Record], dialect: Mapping[str, Any]) -> Iterator[tuple[Record, str | None]]:
    """A line break that is not quoted cuts a row in two. In the first or last cell, one half has all of its cells."""
    names, header = dialect["names"], Header(*dialect["header"])
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())

    def is_piece(record: Record | None, column: str) -> bool:
        is_lone = record is not None and width > 1 and len(record[1]) == 1 and not record[1][0].strip().isdecimal()
        return is_lone and column in dialect["used"]

    before, record = None, next(records, None)
    for after in chain(records, [None]):
        if record is None:
            return
        (line, cells), problem = record, None
        if len(cells) < width:
            problem = f"line {line} has too few cells, {len(cells)} for {width} columns; is a line break not quoted?"
        elif is_piece(after, names[width - 1]) or is_piece(before, names[0]):
            problem = f"line {line} may be part of a row, as a line beside it has one cell; is a line break not quoted?"
        yield record, problem
        before, record = record, after


def _is_media(cell: str) -> bool:
    return cell.strip().startswith(("http://", "https://")) or (bool(media_kind(cell.strip())) and cell.count(" ") < 3)


def _holds_other_rows(cells: list[str], header: Header) -> bool:
    """In a TSV, a text that opens with a quote can run on to a later one that ends with one."""
    if header.delimiter != "\t" or len(header.cells) < 2 or not any("\n" in cell and "\t" in cell for cell in cells):
        return False
    lines = "\t".join(cells).split("\n")
    return all(line.count("\t") == len(header.cells) - 1 for line in lines)


def _rows(lines: Iterator[str], dialect: Mapping[str, Any]) -> Iterator[Record]:
    header = Header(*dialect["header"])
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])  # as in "a, b, c"
    style = {"skipinitialspace": is_spaced, "quoting": csv.QUOTE_MINIMAL if dialect["quoted"] else csv.QUOTE_NONE}
    below = _records(islice(lines, header.line - 1, None), header.line, delimiter=header.delimiter, **style)
    _, cells = next(below, (0, []))
    # Joined files repeat their header. Under a lone one, the same word may well be a row.
    return (record for record in below if record[1] != cells or len(cells) == 1)


def _records(lines: Iterable[str], line: int, **style: Any) -> Iterator[Record]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Strict, as a stray quote would silently swallow the rows after it.
    reader, first = csv.reader(lines, strict=True, **style), line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise QuotingError(
            f"the row on line {line} has a quote that is not closed or not doubled, or the file is cut off ({error})"
        ) from None


def _find_header(lines: list[str], names: Sequence[str], suffix: str) -> Header:
    """The line with the most of `names`. Failing that, the first that is as wide as the table below it."""
    asked, delimiters = set(map(folded, names)), "\t" + DELIMITERS if suffix in (".tsv", ".tab") else DELIMITERS
    if lines and lines[0].strip('\n"').lower().startswith("sep=") and len(stated := lines[0].strip('\n"')[4:]) == 1:
        lines, delimiters = ["\n", *lines[1:]], stated  # Excel's own hint
    best: tuple[tuple[int, ...], Header] | None = None
    for delimiter in delimiters:
        records = _records_in_head(lines, delimiter)
        width = max(Counter(len(cells) for _, cells in records).items(), key=lambda pair: pair[::-1], default=(0,))[0]
        for index, (line, cells) in enumerate(records):
            filled = sum(bool(cell.strip()) for cell in cells)
            is_table = filled > 1 and len(cells) >= width > 1
            found = len(asked & set(map(folded, cells)))
            # Cells that happen to be column names do not turn a table's first lines into a title.
            above = (row for _, row in records[:index] if sum(map(bool, row)) >= filled > 1)
            is_below_rows = any(
                len(row) == len(cells) and (found == 1 or asked & set(map(folded, row))) for row in above
            )
            score = (0 if is_below_rows else found, is_table, -line, filled)
            if best is None or score > best[0]:
                best = score, Header(line, cells, delimiter)
    if best is None:
        raise ValueError("it has no header line")
    return best[1]


def _records_in_head(lines: list[str], delimiter: str) -> list[Record]:
    """A line that cannot be read is passed over: it may be a title, or the head may end inside a cell."""
    records: list[Record] = []
    start = 0
    while start < len(lines):
        with suppress(QuotingError):
            for record in _records(lines[start:], start + 1, delimiter=delimiter):
                records.append(record)
            break
        start = max(start + 1, records[-1][0] if records else 0)
    return records


def _column_names(cells: list[str], names: Sequence[str]) -> list[str]:
    """As the job spells them, or else in lower case with underscores."""
    asked, columns = {folded(name): name for name in names}, list[str]()
    for number, cell in enumerate(cells, 1):
        name = asked.get(folded(cell)) or UNDECODED.sub("\ufffd", folded(cell)) or f"column_{number}"
        if name in columns and name in names:
            raise ValueError(f"it has two columns called {name}")
        columns.append(f"{name}_{number}" if name in columns else name)
    return columns
