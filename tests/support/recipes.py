"""Running a recipe's commands as the manual has them."""

import os
import re
import subprocess
from pathlib import Path

from support.jobs import COMMAND

DOCS = Path(__file__).parents[2] / "docs"


def sections(page):
    return dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", (DOCS / page).read_text(), re.M | re.S))


def script_of(page, title):
    return "".join(re.findall(r"```sh\n(.*?)```", sections(page)[title], re.S))


def run_recipe(page, title, folder):
    return run_script(script_of(page, title), folder)


def run_script(script, folder):
    """Returns what its commands printed."""
    environment = os.environ | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=environment, text=True)
