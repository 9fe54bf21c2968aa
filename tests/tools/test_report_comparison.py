import io
import re
import tarfile

import pyarrow.parquet as pq
import pytest
from markupsafe import escape

from shardgen.tools.report import sample
from support.jobs import prompts, put, shardgen, write_shard
from support.media import encoded, picture
from support.programs import needs
from support.reports import HOSTILE, articles, browsing, cells, report


def shown_answers(path):
    """By id."""
    return {
        re.search("<bdi>(.*?)</bdi>", row)[1]: re.findall('<p class="answer" dir="auto">(.*?)</p>', row, re.S)
        for row in articles(path)
    }


def assert_matched(path, *outcomes):
    texts = [dict(zip(one.column("id"), one.column("generated_text"), strict=True)) for one in outcomes]
    for name, answers in shown_answers(path).items():
        assert answers == [re.sub("\r\n?", "\n", escape(own[name])) for own in texts]


def refusal(*outputs):
    done = shardgen("report", *outputs, "-o", path := outputs[0].parent / "report.html")
    assert done.exit_code == 2 and not path.exists()
    return done.output


@needs("chromium")
def test_side_by_side_in_a_browser(job, tmp_path, smolvlm_folder):
    put(tmp_path / "in", {f"{name}.png": encoded(picture(n)) for n, name in enumerate("bcd")})
    settings = {"model": smolvlm_folder, "prompt": "hi", "output": tmp_path / "x/out"}
    job(**settings)
    put(tmp_path / "in", {"a.png": encoded(picture(7))})  # the last row of that job, and the first of the next
    full = job(**settings)
    trial = job(model=smolvlm_folder, prompt=HOSTILE, temperature=1, limit=3, output=tmp_path / "y/out")
    assert_matched(path := report(full.output, trial.output), full, trial)
    assert sorted(shown_answers(path)) == ["a.png", "b.png", "c.png"]
    with browsing(path) as tab:
        assert tab.locator("article").count() == tab.locator("article img").count() == 3
        assert "the 3 that they have in common" in tab.text_content("#common")
        assert cells(tab.locator("#differences")) == [
            ["", "x/out", "y/out"],
            ["prompt", "hi", HOSTILE],
            ["temperature", "0 (default)", "1.0"],
        ]
        tokens = [
            sum(row["prompt_tokens"] for row in one.table.to_pylist() if row["id"] != "d.png") for one in (full, trial)
        ]
        assert tab.locator("dt:text('prompt tokens') + dd").all_text_contents() == [f"{count:,}" for count in tokens]
        left, right = (one.bounding_box() for one in tab.locator("article").first.locator(".result").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]


def test_large_jobs_show_the_same_sample_however_they_were_sharded(job, tmp_path, monkeypatch):
    for name in "ab":
        write_shard(tmp_path / f"in/{name}.parquet", prompt=prompts(50, name))
    hot = {"temperature": 1, "max_new_tokens": 2}
    jobs = [job(**hot, seed=n, shard_rows=rows, output=tmp_path / str(n)) for n, rows in enumerate((7, 30, 50))]
    monkeypatch.setattr(sample, "MAX_CARDS", 40)
    assert_matched(path := report(*(one.output for one in jobs)), *jobs)
    assert len(articles(path)) == 40 and 'id="common"' not in path.read_text()


def test_jobs_that_cannot_be_compared_are_refused(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a", "b"])
    first = job().output
    assert "given twice" in refusal(first, first)
    assert "holds no job" in refusal(first, tmp_path / "in")
    for number, (name, rows, words) in enumerate(
        [
            ("b", ["a", "b"], "no rows in common"),
            ("a", ["a", "b", "c"], "different input: their a.parquet"),
            ("a", ["b", "a"], "different input: their a.parquet"),  # its size and footer are the same
        ]
    ):
        write_shard(tmp_path / f"in{number}/{name}.parquet", prompt=rows)
        assert words in refusal(first, job(input=tmp_path / f"in{number}", output=tmp_path / f"out{number}").output)


def test_a_copy_with_other_compression_is_the_same_input(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3))
    (tmp_path / "copy").mkdir()
    pq.write_table(pq.read_table(tmp_path / "in/a.parquet"), tmp_path / "copy/a.parquet", compression="gzip")
    path = report(job().output, job(input=tmp_path / "copy", output=tmp_path / "other").output)
    assert len(articles(path)) == 3


@pytest.mark.parametrize("size", [(48, 40), (40, 20)], ids=["same size", "other size"])
def test_other_pictures_under_the_same_names_are_refused(job, tmp_path, smolvlm_folder, size):
    put(tmp_path, {"in/a.bmp": encoded(picture(1), "BMP"), "in2/a.bmp": encoded(picture(2, size), "BMP")})
    outputs = [
        job(model=smolvlm_folder, prompt="hi", input=tmp_path / name, output=tmp_path / f"from-{name}").output
        for name in ("in", "in2")
    ]
    assert "different input: their a.bmp" in refusal(*outputs)


def test_a_trial_on_a_tar(job, tmp_path, smolvlm_folder):
    def run(name, keys, **settings):
        (tmp_path / keys).mkdir(exist_ok=True)
        with tarfile.open(tmp_path / keys / "a.tar", "w") as tar:
            for number, key in enumerate(keys):
                for extension, data in (("png", encoded(picture(number))), ("txt", b"alt")):
                    (member := tarfile.TarInfo(f"{key}.{extension}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return job(model=smolvlm_folder, input=tmp_path / keys, output=tmp_path / name, **settings).output

    full, other = run("full", "abc", prompt="hi"), run("other", "xyz", prompt="hi", limit=2)
    assert "different input: their a.tar" in refusal(full, other)
    path = report(full, run("alt", "abc", prompt_template="{txt}"), run("trial", "abc", prompt="ho", limit=2))
    assert list(shown_answers(path)) == ["a", "b"] and path.read_text().count("<img ") == 2


def test_a_job_that_has_published_nothing(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    whole, begun = job().output, job(output=tmp_path / "begun").output
    next(begun.glob("*.parquet")).unlink()
    assert "not yet published</dt><dd>1<" in report(begun).read_text()
    done = shardgen("report", whole, begun, "-o", tmp_path / "both.html")
    assert done.exit_code == 2 and "begun has published none yet" in done.output
