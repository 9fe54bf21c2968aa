"""Runs the recipe of docs/report.md as it is written, on the real model."""

import html
import os
import re
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image

from support.jobs import COMMAND

pytestmark = pytest.mark.slow


def test_choose_a_prompt_or_a_model(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, file in (("cat", "chelsea.png"), ("cup", "coffee.png")):
        Image.open(files("skimage.data") / file).save(tmp_path / f"photos/{name}.jpg")
    section = (Path(__file__).parents[2] / "docs/report.md").read_text().partition("## Choose a prompt or a model")[2]
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(COMMAND).parent), os.environ["PATH"]])}
    script = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True)
    page = (tmp_path / "compare.html").read_text()
    rows = re.findall("<article.*?</article>", page, re.S)
    for row, subject in zip(rows, ("cat|kitten|tabby", "cup|coffee|espresso|latte"), strict=True):
        sentence, words = map(html.unescape, re.findall('<p class="answer"[^>]*>(.*?)</p>', row, re.S))
        assert row.count("<img ") == 1 and len(sentence) > len(words)
        assert re.search(subject, sentence.lower()) and re.search(subject, words.lower())
    differences = re.search('id="differences".*?</section>', page, re.S)[0]
    assert re.findall('<th scope="row">(.*?)</th>', differences) == ["prompt"]
