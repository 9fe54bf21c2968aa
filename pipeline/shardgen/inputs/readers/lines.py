"""A `.txt` file: one prompt a line, unless it is a table with a header."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from shardgen.inputs.readers import delimited
from shardgen.inputs.readers.base import Batches, Cursor, Layout, ScanOptions, read_as, signature_of_ends
from shardgen.inputs.readers.text import Parsed, batches_of, lines_of, scan_text
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

SCHEMA = pa.schema({"prompt": pa.string()})


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    names = options.names

    def in_encoding(encoding: str) -> Layout:
        with lines_of(location, entry, encoding) as lines:
            head = list(islice(lines, delimited.HEADER_WITHIN_LINES))
            if delimited.is_table(head, names):
                return delimited.scan(location, entry, replace(options, encoding=encoding.partition(":")[0]))
            rows = sum(1 for part in (head, lines) for _ in _prompts(iter(part)))
        return Layout(rows, SCHEMA, signature_of_ends(location, entry), {"encoding": encoding, "is_list": True})

    with read_as("text", location, entry):
        return scan_text(location, entry, options.encoding, in_encoding)


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    if not layout.dialect.get("is_list"):
        yield from delimited.read(location, entry, layout, cursor, columns)
        return
    with read_as("text", location, entry), lines_of(location, entry, layout.dialect["encoding"]) as lines:
        yield from batches_of(_prompts(lines), lambda line: Parsed({"prompt": line}, len(line)), SCHEMA, cursor)


def _prompts(lines: Iterator[str]) -> Iterator[str]:
    return filter(None, map(str.strip, lines))
