import re
from datetime import UTC, datetime

import pytest
import torch

from shardgen.engine import output_processor
from shardgen.models.paged import PagedDecoder
from shardgen.tools.report import page, sample
from shardgen.tools.report.charts import speed_chart
from shardgen.tools.report.media import link_to
from shardgen.tools.report.tally import Tally
from support.jobs import prompts, put, write_shard
from support.media import encoded, noise_clip, picture
from support.programs import needs
from support.reports import HOSTILE, articles, browsing, cells, report


@needs("chromium")
def test_the_page_in_a_browser(job, tmp_path, smolvlm_folder, monkeypatch):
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
    with browsing(report(outcome.output)) as tab:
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
        assert tab.locator("main").bounding_box()["y"] < tab.locator(".chart").first.bounding_box()["y"]
        assert {("logprobs", "true"), ("max_new_tokens", "6")} < set(map(tuple, cells(tab.locator("#settings"))))


def test_a_large_job_is_sampled_to_fit_and_says_so(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(99), ""])
    output = job(max_new_tokens=1).output
    (tmp_path / "in/a.parquet").unlink()
    monkeypatch.setattr(sample, "MAX_CARDS", 60)
    monkeypatch.setattr(page, "MAX_BYTES", 40_000)
    text = report(output).read_text()
    statuses = re.findall('data-status="(.*?)"', text)
    assert len(text) <= 40_000 and statuses[0] == "invalid" and 5 < len(statuses) < 60
    assert f"a sample of {len(statuses)} of the 100 rows" in text and "input is gone" in text


def test_failures_leave_room_for_answers(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(30) + [""] * 60)
    monkeypatch.setattr(output_processor, "MIN_CHOICE_MASS", 0)  # a random model's choices hold next to nothing
    output = job(choice=["a", "b"]).output
    monkeypatch.setattr(sample, "MAX_CARDS", 20)
    assert sorted(re.findall('data-status="(.*?)"', report(output).read_text())) == ["invalid"] * 10 + ["ok"] * 10


@needs("chromium")
def test_a_job_of_labels(job, tmp_path, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(90))
    monkeypatch.setattr(output_processor, "MIN_CHOICE_MASS", 0)
    outcome = job(choice=(choices := ["<b>", "abc", HOSTILE]), answer_prefix="It is ")
    labels = outcome.column("generated_text")
    with browsing(report(outcome.output)) as tab:
        counted = [row[:2] for row in cells(tab.locator(".counts"))]
        assert counted == [[f"It is {choice}", str(labels.count(f"It is {choice}"))] for choice in choices]
        assert tab.locator(".charts h4").first.text_content() == "Rows a second"
        heights = [float(point.partition(",")[2]) for point in tab.get_attribute(".line", "d").split()]
        assert min(heights) < 120  # zero is at 144
        cards = tab.locator("article:visible")
        assert cards.count() == 24
        tab.click("#more")
        assert cards.count() == 72
        tab.select_option("#mark", f"label: {labels[0]}")
        if tab.is_visible("#all"):
            tab.click("#all")
        assert cards.locator(".answer").all_text_contents() == [labels[0]] * labels.count(labels[0])


def test_rows_a_second_are_those_of_each_interval():
    def event(name, seconds, **fields):
        return {"event": name, "utc": datetime.fromtimestamp(seconds, UTC).isoformat(), "worker": 0, **fields}

    means = [event("progress", 10 * n, rows_per_second=mean) for n, mean in enumerate([0.4, 0.3, 0.2], 1)]
    _, chart = speed_chart([event("model_loaded", 0), *means], by_rows=True)
    points = re.search(r'class="line".*? d="M(.*?)"', chart)[1].split()
    assert [round((144 - float(point.partition(",")[2])) / 126 * 0.4, 2) for point in points] == [0.4, 0.4, 0.2, 0]
    assert ">0.4</text>" in chart


def test_a_url_has_its_link_and_is_not_fetched(job, tmp_path, smolvlm_folder, web):
    web.files["/a.png"] = encoded(picture(1))
    urls = [f"{web.url}/a.png?token=hunter2#hunter2", f"http://me:hunter2@{web.host}/b.png"]
    write_shard(tmp_path / "in/a.parquet", id=[*urls, "c"], image=[*urls, "javascript:alert(1)"])
    output = job(model=smolvlm_folder, prompt="hi", allow_host=web.host).output
    asked, text = len(web.asked), report(output).read_text()
    assert sorted(re.findall('<a href="([^#].*?)"', text)) == [f"{web.url}/a.png", f"{web.url}/b.png"]
    assert len(web.asked) == asked > 0 and "hunter2" not in text and "<img " not in text


@pytest.mark.parametrize(
    ("url", "link"),
    [
        ("HTTPS://token@Example.com:8443/a b.jpg?x=1", "https://example.com:8443/a b.jpg"),
        ("http://me:p@ss@[::1]/a", "http://[::1]/a"),
        ("http://me:pa/ss@example.com/a", ""),
        ("javascript://example.com/%0aalert(1)", ""),
        ("ftp://example.com/a", ""),
        ("http:///a", ""),
    ],
)
def test_a_link_is_http_and_has_no_secret(url, link):
    assert link_to(url) == link


def test_a_segment_has_its_file_and_times(job, tmp_path, smolvlm_folder):
    table = "video,video_start,video_end\nfilm.mkv,0,0.5\nfilm.mkv,1,\nfilm.mkv,1:00:00,1:01:10\n"
    put(tmp_path / "in", {"film.mkv": noise_clip(), "parts.csv": table})
    path = report(job(input=tmp_path / "in/parts.csv", model=smolvlm_folder, prompt="hi").output)
    times = re.findall(">film.mkv</span>, (.*?)</p>", path.read_text())
    assert times == ["1:00:00 to 1:01:10", "0:00 to 0:00.5", "0:01 to the end"]
    assert len({re.search('<img src="(.*?)"', row)[1] for row in articles(path)[1:]}) == 2


def test_approximate_counts_say_so(job, tmp_path, monkeypatch):
    write_shard(
        tmp_path / "in/a.parquet", prompt=prompts(20) + ["same"] * 10, max_new_tokens=[*range(1, 21)] + [30] * 10
    )
    output = job(shard_rows=20).output
    assert "Approximate" not in report(output).read_text()
    monkeypatch.setattr("shardgen.tools.report.patterns.Tally", lambda *_: Tally(2))
    text = report(output).read_text()
    assert "Approximate" in text and "<td>\u2265 10</td>" in text
