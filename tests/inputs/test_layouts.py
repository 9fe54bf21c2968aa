"""Sidecars, ImageFolder metadata, partitions and segments of clips."""

import json
from collections import Counter

import fsspec
import pytest
from click.testing import CliRunner

from shardgen import Generator, Request
from shardgen.cli.main import main
from shardgen.media import clip_cache, opening
from shardgen.stores import digests
from shardgen.stores.remote import RemoteStore
from support.jobs import status_of, write_shard
from support.media import clip, encoded, noise_clip, picture
from support.tars import samples, write_tar

ANY_ANSWER = ["--status", "ok", "--status", "truncated"]


@pytest.fixture
def caption(job, smolvlm_folder):
    return lambda **settings: job(model=smolvlm_folder, **settings)


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = encoded(picture(content)) if isinstance(content, int) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def export(outcome, *more):
    form = [] if "--format" in more else ["--format", "txt", "--keep-lines"]
    return CliRunner().invoke(main, ["export", str(outcome.output), *form, *ANY_ANSWER, *more])


def test_sidecars_are_columns_when_a_template_names_them(caption, tmp_path, smolvlm_folder):
    files = {"a.png": 0, "a.txt": "\ufeffa hint\r\n", "a.json": '{"year": 1999}', "b.png": 1, "b.json": '{"year": 7}'}
    put(tmp_path / "in", files | {"c.png": 2, "c.json": "{cut"})
    outcome = caption(prompt_template="{txt?} in {year}")
    requests = [Request("a hint in 1999", image=picture(0)), Request(" in 7", image=picture(1))]
    expected = Generator(smolvlm_folder, max_new_tokens=6).generate(requests)
    assert outcome.column("generated_text")[:2] == [result.generated_text for result in expected]
    assert outcome.column("input_txt") == ["a hint", None, None] and "json is not JSON" in outcome.column("error")[2]
    for template in ("{yaer}", "{yaer?}"):
        assert "which have year" in caption(prompt_template=template, output=tmp_path / "other").end["error"]


def test_only_files_without_a_sidecar_are_done_also_after_an_export(caption, tmp_path):
    folder, settings = (
        tmp_path / "in",
        {"prompt": "Look.", "skip_existing": "caption", "answer_prefix": "The image shows a"},
    )
    put(folder, {"a.png": 0, "a.caption": "mine"})
    assert caption(**settings).code == 0 and status_of(tmp_path / "out")["audit"]["ok"]
    put(folder, {"b.png": 1, "b.caption": "\n", "c.png": 2, "d.png": 3})
    options = [
        "--extension",
        ".caption",
        "--remove",
        "(?i)^the image shows",
        "--text-template",
        "ohwx, {generated_text}",
    ]
    assert export(caption(**settings, limit=2), *options, "--partial").exit_code == 0
    put(folder, {"e.png": 4, "f.png": 5, "f.caption": "mine"})
    outcome = caption(**settings)
    assert outcome.end["rows_generated"] == 2 and outcome.column("id") == ["b.png", "c.png", "d.png", "e.png"]
    assert "2 .caption files written" in export(outcome, *options).stderr
    written = [(folder / f"{name}.caption").read_bytes().decode() for name in "abcdef"]
    assert written[1:5] == [
        "ohwx, " + text.removeprefix("The image shows ") for text in outcome.column("generated_text")
    ]
    last = caption(**settings)
    assert written[::5] == ["mine"] * 2 and last.end["rows_generated"] == 0 and status_of(last.output)["audit"]["ok"]
    assert not [event for event in last.events if event["level"] == "warning" and event["event"] != "many_truncated"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--extension", "../a"], "extension"),
        (["--extension", "png"], "overwrite media"),
        (["--remove", "("], "not a regular expression"),
        (["--text-template", "{generated_txt}"], "did you mean generated_text"),
        (["--format", "jsonl", "--remove", "a"], "which is for txt"),
        (["--format", "webdataset", "-o", "new"], "has no tars"),
    ],
)
def test_bad_export_options(job, tmp_path, options, message):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    done = export(job(), *options)
    assert done.exit_code == 2 and message in done.stderr


def test_skip_existing_is_refused_for_a_table(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    assert "is for media folders and tars" in job(skip_existing="txt").end["error"]


def test_a_sidecar_goes_beside_a_path_inside_messages(caption, tmp_path):
    messages = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "hi"}]}]
    put(tmp_path / "in", {"a.png": 0, "a.jsonl": json.dumps({"messages": messages})})
    export(outcome := caption())
    assert (tmp_path / "in/a.txt").read_bytes().decode() == outcome.column("generated_text")[0]


