"""A job whose input is another job's output folder."""

import json
import os

import duckdb
import pytest
from datasets import ClassLabel, Dataset, Features, Value

from shardgen import Generator, Request
from support.earlier import FORMS, GOOD, NOTES, PICTURES, complete, first_job, write_input
from support.jobs import put, read_folder, shardgen, status_of, write_shard
from support.media import encoded, noise_clip, picture
from support.tars import write_tar

# The sum of the log probabilities tells any two requests apart.
JUDGE = {"prompt_template": "Is {generated_text} right for {note}?", "logprobs": True, "max_new_tokens": 3}


@pytest.fixture
def first(job, smolvlm_folder, monkeypatch):
    return first_job(job, smolvlm_folder, monkeypatch)


@pytest.fixture
def second(job, tmp_path, smolvlm_folder):
    def run(**settings):
        return job(**{"input": tmp_path / "out", "output": tmp_path / "second", "model": smolvlm_folder} | settings)

    return run


@pytest.fixture(scope="module")
def logprobs_of(smolvlm_folder):
    generator = Generator(smolvlm_folder, max_new_tokens=3, logprobs=True)
    return lambda requests: pytest.approx([result.logprob for result in generator.generate(requests)], abs=1e-4)


def ok_rows(outcome):
    return [row for row in outcome.table.to_pylist() if row["status"] == "ok"]


def judged(rows, numbers=GOOD):
    return [
        Request(f"Is {row['generated_text']} right for {NOTES[number]}?", image=PICTURES[number])
        for row, number in zip(rows, numbers, strict=True)
    ]


def refusal(outcome):
    assert outcome.code == 2, outcome.end
    return json.dumps(outcome.events[-2:])


@pytest.mark.parametrize("form", FORMS)
def test_each_ok_row_comes_with_its_picture_and_its_answer(first, second, logprobs_of, tmp_path, web, form):
    settings = write_input(form, tmp_path, web)
    rows = ok_rows(first(**settings, shard_rows=3))
    outcome = second(**JUDGE, shard_rows=1, allow_host=settings.get("allow_host", ()))
    assert outcome.code == 0, outcome.end
    assert outcome.column("id") == [row["id"] for row in rows]
    assert outcome.column("logprob") == logprobs_of(judged(rows))
    assert outcome.column("input_generated_text") == [row["generated_text"] for row in rows]
    assert "binary" not in str(outcome.table.schema) and "iVBOR" not in str(outcome.table.to_pylist())
    assert status_of(outcome.output)["audit"] == {"ok": True, "problems": [], "remarks": []}


@pytest.mark.parametrize("form", ["struct", "inline"])
def test_the_first_jobs_instructions_are_only_data(first, second, logprobs_of, tmp_path, web, form):
    first(**write_input(form, tmp_path, web))
    outcome = second(prompt="Look", logprobs=True, max_new_tokens=3)
    assert outcome.column("logprob") == logprobs_of([Request("Look", image=PICTURES[number]) for number in GOOD])
    assert "give --prompt" in refusal(second(output=tmp_path / "other"))


def test_a_flag_makes_them_instructions_again(first, second, logprobs_of, tmp_path, web):
    first(**write_input("inline", tmp_path, web))
    outcome = second(prompt_column="messages", logprobs=True, max_new_tokens=3)
    requests = [Request("First", system="Be a pirate", image=PICTURES[number]) for number in GOOD]
    assert outcome.column("logprob") == logprobs_of(requests)


def test_urls_need_the_host_again(first, second, tmp_path, web):
    first(**write_input("url", tmp_path, web))
    asked = len(web.asked)
    outcome = second(**JUDGE)
    assert outcome.code != 0 and "--allow-host" in json.dumps(outcome.events) and len(web.asked) == asked


def test_image_column_may_be_repeated_or_name_another(first, second, logprobs_of, tmp_path):
    put(tmp_path / "in", {"b.png": PICTURES[2]})
    write_shard(tmp_path / "in/a.parquet", photo=PICTURES[:1], mask=PICTURES[3:], file=["b.png"])
    first(input=tmp_path / "in/a.parquet", prompt="First", image_column="photo")
    for name, number in (("photo", 0), ("mask", 3), ("file", 2)):
        outcome = second(prompt="Look", logprobs=True, max_new_tokens=3, image_column=name, output=tmp_path / name)
        assert outcome.column("logprob") == logprobs_of([Request("Look", image=PICTURES[number])])
    assert "--ignore-column image" in refusal(second(prompt="Look", ignore_column=["photo"]))


