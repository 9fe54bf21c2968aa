"""JSON Lines, or one JSON array of objects. A line that is not an object is a row too, whose result says so."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from shardgen.inputs.conversations import is_conversation
from shardgen.inputs.readers.base import (
    BODY,
    DIGESTED,
    ENDPOINT,
    OPTIONS,
    Batches,
    Cursor,
    Layout,
    ScanOptions,
    folded,
    read_as,
    signature_of_ends,
)
from shardgen.inputs.readers.openai import endpoint_of, is_batch_request, option_names, row_of_batch_request
from shardgen.inputs.readers.text import (
    MAX_LINE_CHARACTERS,
    UNDECODED,
    Parsed,
    batches_of,
    lines_of,
    scan_text,
    text_of,
)
from shardgen.stores.base import Entry
from shardgen.stores.location import Location
from shardgen.types.cells import is_missing

MAX_COLUMNS = 10_000
MAX_DEPTH = 200
PIECE_CHARACTERS = 1 << 20
BETWEEN_ITEMS = re.compile(r"[\s,]*")
Kind = type | str  # of a value: its Python type, or WIDE
WIDE = "a whole number that a float would round"
TYPES: dict[frozenset[Kind], pa.DataType] = {
    frozenset(): pa.null(),
    frozenset({bool}): pa.bool_(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({int}): pa.int64(),
    frozenset({WIDE}): pa.int64(),
    frozenset({int, WIDE}): pa.int64(),
}  # any other mixture is text, with lists and objects as JSON


class SeveralArraysError(Exception):
    pass


def scan(location: Location, entry: Entry, options: ScanOptions) -> Layout:
    names = options.names

    def in_encoding(encoding: str) -> Layout:
        with text_of(location, entry, encoding) as text, suppress(SeveralArraysError):
            if re.match(r"\s*\[\s*[{\]]", text.read(4096)):
                return with_dialect({"encoding": encoding, "is_array": True})
        return with_dialect({"encoding": encoding})

    def with_dialect(dialect: dict[str, Any]) -> Layout:
        kinds: defaultdict[str, set[Kind]] = defaultdict(set)
        rows, first_problem, parser = 0, None, _Parser(names)
        with _objects(location, entry, dialect) as lines:
            for line in lines:
                values, _, problem, _ = parser.parse(line)
                if not rows and problem and line[1].strip() in ("{", "[", "[{"):
                    raise ValueError("it is one JSON document, and no array of objects; write an object a line")
                rows, first_problem = rows + 1, first_problem or problem
                for name, value in values.items():
                    kinds[name].update(() if value is None else [_kind(value)])
                if len(kinds) > MAX_COLUMNS:
                    raise ValueError(f"its lines have over {MAX_COLUMNS:,} different keys")
        if first_problem and not kinds:
            raise ValueError(first_problem)
        schema = pa.schema({name: TYPES.get(frozenset(seen), pa.string()) for name, seen in kinds.items()})
        dialect |= {"names": names, "options": sorted(parser.options)}
        return Layout(rows, schema, signature_of_ends(location, entry), dialect)

    with read_as("JSONL", location, entry):
        return scan_text(location, entry, options.encoding, in_encoding)


def read(location: Location, entry: Entry, layout: Layout, cursor: Cursor, columns: list[str] | None) -> Batches:
    schema = layout.schema if columns is None else pa.schema(map(layout.schema.field, columns))
    parser, texts = _Parser(layout.dialect["names"]), [field.name for field in schema if field.type == pa.string()]

    def parse(line: tuple[int, str]) -> Parsed:
        parsed = parser.parse(line)
        for name in texts:
            if isinstance(value := parsed.values.get(name), str | None):
                continue
            if is_missing(value):
                parsed.values[name] = None
                parsed = parsed._replace(reserved={**parsed.reserved, DIGESTED + name: "NaN"})
            else:
                parsed.values[name] = json.dumps(value, ensure_ascii=False)
                # As text it would pass for what the user wrote.
                is_text = name in ("prompt", "system") and name in layout.dialect["names"]
                if is_text and isinstance(value, list | dict) and not (name == "prompt" and is_conversation(value)):
                    parsed = parsed._replace(problem=f"the {name} must be text, not {type(value).__name__}")
        return parsed

    with read_as("JSONL", location, entry), _objects(location, entry, layout.dialect) as lines:
        yield from batches_of(lines, parse, schema, cursor)


def array_of(values: list[Any]) -> pa.Array:
    """JSON values as a column, with the type that they would have in a file of just these."""
    values = [None if is_missing(value) else value for value in values]
    kind = TYPES.get(frozenset(_kind(value) for value in values if value is not None), pa.string())
    if kind == pa.string():
        texts = (value if isinstance(value, str | None) else _as_json(value) for value in values)
        values = [text and UNDECODED.sub("\ufffd", text) for text in texts]
    return pa.array(values, kind)


def _as_json(value: Any) -> str | None:
    return None if _is_too_deep(value) else json.dumps(value, ensure_ascii=False)


class _Parser:
    def __init__(self, names: Sequence[str]) -> None:
        self.options = set[str]()  # of batch requests
        self._asked, self._names = {folded(name): name for name in names}, {name: name for name in names}

    def parse(self, numbered: tuple[int, str]) -> Parsed:
        number, line = numbered
        try:
            values = json.loads(line, strict=False)
            # Python's own limit depends on who is calling, and a line must read the same each time.
            if line.count("[") + line.count("{") > MAX_DEPTH and _is_too_deep(values):
                raise RecursionError
        except (ValueError, RecursionError) as error:
            return Parsed({}, 0, f"line {number} is not JSON: {getattr(error, 'msg', 'it is too large or too deep')}")
        if isinstance(values, list):
            return Parsed({}, 0, f"line {number} is a JSON list; write an object a line, as `jq -c '.[]'` does")
        if not isinstance(values, dict):
            return Parsed({}, 0, f"line {number} is not a JSON object")
        problem, reserved = None, {}
        if is_batch_request(values):
            reserved[ENDPOINT] = endpoint_of(values)
            values, options, others, problem = row_of_batch_request(values)
            reserved[OPTIONS], reserved[BODY] = json.dumps(options), json.dumps(others)
            self.options.update(option_names(options, others))
        return Parsed({self._name(key, values): value for key, value in values.items()}, len(line), problem, reserved)

    def _name(self, key: str, values: Mapping[str, Any]) -> str:
        if key not in self._names:
            self._names[key] = self._asked.get(folded(key)) or UNDECODED.sub("\ufffd", key)
        return key if self._names[key] in values else self._names[key]


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [inner for values in nested for inner in values]):
            return False
    return True


@contextmanager
def _objects(location: Location, entry: Entry, dialect: Mapping[str, Any]) -> Iterator[Iterator[tuple[int, str]]]:
    """The text of each, with the number of the line on which it starts."""
    if dialect.get("is_array"):
        with text_of(location, entry, dialect["encoding"]) as text:
            yield _items(text)
    else:
        with lines_of(location, entry, dialect["encoding"]) as lines:
            yield ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())


def _items(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Of an array, which is not read whole."""
    decoder, held = json.JSONDecoder(strict=False), text.read(PIECE_CHARACTERS)
    counted, start, line = 0, held.index("[") + 1, 1
    while True:
        start = end = BETWEEN_ITEMS.match(held, start).end()  # type: ignore[union-attr]
        line, counted = line + held.count("\n", counted, start), start
        if held.startswith("]", start):
            if (held[start + 1 :] + text.read(PIECE_CHARACTERS)).strip(" \t\n\x1a\0"):
                raise SeveralArraysError
            return
        with suppress(ValueError, RecursionError):
            end = decoder.raw_decode(held, start)[1]
        if start < end < len(held):
            yield line, held[start:end]
            start = end
        elif len(held) - start < MAX_LINE_CHARACTERS and (more := text.read(max(PIECE_CHARACTERS, len(held) - start))):
            held, start, counted = held[start:] + more, 0, 0
        else:
            raise ValueError(f"its array is cut off, or the item on line {line} is not JSON")


def _kind(value: Any) -> Kind:
    if type(value) is int and abs(value) > 2**53:
        return WIDE if abs(value) < 2**63 else str
    return type(value)
