"""Programs of several steps, on a real engine."""

import pytest

from shardgen import Generator, Request
from shardgen.inputs.rows import row_of
from shardgen.programs.driver import drive
from support import tiny
from support.jobs import prompts
from support.preparing import generation_request


def rewrite_twice(row):
    """It asks about each answer again, twice at once. Odd rows stop after the first step."""
    (first,) = yield [generation_request(Request(row.content.prompt), max_new_tokens=3)]
    if row.key % 2:
        return {"first": first}
    text = ascii(first.samples[0].text)
    short, long = yield [generation_request(Request(f"Again: {text}"), max_new_tokens=n) for n in (1, 4)]
    return {"first": first, "short": short, "long": long}


def rows(count):
    return (row_of(key, {"prompt": text}) for key, text in enumerate(prompts(count)))


def test_later_steps_get_the_earlier_answers(engine):
    generator = Generator(*tiny.text_model(), engine=engine, batch_size=8, max_padding_ratio=9)
    finished = sorted(drive(generator._llm.open(), rewrite_twice, rows(300)))
    firsts = generator.generate(prompts(300), max_new_tokens=3)
    seconds = generator.generate([f"Again: {first.generated_text!a}" for first in firsts[::2]], max_new_tokens=4)
    assert [one.key for one in finished] == list(range(300))
    assert [one.answers["first"].samples[0].token_ids for one in finished] == [first.token_ids for first in firsts]
    for one, second in zip(finished[::2], seconds, strict=True):
        tokens = [one.answers[name].samples[0].token_ids for name in ("short", "long")]
        assert tokens == [second.token_ids[:1], second.token_ids]
        assert one.spent[1] == sum(answer.completion_tokens for answer in one.answers.values())


@pytest.mark.parametrize("step", [0, 1])
def test_a_programs_fault_ends_the_run_and_leaves_the_model_usable(step):
    def faulty(row):
        for _ in range(step):
            yield []
        raise ZeroDivisionError

    generator = Generator(*tiny.text_model(), max_new_tokens=2)
    with pytest.raises(ZeroDivisionError):
        list(drive(generator._llm.open(), faulty, rows(9)))
    assert generator.generate(["a"])[0].completion_tokens