def test_a_clip_keeps_its_stretch(first, second, logprobs_of, tmp_path):
    put(tmp_path / "in", {"a.mkv": noise_clip(), "t.jsonl": [{"film": "a.mkv", "span": [n, n + 1]} for n in (0, 1)]})
    first(input=tmp_path / "in/t.jsonl", prompt="First", video_column="film", segment_column="span", fps=2)
    outcome = second(prompt="Look", logprobs=True, max_new_tokens=3)
    requests = [Request("Look", video=tmp_path / "in/a.mkv", video_start=n, video_end=n + 1) for n in (0, 1)]
    assert outcome.column("logprob") == logprobs_of(requests) and len(set(outcome.column("logprob"))) == 2


def test_rows_may_have_no_media_several_pictures_or_frames(first, second, logprobs_of, tmp_path):
    frames = [PICTURES[0], PICTURES[2]]
    write_shard(
        tmp_path / "in/a.parquet", prompt=["a", "b", "c"], images=[None, frames, None], video=[None, None, frames]
    )
    first()
    outcome = second(prompt="Look", logprobs=True, max_new_tokens=3)
    requests = [Request("Look"), Request("Look", images=frames), Request("Look", video=frames)]
    assert outcome.column("logprob") == logprobs_of(requests)


def test_a_text_model_rewrites_and_a_third_job_still_sees_the_pictures(
    first, second, logprobs_of, tmp_path, web, llama_folder
):
    rows = ok_rows(first(**write_input("folder", tmp_path, web)))
    rewrite = complete(llama_folder) | {"prompt_template": "Shorten {generated_text}", "ignore_column": ["image"]}
    rewritten = ok_rows(second(**rewrite))
    third = second(**JUDGE, input=tmp_path / "second", output=tmp_path / "third")
    assert third.column("logprob") == logprobs_of(judged(rewritten))
    found = duckdb.sql(f"select id, input_generated_text, input_input_generated_text from '{third.output}/*.parquet'")
    expected = [(a["id"], b["generated_text"], a["generated_text"]) for a, b in zip(rows, rewritten, strict=True)]
    assert found.fetchall() == expected and status_of(third.output)["audit"]["ok"]
    assert shardgen("export", tmp_path / "second", "--format", "txt").exit_code == 0
    texts = {path.stem: path.read_text() for path in tmp_path.glob("in/*.txt")}
    assert texts == {row["id"][0]: row["generated_text"] for row in rewritten}
    assert "needs the results" in refusal(second(**JUDGE, input=third.output, output=tmp_path / "out", overwrite=True))


def test_plan_report_and_sidecars_work_on_the_second_job(first, second, tmp_path, web, smolvlm_folder):
    first(**write_input("path", tmp_path, web))
    flags = ["--input", tmp_path / "out", "--output", tmp_path / "second", "--model", smolvlm_folder]
    plan = json.loads(shardgen("plan", *flags, "--prompt", "Look", "--max-new-tokens", 6, "--json").stdout)
    assert (plan["rows"], plan["bad_rows"], plan["columns_used"]) == (3, 0, ["photo"])
    rows = ok_rows(second(**complete(smolvlm_folder), prompt="Look"))
    assert shardgen("report", tmp_path / "second", "-o", tmp_path / "report.html").exit_code == 0
    assert (tmp_path / "report.html").read_text().count("data:image/webp") == 3
    assert shardgen("export", tmp_path / "second", "--format", "txt").exit_code == 0
    assert [(tmp_path / f"far/{n}.txt").read_text() for n in GOOD] == [row["generated_text"] for row in rows]


@pytest.mark.parametrize("form", ["tar", "inline"])
def test_a_trial_and_two_workers_give_the_results_of_one_run(first, second, tmp_path, web, form):
    first(**write_input(form, tmp_path, web), shard_rows=3)
    settings = {"prompt_template": "Say {note}", "temperature": 1, "shard_rows": 2}
    whole = second(**settings, output=tmp_path / "whole")
    assert second(**settings, limit=1).code == 0 and not status_of(tmp_path / "second")["audit"]["ok"]
    assert [second(**settings, worker_count=2, worker_index=index).code for index in (1, 0)] == [0, 0]
    assert read_folder(tmp_path / "second") == whole.table and status_of(tmp_path / "second")["audit"]["ok"]


def test_class_names_fill_a_template_and_an_answer_beats_a_column_of_its_name(first, job, tmp_path, llama_folder):
    features = Features(prompt=Value("string"), label=ClassLabel(names=["cat", "dog"]), status=Value("string"))
    Dataset.from_dict({"prompt": ["a"], "label": [1], "status": ["new"]}, features).to_parquet(
        tmp_path / "in/a.parquet"
    )
    first(**complete(llama_folder))
    template = {"prompt_template": "{label} {input_status} {status} {id}", "logprobs": True}
    outcome = job(input=tmp_path / "out", output=tmp_path / "second", **template)
    (expected,) = Generator(llama_folder, max_new_tokens=6, logprobs=True).generate(["dog new ok a.parquet:0"])
    assert outcome.column("logprob") == [pytest.approx(expected.logprob, abs=1e-4)]


