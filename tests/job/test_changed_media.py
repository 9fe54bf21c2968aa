"""An answer belongs to the bytes that it was made from, in a rerun, in `status` and in an export."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import duckdb
import fsspec
import polars
import pytest

from shardgen.engine import output_processor
from shardgen.job import tasks
from shardgen.media import opening
from shardgen.outputs import changed_media
from shardgen.stores import digests, local
from support.jobs import put, shardgen, status_of, write_shard
from support.media import encoded, noise_clip, picture

# As BMP, all have one size.
PICTURES = {f"{number}.bmp": encoded(picture(number), "BMP") for number in range(3)}
OTHER = encoded(picture(9), "BMP")


@pytest.fixture
def caption(job, smolvlm_folder):
    return partial(job, model=smolvlm_folder, processor_option={"do_image_splitting": False}, prompt="a")


def export(outcome, *more):
    return shardgen("export", outcome.output, "--format", "txt", "--status", "ok", "--status", "truncated", *more)


@pytest.mark.parametrize("form", ["folder", "table", "messages", "asks"])
def test_a_replacement_of_the_same_size_is_found_and_only_its_row_is_redone(caption, tmp_path, form):
    cells = {"messages": lambda name: {"messages": [{"role": "user", "content": [{"type": "image", "image": name}]}]}}
    rows = [cells.get(form, lambda name: {"image": name})(name) for name in PICTURES]
    put(folder := tmp_path / "in", PICTURES | ({} if form == "folder" else {"a.jsonl": rows}))
    own = {"messages": {"prompt": None}, "asks": {"prompt": None, "ask": {"one": "a", "two": "b"}}}
    caption = partial(caption, **own.get(form, {}))
    before = caption().column("generated_text")
    put(folder, PICTURES)  # only their times are new
    assert caption().end["rows_generated"] == 0 and status_of(tmp_path / "out")["audit"]["ok"]

    put(folder, {"1.bmp": OTHER})
    refused = caption()
    assert refused.code == 2 and "1.bmp has changed" in refused.end["error"]
    assert not status_of(refused.output)["audit"]["ok"]
    assert export(refused).exit_code == 4 and sorted(path.stem for path in folder.glob("*.txt")) == ["0", "2"]
    redone = caption(overwrite=True)
    assert redone.end["rows_generated"] == 1 and sum(redone.end["counts"].values()) == 3
    assert redone.table == caption(output=tmp_path / "fresh").table and redone.column("generated_text") != before
    assert export(redone).exit_code == 0 and caption().end["rows_generated"] == 0


def test_a_checkpoints_rows_are_compared_too_and_a_redo_outlives_a_stop(caption, tmp_path):
    def stop(event):
        if event["event"] == "checkpoint":
            raise KeyboardInterrupt

    def pictures(first):
        put(tmp_path / "in", {f"{n:02}.bmp": encoded(picture(first + n), "BMP") for n in range(40)})

    stopping = partial(caption, stop, batch_size=1, checkpoint_seconds=0)
    pictures(0)
    assert stopping().code
    pictures(100)
    assert caption().code == 2 and caption(overwrite=True).end["rows_generated"] == 40
    pictures(200)
    assert stopping(overwrite=True).code
    rest = caption(overwrite=True)
    assert 0 < rest.end["rows_generated"] < 40 and rest.table == caption(output=tmp_path / "fresh").table


def test_finished_shards_beyond_the_allowance_are_compared_after_the_new_work(caption, tmp_path, monkeypatch):
    put(tmp_path / "in", PICTURES)
    caption()
    monkeypatch.setattr(tasks, "COMPARED_AT_START_ROWS", 1)
    put(tmp_path / "in", {"1.bmp": OTHER, "new.bmp": OTHER})
    outcome = caption()
    assert (outcome.code, outcome.end["rows_generated"]) == (2, 1) and caption(overwrite=True).end[
        "rows_generated"
    ] == 1


def test_of_a_long_clip_the_blocks_that_were_read_count(caption, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "WHOLE_ON_DISK_BYTES", 0)
    for module in (opening, digests):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4096)
    put(tmp_path / "in", {"a.mkv": (data := noise_clip(frames=200))})
    caption = partial(caption, max_frames=1, processor_option={})
    caption()
    put(tmp_path / "in", {"a.mkv": data})
    assert caption().code == 0
    middle = len(data) // 2
    put(tmp_path / "in", {"a.mkv": data[: middle - 9000] + bytes(18000) + data[middle + 9000 :]})
    assert caption().code == 2


@pytest.mark.parametrize("most_looked_up", [1, 64])
def test_media_in_a_store(caption, tmp_path, monkeypatch, most_looked_up):
    monkeypatch.setattr(changed_media, "MOST_LOOKED_UP", most_looked_up)
    root, files = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    files.pipe({f"{root}/pictures/{name}": data for name, data in PICTURES.items()})
    write_shard(f"{root}/in/a.parquet", image=[f"../pictures/{name}" for name in PICTURES])
    assert caption(input=f"{root}/in").code == caption(input=f"{root}/in").code == 0
    files.pipe_file(f"{root}/pictures/2.bmp", OTHER)
    assert caption(input=f"{root}/in", overwrite=True).end["rows_generated"] == 1


def test_an_edited_sidecar_is_a_change_and_the_jobs_own_export_is_none(caption, tmp_path):
    put(folder := tmp_path / "in", PICTURES | {"0.txt": "a hint"})
    caption = partial(caption, prompt=None, prompt_template="Look. {txt?}")
    assert export(caption(), "--overwrite").exit_code == 0 and (folder / "0.txt").read_text() != "a hint"
    assert caption().code == 0 and status_of(tmp_path / "out")["audit"]["ok"]
    put(folder, {"1.txt": "by hand"})
    assert "1.txt has changed" in caption().end["error"]
    redone = caption(overwrite=True)
    assert redone.end["rows_generated"] == 1 and redone.column("input_txt")[1] == "by hand"


def test_other_tools_read_a_result_file_that_lists_its_media(caption, tmp_path):
    put(tmp_path / "in", PICTURES)
    texts, files = caption().column("generated_text"), f"{tmp_path}/out/*.parquet"
    assert list(polars.read_parquet(files)["generated_text"]) == texts
    assert [text for (text,) in duckdb.sql(f"select generated_text from '{files}'").fetchall()] == texts


def test_the_report_shows_no_picture_that_took_anothers_place(caption, tmp_path):
    put(tmp_path / "in", PICTURES)
    outcome = caption()
    put(tmp_path / "in", {"1.bmp": OTHER})
    shardgen("report", outcome.output, "-o", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("data:image/webp") == 2


def test_an_export_exits_0_only_if_it_did_all_of_it(caption, tmp_path):
    put(folder := tmp_path / "in", PICTURES | {"0.txt": "\n", "1.txt": "mine"})
    trial = caption(limit=1)
    assert export(trial).exit_code == shardgen("export", trial.output).exit_code == 2
    assert (folder / "0.txt").read_text() == "\n" and export(trial, "--partial").exit_code == 0
    outcome, template = caption(), ["--text-template", "ohwx,\n\n {id}\u2028end\n"]
    assert export(outcome, *template).exit_code == 4 and (folder / "1.txt").read_text() == "mine"
    assert export(outcome, *template, "--overwrite").exit_code == 0
    assert (folder / "1.txt").read_text() == "ohwx, 1.bmp end"
    export(outcome, *template, "--overwrite", "--keep-lines")
    assert (folder / "1.txt").read_text() == "ohwx,\n\n 1.bmp\u2028end\n"


def test_an_export_judges_only_the_answers_that_it_uses(caption, tmp_path, monkeypatch):
    put(tmp_path / "in", PICTURES)
    asks = {"long": {"prompt": "a", "max_new_tokens": 1}, "short": {"prompt": "b", "choice": ["7"]}}
    monkeypatch.setattr(output_processor, "MIN_CHOICE_MASS", 0)  # a random model's choices hold next to nothing
    outcome = caption(prompt=None, ask=asks)
    assert set(outcome.column("status")) == {"truncated"}
    for template, count in (
        ("{generated_text}", 0),
        ("{generated_long} {generated_short}", 0),
        ("{generated_short}", 3),
    ):
        assert shardgen("export", outcome.output, "--format", "txt", "--text-template", template).exit_code == 0
        assert [path.read_text() for path in tmp_path.glob("in/*.txt")] == ["7"] * count


def test_a_stopped_export_leaves_nothing_among_the_pictures(caption, tmp_path, monkeypatch):
    put(folder := tmp_path / "in", PICTURES)
    outcome = caption()
    with monkeypatch.context() as patch:
        patch.setattr(local, "_create", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        assert export(outcome).exit_code == 75 and sorted(path.name for path in folder.iterdir()) == list(PICTURES)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # as if it had been killed
        assert export(outcome).exit_code == 75 and len(list(folder.glob(".*"))) == 1
    assert export(outcome).exit_code == 0 and len(list(folder.iterdir())) == 6


@pytest.mark.parametrize("part", [{"limit": 2}, {"start_shard": 1}], ids=list)
def test_a_trial_deletes_no_more_than_it_redoes(job, tmp_path, part):
    write_shard(tmp_path / "in/a.parquet", prompt=list("abcdef"))
    job(limit=2, shard_rows=3)
    assert job(system="one", overwrite=True, limit=2).end["rows_generated"] == 2
    before = job(system="one").table
    refused = job(system="two", overwrite=True, **part)
    assert refused.code == 2 and "would delete 6 results" in refused.end["error"] and refused.table == before


def test_a_url_is_not_fetched_again(caption, tmp_path, web):
    put(tmp_path / "in", {"a.jsonl": json.dumps({"image": f"{web.url}/a.png"})})
    assert caption(allow_host=web.host).code == caption(allow_host=web.host).code == 0 and len(web.asked) == 1
