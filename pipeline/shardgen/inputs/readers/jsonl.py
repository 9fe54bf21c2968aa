"""JSON Lines. A line that is not an object is a row too, whose result says so."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardgen.inputs.readers.base import (
    DIGESTED,
    ENDPOINT,
    OPTIONS,
    Batches,
    Cursor,
    Layout,
    folded,
    read_as,
    signature_of_ends,
)
from shardgen.inputs.readers.openai import endpoint_of, is_batch_request, row_of_batch_request
from shardgen.inputs.readers.text import UNDECODED, Parsed, batches_of, lines_of, scan_text
from shardgen.records import is_missing
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

MAX_COLUMNS = 10_000
MAX_DEPTH = 200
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


def scan(location: Location, entry: Entry, names: Sequence[str]) -> Layout:
    def in_encoding(encoding: str) -> Layout:
        kinds: defaultdict[str, set[Kind]] = defaultdict(set)
        rows, first_problem, parser = 0, None, _Parser(names)
        with lines_of(location, entry, encoding) as lines:
            for line in _filled(lines):
                values, _, problem, _ = parser.parse(line)
                if not rows and problem and line[1].strip() in ("{", "[", "[{"):
                    raise ValueError("it is one JSON document; write an object a line, as `jq -c '.[]'` does")
                rows, first_problem = rows + 1, first_problem or problem
                for name, value in values.items():
                    kinds[name].update(() if value is None else [_kind(value)])
                if len(kinds) > MAX_COLUMNS:
                    raise ValueError(f"its lines have over {MAX_COLUMNS:,} different keys")
        if first_problem and not kinds:
            raise ValueError(first_problem)
        schema = pa.schema({name: TYPES.get(frozenset(seen), pa.string()) for name, seen in kinds.items()})
        unused = ", ".join(sorted(parser.unused))
        remarks = [f"has request options that are not used: {unused}"] * bool(unused)
        dialect = {"encoding": encoding, "names": names, "options": sorted(parser.options)}
        return Layout(rows, schema, signature_of_ends(location, entry), dialect, remarks)

    with read_as("JSONL", location, entry):
        return scan_text(location, entry, in_encoding)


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
                if isinstance(value, list | dict) and name in ("prompt", "system"):
                    parsed = parsed._replace(problem=f"the {name} must be text, not {type(value).__name__}")
        return parsed

    with read_as("JSONL", location, entry), lines_of(location, entry, layout.dialect["encoding"]) as lines:
        yield from batches_of(_filled(lines), parse, schema, cursor)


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
        self.options, self.unused = set[str](), set[str]()  # of batch requests: those that we know, and the others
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
            values, options, problem = row_of_batch_request(values, self.unused)
            reserved[OPTIONS] = json.dumps(options)
            self.options.update(options)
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


def _filled(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())


def _kind(value: Any) -> Kind:
    if type(value) is int and abs(value) > 2**53:
        return WIDE if abs(value) < 2**63 else str
    return type(value)
