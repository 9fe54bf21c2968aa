"""JSON schemas as people have them."""

import enum
import json
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from shardgen import Generator
from shardgen.engine.grammar import Grammar
from shardgen.models.loading import LoadedModel
from support import tiny

LABEL = {"type": "object", "properties": {"label": {"enum": ["good"]}}, "required": ["label"]}


@pytest.fixture(scope="module")
def loaded():
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None  # its extra ones are letters
    return LoadedModel(model, tokenizer)


def verdicts(loaded, schema, *values):
    """For each value: whether the model could write it, and whether it then passes the last check."""
    grammar, found = Grammar("json", json.dumps(schema), loaded), []
    for text in map(json.dumps, values):
        matcher, tokens = grammar.matcher.deep_copy(), loaded.tokenizer.encode(text, add_special_tokens=False)
        found.append(
            (matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting(), not grammar.fault(text))
        )
    return found


@pytest.mark.parametrize(
    "schema",
    [
        LABEL,
        {"name": "review", "strict": True, "schema": LABEL},
        {"type": "json_schema", "json_schema": {"name": "review", "schema": LABEL}},
        {"type": "function", "function": {"name": "review", "parameters": LABEL}},
    ],
)
def test_a_schema_is_found_inside_its_wrapper(loaded, schema):
    generator = Generator(loaded.model, loaded.tokenizer, json_schema=schema, temperature=1, max_new_tokens=30)
    assert {result.generated_text for result in generator.generate(list("abc"))} == {'{"label": "good"}'}


OPEN, CLOSED = [(True, True)] * 2, [(True, True), (False, False)]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (LABEL, CLOSED),
        ({"$ref": "#/$defs/A", "$defs": {"A": LABEL}}, CLOSED),
        ({"anyOf": [LABEL, {"type": "null"}]}, CLOSED),
        ({"allOf": [{"$ref": "#/$defs/A"}, {"properties": {"other": {}}}], "$defs": {"A": LABEL}}, CLOSED),
        ({"allOf": [{"$ref": "#/$defs/A"}, {"properties": {"more": {}}}], "$defs": {"A": LABEL}}, OPEN),
        ({"$ref": "#/$defs/A", "$defs": {"A": LABEL, "B": {"$ref": "#/$defs/A", "properties": {}}}}, CLOSED),
        (LABEL | {"additionalProperties": True}, OPEN),
        (LABEL | {"patternProperties": {"^m": {"type": "integer"}}, "additionalProperties": False}, OPEN),
        ({"type": "object"}, OPEN),
    ],
)
def test_no_key_is_invented_unless_the_schema_asks_for_more(loaded, schema, expected):
    assert verdicts(loaded, schema, {"label": "good"}, {"label": "good", "more": 1}) == expected


class Mood(enum.StrEnum):
    calm = "calm"


class Review(BaseModel):
    tags: set[Annotated[str, Field(pattern="^[a-zé]+$")]]
    counts: dict[Mood, bool]


def test_pydantics_sets_and_dicts(loaded):
    values = [(["a", "b"], "calm"), (["a", "a"], "calm"), ([], "wild"), (["A"], "calm")]
    found = verdicts(
        loaded, Review.model_json_schema(), *({"tags": tags, "counts": {key: True}} for tags, key in values)
    )
    assert found == [(True, True), (True, False), (False, False), (False, False)]


def test_no_schema_makes_the_last_check_run_away(loaded):
    def fault(schema, value):
        return Grammar("json", json.dumps(schema), loaded).fault(json.dumps(value))

    nested = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "string", "pattern": "^(a+)+$"}
    assert "pattern" in fault({"type": "array", "items": nested}, ["a" * 60 + "b"])
    doubling = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    assert "too many steps" in fault({"type": "string", "not": {"$ref": "#/$defs/0"}, "$defs": doubling}, "a")
    with pytest.raises(ValueError, match="patternProperties"):
        fault({"type": "object", "patternProperties": {"^(a+)+$": {}}, "unevaluatedProperties": False}, {})
    assert fault({"type": "string", "pattern": r"^\p{Lu}$"}, "É") is None
