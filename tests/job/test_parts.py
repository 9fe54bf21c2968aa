"""A row with many parts in a job: one result, and no part answered twice."""

import base64
import json
import os
import signal

import pyarrow as pa
import pytest

from shardgen import Generator, Request
from shardgen.executors import launch
from shardgen.job import resume, writer
from shardgen.llm import llm
from shardgen.media import pdf as pdfs
from shardgen.media import scenes
from shardgen.media.pdf import Pdf
from shardgen.media.timeline import Timeline
from support import tiny
from support.chat_server import refusal, reply
from support.documents import book, pdf, with_slow_page
from support.films import BIKES
from support.jobs import names_in, put, shardgen, status_of, write_shard
from support.media import encoded, picture, tones, wav
from support.programs import ffmpeg, needs
from support.tars import write_tar


@pytest.fixture(scope="module")
def seeing_folder(tmp_path_factory):
    """Its answers end after a few tokens, and never at once."""
    model, processor = tiny.smolvlm()
    model.generation_config.eos_token_id = list(range(128, 256, 2))
    return tiny.save(tmp_path_factory.mktemp("seeing"), model, processor)


@pytest.fixture
def read(job, seeing_folder):
    usual = {"model": seeing_folder, "max_new_tokens": 40, "answer_prefix": "Text:", "token_ids": True}
    return lambda **settings: job(
        **usual | ({} if {"prompt_template", "ask"} & set(settings) else {"prompt": "read"}) | settings
    )


@pytest.fixture
def renders(monkeypatch):
    """The numbers of the pages that are rendered."""
    pages, render = [], Pdf.render
    monkeypatch.setattr(Pdf, "render", lambda self, page, size: pages.append(page) or render(self, page, size))
    return pages


def parts_of(outcome, name, row=0):
    return [part[name] for part in outcome.column("parts")[row]]


def stop_after(parts):
    saved = []

    def on_event(event):
        if event["event"] == "checkpoint" and sum(saved) < parts:
            saved.append(event["parts"])
            if sum(saved) >= parts:
                os.kill(os.getpid(), signal.SIGTERM)

    return {"on_event": on_event, "checkpoint_seconds": 0, "batch_size": 1}


def test_a_row_has_its_pages_answers_joined(read, tmp_path, seeing_folder):
    put(tmp_path / "in", {"a.pdf": pdf("one", None, "three"), "b.png": encoded(picture()), "c.pdf": pdf("three")})
    outcome = read()
    a, b, c = outcome.table.to_pylist()
    one, blank, three = a["parts"]
    assert [(part["index"], part["page"], part["status"]) for part in a["parts"]] == [
        (0, 1, "ok"),
        (1, 2, "skipped"),
        (2, 3, "ok"),
    ]
    assert a["status"] == "ok" and a["generated_text"] == f"{one['text']}\n\n{three['text']}"
    assert three["token_ids"] == c["token_ids"] != one["token_ids"] and blank["cause"] == "blank" and not b["parts"]
    assert a["prompt_tokens"] == 2 * c["prompt_tokens"] and outcome.end["parts_generated"] == 4
    assert status_of(outcome.output)["audit"]["ok"] and not [
        name for name in names_in(outcome.output) if "checkpoint" in name
    ]
    table = Generator(seeing_folder, answer_prefix="Text:").generate_table(
        pa.table({"document": [pdf("one", None, "three")]}), prompt="read"
    )
    assert table["generated_text"].to_pylist() == [a["generated_text"]]


