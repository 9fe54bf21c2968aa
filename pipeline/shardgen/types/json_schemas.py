"""A JSON schema as users have it, made the schema that answers must follow."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
# Where APIs keep a schema, beside its name or its kind.
WRAPPERS = ("response_format", "format", "json_schema", "function", "schema", "parameters", "input_schema")
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
JOINED = ("allOf", "anyOf", "oneOf")
CONSTRAINTS = ("properties", "items", "prefixItems", "enum", "const", "pattern", "required", "$ref", *JOINED)
NOTES = ("$schema", "$id", "$comment", "title", "description")
# The keywords whose values are schemas: by name, in a list, or alone. Those under `not` and `if` are left open.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
NESTED = (*JOINED, "prefixItems", "items", "additionalProperties", "additionalItems")
OPENERS = ("additionalProperties", "unevaluatedProperties", "patternProperties")


def unwrapped(schema: Mapping[str, Any]) -> Schema:
    """Raises ValueError for an object that would allow any answer, as it is no schema."""
    kind = schema.get("type")
    if kind == "json_object":
        return {"type": "object"}
    if isinstance(kind, list) or kind in TYPES or any(key in schema for key in CONSTRAINTS):
        return dict(schema)
    if inner := next((key for key in WRAPPERS if isinstance(schema.get(key), Mapping)), None):
        return unwrapped(schema[inner])
    if kind is None and (others := [key for key in schema if key not in NOTES]):
        raise ValueError(f"it has no type, so it would allow any answer; its keys are {', '.join(others):.200}")
    return dict(schema)


def closed(root: Schema) -> Schema:
    """An object that lists its properties gets no others, unless the schema says which others it may have."""

    def target(schema: Mapping[str, Any]) -> Any:
        """Of its reference, if that is a pointer into this document."""
        found: Any = root if str(reference := schema.get("$ref")).startswith("#") else None
        for step in unquote(str(reference)).split("/")[1:]:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def parts(schema: Any, seen: set[int]) -> Iterator[Schema]:
        """It, and the schemas that describe the same value."""
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            conditional = [schema.get("then"), schema.get("else"), *schema.get("dependentSchemas", {}).values()]
            for part in [target(schema), *conditional, *(one for key in JOINED for one in schema.get(key, ()))]:
                yield from parts(part, seen)

    def is_extended(schema: Schema) -> bool:
        """Whether several schemas add to its properties. It is then closed as a whole, and they are not."""
        return len(schema.get("allOf", ())) + sum(key in schema for key in ("properties", "$ref", *JOINED[1:])) > 1

    everywhere = list(_subschemas(root))
    shared = {id(part) for one in everywhere if is_extended(one) for part in list(parts(one, set()))[1:]}
    changes: list[tuple[Schema, Schema]] = []
    for schema in everywhere:
        is_object = is_extended(schema) or "properties" in schema or id(target(schema)) in shared
        own = list(parts(schema, set())) if is_object else [schema]
        names = [name for part in own for name in part.get("properties", ())]
        keys = schema.get("propertyNames")
        keys = (target(keys) or keys) if isinstance(keys, dict) else {}
        if "enum" in keys and not schema.keys() & {"properties", "patternProperties"}:  # as for a dict with Enum keys
            properties = dict.fromkeys(map(str, keys["enum"]), schema.get("additionalProperties", True))
        elif names and id(schema) not in shared and not any(key in part for part in own for key in OPENERS):
            required = (name for part in own if isinstance(part.get("required"), list) for name in part["required"])
            properties = dict.fromkeys([*names, *required], True) | schema.get("properties", {})
        else:
            continue
        changes.append((schema, {"properties": properties, "additionalProperties": False}))
    for schema, change in changes:
        schema.update(change)
    return root


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in BY_NAME or key in NESTED:
                for inner in value.values() if key in BY_NAME else value if isinstance(value, list) else [value]:
                    yield from _subschemas(inner)
