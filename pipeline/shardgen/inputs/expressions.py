"""The expressions of `--where`, `when` and `require`: Jinja's, less all that could reach Python or run away."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from functools import partial, reduce, wraps
from typing import Any

import regex
from jinja2 import StrictUndefined, TemplateError, nodes
from jinja2.environment import TemplateExpression
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shardgen.errors import BadJobError, InvalidRowError, one_line, suggestion
from shardgen.inputs import operations
from shardgen.inputs.operations import FILTERS, FILTERS_OF_ITEMS, TESTS, as_number, is_empty

MAX_CHARACTERS = 10_000
METHODS = {
    str: ("count", "endswith", "startswith", "lower", "upper", "strip", "split", "splitlines", "isascii", "isdigit"),
    dict: ("get", "keys", "values"),
}
ROW_ERRORS = (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError, TimeoutError)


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
        except (TemplateError, ValueError, RecursionError, SyntaxError, MemoryError, regex.error) as error:
            raise BadJobError(f"{setting} is not a valid expression, {text!r:.200}: {one_line(str(error))}") from None
        self._evaluate = TemplateExpression(template, undefined_to_none=False)
        self.names = sorted({path[0] for path in self.paths})

    def is_true(self, values: Mapping[str, Any]) -> bool:
        """`values` has each of its `names`. Raises InvalidRowError."""
        operations.deadline.set(time.thread_time() + operations.LIMIT_S)
        try:
            return bool(self._evaluate(values))
        except (*ROW_ERRORS, regex.error) as error:
            empty = [name for name in self.names if is_empty(values[name])]
            hint = f". The row has no {empty[0]}; test that with `{empty[0]} is not none`" if empty else ""
            raise InvalidRowError("expression", f"{self._setting} fails: {error}{hint}") from None


class _Rules(NodeTransformer):
    """Sends comparisons, conditions and calls through our own operations, and refuses what no row could evaluate."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        self.generic_visit(node)
        sides = [node.expr, *(one.expr for one in node.ops)]
        pairs = zip(node.ops, sides, sides[1:], strict=False)
        tests = [_filter(left, "compare", right, nodes.Const(one.op)) for one, left, right in pairs]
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

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return _filter(nodes.List([self.visit(part) for part in node.nodes]), "join")

    def visit_Call(self, node: nodes.Call) -> nodes.Expr:
        known = [name for names in METHODS.values() for name in names]
        if not isinstance(method := node.node, nodes.Getattr) or method.attr not in known:
            raise ValueError(f"it can only call the methods {', '.join(known)}")
        if node.kwargs or node.dyn_args or node.dyn_kwargs:
            raise ValueError(f"{method.attr} takes only plain arguments")
        return _filter(self.visit(method.node), "call", nodes.Const(method.attr), *map(self.visit, node.args))

    def visit_Filter(self, node: nodes.Filter | nodes.Test) -> nodes.Node:
        known = FILTERS | FILTERS_OF_ITEMS if isinstance(node, nodes.Filter) else TESTS
        if node.name not in known:
            raise ValueError(f"there is no {type(node).__name__.lower()} {node.name}{suggestion(node.name, known)}")
        try:
            if node.name not in FILTERS_OF_ITEMS:
                inspect.signature(known[node.name]).bind(node, *node.args, **{str(one.key): one for one in node.kwargs})
        except TypeError as error:
            raise ValueError(f"{node.name}: {error}") from None
        if node.name == "search" and node.args and isinstance(pattern := node.args[0], nodes.Const):
            regex.compile(str(pattern.value))
        return self.generic_visit(node)

    visit_Test = visit_Filter

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if node.attr.startswith("__"):
            raise ValueError(f"{node.attr} is Python's own")
        return self.generic_visit(node)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "/", "//", "%", "**"])
    intercepted_unops = frozenset(["+", "-"])

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        if attribute in (("year", "month", "day") if isinstance(obj, date) else getattr(type(obj), "attributes", ())):
            return getattr(obj, attribute)
        hint = f"; write {attribute}()" if _has_method(obj, attribute) else ""
        return self.undefined(f"a value has no {attribute}{hint}")

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self.getattr(obj, argument) if isinstance(argument, str) else obj[argument]

    def call_binop(self, context: Any, sign: str, left: Any, right: Any) -> Any:
        """Only for numbers. Floats overflow at once, where whole numbers would grow without end."""
        left, right = as_number(left), as_number(right)
        return self.binop_table[sign](*(map(float, (left, right)) if sign in ("*", "**") else (left, right)))

    def call_unop(self, context: Any, sign: str, value: Any) -> Any:
        return self.unop_table[sign](as_number(value))


def _path(node: nodes.Node) -> tuple[str, ...]:
    if isinstance(node, nodes.Getattr) and (start := _path(node.node)):
        return *start, node.attr
    return (node.name,) if isinstance(node, nodes.Name) else ()


def _filter(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=1)


def _truth(node: nodes.Expr) -> nodes.Expr:
    return _filter(node, "truth")


def _has_method(value: Any, name: str) -> bool:
    return any(isinstance(value, kind) and name in names for kind, names in METHODS.items())


def _call(value: Any, name: str, *arguments: Any) -> Any:
    value = "" if value is None and name in METHODS[str] else value
    if not _has_method(value, name):
        raise ValueError(f"{value!s:.40} has no method {name}")
    return getattr(value, name)(*arguments)


def _timed(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Every loop of an expression calls a filter or a test, so this bounds its time."""

    @wraps(operation)
    def run(*arguments: Any, **keywords: Any) -> Any:
        operations.seconds_left()
        result = operation(*arguments, **keywords)
        return list(result) if isinstance(result, Iterator) else result  # an empty generator would be true

    return run


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(undefined=StrictUndefined, optimized=False)
    inner: dict[str, Any] = {"compare": operations.compare, "truth": operations.as_condition, "call": _call}
    sandbox.filters = {name: _timed(one) for name, one in (FILTERS | FILTERS_OF_ITEMS | inner).items()}
    sandbox.tests, sandbox.globals = {name: _timed(one) for name, one in TESTS.items()}, {}
    return sandbox


_SANDBOX = _sandbox()
