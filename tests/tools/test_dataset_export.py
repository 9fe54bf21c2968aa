"""`export --format parquet`, read back with `datasets` and DuckDB."""

import json
import shutil
from pathlib import Path

import datasets
import duckdb
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, Image, List, Value, Video

from shardgen.tools.export import dataset, dataset_folder
from shardgen.types.answer import STATUSES
from support.earlier import FORMS, GOOD, NOTES, PICTURES, first_job, write_input
from support.jobs import names_in, put, read_folder, shardgen, write_shard
from support.media import noise_clip, picture
from support.tars import samples, write_tar


@pytest.fixture
def first(job, smolvlm_folder, monkeypatch):
    return first_job(job, smolvlm_folder, monkeypatch)


@pytest.fixture
def export(tmp_path):
    def run(*flags, output="out", to=tmp_path / "set"):
        return shardgen("export", tmp_path / output, "--format", "parquet", "-o", to, *flags)

    return run


@pytest.fixture
def load(tmp_path, export):
    def run(*flags, code=0, **more):
        assert (done := export(*flags, **more)).exit_code == code, done.stderr
        return datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))["train"]

    return run


def stored(loaded, name):
    return loaded.data[name].to_pylist()


@pytest.mark.parametrize("form", FORMS)
def test_each_ok_row_has_its_picture_its_columns_and_its_answer(first, load, tmp_path, web, form):
    rows = first(**write_input(form, tmp_path, web), shard_rows=3).table.take(GOOD)
    asked, loaded, name = len(web.asked), load(), {"cell": "photo", "path": "photo", "url": "url"}.get(form, "image")
    assert loaded.features[name] == Image() and len(web.asked) == asked
    if form == "url":
        assert stored(loaded, name) == [{"bytes": None, "path": f"{web.url}/{number}.png"} for number in GOOD]
    else:
        assert [cell["bytes"] for cell in stored(loaded, name)] == [PICTURES[number] for number in GOOD]
        assert loaded[1][name].tobytes() == picture(2).tobytes()
    assert stored(loaded, "note") == [NOTES[number] for number in GOOD] and "video" not in loaded.features
    assert all(stored(loaded, column) == rows[column].to_pylist() for column in ("id", "choice_probs", "status"))
    answers = loaded.features["generated_text"].int2str(stored(loaded, "generated_text"))
    assert answers == rows["generated_text"].to_pylist()


def test_features_and_choices_last_through_a_second_job(first, load, tmp_path, llama_folder):
    classes = ClassLabel(names=["cat", "dog"])
    features = Features(image=Image(), mask=Image(), label=classes, tags=List(classes), status=Value("int32"))
    cells = {"image": [picture(0), picture(1)], "mask": [picture(2), None], "label": [1, 0], "tags": [[0, 1], []]}
    Dataset.from_dict(cells | {"status": [7, 8]}, features).to_parquet(tmp_path / "in/a.parquet")
    asks = {
        "caption": {"prompt": "Say", "choice": ["p", "q"]},
        "kind": {"prompt": "Which?", "choice": ["photo", "drawing"]},
    }
    kinds = first(ask=asks, choice=None, ignore_column=["mask"]).column("generated_kind")
    second = {"input": tmp_path / "out", "output": tmp_path / "second", "ignore_column": ["image"]}
    second |= {"model": llama_folder}
    verdicts = first(**second, prompt_template="{label}?", choice=["yes", "no"]).column("generated_text")
    loaded = load(output="second")
    assert all(loaded.features[name] == features[name] for name in cells)
    assert loaded[0]["mask"].tobytes() == picture(2).tobytes() and loaded[1]["image"].tobytes() == picture(1).tobytes()
    assert (stored(loaded, "label"), stored(loaded, "input_input_status")) == ([1, 0], [7, 8])
    assert loaded.features["generated_kind"].int2str(stored(loaded, "generated_kind")) == kinds
    assert loaded.features["generated_text"].int2str(stored(loaded, "generated_text")) == verdicts
    assert loaded.features["input_generated_text"] == ClassLabel(names=["p", "q"])


def test_a_late_sample_with_more_media_widens_the_columns(first, load, tmp_path):
    write_tar(tmp_path / "in/a.tar", samples(2))
    write_tar(
        tmp_path / "in/b.tar", {"x.0.png": PICTURES[0], "x.1.png": PICTURES[2], "x.txt": b"", "y.mkv": noise_clip()}
    )
    first(prompt="First", fps=2)
    loaded = load()
    assert (loaded.features["images"], loaded.features["video"]) == (List(Image()), Video())
    assert list(map(len, stored(loaded, "images"))) == [1, 1, 2, 0]
    assert [cell and cell["bytes"][:4] for cell in stored(loaded, "video")] == [None] * 3 + [noise_clip()[:4]]


