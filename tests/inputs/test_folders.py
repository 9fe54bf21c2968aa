"""Folders as file servers, desktops and table formats leave them."""

import os
import sys

import pytest
from click.testing import CliRunner

from shardgen.cli.main import main
from support.jobs import status_of, write_shard
from support.media import encoded, picture

pytestmark = pytest.mark.usefixtures("windows_fill")


def put(folder, *names, content=b"other"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(picture()) if name.endswith((".png", ".jpg")) else content)


def test_system_folders_are_skipped_and_other_suffixes_are_counted(job, tmp_path, smolvlm_folder):
    put(
        tmp_path / "in",
        "a.png",
        "@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg",
        "#recycle/b.png",
        "$RECYCLE.BIN/c.png",
        "@me/d.png",
    )
    put(tmp_path / "in", "a.txt", "Thumbs.db", ".DS_Store", "README.md", "a.CR2", "sub/b.cr2", "sub/c.docx")
    outcome = job(model=smolvlm_folder, prompt="look")
    (warning,) = outcome.events.named("files_passed_over")
    assert outcome.column("id") == ["@me/d.png", "a.png"] and status_of(outcome.output)["audit"]["ok"]
    assert warning["files"] == 3 and "2 .cr2, 1 .docx" in warning["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only valid names")
def test_names_that_are_not_utf_8_are_read_like_any(job, tmp_path, smolvlm_folder):
    cafe = os.fsdecode(b"caf\xe9")
    put(tmp_path / "in", "a.png", f"{cafe}.png", f"{cafe}/100% b.png")
    settings = {"model": smolvlm_folder, "prompt": "look"}
    job(**settings, limit=2)
    outcome = job(**settings)
    assert sorted(outcome.column("id")) == ["a.png", "caf\\xe9.png", "caf\\xe9/100% b.png"]
    assert len(set(outcome.column("generated_text"))) == 1 and status_of(outcome.output)["audit"]["ok"]
    CliRunner().invoke(
        main, ["export", str(outcome.output), "--format", "txt", "--status", outcome.column("status")[0]]
    )
    assert (tmp_path / f"in/{cafe}.txt").exists() and (tmp_path / f"in/{cafe}/100% b.txt").exists()

    put(tmp_path / "tables", f"{cafe}/{cafe}.jsonl", content=b'{"image": "a.png"}')
    put(tmp_path / "tables", f"{cafe}/a.png")
    tables = job(**settings, input=tmp_path / "tables", output=tmp_path / "more")
    assert tables.column("generated_text") == outcome.column("generated_text")[:1]
    assert status_of(tables.output)["audit"]["ok"]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("given", ["in", "in/table", "in/table/data/day=1", "in/table/**/*.parquet"])
def test_a_table_with_a_log_is_refused(job, tmp_path, log, kind, given):
    write_shard(tmp_path / "in/table/data/day=1/a.parquet", prompt=["overwritten"])
    put(tmp_path / "in/table", log)
    outcome = job(input=tmp_path / given)
    assert outcome.code == 2 and f"{kind} table" in outcome.end["error"] and "current rows" in outcome.end["error"]


def test_a_job_begun_on_a_delta_table_is_finished_by_naming_its_files(job, tmp_path):
    file = write_shard(tmp_path / "in/a.parquet", prompt=["a", "b"])
    job(limit=1)
    put(tmp_path / "in", "_delta_log/0.json")
    assert "Delta" in job().end["error"]
    outcome = job(input=file)
    assert (len(outcome.table), outcome.end["rows_generated"]) == (2, 1)


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ('Say "hi", please\r\n\r\n"Quoted\tstart\r\n', ['Say "hi", please', '"Quoted\tstart']),
        ("\ufeffa cat, image, 4k\na dog\nprompt\n", ["a cat, image, 4k", "a dog", "prompt"]),
        ("just one", ["just one"]),
        ("Prompt\na, b\nc\n", ["a, b", "c"]),
        ("id\tprompt\n1\ta\n2\tb\n", ["a", "b"]),
    ],
)
def test_a_txt_is_a_list_of_prompts_unless_it_has_a_header(job, tmp_path, text, prompts):
    put(tmp_path, "a.txt", content=text.encode())
    assert job(input=tmp_path / "a.txt").column("input_prompt") == prompts


def test_a_list_of_paths_is_not_taken_for_prompts(job, tmp_path):
    put(tmp_path, "a.txt", content=b"a.png\nb.png\n")
    assert "add a first line that says image" in job(input=tmp_path / "a.txt", prompt="look").end["error"]
