"""A JSON schema as an llguidance grammar, and as a last check of what it produced."""

import json
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

import jsonschema
import llguidance
import llguidance.hf

from shardgen.errors import one_line
from shardgen.models.loading import LoadedModel

# One fixed layout: free white space lets a model pad its answer for ever.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Any, size: int, ends: tuple[int, ...]) -> llguidance.LLTokenizer:
    """It takes a second, and each request may have a schema of its own."""
    return llguidance.hf.from_tokenizer(tokenizer, size, list(ends))


class JsonGrammar:
    def __init__(self, schema: Mapping[str, Any], loaded: LoadedModel) -> None:
        """Raises ValueError for a schema that cannot be enforced."""
        try:
            kind = jsonschema.validators.validator_for(schema)
            kind.check_schema(schema)
            size = max(loaded.vocabulary_size, len(loaded.tokenizer))
            ends = sorted(token for token in loaded.end_tokens if 0 <= token < size)
            tokenizer = _vocabulary(loaded.tokenizer, size, tuple(ends))
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=LAYOUT)
            self.matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
            if self.matcher.is_error():  # also for a reference to another document, which is never fetched
                raise ValueError(self.matcher.get_error())
        except (jsonschema.SchemaError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(one_line(getattr(error, "message", str(error)))) from error
        self._validator = jsonschema.validators.extend(kind, {"multipleOf": _multiple_of})(schema)

    def fault(self, text: str) -> str | None:
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except (ValueError, RecursionError):
            return "is not whole JSON"
        return error and f"breaks the schema's {error.validator} at {error.json_path:.100}"


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """As written: in binary, 0.58 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")
