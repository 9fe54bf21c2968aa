"""The expressions of `--where`, `when` and `require`: Jinja's, less all that could reach Python or run away."""

import operator
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from functools import partial, reduce
from numbers import Real
from typing import Any

import regex
from jinja2 import StrictUndefined, TemplateError, Undefined, filters, nodes
from jinja2.environment import TemplateExpression
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shardgen.errors import BadJobError, InvalidRowError, one_line, suggestion

MAX_CHARACTERS = 10_000
MAX_MADE = 1 << 24  # characters in one value
MATCHING_S = 1
# None of these gives much more than it gets.
FILTERS = (
    *("abs", "count", "first", "last", "length", "list", "lower", "map", "max", "min", "reject", "rejectattr"),
    *("select", "selectattr", "sort", "string", "trim", "unique", "upper", "wordcount"),
)
METHODS = {
    str: ("count", "endswith", "startswith", "lower", "upper", "strip", "split", "splitlines", "isascii", "isdigit"),
    dict: ("get", "keys", "values"),
    date: ("year", "month", "day"),
}
ORDERINGS = {"gt": operator.gt, "gteq": operator.ge, "lt": operator.lt, "lteq": operator.le}
NUMBER = regex.compile(r"\s*[+-]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?\s*")


class Label(str):
    """A class's name, which is also equal to its number."""

    number: int


class Expression:
    def __init__(self, text: str, setting: str) -> None:
        self.text, self._setting = text, setting
        try:
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it has over {MAX_CHARACTERS:,} characters")
            parser = Parser(_SANDBOX, text, state="variable")
            tree = nodes.Assign(nodes.Name("result", "store"), parser.parse_expression(), lineno=1)
            if not parser.stream.eos:
                raise ValueError(f"it goes on with {parser.stream.current}; compare with ==, and join with and or or")
            # Each name as it is used, with its keys, such as ("parsed", "size").
            self.paths = {path for node in tree.node.find_all(nodes.Expr) if (path := _path(node))}
            self.paths |= set(filter(None, [_path(tree.node)]))
            tree.node = _truth(_Rules().visit(tree.node))
            (root := nodes.Template([tree], lineno=1)).set_environment(_SANDBOX)
            template = _SANDBOX.from_string(root)
        except (TemplateError, ValueError, RecursionError, SyntaxError, MemoryError) as error:
            raise BadJobError(f"{setting} is not a valid expression, {text!r:.200}: {one_line(str(error))}") from None
        self._evaluate = TemplateExpression(template, undefined_to_none=False)
        self.names = sorted({path[0] for path in self.paths})

    def is_true(self, values: Mapping[str, Any]) -> bool:
        """`values` has each of its `names`. Raises InvalidRowError."""
        try:
            return bool(self._evaluate(values))
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, TimeoutError, regex.error) as error:
            empty = [name for name in self.names if values[name] is None]
            hint = f". The row has no {empty[0]}; test that with `{empty[0]} is not none`" if empty else ""
            raise InvalidRowError("expression", f"{self._setting} fails: {error}{hint}") from None


def is_found(pattern: Any, text: str) -> bool:
    """Raises TimeoutError for a regular expression that backtracks without end."""
    return regex.search(pattern, text, timeout=MATCHING_S) is not None


