import json
import random
from collections import Counter

import pyarrow as pa

from shardgen.tools.report.asks import Ask
from shardgen.tools.report.fields import MAX_FIELDS, FieldCounts
from shardgen.tools.report.patterns import Patterns
from shardgen.tools.report.tally import Count, Tally


def test_a_tally_is_exact_until_it_is_full():
    tally, start = Tally(4), "x" * 300
    tally.update(["a", "b", "a", start + "1", start + "2", start + "2", start + "2"])
    assert tally.commonest(9, 2) == [Count("x" * 200 + "\u2026", 3), Count("a", 2)] and not tally.doubt


def test_a_full_tally_stays_small_and_keeps_within_its_doubt():
    draw, tally, truth = random.Random(0), Tally(200), Counter()
    for number in range(400):
        values = [str(int(draw.paretovariate(0.3))) for _ in range(250)] + ["late"] * 40 * (number > 300)
        values += ["late"] * (number == 0)
        tally.update(values)
        truth.update(values)
        assert len(tally) <= 200
    counts = {one.value: one for one in tally.commonest(200)}
    assert 0 < tally.doubt <= truth.total() / 100 and counts["1"].is_exact and not counts["late"].is_exact
    for value, rows in truth.items():
        found = counts.get(value, Count(value, 0, False))
        assert 0 <= rows - found.rows <= (0 if found.is_exact else tally.doubt)


def test_json_fields_are_counted_by_row():
    counts = FieldCounts()
    answers = [{"tags": ["a", "a", "b"], "who": {"age": 4}, "in": True}, {"tags": ["a"], "who": {"age": 8}, "in": None}]
    counts.add([*map(json.dumps, answers), "{cut", "[" * 100_000])
    assert counts.answers == 2 and {path: one.values.commonest(9) for path, one in counts.fields.items()} == {
        "tags[]": [Count("a", 2), Count("b", 1)],
        "who.age": [Count("4", 1), Count("8", 1)],
        "in": [Count("true", 1)],
    }
    age = counts.fields["who.age"]
    assert (age.least, age.most, age.total, counts.fields["in"].rows, counts.fields["in"].numbers) == (4, 8, 12, 1, 0)
    counts.add(json.dumps({str(key): 10**400}) for key in range(500))
    assert len(counts.fields) == MAX_FIELDS and counts.has_more


def test_openings_repeats_and_attempts_are_those_of_their_ask():
    refused = {"text": "Sorry", "status": "rejected", "error": "it matches Sorry"}
    batch = pa.record_batch(
        {
            "generated_text": ["other"] * 5,
            "attempts": [9] * 5,
            "generated_b": [
                "The image shows a cat",
                "The image\nshows a dog",
                "The image shows a cat",
                None,
                "猫" * 30,
            ],
            "status_b": ["ok", "truncated", "ok", "skipped", "ok"],
            "attempts_b": [1, 3, 1, 0, 1],
            "earlier_attempts_b": [[], [refused, {"text": "", "status": "empty", "error": None}], None, None, None],
            "prompt_index_b": [0, 1, 1, None, 1],
        }
    )
    patterns = Patterns(Ask("b", is_first=False, pool=["one", "two"]))
    patterns.add(batch)
    assert patterns.openings.commonest(9) == [Count("The image shows", 3), Count("猫" * 6, 1)]
    assert patterns.repeats.commonest(9, 2) == [Count("The image shows a cat", 2)]
    assert patterns.attempts == {1: 3, 3: 1} and patterns.by_prompt == {0: {"ok": 1}, 1: {"ok": 2, "truncated": 1}}
    assert patterns.reasons.commonest(9) == [Count("it matches Sorry", 1), Count("empty", 1)]
