"""Runs the commands of docs/steps.md as they are written, on the real model."""

import ast
import re
from functools import partial
from importlib.resources import files

import pytest
from PIL import Image

from support.jobs import read_folder
from support.recipes import run_recipe

pytestmark = pytest.mark.slow

CAT, CUP = "(?i)cat|kitten|tabby", "(?i)cup|coffee|espresso|latte"


@pytest.fixture
def follow(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, file in (("photos/cat", "chelsea.png"), ("photos/cup", "coffee.png"), ("example", "rocket.jpg")):
        Image.open(files("skimage.data") / file).save(tmp_path / f"{name}.jpg")
    return partial(run_recipe, "steps.md", folder=tmp_path)


def test_caption_shorten_judge_and_redo(follow, tmp_path):
    printed = follow("Caption, shorten, judge and redo")
    assert re.findall(r"^Request:  (\w+) for", printed, re.M) == ["caption", "short", "judge"]
    rows = read_folder(tmp_path / "captions").to_pylist()
    for row, subject in zip(rows, (CAT, CUP), strict=True):
        assert re.search(subject, row["generated_caption"]) and row["prompt_tokens_short"] < row["prompt_tokens_judge"]
        assert (row["status"] == "ok") == (row["generated_judge"] == "Yes")
    assert "ok" in [row["status"] for row in rows]


def test_redo_refusals_and_loops(follow, tmp_path):
    follow("Redo refusals and loops")
    for row, subject in zip(read_folder(tmp_path / "captions").to_pylist(), (CAT, CUP), strict=True):
        assert row["status"] == "ok" and re.search(subject, row["generated_text"])
        assert row["attempts"] == 1 + len(row["earlier_attempts"] or ())


def test_skip_rows(follow, tmp_path):
    Image.open(tmp_path / "photos/cup.jpg").resize((90, 60)).save(tmp_path / "small.jpg")
    (tmp_path / "photos.csv").write_text("image,score\nphotos/cat.jpg,0.9\nphotos/cup.jpg,0.1\nsmall.jpg,0.9\n")
    follow("Skip rows")
    cat, *others = read_folder(tmp_path / "captions").to_pylist()
    assert [row["status"] for row in others] == ["skipped"] * 2 and re.search(CAT, cat["generated_text"])


def test_attributes_as_typed_columns(follow):
    cat, cup = ast.literal_eval(follow("Attributes as typed columns").splitlines()[-1])
    assert (cat[0], cup[0], type(cat[2])) == ("cat.jpg", "cup.jpg", bool) and re.search(CAT, cat[1])


def test_vary_prompts_and_give_examples(follow, tmp_path):
    follow("Vary prompts and give examples")
    for row, subject in zip(read_folder(tmp_path / "captions").to_pylist(), (CAT, CUP), strict=True):
        assert re.search(subject, row["generated_text"]) and row["prompt_index"] in (0, 1)
        assert row["prompt_tokens"] > 128