def test_an_unfinished_job_is_refused(first, second, tmp_path, web):
    first(**write_input("cell", tmp_path, web), limit=1)
    assert "no result yet for 3 rows" in refusal(second(**JUDGE))


@pytest.mark.parametrize("form", ["folder", "cell", "tar"])
def test_an_input_that_is_gone_is_named_and_a_moved_one_is_followed(first, second, tmp_path, web, form):
    first(**(settings := write_input(form, tmp_path, web)))
    (tmp_path / "in").rename(tmp_path / "moved")
    assert "is no longer where the job" in refusal(second(**JUDGE))
    first(**settings, input=tmp_path / "moved")
    assert [logprob < 0 for logprob in second(**JUDGE).column("logprob")] == [True] * 3


@pytest.mark.parametrize("form", ["parquet", "tar"])
def test_an_input_whose_pictures_have_swapped_places_is_refused(first, second, tmp_path, form):
    def write(*numbers):
        pictures = [encoded(picture(number), "BMP") for number in numbers]
        if form == "tar":
            return write_tar(tmp_path / "in/a.tar", {f"{row}.bmp": data for row, data in enumerate(pictures)})
        return write_shard(tmp_path / "in/a.parquet", image=pictures)

    write(0, 1)
    first(prompt="First", choice=["a", "b" + " zq" * 9])
    os.utime(write(0, 1), (1, 1))
    assert second(prompt="Look").code == 0
    write(1, 0)
    assert "has changed since the job" in refusal(second(prompt="Look", output=tmp_path / "other"))
    # The answers are as they were, so only the pictures tell that the second job's results are outdated.
    first(prompt="First", choice=["a", "b" + " zq" * 9], overwrite=True)
    assert "Add --overwrite" in refusal(second(prompt="Look"))


def test_a_changed_file_costs_its_row_and_a_retry_of_the_first_job_is_noticed(
    first, second, logprobs_of, tmp_path, web
):
    first(**(settings := write_input("folder", tmp_path, web)))
    put(tmp_path / "in", {"2.png": PICTURES[0]})
    outcome = second(**JUDGE)
    assert [status == "invalid" for status in outcome.column("status")] == [False, True, False]
    assert "2.png has changed since the job" in outcome.column("error")[1]
    put(tmp_path / "in", {"2.png": PICTURES[2], "1.png": PICTURES[0]})
    rows = ok_rows(first(**settings, retry_failed=True))
    assert "it had 3 rows, and has 4" in refusal(second(**JUDGE))
    assert not status_of(tmp_path / "second")["audit"]["ok"]
    requests = judged([rows[number] for number in GOOD])
    requests.insert(1, Request(f"Is {rows[1]['generated_text']} right for note 1?", image=PICTURES[0]))
    assert second(**JUDGE, overwrite=True).column("logprob") == logprobs_of(requests)


def test_a_job_keeps_the_reading_that_it_began_with(first, second, tmp_path, web):
    """An earlier release left what a glob leaves now: result files that were taken as plain tables."""
    first(**write_input("cell", tmp_path, web))
    glob, plain = tmp_path / "out/*.parquet", {"prompt_template": "Say {input_note}"}
    assert second(**plain, input=glob, limit=2).code == 0
    assert second(**plain, limit=3).code == 0
    (tmp_path / "out").rename(tmp_path / "moved")
    assert second(**plain, input=tmp_path / "moved").column("input_input_note") == NOTES
    assert status_of(tmp_path / "second")["audit"]["ok"]

    (tmp_path / "moved").rename(tmp_path / "out")
    assert second(**JUDGE, output=tmp_path / "joined", limit=1).code == 0
    assert second(**JUDGE, output=tmp_path / "joined", input=glob).column("input_note") == [NOTES[n] for n in GOOD]


def test_two_jobs_and_a_table_are_one_input(first, job, tmp_path, llama_folder):
    for name in ("a", "b"):
        write_shard(tmp_path / f"in-{name}/t.parquet", prompt=[name], id=[name])
        first(**complete(llama_folder), input=tmp_path / f"in-{name}", output=tmp_path / name)
    write_shard(tmp_path / "in/t.parquet", id=["c"])
    outcome = job(input=[tmp_path / name for name in ("a", "b", "in")], prompt_template="Say {id}")
    assert sorted(outcome.column("id")) == ["a", "b", "c"] and status_of(outcome.output)["audit"]["ok"]
