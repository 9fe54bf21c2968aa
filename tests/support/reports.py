"""Making a report, and looking at it in a browser."""

import os
import re
from contextlib import contextmanager

from support.jobs import shardgen
from support.programs import program

HOSTILE = '</p></script><img src=x onerror="document.title=1">{{ 7*7 }} &amp; zebra'
# Keeps Chromium from calling home.
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def report(*outputs):
    """Returns the page's path, which is beside the first job."""
    done = shardgen("report", *outputs, "-o", path := outputs[0].parent / "report.html")
    assert done.exit_code == 0, done.output
    return path


def articles(path):
    return re.findall("<article.*?</article>", path.read_text(), re.S)


@contextmanager
def browsing(path):
    """Also checks that the page asks for nothing, has no errors, and fits a phone."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        tab = browser.new_page()
        for name in ("console", "pageerror"):
            tab.on(name, lambda problem: problems.append(problem))
        tab.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or problems.append(request))
        tab.goto(path.as_uri())
        yield tab
        tab.set_viewport_size({"width": 360, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        assert tab.title().startswith("shardgen report: ")
    assert not problems


def cells(table):
    return [row.locator("th, td").all_text_contents() for row in table.locator("tr").all()]
