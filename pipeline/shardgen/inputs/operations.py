"""What an expression can do with values. A CSV file has only text, and so has a model, so text may be a number."""

import operator
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cmp_to_key, partial
from numbers import Real
from typing import Any

import regex
from jinja2 import Undefined, filters, tests

LIMIT_S = 1  # for one expression or pattern, on one row
MAX_MADE = 1 << 24  # characters in one value
ORDERINGS = {"gt": operator.gt, "gteq": operator.ge, "lt": operator.lt, "lteq": operator.le}
TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
NUMBER = regex.compile(r"\s*[+-]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?\s*")
ISO_DATE = regex.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.]+(Z|[+-][\d:]+)?)?")

deadline = ContextVar[float]("deadline")  # of the expression that this thread is evaluating


class Label(str):
    """A class's name, which is also equal to its number."""

    number: int


def seconds_left() -> float:
    if (left := deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError("it timed out")
    return left


def is_found(pattern: Any, text: str, seconds: float = LIMIT_S) -> bool:
    """Raises TimeoutError for a regular expression that backtracks or recurses without end."""
    try:
        return regex.search(pattern, text, timeout=seconds) is not None
    except MemoryError:
        raise TimeoutError("a regular expression ran out of memory") from None


def is_empty(value: Any) -> bool:
    """A CSV file leaves a cell out by leaving it blank."""
    return value is None or (isinstance(value, str) and not value)


def as_number(value: Any) -> Any:
    if not _is_number(value):
        raise ValueError(f"{_shown(value)} is not a number")
    if isinstance(value, Label):
        return value.number
    if isinstance(value, str) and value.strip().lstrip("+-").isdigit():
        return int(value)
    return value if isinstance(value, int) else float(value)


def as_condition(value: Any) -> Any:
    return False if isinstance(value, str) and _truth(value) is False else value


def compare(left: Any, right: Any, how: str) -> bool:
    seconds_left()
    if how in ("in", "notin"):
        is_list = isinstance(right, list | tuple)
        found = any(compare(left, one, "eq") for one in right) if is_list else left in _items(right)
        return found == (how == "in")
    sides, texts = (left, right), [isinstance(side, str) for side in (left, right)]
    if any(map(is_empty, sides)) and how not in ORDERINGS:
        left, right = (None if is_empty(side) else side for side in sides)
    elif any(isinstance(side, date) for side in sides) or (
        all(texts) and how in ORDERINGS and all(map(ISO_DATE.fullmatch, sides))
    ):
        left, right = _time_between(left, right), timedelta()
    elif any(texts) and any(isinstance(side, bool) for side in sides):
        left, right = map(_truth, sides)
    elif _is_number(left) and _is_number(right) and (how in ORDERINGS or not all(texts)):
        left, right = as_number(left), as_number(right)
    elif how in ORDERINGS and (not all(texts) or any(map(is_empty, sides))):
        raise ValueError(f"{_shown(left)} and {_shown(right)} are not both numbers")
    return bool(ORDERINGS[how](left, right) if how in ORDERINGS else (left == right) == (how == "eq"))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal | Label) or (isinstance(value, str) and bool(NUMBER.fullmatch(value)))


def _shown(value: Any) -> str:
    """An undefined value raises here, and says what is missing."""
    return str(value) if isinstance(value, Undefined) else f"{value!r:.40}"


def _truth(value: Any) -> bool | None:
    return TRUTHS.get(str(value).strip().lower().rstrip("."))


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _items(value: Any) -> Any:
    return "" if value is None else value


def _time_between(left: Any, right: Any) -> timedelta:
    """A day stands for its midnight. A time without a zone is in that of the other."""
    first, second = (datetime.fromisoformat(_text(side)) for side in (left, right))
    return first.replace(tzinfo=first.tzinfo or second.tzinfo) - second.replace(tzinfo=second.tzinfo or first.tzinfo)


def _sorted(values: Iterable[Any], reverse: bool = False) -> list[Any]:
    return sorted(_items(values), key=cmp_to_key(lambda a, b: -1 if compare(a, b, "lt") else 1), reverse=reverse)


def _round(value: Any, precision: int = 0) -> float:
    return round(float(as_number(value)), precision)


def _default(value: Any, other: Any = "") -> Any:
    return other if isinstance(value, Undefined) or is_empty(value) else value


def _trim(value: Any, chars: str | None = None) -> str:
    return _text(value).strip(chars)


def _join(values: Any, between: str = "") -> str:
    texts = list(map(_text, _items(values)))
    if len(texts) * len(between) + sum(map(len, texts)) > MAX_MADE:
        raise ValueError("join would make too long a text")
    return between.join(texts)


# None of these gives much more than it gets.
FILTERS: dict[str, Callable[..., Any]] = {
    "abs": lambda value: abs(as_number(value)),
    "int": lambda value: int(as_number(value)),
    "float": lambda value: float(as_number(value)),
    "round": _round,
    "default": _default,
    "string": _text,
    "lower": lambda value: _text(value).lower(),
    "upper": lambda value: _text(value).upper(),
    "trim": _trim,
    "wordcount": lambda value: filters.do_wordcount(_text(value)),
    **dict.fromkeys(("length", "count"), lambda values: len(_items(values))),
    "list": lambda values: list(_items(values)),
    "first": lambda values: list(_items(values))[0],  # noqa: RUF015
    "last": lambda values: list(_items(values))[-1],
    "unique": lambda values: list(dict.fromkeys(_items(values))),
    "sort": _sorted,
    "min": lambda values: _sorted(values)[0],
    "max": lambda values: _sorted(values)[-1],
    "sum": lambda values: sum(map(as_number, _items(values))),
    "join": _join,
}
# These apply another filter or a test to each item.
FILTERS_OF_ITEMS: dict[str, Any] = {
    name: filters.FILTERS[name] for name in ("map", "select", "selectattr", "reject", "rejectattr")
}
_COMPARISONS = {
    "eq": ("eq", "equalto", "=="),
    "ne": ("ne", "!="),
    "gt": ("gt", "greaterthan", ">"),
    "gteq": ("ge", ">="),
    "lt": ("lt", "lessthan", "<"),
    "lteq": ("le", "<="),
    "in": ("in",),
}
TESTS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(tests, f"test_{name}") for name in ("defined", "undefined", "string", "mapping", "lower", "upper")
    },
    **{name: partial(compare, how=how) for how, names in _COMPARISONS.items() for name in names},
    "true": lambda value: compare(value, True, "eq"),
    "false": lambda value: compare(value, False, "eq"),
    "number": _is_number,
    "none": is_empty,
    "search": lambda value, pattern: is_found(pattern, _text(value), seconds_left()),
}
