"""The manual and the build files name only things that exist, and the manual leaves nothing out."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest

from shardgen.causes import Cause
from shardgen.cli.main import main
from shardgen.monitoring.event_types import TYPES
from shardgen.outputs.answers import ANSWER_COLUMNS

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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


def test_the_readme_links_to_every_page():
    text = (ROOT / "README.md").read_text()
    assert [page for page in MANUAL if f"]({page.relative_to(ROOT)})" not in text] == []


def test_pages_that_other_files_name_exist():
    folders, suffixes = ("pipeline", "tests", "benchmarks", "manifests", "jobs"), (".py", ".yaml", ".toml")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_generated_pages_are_up_to_date():
    for name, page in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs/reference" / name).read_text() == page(), "run make docs"


def test_every_event_has_a_description():
    assert [name for name, kind in TYPES.items() if not kind.__doc__] == []


def test_every_column_and_cause_is_documented():
    text = (ROOT / "docs/reference/results.md").read_text()
    assert [name for name in (*ANSWER_COLUMNS, *get_args(Cause)) if f"`{name}`" not in text] == []


def test_every_flag_of_every_command_is_documented():
    text = "".join(page.read_text() for page in MANUAL)
    names = {name for command in main.commands.values() for option in command.params for name in option.opts}
    assert [name for name in names if name.startswith("--") and not re.search(f"`{name}[` ]", text)] == []


@pytest.mark.parametrize("name", ["Dockerfile.h200", "Makefile", "benchmarks/timed_run.py"])
def test_modules_that_are_named_in_strings_exist(name):
    modules = re.findall(r"\bshardgen(?:\.\w+)+", (ROOT / name).read_text())
    assert modules and all(map(find_spec, modules))
