import os
import re

import torch
from click.testing import CliRunner

from shardgen.cli.main import main
from shardgen.models.paged import PagedDecoder
from shardgen.tools.report import overview, page
from support.jobs import prompts, write_shard
from support.media import encoded, noise_clip, picture
from support.programs import needs, program

HOSTILE = '</p></script><img src=x onerror="document.title=1">{{ 7*7 }} &amp; zebra'
# Keeps Chromium from calling home.
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def report(output, path):
    assert CliRunner().invoke(main, ["report", str(output), "-o", str(path)], catch_exceptions=False).exit_code == 0
    return path


@needs("chromium")
def test_the_page_in_a_browser(job, tmp_path, smolvlm_folder, monkeypatch):
    from playwright.sync_api import sync_playwright

    forward = PagedDecoder.forward

    def short_of_memory(decoder, step):
        if len(step.chunks) > 1:
            raise torch.OutOfMemoryError("injected")
        return forward(decoder, step)

    monkeypatch.setattr(PagedDecoder, "forward", short_of_memory)
    columns = {"image": [encoded(picture(1)), encoded(picture(2)), b"junk", None], "video": [None] * 3 + [noise_clip()]}
    write_shard(
        tmp_path / "in/a.parquet", id=["a", HOSTILE, "c", "d"], prompt=["one", HOSTILE, "three", "four"], **columns
    )
    job(model=smolvlm_folder, logprobs=True, limit=2)
    outcome = job(model=smolvlm_folder, logprobs=True)
    path, problems = report(outcome.output, tmp_path / "a.html"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        tab = browser.new_page()
        for name in ("console", "pageerror"):
            tab.on(name, lambda problem: problems.append(problem))
        tab.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or problems.append(request))
        tab.goto(path.as_uri())
        cards = tab.locator("article:visible")
        assert cards.count() == 4 and cards.first.get_attribute("data-status") == "invalid"
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [48] * 3
        assert (
            tab.locator(".restart").count() == 1
            and tab.locator(".split").count()
            and tab.locator(".line").get_attribute("d")
        )
        tab.select_option("#order", "logprob")
        rows = [row for row in outcome.table.to_pylist() if row["logprob"]]
        rows.sort(key=lambda row: row["logprob"] / row["completion_tokens"])
        assert cards.locator(".note bdi:first-of-type").all_text_contents() == [*(row["id"] for row in rows), "c"]
        tab.fill("#search", "ZEBRA")
        assert cards.locator(".prompt").all_text_contents() == [HOSTILE] and tab.title() == "shardgen report: out"
        tab.select_option("#status", "invalid")
        assert not cards.count()
        tab.fill("#search", "")
        assert (
            cards.count() == 1 and tab.text_content("#shown") == "1 of 4 shown" and not tab.locator("#sampled").count()
        )
    assert not problems


def test_a_large_job_is_sampled_to_fit_and_says_so(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(99), ""])
    output = job(max_new_tokens=1).output
    (tmp_path / "in/a.parquet").unlink()
    monkeypatch.setattr(overview, "MAX_CARDS", 60)
    monkeypatch.setattr(page, "MAX_BYTES", 24_000)
    text = report(output, tmp_path / "a.html").read_text()
    statuses = re.findall('data-status="(.*?)"', text)
    assert len(text) <= 24_000 and statuses[0] == "invalid" and 5 < len(statuses) < 60
    assert f"a sample of {len(statuses)} of the 100 rows" in text and "input is gone" in text
