import json
from collections import Counter

from support import tiny
from support.jobs import put, write_shard
from support.media import encoded, picture
from support.programs import needs
from support.reports import HOSTILE, articles, browsing, cells, report

PETS = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog"]}},
    "required": ["pet"],
    "additionalProperties": False,
}


def counted(section, title):
    return {row[0]: int(row[1]) for row in cells(section.locator(f".counts:has(h4:text-is('{title}'))"))}


@needs("chromium")
def test_each_step_and_attempt(job, tmp_path):
    model, processor = tiny.smolvlm()
    model.generation_config.eos_token_id = None  # its end tokens are letters, which the JSON needs
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(n)) for n in range(8)], n=list(range(8)))
    word = {"json_schema": {"enum": ["a"]}, "media": False}
    ask = {
        "check": {"prompt_template": "{generated_pet}?", **word, "when": "n < 6", "require": "n < 4"},
        "pet": {"prompt": HOSTILE, "json_schema": PETS},
    }
    ask["check"] |= {"attempts": 3, "redo": "pet"}
    outcome = job(model=tiny.save(tmp_path / "model", model, processor), ask=ask, where="n != 7", max_new_tokens=40)
    assert outcome.column("status") == ["ok"] * 4 + ["rejected"] * 2 + ["ok", "skipped"]
    with browsing(report(outcome.output)) as tab:
        cards, pet, check = tab.locator("article"), *tab.locator(".ask").all()
        assert [card.get_attribute("data-number") for card in cards.all()] == list("40123567")
        assert cards.first.locator(".step > .prompt b").all_text_contents() == ["pet", "check, rejected"]
        earlier = cards.first.locator(".attempts").first.locator("div > p:last-child").all_text_contents()
        assert earlier == [one["text"] for one in outcome.column("earlier_attempts_pet")[4]] and len(earlier) == 2
        assert "its condition is false" in cards.nth(6).text_content()
        assert "--where is false" in cards.last.text_content() and tab.locator("article img").count() == 7
        assert cells(tab.locator(".causes")) == [["2", "check: it fails n < 4"]]
        assert counted(pet, "Field pet") == Counter(one["pet"] for one in outcome.column("parsed_pet") if one)
        assert counted(pet, "Rows by attempts") == {"1": 5, "3": 2}
        assert counted(pet, "Why attempts were redone") == {"another step was not ok": 4}
        assert counted(check, "Why attempts were redone") == {"it fails n < 4": 4}
        assert counted(check, "Repeated answers") == {'"a"': 6}
        assert {("where", "n != 7"), ("ask.check.redo", "pet")} < set(map(tuple, cells(tab.locator("#settings"))))
        tab.select_option("#mark", "asked again")
        assert tab.locator("article:visible").count() == 2


def test_a_row_has_its_own_prompt_of_the_pool(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", topic=list("abcdefgh"))
    examples = json.dumps([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}])
    put(tmp_path, {"pool.txt": "One {topic}\nTwo {topic}\n", "examples.json": examples})
    outcome = job(prompt_pool=str(tmp_path / "pool.txt"), examples=str(tmp_path / "examples.json"), max_new_tokens=1)
    indices, path = outcome.column("prompt_index"), report(outcome.output)
    for topic, index in zip("abcdefgh", indices, strict=True):
        (row,) = (row for row in articles(path) if f">{['One', 'Two'][index]} {topic}<" in row)
        assert f"prompt {index} of the pool" in row
    assert 0 < sum(indices) < 8 and f"1: Two {{topic}}</td><td>{sum(indices)}<" in path.read_text()


def test_skipped_rows_crowd_out_no_answers(job, tmp_path, monkeypatch):
    monkeypatch.setattr("shardgen.outputs.results.ROW_GROUP_ROWS", 256)
    write_shard(tmp_path / "in/a.parquet", n=list(range(3000)))
    output = job(prompt_template="{n}", where="n % 700 == 1", max_new_tokens=1, shard_rows=3000).output
    rows = articles(path := report(output))
    assert len(rows) == 5 + 40 and "skipped, 99.8%</dt><dd>2,995<" in path.read_text()
    assert all(f'"auto">{number}</p>' in row for number, row in zip(range(1, 3000, 700), rows, strict=False))
