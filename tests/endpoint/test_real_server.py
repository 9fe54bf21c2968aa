"""`transformers serve` gives the answers that our engine does."""

import re
from importlib.resources import files

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import tiny
from support.jobs import put, read_folder
from support.programs import free_ports
from support.recipes import run_script, script_of
from support.serving import serving

pytestmark = pytest.mark.slow

COLUMNS = ["generated_text", "status", "prompt_tokens", "completion_tokens"]


def test_text_and_conversations(job, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [{"role": "user", "content": "My name is Ada."}, {"role": "assistant", "content": "Hello."}]
    rows = [{"prompt": "What is 2 + 3?"}, {"prompt": "Tell a long story.", "system": "You are a pirate."}]
    put(tmp_path / "in", {"a.jsonl": [*rows, {"messages": [*turns, {"role": "user", "content": "What is my name?"}]}]})
    with serving(model) as url:
        theirs = job(model=model, endpoint=url, device="auto", max_new_tokens=32, output=tmp_path / "theirs")
    assert theirs.table.select(COLUMNS) == job(model=model, max_new_tokens=32).table.select(COLUMNS)
    assert set(theirs.column("status")) == {"ok", "truncated"}


def test_the_recipe_with_pictures(job, tmp_path, monkeypatch):
    """With a copy of the model that takes a picture as one tile, and not as thirteen."""
    script = script_of("servers.md", "Caption a folder through a server").replace("\\\n", "")
    put(tmp_path / "photos", {"cat.png": (files("skimage.data") / "chelsea.png").read_bytes()})
    model = re.search(r"--model (\S+)", script)[1]
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = False
    tiny.save(tmp_path / model, AutoModelForImageTextToText.from_pretrained(model), processor)
    monkeypatch.chdir(tmp_path)
    with serving(model, port := free_ports(1)[0]):
        run_script(script.replace("localhost:8000", f"127.0.0.1:{port}"), tmp_path)
    ours = job(input="photos", model=model, prompt=re.search('--prompt "(.*?)"', script)[1], max_new_tokens=96)
    assert read_folder("captions").select(COLUMNS) == ours.table.select(COLUMNS)
    assert re.search("cat|kitten|tabby", (tmp_path / "photos/cat.txt").read_text())