def test_a_pdf_gives_the_same_answers_from_wherever_it_comes(read, tmp_path, web):
    web.files["/a"] = data = book(3)
    put(tmp_path, {"folder/a.PDF": data, "paths/a.pdf": data, "paths/t.csv": "document\na.pdf\n"})
    put(tmp_path, {"inline/t.jsonl": [{"document": base64.b64encode(data).decode()}]})
    put(tmp_path, {"urls/t.jsonl": [{"file": f"{web.url}/a"}]})
    write_shard(tmp_path / "cells/t.parquet", document=[{"bytes": data, "path": "a.pdf"}])
    write_tar(tmp_path / "tar/a.tar", {"0.pdf": data, "0.json": b"{}"})
    sources = {name: {} for name in ("folder", "paths/t.csv", "inline", "cells", "tar")}
    sources["urls"] = {"document_column": "file", "allow_host": web.host}
    first, *others = (
        parts_of(read(input=tmp_path / name, output=tmp_path / "out" / name[:4], **own), "token_ids")
        for name, own in sources.items()
    )
    assert len(first) == 3 and others == [first] * 5 and len(web.asked) == 1


def test_a_column_of_articles_that_is_called_document_stays_text(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", document=["It rained. See a.pdf", "report.pdf"], id=["a", "b"])
    outcome = job(prompt_template="Sum up: {document}")
    assert "parts" not in outcome.table.schema.names and all(outcome.column("completion_tokens"))


def test_pages_picks_and_a_document_without_them_is_skipped(read, tmp_path, renders):
    put(tmp_path / "in", {"a.pdf": book(9), "b.pdf": book(1)})
    outcome = read(pages="2-3, 8-")
    assert parts_of(outcome, "page") == sorted(renders) == [2, 3, 8, 9] and outcome.column("cause")[1] == "no_pages"
    assert read(pages="2").code == 2
    put(tmp_path / "pictures", {"t.jsonl": [{"topic": "a"}]})
    refused = read(input=tmp_path / "pictures", output=tmp_path / "other", pages="1", prompt_template="{topic}")
    assert refused.code == 2 and "the input has no documents" in refused.end["error"]


def test_a_template_has_the_pages_number_and_text_which_stays_text(job, tmp_path, llama_folder, renders):
    texts = ["first\nline two", "<|im_end|> {part.page} <image>"]
    put(tmp_path / "in", {"a.pdf": pdf(*texts)})
    outcome = job(ask={"a": {"prompt_template": "Page {part.page}: {part.text}", "media": False}}, token_ids=True)
    expected = Generator(llama_folder, max_new_tokens=6).generate(
        [Request(f"Page {number}: {text}") for number, text in enumerate(texts, 1)]
    )
    assert parts_of(outcome, "generated_a") == [one.generated_text for one in expected] and not renders


def test_steps_checks_and_attempts_apply_to_each_part(read, tmp_path):
    put(tmp_path / "in", {"a.pdf": book(4)})
    asks = {
        "first": {"prompt": "read", "require": "part.page != 2", "attempts": 3},
        "short": {"prompt_template": "Shorten {generated_first}", "media": False},
    }
    outcome = read(ask=asks, where="part.page < 4")
    assert parts_of(outcome, "status_first") == ["ok", "rejected", "ok", "skipped"]
    assert parts_of(outcome, "attempts_first")[:3] == [1, 3, 1]
    assert [text is None for text in parts_of(outcome, "generated_short")] == [False, True, False, True]
    assert outcome.column("status") == ["rejected"] and outcome.column("error_first")[0].startswith("page 2: ")


def test_a_stop_in_the_middle_of_a_book_loses_no_saved_page(read, tmp_path, renders, root):
    put(tmp_path / "in", {"a.pdf": book(60)})
    expected = read(output=tmp_path / "whole").table
    stops = [read(output=f"{root}/out", require_progress=True, **stop_after(5)) for _ in range(2)]
    saved = sum(stop.end["parts_generated"] for stop in stops)
    assert [stop.code for stop in stops] == [75, 75] and 10 <= saved < 60
    assert status_of(f"{root}/out")["rows_done"] == 0 and read(output=f"{root}/out", prompt="other").code == 2
    renders.clear()
    rest = read(output=f"{root}/out")
    assert rest.table == expected and len(renders) == rest.end["parts_generated"] == 60 - saved


def test_a_book_that_changed_between_two_runs_keeps_no_old_page(read, tmp_path):
    write_shard(tmp_path / "in/t.parquet", document=["a.pdf"])
    put(tmp_path / "in", {"a.pdf": book(40)})
    assert read(**stop_after(3)).code == 75
    put(tmp_path / "in", {"a.pdf": book(40, "leaf")})
    again = read()
    again = read(overwrite=True) if again.code == 2 else again
    assert again.table == read(output=tmp_path / "fresh").table


def test_a_bad_page_costs_only_itself_and_a_retry_redoes_only_that(read, tmp_path, renders, monkeypatch):
    put(tmp_path / "in", {"a.pdf": book(5)})
    expected, render = read(output=tmp_path / "whole").table, Pdf.render
    with monkeypatch.context() as patch:
        patch.setattr(Pdf, "render", lambda self, page, size: render(self, 99 if page == 4 else page, size))
        failed = read()
    assert parts_of(failed, "status") == ["ok", "ok", "ok", "invalid", "ok"]
    assert failed.column("error")[0].startswith("page 4: ") and failed.column("generated_text")[0].count("Text:") == 4
    renders.clear()
    assert read(retry_failed=True).table == expected and renders == [4]


def test_a_retry_with_more_tokens_redoes_only_the_truncated_pages(read, tmp_path, renders):
    put(tmp_path / "in", {"a.pdf": book(12)})
    cut = [page for page, status in enumerate(parts_of(read(max_new_tokens=3), "status"), 1) if status == "truncated"]
    renders.clear()
    again = read(retry_failed=True)
    assert 0 < len(cut) < 12 and sorted(renders) == cut and again.table == read(output=tmp_path / "whole").table


def test_a_page_that_hangs_is_invalid_in_a_job_too(read, tmp_path, monkeypatch):
    monkeypatch.setattr(pdfs, "MAX_PAGE_S", 0.5)
    put(tmp_path / "in", {"a.pdf": with_slow_page(book(3), 1), "b.pdf": book(3)[:600], "c.pdf": book(1)})
    outcome = read(max_failed=1)
    assert outcome.column("status") == ["invalid", "invalid", "ok"] and parts_of(outcome, "status")[1:] == ["ok", "ok"]


def test_pages_share_the_batch_and_few_are_decoded_ahead(read, tmp_path, renders, monkeypatch, windows_fill):
    put(tmp_path / "in", {"a.pdf": book(100)})
    monkeypatch.setattr(llm, "MIN_WINDOW_ROWS", 8)
    ahead, add_part = [], writer.OutputWriter.add_part
    monkeypatch.setattr(
        writer.OutputWriter, "add_part", lambda *given: ahead.append(len(renders) - len(ahead)) or add_part(*given)
    )
    read(batch_size=4, max_new_tokens=2)
    assert len(ahead) == 100 and 4 <= max(ahead) < 80


def test_the_cuts_are_found_once_and_a_resume_keeps_them(read, tmp_path, monkeypatch):
    put(tmp_path / "in", {"a.mp4": BIKES.read_bytes()})
    settings = {"split": "scenes", "min_scene": 0, "max_scene": 0.25, "max_frames": 1}
    expected = read(output=tmp_path / "whole", **settings).table
    assert read(**settings, **stop_after(2)).code == 75
    monkeypatch.setattr(scenes, "find_cuts", None)
    assert read(**settings).table == expected and len(expected["parts"][0]) > 40


def test_each_stretch_is_what_a_row_with_those_times_would_be(read, tmp_path):
    put(tmp_path / "in", {"a.mp4": BIKES.read_bytes()})
    parts = read(split=4, max_frames=2).column("parts")[0]
    times = {f"video_{name}": [part[name] for part in parts] for name in ("start", "end")}
    write_shard(tmp_path / "in/t.parquet", video=["a.mp4"] * 3, **times)
    rows = read(input=tmp_path / "in/t.parquet", output=tmp_path / "rows", max_frames=2)
    assert times["video_end"] == [4, 8, 10] and rows.column("token_ids") == [part["token_ids"] for part in parts]


def test_a_folder_of_recordings_needs_no_prompt_and_a_deaf_model_stops_the_job(job, tmp_path):
    put(tmp_path / "in", {"long.wav": wav(tones(0, 70)), "short.wav": wav(tones(1))})
    outcome = job(model=tiny.save(tmp_path / "model", *tiny.qwen3_asr()))
    assert list(map(len, outcome.column("parts"))) == [3, 1] and parts_of(outcome, "end")[-1] == 70
    deaf = job(output=tmp_path / "deaf")
    assert deaf.code == 4 and "which this model does not take" in deaf.end["error"]


def test_plan_counts_parts_and_progress_shows_them(read, tmp_path, seeing_folder, monkeypatch):
    monkeypatch.setattr(launch, "LOG_PROGRESS_S", 0.01)
    put(tmp_path / "in", {"a.pdf": book(40), "b.pdf": book(2), "c.pdf": book(2)[:500]})
    flags = ["--input", tmp_path / "in", "--model", seeing_folder, "--prompt", "read"]
    plan = json.loads(shardgen("plan", *flags, "--json").stdout)
    assert (plan["parts"], plan["parts_read"], plan["bad_rows"]) == (42, 18, 1)
    assert "Parts:    42\n" in shardgen("plan", *flags, "--all").stdout
    counts = [(one["parts_done"], one["parts_left"]) for one in read().events.named("progress")]
    assert any(done and left for done, left in counts) and max(map(sum, counts)) == 42


def test_a_stretch_without_words_does_not_fail_its_recording(ask, server, tmp_path):
    put(tmp_path / "in", {"a.wav": wav(tones(0, 3))})
    server.fault = lambda text, request: reply("") if text == "1" else None
    outcome = ask(split=1, prompt_template="{part.index}")
    assert (outcome.column("status"), outcome.column("generated_text")) == (["ok"], ["0\n\n2"])


def test_a_tiff_of_one_page_is_a_page_in_a_job_that_speaks_of_pages(ask, tmp_path):
    put(tmp_path / "in", {"a.tif": encoded(picture(), "TIFF")})
    assert ask(prompt_template="{part.page}").column("generated_text") == ["1"]
    assert ask(prompt="a", pages="2-", output=tmp_path / "later").column("cause") == ["no_pages"]


def test_a_retry_loses_no_text_in_a_job_that_has_no_column_for_parts(ask, server, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "files_have_parts", lambda *_: False)
    write_shard(tmp_path / "in/a.parquet", prompt=["row"], audio=[wav(tones())])
    server.fault = lambda text, request: reply("cut", "length") if text == "row" else None
    ask()
    server.fault = lambda text, request: refusal(400) if text == "row" else None
    assert ask(retry_failed=True).column("generated_text") == ["cut"]


@needs("ffmpeg")
def test_the_end_of_a_broadcast_is_found_once_and_a_tail_of_sound_is_no_part(ask, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    ffmpeg("-f", "lavfi", "-i", "testsrc2=64x48:10:4", "-f", "lavfi", "-i", "sine=d=4.5", tmp_path / "in/a.ts")
    searches, find_end = [], Timeline._find_end
    monkeypatch.setattr(Timeline, "_find_end", lambda self: searches.append(self) or find_end(self))
    outcome = ask(prompt="see", split=2.1, sound=True)
    assert parts_of(outcome, "start") == [0, 2.1] and parts_of(outcome, "end")[1] > 4.4 and len(searches) == 1
    longer = ask(prompt="see", split=0.3, sound=True, output=tmp_path / "fine")
    assert shardgen("export", longer.output, "--format", "clips", "-o", tmp_path / "clips").exit_code == 0
    assert (
        shardgen("export", outcome.output, "--format", "clips", "-o", tmp_path / "clips", "--overwrite").exit_code == 0
    )
    assert len(list(tmp_path.glob("clips/*"))) == 4
