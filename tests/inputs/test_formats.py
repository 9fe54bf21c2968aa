"""Every form of input ends as the same results."""

import base64
import json

import pyarrow as pa
import pytest

from support.jobs import prompts, shardgen, status_of, write_shard
from support.media import encoded, noise_clip, picture

ROWS = [{"id": f"00{number}", "prompt": text} for number, text in enumerate(prompts(5))]


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_all_forms_give_the_same_answers(job, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    table = pa.Table.from_pylist(ROWS)
    inputs = [write_lines(tmp_path / "lines/train.jsonl", ROWS), f"hf:{tmp_path / 'lines'}::train"]
    for number, kind in enumerate(
        [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
    ):
        inputs.append(write_shard(tmp_path / f"{number}.parquet", id=table["id"], prompt=table["prompt"].cast(kind)))
    body = lambda row: {"model": "any", "messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 6}  # noqa: E731
    inputs.append(write_lines(tmp_path / "batch.jsonl", [{"custom_id": row["id"], "body": body(row)} for row in ROWS]))
    (tmp_path / "a.tsv").write_text("ID\tPrompt\n" + "".join(f"{row['id']}\t{row['prompt']}\n" for row in ROWS))
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(dict)  # leaves a file of its own there
    inputs += [tmp_path / "a.tsv", tmp_path / "saved"]

    outcome = job(input=inputs, shard_rows=2, temperature=0)
    answers = outcome.table.group_by(["id", "generated_text"]).aggregate([("row", "count")])
    assert outcome.code == 0 and sorted(answers["id"].to_pylist()) == [row["id"] for row in ROWS]
    assert set(answers["row_count"].to_pylist()) == {len(inputs)}
    assert "40 rows repeat an earlier row's id" in outcome.events.named("repeated_ids")[0]["message"]
    audit = status_of(outcome.output)["audit"]
    assert audit["ok"] and "'000'" in audit["remarks"][0]
    assert not job(input=inputs, temperature=0).events.named("model_loaded")
    job(input=inputs[1], output=tmp_path / "hub")
    write_lines(inputs[0], [*ROWS, {"id": "new", "prompt": "more"}])
    assert "has changed" in job(input=inputs[1], output=tmp_path / "hub").end["error"]


def test_a_text_file_resumes_and_an_edit_is_found(job, tmp_path):
    path = write_lines(tmp_path / "in/a.jsonl", ROWS)
    job(limit=3, shard_rows=2)
    assert job().end["rows_generated"] == 2
    write_lines(path, [*ROWS[:4], {"id": "004", "prompt": "other"}])
    assert job().code == 2 and job(overwrite=True).end["rows_generated"] == 1


def test_a_writers_leftovers_and_other_jobs_results_are_not_input(job, tmp_path):
    for day in (1, 2):
        write_shard(tmp_path / f"in/day={day}/part-0.parquet", prompt=["a"])
    for name in ("_SUCCESS", ".part-0.parquet.crc", "part-1.parquet"):
        (tmp_path / "in/day=1" / name).touch()
    job(output=tmp_path / "in/first")
    outcome = job(output=tmp_path / "in/second")
    assert outcome.column("source") == ["day=1/part-0.parquet", "day=2/part-0.parquet"]
    assert [event["files"] for event in outcome.events.named("files_passed_over")] == [2, 1]


def test_text_that_is_not_utf_8_leaves_the_results_readable(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"], note=pa.array([b"caf\xe9"]).view(pa.string()))
    assert job().column("input_note") == ["caf\ufffd"]


def test_a_template_fills_in_columns_and_nothing_else(job, tmp_path):
    rows = [{"a b": "{c} {0.real}", "c": 7}, {"a b": "x"}, {"c": 1}]
    write_lines(tmp_path / "in/a.jsonl", rows)
    write_lines(tmp_path / "same.jsonl", [{"prompt": "{{c} {0.real}} 7"}, {"prompt": "{x} "}])
    filled = job(prompt_template="{{{a b}}} {c?}")
    assert filled.column("generated_text")[:2] == job(input=tmp_path / "same.jsonl", output=tmp_path / "same").column(
        "generated_text"
    )
    assert "has no a b" in filled.column("error")[2]
    for template, message in [('{"a": 1}', "write {{"), ("{a bb}", "did you mean a b"), ("a }", "lone }")]:
        assert message in job(prompt_template=template, output=tmp_path / "other").end["error"]


def test_values_reach_the_model_as_their_writers_meant_them(job, tmp_path):
    import datasets

    features = datasets.Features(
        label=datasets.ClassLabel(names=["cat"]), year=datasets.Value("float64"), x=datasets.Value("float32")
    )
    (tmp_path / "in/kind=a%20b").mkdir(parents=True)
    datasets.Dataset.from_list([{"label": 0, "year": 2019, "x": 0.1}], features).to_parquet(
        tmp_path / "in/kind=a%20b/a.parquet"
    )
    text = "cat 2019 0.1 a b"
    content = pa.ExtensionArray.from_storage(pa.json_(), pa.array([json.dumps([{"type": "text", "text": text}])]))
    messages = pa.ListArray.from_arrays(
        [0, 1], pa.StructArray.from_arrays([pa.array(["user"]), content], ["role", "content"])
    )
    write_shard(tmp_path / "chat.parquet", messages=messages)
    write_lines(tmp_path / "chat.jsonl", [{"messages": [{"role": "user", "content": text}]}])
    chats = job(input=[tmp_path / "chat.parquet", tmp_path / "chat.jsonl"], output=tmp_path / "chats")
    assert chats.column("generated_text") == 2 * job(prompt_template="{label} {year} {x} {kind}").column(
        "generated_text"
    )


def test_an_export_in_the_input_folder_is_not_input_and_no_images_is_no_picture(job, tmp_path):
    write_lines(tmp_path / "in/a.jsonl", [{"prompt": "a"}, {"images": []}])
    assert job(prompt="look", prompt_column="prompt").column("status")[1] == "invalid"
    assert shardgen("export", tmp_path / "out", "-o", tmp_path / "in/all.csv").exit_code == 0
    assert not job(prompt="look", prompt_column="prompt").events.named("model_loaded")


def test_inline_pictures_in_json_are_used_and_not_carried(job, tmp_path, smolvlm_folder):
    url = f"data:image/png;base64,{base64.b64encode(encoded(picture())).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "hi"}]
    picture().save(
        write_lines(
            tmp_path / "in/a.jsonl",
            [
                {"messages": [{"role": "user", "content": content}]},
                {"prompt": "hi", "image": url},
                {"prompt": "hi", "image": "a.png"},
            ],
        ).with_name("a.png")
    )
    outcome = job(model=smolvlm_folder)
    assert len(set(outcome.column("generated_text"))) == 1 and outcome.column("row") == [0, 1, 2]
    assert url[30:60] not in str(outcome.table.to_pylist())


@pytest.fixture
def folder_job(job, tmp_path, smolvlm_folder):
    (tmp_path / "in/sub").mkdir(parents=True)
    for number, name in enumerate(["_DSC1.JPG", "b.png", "sub/b.png"]):
        picture(number).save(tmp_path / "in" / name)
    (tmp_path / "in/c.mkv").write_bytes(noise_clip())
    (tmp_path / "in/bad.jpg").write_text("<html>")
    return lambda **settings: job(**{"model": smolvlm_folder, "prompt": "hi", "output": tmp_path / "in/out"} | settings)


def by_source(outcome, column="generated_text"):
    return dict(zip(outcome.column("source"), outcome.column(column), strict=True))


def test_a_media_folder_is_answered_like_a_table_of_its_files(folder_job, tmp_path):
    names = ["_DSC1.JPG", "b.png", "bad.jpg", "c.mkv", "sub/b.png"]
    folder_job(limit=3, shard_rows=2)
    outcome = folder_job()
    assert outcome.column("id") == outcome.column("source") == names and outcome.end["rows_generated"] == 2
    assert status_of(outcome.output)["audit"] == {"ok": True, "problems": [], "remarks": []}
    paths = {
        kind: [f"in/{name}" if ("mkv" in name) == (kind == "video") else None for name in names]
        for kind in ("image", "video")
    }
    table = folder_job(input=write_shard(tmp_path / "a.parquet", **paths), output=tmp_path / "table")
    assert outcome.column("generated_text") == table.column("generated_text")
    assert (
        "give --prompt" in folder_job(input=tmp_path / "in/*.png", prompt=None, output=tmp_path / "none").end["error"]
    )


def test_files_that_come_go_and_change_in_a_media_folder(folder_job, tmp_path):
    first = folder_job(shard_rows=2)
    before = by_source(first)
    assert first.events.named("row_failed")[0]["source"] == "bad.jpg"
    picture(7).save(tmp_path / "in/a.png")
    (tmp_path / "in/_DSC1.JPG").unlink()
    assert not status_of(first.output)["audit"]["ok"]
    second = folder_job()
    assert second.end["rows_generated"] == 1 and before.items() < by_source(second).items()

    picture(8).save(tmp_path / "in/bad.jpg")
    assert by_source(folder_job(retry_failed=True), "status")["bad.jpg"] != "invalid"
    picture(9, (64, 64)).save(tmp_path / "in/b.png")
    assert "b.png has changed" in folder_job().end["error"] and not status_of(first.output)["audit"]["ok"]
    assert by_source(folder_job(overwrite=True))["b.png"] != before["b.png"]

    (tmp_path / "in").rename(tmp_path / "moved")
    assert not folder_job(input=tmp_path / "moved", output=tmp_path / "moved/out").events.named("model_loaded")
    assert status_of(tmp_path / "moved/out")["audit"]["ok"]


def test_another_folder_with_the_same_names_and_sizes_is_not_a_move(folder_job, tmp_path):
    for seed, name in enumerate(["jan", "feb"]):
        (tmp_path / name).mkdir()
        picture(seed).save(tmp_path / name / "a.bmp")
        assert folder_job(input=tmp_path / name).end["rows_generated"] == 1


def test_a_media_job_stays_one_when_a_table_appears(folder_job, tmp_path):
    folder_job()
    (tmp_path / "in/ratings.csv").write_text("image,stars\nb.png,5\n")
    outcome = folder_job()
    assert not outcome.events.named("model_loaded") and status_of(outcome.output)["audit"]["ok"]
