"""The expressions of --where, when and require."""

from datetime import date

import pytest

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.expressions import Expression

ROW = {"n": 7, "w": "900", "h": " 1000", "keep": "False", "zip": "007", "gap": None, "text": "A red cat."}
ROW |= {"tags": ["a", "b"], "meta": {"items": 2, "a b": {"c": 1}}, "day": date(2024, 5, 6), "long": "a" * 5000 + "!"}


def is_true(text):
    return Expression(text, "where").is_true(ROW)


@pytest.mark.parametrize(
    "text",
    [
        "w < h and w == 900 and w / h == 0.9 and w + 1 == 901 and 5 < n <= 7 and w in [900]",
        "zip != '7' and zip == 7 and text != 7",
        "not keep and keep == false and (keep or n) == 7 and (1 if keep else 2) == 2",
        "gap is none and gap|default(3) == 3 and (gap is not none and gap > 1 or true)",
        "'red' in text and text.lower().startswith('a ') and text|wordcount == 3 and text is search('c.t')",
        "tags|length == 2 and tags[-1] == 'b' and tags|join('-') == 'a-b' and 'c' not in tags and tags[:1] == ['a']",
        "meta.items == 2 and meta['a b'].c == 1 and meta.other is undefined",
        "day > '2024-01-01' and day.year == 2024",
    ],
)
def test_true_and_false(text):
    assert is_true(text) and not is_true(f"not ({text})")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gap > 1", "gap is not none"),
        ("text > 1", "not both numbers"),
        ("meta.other > 1", "has no other"),
        ("meta.other == 1", "has no other"),
        ("n / 0", "division"),
        ("9 ** 9 ** 9 ** 9", "range"),
        ("text * 10 ** 12", "not a number"),
        ("'%999999999999d' % n", "not a number"),
        ("text.ljust(10 ** 12)", "has no ljust"),
        ("text.format(n)", "has no format"),
        ("text['__class__']", "has no __class__"),
        ("tags|map(attribute='__class__')|first", "has no __class__"),
        ("tags|map('center', 99)|list", "center"),
        ("long|join(long)|join(long)", "too long"),
        ("long is search('(a|aa)+$')", "timed out"),
    ],
)
def test_what_fails_or_runs_away_costs_only_its_row(text, message):
    with pytest.raises(InvalidRowError, match=message):
        is_true(text)


@pytest.mark.parametrize(
    "text", ["n = 7", "n >", "n > 1 && w", "text|center(9)", "text.__class__", "n is odd", "n }} {{ n", "(" * 999]
)
def test_bad_expressions(text):
    with pytest.raises(BadJobError, match="where is not a valid expression"):
        Expression(text, "where")
