"""JSON answers as typed Arrow values."""

import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from shardgen.types.cells import from_json
from shardgen.types.json_schemas import JOINED, unwrapped

SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
TEXT = pa.string()  # holds, as JSON, what has no one type
MAX_DEPTH = 16


def parsed_type(schema: Mapping[str, Any]) -> pa.DataType:
    """The type that holds every answer to a schema."""
    try:
        root = unwrapped(schema)
        return _type(root, root, ()) or TEXT
    except (ValueError, LookupError, TypeError, AttributeError):  # the grammar says what is wrong with it
        return TEXT


def _type(schema: Any, root: Any, path: tuple[int, ...]) -> pa.DataType | None:
    """None if it allows only null. `path` has the schemas around it, as one may refer to itself."""
    if not isinstance(schema, Mapping) or id(schema) in path or len(path) > MAX_DEPTH:
        return TEXT
    path, found = (*path, id(schema)), list[pa.DataType | None]()
    parts = [part for key in JOINED for part in schema.get(key, ())]
    if str(reference := schema.get("$ref")).startswith("#"):
        parts.append(reduce(getitem, unquote(str(reference)).split("/")[1:], root))
    if "enum" in schema or "const" in schema:
        kinds = [KINDS.get(type(value), "") for value in schema.get("enum", [schema.get("const")])]
    else:
        kinds = schema.get("type", "object" if "properties" in schema else [] if parts else "")
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind == "object" and (properties := schema.get("properties")):
            found.append(pa.struct({name: _type(inner, root, path) or TEXT for name, inner in properties.items()}))
        elif kind == "array" and "prefixItems" not in schema:
            found.append(pa.list_(_type(schema.get("items"), root, path) or TEXT))
        elif kind != "null" and not (kind == "object" and parts):
            found.append(SCALARS.get(kind, TEXT))
    return _common([kind for kind in [*found, *(_type(part, root, path) for part in parts)] if kind is not None])


def _common(kinds: list[pa.DataType]) -> pa.DataType | None:
    """Objects that are alternatives become one struct, with the fields of all."""
    try:
        schemas = [pa.schema({"value": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type if kinds else None
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return TEXT


def as_type(value: Any, kind: pa.DataType) -> Any:
    """A parsed value as that type holds it. None for what it cannot hold, such as a number of thirty digits."""
    if value is None:
        return None
    if kind == TEXT:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text.encode(errors="replace").decode()
    if pa.types.is_struct(kind):
        return {one.name: as_type(value.get(one.name), one.type) for one in kind} if isinstance(value, dict) else None
    if pa.types.is_list(kind):
        return [as_type(item, kind.value_type) for item in value] if isinstance(value, list) else None
    try:
        return pa.scalar(float(value) if kind == pa.float64() else int(value) if kind == pa.int64() else value, kind)
    except (ValueError, TypeError, OverflowError):
        return None


def parsed_answer(text: str | None) -> Any:
    try:
        return from_json(text or "")
    except ValueError:
        return None
