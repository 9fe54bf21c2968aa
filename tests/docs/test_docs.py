"""The manual and the build files name only things that exist, and the manual leaves nothing out."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest

from shardgen import JobSpec
from shardgen.causes import Cause
from shardgen.monitoring.event_types import TYPES
from shardgen.settings import flag

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|c))`", text):
        assert (ROOT / path).exists() or (ROOT / "pipeline/shardgen" / path).exists(), path


@pytest.mark.parametrize(
    ("page", "names"),
    [("settings", list(map(flag, JobSpec.model_fields))), ("results", get_args(Cause)), ("operating", list(TYPES))],
)
def test_every_flag_cause_and_event_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if not re.search(f"`{name}[` ]", text)] == []


@pytest.mark.parametrize("name", ["Dockerfile.h200", "Makefile", "benchmarks/timed_run.py"])
def test_modules_that_are_named_in_strings_exist(name):
    modules = re.findall(r"\bshardgen(?:\.\w+)+", (ROOT / name).read_text())
    assert modules and all(map(find_spec, modules))