@pytest.mark.parametrize(
    "metadata",
    [
        {"metadata.csv": "file_name,text\na.png,cat\nb.mkv,dog\n"},
        {"metadata.jsonl": '{"file_name": "a.png", "text": "cat"}\n{"file_name":"b.mkv","text":"dog","prompt":"x"}'},
    ],
    ids=list,
)
@pytest.mark.parametrize("settings", [{"prompt": "A {}"}, {"prompt_template": "A {text}"}], ids=list)
def test_an_image_folder_needs_no_flags(caption, tmp_path, smolvlm_folder, metadata, settings):
    put(tmp_path / "in/train", {"a.png": 0, "b.mkv": noise_clip()} | metadata)
    outcome = caption(**settings)
    first, second = [settings.get("prompt") or f"A {text}" for text in ("cat", "dog")]
    expected = Generator(smolvlm_folder, max_new_tokens=6).generate(
        [Request(first, image=picture(0)), Request(second, video=noise_clip())]
    )
    assert outcome.column("generated_text") == [result.generated_text for result in expected]
    assert (outcome.column("id"), outcome.column("input_text")) == (["train/a.png", "train/b.mkv"], ["cat", "dog"])
    assert "2 .txt files written" in export(outcome).stderr and status_of(outcome.output)["audit"]["ok"]
    put(tmp_path / "in/train", {"unlisted.png": 1})
    assert "unlisted.png has no row in metadata" in caption(**settings, output=tmp_path / "b").end["error"]


def test_a_job_that_has_read_img2datasets_parquet_goes_on_with_it(job, tmp_path):
    write_shard(tmp_path / "in/0.parquet", url=["a", "b"], key=["0", "1"], status=["success"] * 2, caption=["c", "d"])
    job(prompt_template="{caption}", limit=1)
    write_tar(tmp_path / "in/0.tar", samples(2))
    assert job(prompt_template="{caption}").column("source") == ["0.parquet"] * 2
    assert (
        job(prompt_template="{caption}", image_column="url", max_failed=1, output=tmp_path / "named").column("source")
        == ["0.parquet"] * 2
    )


def test_partitions_below_the_input_are_carried_by_new_jobs(job, caption, tmp_path):
    root = tmp_path / "run=1"
    write_shard(root / "a.parquet", prompt=["a"])
    job(input=root)
    write_shard(root / "lang=pt%20BR/prompt=x/b.parquet", prompt=["b"])
    old, new = job(input=root), job(input=root, output=tmp_path / "new")
    assert old.code == 0 and old.table.column_names == new.table.column_names[:-1]
    assert (new.column("input_lang"), new.column("input_prompt")) == ([None, "pt BR"], ["a", "b"])
    put(tmp_path / "photos", {"kind=cat/a.png": 0})
    assert caption(input=tmp_path / "photos", output=tmp_path / "captions", prompt="a").column("input_kind") == ["cat"]


def test_segments_of_a_clip_in_a_store_get_their_own_answers_from_one_download(caption, tmp_path, monkeypatch):
    frames, root = [picture(seed) for seed in range(12)], f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(f"{root}/a.mkv", data := clip(frames, rate=1))
    for module in (clip_cache, opening):
        monkeypatch.setattr(module, "PIECE_BYTES", 5000)
    monkeypatch.setattr(digests, "BLOCK_BYTES", 1000)
    read, taken = RemoteStore.read, Counter()
    monkeypatch.setattr(RemoteStore, "read", lambda self, *a: taken.update({a[0]: len(got := read(self, *a))}) or got)
    lines = ["0,4", "00:04,8.0", "8,", "12,14", "soon,"]
    put(tmp_path / "in", {"a.csv": "video,from,to\n" + "".join(f"{root}/a.mkv,{line}\n" for line in lines)})
    outcome = caption(prompt="a", start_column="from", end_column="to", media_root=root)
    write_shard(tmp_path / "cut/a.parquet", video=[clip(frames[start : start + 4], rate=1) for start in (0, 4, 8)])
    expected = caption(prompt="a", input=tmp_path / "cut", output=tmp_path / "expected").column("generated_text")
    assert outcome.column("generated_text")[:3] == expected and len(set(expected)) == 3
    assert outcome.column("status")[3:] == ["invalid"] * 2 and taken == {f"{root}/a.mkv": len(data)}
