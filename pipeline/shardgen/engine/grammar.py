"""What constrains an answer, as an llguidance grammar, and as a last check of what that produced."""

import json
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import jsonschema
import llguidance
import referencing
from llguidance import LLMatcher

from shardgen.errors import one_line
from shardgen.types.json_schemas import closed, unwrapped

if TYPE_CHECKING:
    from shardgen.models.loading import LoadedModel

# One fixed layout: free white space lets a model pad its answer for ever.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A keyword that no grammar can hold, such as uniqueItems, is left to the last check.
LENIENT: Any = {"lenient": True, "coerce_one_of": True}
# References can make the last check take exponential time, so its keywords are counted.
FREE_CHECKS, CHECKS_A_CHARACTER = 50_000, 20


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Any, size: int, ends: tuple[int, ...]) -> llguidance.LLTokenizer:
    """It takes a second, and each request may have a schema of its own."""
    import llguidance.hf

    return llguidance.hf.from_tokenizer(tokenizer, size, list(ends))


class Constraint:
    """What an answer must follow. It needs no model, so it also checks a server's answers."""

    def __init__(self, kind: str, value: str) -> None:
        """`value` is JSON: a schema for the kind `json`, a list for `choice`, and a pattern for `regex`.

        Raises ValueError if it cannot be enforced.
        """
        self._validator: Any = None
        self._checks_left = 0
        try:
            if kind == "json":
                self._grammar = self._use_schema(unwrapped(json.loads(value)))
            elif kind == "choice":
                self._grammar = LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, json.loads(value))))
            else:
                self._grammar = LLMatcher.grammar_from_regex(json.loads(value))
        except (jsonschema.SchemaError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(one_line(getattr(error, "message", str(error)))) from error

    def fault(self, text: str) -> str | None:
        if self._validator is None:
            return None if _accepts(self._grammar, text) else "is not one that the request allows"
        self._checks_left = FREE_CHECKS + CHECKS_A_CHARACTER * len(text)
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except (ValueError, RecursionError):
            return "is not whole JSON"
        except Exception as problem:  # such as a reference that leads nowhere, under a keyword that the grammar skips
            return f"cannot be checked against the schema: {one_line(str(problem)):.200}"
        return error and f"breaks the schema's {error.validator} at {error.json_path:.100}"

    def _counted(self, check: Any, *arguments: Any) -> Any:
        self._checks_left -= 1
        if self._checks_left < 0:
            raise TimeoutError("that takes too many steps")
        return check(*arguments)

    def _use_schema(self, schema: dict[str, Any]) -> str:
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema, format_checker=None)  # which would hold patterns to Python's syntax
        schema = closed(schema)
        keywords = set(_without_dialects(schema))
        if {"unevaluatedProperties", "patternProperties"} <= keywords:  # jsonschema would run Python's own patterns
            raise ValueError("unevaluatedProperties cannot be used with patternProperties")
        checks = {name: partial(self._counted, check) for name, check in (kind.VALIDATORS | KEYWORDS).items()}
        # An empty registry, so that no reference is fetched.
        self._validator = jsonschema.validators.extend(kind, checks)(schema, registry=referencing.Registry())
        return LLMatcher.grammar_from_json_schema(schema, defaults=LAYOUT | LENIENT)


class Grammar(Constraint):
    """The same, with a matcher over a model's tokens."""

    def __init__(self, kind: str, value: str, loaded: "LoadedModel") -> None:
        super().__init__(kind, value)
        size = max(loaded.vocabulary_size, len(loaded.tokenizer))
        ends = sorted(token for token in loaded.end_tokens if 0 <= token < size)
        try:
            self.matcher = LLMatcher(_vocabulary(loaded.tokenizer, size, tuple(ends)), self._grammar, log_level=0)
            if self.matcher.is_error():  # also for a reference to another document, which is never fetched
                raise ValueError(self.matcher.get_error())
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(one_line(str(error))) from error


def _without_dialects(value: Any) -> Iterator[str]:
    """Yields every key. A `$schema` is removed, as jsonschema would go back to its own keywords below it."""
    if isinstance(value, dict):
        if isinstance(value.get("$schema"), str):
            del value["$schema"]
        yield from value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _without_dialects(inner)


def _literal(text: Any) -> str:
    if not (isinstance(text, str) and text):
        raise ValueError("each choice must be a text that is not empty")
    return json.dumps(text, ensure_ascii=False)


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


@lru_cache(maxsize=256)
def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_bytes(), grammar, log_level=0)


def _accepts(grammar: str, text: str) -> bool:
    matcher, data = _matcher(grammar).deep_copy(), list(text.encode(errors="replace"))
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def _matches(pattern: str, text: str) -> bool:
    """In linear time. Python's own regular expressions can take for ever, and a row may bring the pattern."""
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    if _matcher(grammar).is_error():
        raise NotImplementedError(f"the pattern {pattern:.60} is not supported")
    return _accepts(grammar, json.dumps(text, ensure_ascii=False))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError("it does not match")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for inner in (inner for pattern, inner in patterns.items() if _matches(pattern, key)):
            yield from validator.descend(value[key], inner, path=key)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in value.keys() - schema.get("properties", {}).keys() if isinstance(value, dict) else ():
        if not any(_matches(pattern, key) for pattern in schema.get("patternProperties", ())):
            yield from validator.descend(value[key], inner, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """As written: in binary, 0.58 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
}
