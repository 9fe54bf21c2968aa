"""Values as tables hold them."""

import ast
import json
import re
from numbers import Real
from typing import Any


def is_missing(value: Any) -> bool:
    """pandas marks a missing cell with NaN, whatever its column holds."""
    return value is None or (not isinstance(value, str) and isinstance(value, Real) and value != value)


def media_values(cell: Any) -> list[Any]:
    """The pictures or clips in a cell, which holds one, a list, or either as JSON text."""
    if is_missing(cell):
        return []
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        try:
            cell = from_literal(cell)
        except ValueError:  # a file's name may start so too
            return [cell]
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def from_json(text: str | bytes) -> Any:
    """NaN, as pandas' missing cells are written, becomes None. Raises only ValueError."""
    try:
        return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def from_literal(text: str) -> Any:
    """JSON, or a list of strings as pandas writes it to a CSV file. Raises only ValueError."""
    if not re.fullmatch(r"\[+\s*'[^(){}]*'\s*\]+", text):
        return from_json(text)
    try:
        return ast.literal_eval(re.sub(r"'\s+'", "', '", text))  # NumPy writes no commas
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("it is not a list") from None


def has_value(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]", "{}")
    return bool(cell) if isinstance(cell, bytes | list | dict) else not is_missing(cell)