def test_a_text_job_gives_its_columns_to_duckdb(job, export, tmp_path, root):
    write_shard(tmp_path / "in/lang=en/a.parquet", prompt=["a", "b"], score=[1, 2], source=["web", "book"])
    write_shard(tmp_path / "in/lang=de/a.parquet", prompt=["c"], score=[0.5])
    job()
    assert "no ok rows" in export(to=f"{root}/set").stderr
    assert export("--status", "truncated", to=f"{root}/set").exit_code == 0
    table = read_folder(f"{root}/set")
    found = duckdb.from_arrow(table).select("prompt, score, source, lang, completion_tokens").fetchall()
    assert found == [("c", 0.5, None, "de", 6), ("a", 1, "web", "en", 6), ("b", 2, "book", "en", 6)]


def test_status_and_partial_choose_the_rows(first, export, load, tmp_path, web):
    settings = write_input("path", tmp_path, web)
    (tmp_path / "far/1.png").unlink()
    first(**settings, limit=3)
    assert "--partial" in export().stderr and not (tmp_path / "set").exists()
    loaded = load("--partial", "--status", "ok", "--status", "invalid")
    assert [cell and cell["bytes"] for cell in stored(loaded, "photo")] == [PICTURES[0], None, PICTURES[2]]


def test_files_are_bounded_and_none_outlives_an_overwrite(first, export, load, tmp_path, web, monkeypatch):
    first(**write_input("folder", tmp_path, web))
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "BATCH_BYTES", 1)
        patch.setattr(dataset_folder, "ROW_GROUP_BYTES", 1)
        patch.setattr(dataset_folder, "FILE_BYTES", 1)
        assert stored(load(), "id") == ["0.png", "2.png", "3.png"]
    assert [pq.read_metadata(path).num_rows for path in tmp_path.glob("set/*")] == [1, 1, 1]
    put(tmp_path / "set", {"README.md": "Mine"})
    assert "add --overwrite" in export().stderr
    assert len(load("--overwrite")) == 3 and names_in(tmp_path / "set") == ["README.md", "train-00000.parquet"]


def test_a_folder_that_would_be_damaged_is_refused(first, export, tmp_path, web):
    first(**write_input("cell", tmp_path, web))
    write_shard(tmp_path / "theirs/train-00000.parquet", text=["theirs"])
    before = names_in(tmp_path)
    for name in ("theirs", "theirs/train-00000.parquet", "in", "in/set", "out", "out/set", "."):
        assert export("--overwrite", to=tmp_path / name).exit_code == 2, name
    assert "needs -o" in shardgen("export", tmp_path / "out", "--format", "parquet").stderr
    assert "takes no --extension" in export("--extension", "txt").stderr and names_in(tmp_path) == before


def test_a_row_whose_file_has_changed_or_gone_is_left_out(first, export, load, tmp_path, web):
    first(**write_input("folder", tmp_path, web))
    put(tmp_path / "in", {"0.png": PICTURES[3]})
    (tmp_path / "in/2.png").unlink()
    assert stored(load(code=4), "id") == ["3.png"]
    assert "2 rows were left out" in (said := export("--overwrite").stderr) and "0.png has changed" in said


def test_a_changed_input_leaves_the_last_export_as_it_was(first, export, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_folder, "ROW_GROUP_BYTES", 1)
    for name in ("a", "b"):
        write_tar(tmp_path / f"in/{name}.tar", samples(2))
    first(prompt="First")
    assert export().exit_code == 0
    before = read_folder(tmp_path / "set")
    write_tar(tmp_path / "in/b.tar", samples(2) | {"00001.txt": b"other"})
    assert (done := export("--overwrite")).exit_code == 2 and "b.tar has changed" in done.stderr
    assert read_folder(tmp_path / "set") == before and names_in(tmp_path / "set") == ["train-00000.parquet"]


@pytest.mark.parametrize("name", ["photos", "table", "tar", "batch", "polish"])
def test_an_earlier_releases_folder_is_exported(job, export, tmp_path, name):
    release = Path(__file__).parents[1] / "format/c98bc47"
    folder = shutil.copytree(release / name, tmp_path / "old", copy_function=shutil.copy)
    settings = json.loads((release / "settings.json").read_text())[name]
    results = job(**{"model": release / "model"} | settings, input=folder / "input", output=folder / "output").table
    done = export(*(word for status in STATUSES for word in ("--status", status)), output="old/output")
    assert done.exit_code == 0, done.stderr
    table = read_folder(tmp_path / "set")
    assert table.select(["id", "generated_text"]).to_pylist() == results.select(["id", "generated_text"]).to_pylist()
    assert name not in ("photos", "tar") or table["image"][0]["bytes"].as_py()