class _Rules(NodeTransformer):
    """A CSV has only text, and so has a model. So comparisons and conditions go through the functions below."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        self.generic_visit(node)
        sides = [node.expr, *(one.expr for one in node.ops)]
        pairs = zip(node.ops, sides, sides[1:], strict=False)
        tests: list[nodes.Expr] = [
            nodes.Filter(a, "compare", [nodes.Const(one.op), b], [], None, None, lineno=1) for one, a, b in pairs
        ]
        return reduce(partial(nodes.And, lineno=1), tests)

    def visit_And(self, node: nodes.BinExpr) -> nodes.Expr:
        node.left, node.right = _truth(self.visit(node.left)), _truth(self.visit(node.right))
        return node

    visit_Or = visit_And

    def visit_Not(self, node: nodes.Not) -> nodes.Expr:
        node.node = _truth(self.visit(node.node))
        return node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Expr:
        self.generic_visit(node)
        node.test = _truth(node.test)
        return node

    def visit_Filter(self, node: nodes.Filter | nodes.Test) -> nodes.Node:
        known = _SANDBOX.filters if isinstance(node, nodes.Filter) else _SANDBOX.tests
        if node.name not in known:
            raise ValueError(f"there is no {type(node).__name__.lower()} {node.name}{suggestion(node.name, known)}")
        return self.generic_visit(node)

    visit_Test = visit_Filter

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if node.attr.startswith("__"):
            raise ValueError(f"{node.attr} is Python's own")
        return self.generic_visit(node)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "/", "//", "%", "**"])

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        is_allowed = any(isinstance(obj, kind) and attribute in names for kind, names in METHODS.items())
        if is_allowed or attribute in getattr(type(obj), "attributes", ()):
            return getattr(obj, attribute)
        return self.undefined(f"a value has no {attribute}")

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self.getattr(obj, argument) if isinstance(argument, str) else obj[argument]

    def call_binop(self, context: Any, sign: str, left: Any, right: Any) -> Any:
        """Only for numbers. Floats overflow at once, where whole numbers would grow without end."""
        left, right = _number(left), _number(right)
        return self.binop_table[sign](*(map(float, (left, right)) if sign in ("*", "**") else (left, right)))


def _path(node: nodes.Node) -> tuple[str, ...]:
    if isinstance(node, nodes.Getattr) and (start := _path(node.node)):
        return *start, node.attr
    return (node.name,) if isinstance(node, nodes.Name) else ()


def _truth(node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, "truth", [], [], None, None, lineno=1)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal | Label) or (isinstance(value, str) and bool(NUMBER.fullmatch(value)))


def _number(value: Any) -> Any:
    if not _is_number(value):
        raise ValueError(f"{_shown(value)} is not a number")
    if isinstance(value, Label):
        return value.number
    if isinstance(value, str) and value.strip().lstrip("+-").isdigit():
        return int(value)
    return value if isinstance(value, int) else float(value)


def _shown(value: Any) -> str:
    return (
        str(value) if isinstance(value, Undefined) else f"{value!r:.40}"
    )  # the first raises, and says what is missing


def _compare(left: Any, how: str, right: Any) -> bool:
    if how in ("in", "notin"):
        is_list = isinstance(right, list | tuple)
        return (any(_compare(left, "eq", one) for one in right) if is_list else left in right) == (how == "in")
    kinds = [isinstance(side, str) for side in (left, right)]
    if any(isinstance(side, date) for side in (left, right)) and any(kinds):
        left, right = str(left), str(right)
    elif any(kinds) and any(isinstance(side, bool) for side in (left, right)):
        left, right = ({"true": 1, "false": 0, "1": 1, "0": 0}.get(str(one).strip().lower()) for one in (left, right))
    elif _is_number(left) and _is_number(right) and (how in ORDERINGS or not all(kinds)):
        left, right = _number(left), _number(right)
    elif how in ORDERINGS and not all(kinds):
        raise ValueError(f"{_shown(left)} and {_shown(right)} are not both numbers")
    return bool(ORDERINGS[how](left, right) if how in ORDERINGS else (left == right) == (how == "eq"))


def _as_condition(value: Any) -> Any:
    is_false = isinstance(value, str) and value.strip().lower().rstrip(".") in ("false", "no", "0", "0.0")
    return False if is_false else value


def _join(values: Any, between: str = "") -> str:
    texts = list(map(str, values))
    if len(texts) * len(between) + sum(map(len, texts)) > MAX_MADE:
        raise ValueError("join would make too long a text")
    return between.join(texts)


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(undefined=StrictUndefined, optimized=False)
    own: dict[str, Callable[..., Any]] = {
        "compare": _compare,
        "truth": _as_condition,
        "int": lambda value: int(_number(value)),
        "float": lambda value: float(_number(value)),
        "round": lambda value, digits=0: round(float(_number(value)), digits),
        "default": lambda value, other="": other if value is None or isinstance(value, Undefined) else value,
        "sum": lambda values: sum(map(_number, values)),
        "join": _join,
    }
    sandbox.filters, sandbox.globals = {name: filters.FILTERS[name] for name in FILTERS} | own, {}
    # These would apply % to a text, which formats it.
    sandbox.tests = {name: test for name, test in sandbox.tests.items() if name not in ("odd", "even", "divisibleby")}
    sandbox.tests["search"] = lambda text, pattern: is_found(pattern, text)
    return sandbox


_SANDBOX = _sandbox()
