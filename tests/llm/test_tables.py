"""Tables in memory, and the short forms of `generate`."""

import datasets
import pandas
import polars
import pyarrow as pa
import pytest

from shardgen import Generator, Request
from support.media import encoded, picture

COLUMNS = {"topic": ["a", None, "c"], "image": [encoded(picture(n)) for n in range(3)], "status": [1, 2, 3]}


@pytest.fixture(scope="module")
def generator(smolvlm_folder):
    return Generator(smolvlm_folder, max_new_tokens=4)


@pytest.mark.parametrize("make", [pandas.DataFrame, polars.DataFrame, pa.table, datasets.Dataset.from_dict])
def test_a_table_comes_back_as_its_own_kind_with_the_answers(generator, make, capsys):
    table = make(COLUMNS)
    answered = generator.generate_table(table, ask={"one": "Say {topic}", "two": {"prompt": "b", "max_new_tokens": 2}})
    assert type(answered) is type(table) and "3/3" in capsys.readouterr().err
    values = {
        name: pa.array(list(answered[name]), from_pandas=True).to_pylist()
        for name in ("generated_one", "generated_two", "status_one", "input_status")
    }
    one = generator.generate(
        {"prompt": f"Say {topic}", "image": image} for topic, image in zip("abc", COLUMNS["image"], strict=True)
    )
    two = generator.generate([Request("b", image=image) for image in COLUMNS["image"]], max_new_tokens=2)
    assert values["generated_one"] == [one[0].generated_text, None, one[2].generated_text]
    assert values["generated_two"] == [result.generated_text for result in two]
    assert values["status_one"][1] == "invalid" and values["input_status"] == [1, 2, 3] and table.shape[1] == 3
    assert (
        len(generator.generate_table(table[:0] if make != datasets.Dataset.from_dict else table.select([]), prompt="a"))
        == 0
    )


def test_a_pandas_frame_keeps_its_index_and_may_hold_any_object(generator, tmp_path):
    picture(1).save(tmp_path / "a.png")
    chat = pa.table({"messages": [[{"role": "user", "content": "b"}]]}).to_pandas()["messages"][0]
    frame = pandas.DataFrame(
        {
            "prompt": ["a", pandas.NA, None],
            "messages": [None, chat, None],
            "image": [picture(1), "a.png", float("nan")],
        },
        index=[7, 7, "x"],
    )
    answered = generator.generate_table(frame, folder=tmp_path, progress=False)
    expected = generator.generate(Request(text, image=picture(1)) for text in "ab")
    assert answered.index.tolist() == [7, 7, "x"] and answered["status"].tolist()[2] == "invalid"
    assert answered["generated_text"].tolist()[:2] == [result.generated_text for result in expected]


def test_a_shuffled_dataset_with_pictures_and_labels(generator):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    dataset = datasets.Dataset.from_dict({"image": [picture(0), picture(1)], "label": [0, 1]}, features).select([1, 0])
    answered = generator.generate_table(dataset, prompt_template="A {label}", progress=False)
    expected = generator.generate([Request("A dog", image=picture(1)), Request("A cat", image=picture(0))])
    assert list(answered["generated_text"]) == [result.generated_text for result in expected]
    assert answered[0]["image"].size == picture().size


def test_settings_last_for_one_call(generator):
    plain = generator.generate([Request("a")])
    assert generator.generate(["a"]) == generator.generate("a") == generator.generate({"prompt": "a"}) == plain
    assert generator.generate(["a"], temperature=5, seed=1) != generator.generate(["a"], temperature=5, seed=2)
    for settings, message in [
        ({"device": "cpu"}, "one call"),
        ({"top_p": 7}, "top_p"),
        ({"json_schema": {"type": 7}}, "schema"),
    ]:
        with pytest.raises(ValueError, match=message):
            generator.generate(["a"], **settings)
    assert generator.generate(["a"]) == plain


def test_misuse_is_named(generator, caplog):
    frame = pandas.DataFrame({"url": ["http://a/b.png"]})
    for call, message in [
        (lambda: generator.generate(frame), "generate_table"),
        (lambda: generator.generate([{"promt": "a"}]), "did you mean prompt"),
        (lambda: generator.generate_table([{"prompt": "a"}]), "not list"),
        (lambda: generator.generate_table(frame), "no column prompt or messages; it has url"),
        (lambda: generator.generate_table(frame, prompt_template="{uri}"), "did you mean url"),
        (lambda: generator.generate_table(frame, prompt="Describe it."), "add image_column='url'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
