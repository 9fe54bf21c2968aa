"""The expressions of --where, when and require."""

from datetime import UTC, date, datetime

import pytest

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.expressions import Expression

ROW = {"n": 7, "w": "900", "h": " 1000", "keep": "False", "zip": "007", "gap": None, "blank": "", "text": "A red cat."}
ROW |= {"tags": ["a", "b"], "meta": {"items": 2, "a b": {"c": 1}}, "day": date(2024, 5, 6), "long": "a" * 5000 + "!"}
ROW |= {"noon": datetime(2024, 5, 6, 12, tzinfo=UTC), "yes": "Yes."}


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
        "blank is none and blank == '' and blank|default(1) == 1 and 'a' not in blank",
        "day > '2024-01-01' and day.year == 2024",
        "noon > '2024-05-06T09:00' and noon == '2024-05-06 14:00+02:00' and day == '2024-05-06T00:00' and noon > day",
        "'2024-05-06 12:00' > '2024-05-06T09:00' and day != gap",
        "[w, h]|min == 900 and [w, h]|max == 1000 and ([h, w]|sort)[0] == w and -w|abs == 900",
        "w is eq(900) and w is in([900]) and h is gt('900') and [w, h]|select('lt', 999)|length == 1",
        "not gap|trim and gap|wordcount == 0 and gap|length == 0 and 'on' not in gap|lower and gap ~ 'a' == 'a'",
        "gap == blank and 'a' not in gap and not gap.strip() and gap is not search('o')",
        "tags|select('eq', 'a') and not tags|select('eq', 'c') and not tags|map('upper')|reject('upper')",
        "yes == true and yes is true and 'no' == false and keep is false",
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
        ("text.isdigit", r"write isdigit\(\)"),
        ("n.lower()", "has no method lower"),
        ("blank > '1'", "blank is not none"),
        ("day > '2024-2-1'", "2024-2-1"),
        ("tags|join([' '])", "join"),
        ("tags|map('call', 'ljust', 10 ** 12)", "has no method ljust"),
        ("long|list|map('list')|select('in', long|list)", "timed out"),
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
    "text",
    [
        *("n = 7", "n >", "n > 1 && w", "text|center(9)", "text.__class__", "n is odd", "n }} {{ n", "(" * 999),
        *("text.ljust(10 ** 12)", "text.format(n)", "len(text)", "text is search('(')", "w|int(0)"),
    ],
)
def test_bad_expressions(text):
    with pytest.raises(BadJobError, match="where is not a valid expression"):
        Expression(text, "where")
