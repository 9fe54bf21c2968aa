"""Runs the commands of docs/datasets.md as they are written, on the real models."""

import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image

from support.jobs import COMMAND, read_folder, status_of

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/datasets.md"
SECOND_JOB = "A second job over the first one's output"


def blocks(title, language="sh"):
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.M | re.S))
    return re.findall(rf"```{language}\n(.*?)```", sections[title], re.S)


def follow(script, folder):
    path = os.pathsep.join([str(Path(COMMAND).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With captions/ and judged/."""
    folder = tmp_path_factory.mktemp("datasets")
    (folder / "photos").mkdir()
    for name, file in (("cat", "chelsea.png"), ("cup", "coffee.png")):
        Image.open(files("skimage.data") / file).save(folder / f"photos/{name}.jpg")
    follow(blocks(SECOND_JOB)[0], folder)
    return folder


def test_a_second_job_over_the_first_ones_output(folder):
    follow(blocks(SECOND_JOB)[1], folder)
    captions, judged, short = (read_folder(folder / name).to_pydict() for name in ("captions", "judged", "short"))
    assert judged["id"] == short["id"] == ["cat.jpg", "cup.jpg"] and judged["generated_text"] == ["Yes", "Yes"]
    assert judged["input_generated_text"] == short["input_generated_text"] == captions["generated_text"]
    # A picture takes 64 tokens.
    assert all(seen > unseen + 32 for seen, unseen in zip(judged["prompt_tokens"], short["prompt_tokens"], strict=True))
    assert all(short["generated_text"]) and all(status_of(folder / name)["audit"]["ok"] for name in ("judged", "short"))


def test_out_as_a_dataset(folder):
    follow(blocks("Out as a dataset")[0], folder)
    (code,) = blocks("Out as a dataset", "python")
    code += "print([(image.size, caption) for image, caption in pairs])"
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment, text=True)
    captions = read_folder(folder / "captions")["generated_text"].to_pylist()
    assert printed.strip() == str(list(zip([(451, 300), (600, 400)], captions, strict=True)))
