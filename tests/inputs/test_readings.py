"""An input with two readings exits 2 before the model loads, and each flag that the message prints gives one."""

import base64
import io
import json
import re
import shlex
import shutil
from functools import partial

import numpy as np
import pytest

from shardgen import Generator, Request
from support.jobs import put, shardgen, status_of, write_shard
from support.media import clip, encoded, picture
from support.tars import samples, tar_bytes

CAT, CUP = encoded(picture(0)), encoded(picture(1))
FILM = clip([picture(seed) for seed in range(12)], rate=1)
np.save(ARRAY := io.BytesIO(), np.zeros((4, 4, 3), np.uint8))


@pytest.fixture
def caption(job, smolvlm_folder):
    return partial(job, model=smolvlm_folder, processor_option={"do_image_splitting": False}, token_ids=True)


def refusal(outcome):
    assert outcome.code == 2 and not outcome.events.named("model_loaded")
    return outcome.end["error"]


@pytest.mark.parametrize(
    "cell",
    ["cat.png", CAT, {"bytes": CAT, "path": None}, ["cat.png"], '["cat.png"]', base64.b64encode(CAT).decode()],
    ids=["path", "bytes", "struct", "list", "json", "base64"],
)
@pytest.mark.parametrize(
    "settings", [{"prompt": "Look."}, {"prompt_template": "{note}"}, {"prompt_column": "note"}], ids=list
)
def test_pictures_are_known_by_their_values(caption, tmp_path, cell, settings):
    path = write_shard(tmp_path / "in/a.parquet", x=[cell], note=["a"])
    put(tmp_path / "in", {"cat.png": CAT})
    assert re.search("--image-column x.* --ignore-column x", refusal(caption(input=path, **settings)))


def test_each_flag_gives_its_reading_and_plan_refuses_too(caption, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", img=[*[None] * 700, CAT], prompt=["a"] * 701)
    done = shardgen("plan", "--input", tmp_path / "in", "--model", smolvlm_folder)
    assert done.exit_code == 2 and refusal(caption()) in done.stderr
    write_shard(tmp_path / "in/a.parquet", img=[CAT], prompt=["a"])
    seen, unseen = caption(image_column="img"), caption(ignore_column="img", output=tmp_path / "b")
    assert seen.column("prompt_tokens") > unseen.column("prompt_tokens")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"image": "cat.png", "image2": "gone.png"}, "image2"),
        ({"image": "cat.png", "edited": "cup.png"}, "edited"),
        ({"image": "cat.png", "film": "film.mkv"}, "--video-column film"),
        ({"image": None, "source_file": "gone.png"}, "source_file"),
        ({"photo_url": "https://example.com/7"}, "photo_url"),
        ({"speech": "a.wav"}, "has sound"),
        ({"tools": [{"name": "f"}]}, "--ignore-column tools"),
        ({"system_prompt": "Be brief."}, "rename it to system"),
        ({"messages": [{"role": "user", "content": "other"}]}, "--ignore-column prompt"),
        ({"video": "film.mkv", "start_time": 0, "end_time": 4}, "--start-column start_time --end-column end_time"),
        ({"video": "film.mkv", "video_start": 0, "stop_s": "00:04"}, "--end-column stop_s"),
        ({"video": "film.mkv", "span": ["00:00:00.000", "00:00:04.000"]}, "--segment-column span"),
        ({"video": "film.mkv", "timestamp": "['0:00:00.000', '0:00:04.000']"}, "--segment-column timestamp"),
        ({"video": "film.mkv", "part": {"start": 0, "end": 4}}, "--segment-column part"),
        ({"video": "film.mkv", "when": "00:01-00:03"}, "--segment-column when"),
        ({"video": "film.mkv", "ts": [0, 4]}, "--segment-column ts"),
        ({"video": "film.mkv", "t0": 0, "t1": 4}, "--start-column t0 --end-column t1"),
        ({"video": "film.mkv", "onset": 0, "offset": 4}, "--start-column onset --end-column offset"),
        ({"video": "film.mkv", "start": 2, "duration": 4}, "in seconds, as the columns video_start"),
        ({"video": "film.mkv", "start_frame": 2, "end_frame": 4}, "in seconds, as the columns video_start"),
    ],
)
def test_what_may_be_part_of_a_request_is_not_just_carried(job, tmp_path, row, named):
    put(tmp_path / "in", {"a.jsonl": [{"prompt": "a", **row}], "cat.png": CAT, "cup.png": CUP, "film.mkv": FILM})
    assert named in refusal(job(input=tmp_path / "in/a.jsonl"))


@pytest.mark.parametrize(
    "row",
    [
        {"image": "cat.png", "url": "https://example.com/cat.jpg", "file_name": "cat.png", "source_video": "gone.mp4"},
        {"url": "https://example.com/page", "tools": [], "id": "gone.jpg", "text": "It was saved as figure one.png"},
        {"video": "film.mkv", "timestamp": 1700000000, "duration": 12, "resolution": [40, 48]},
        {"messages": [{"role": "user", "content": "a"}], "file": "index.mts"},
    ],
)
def test_plain_cases_need_no_flag(caption, tmp_path, row):
    put(tmp_path / "in", {"a.jsonl": [{"prompt": "a", **row}], "cat.png": CAT, "film.mkv": FILM})
    assert caption(input=tmp_path / "in/a.jsonl").code == 0


def test_a_prompt_and_a_column_of_prompts(job, tmp_path, llama_folder):
    write_shard(tmp_path / "in/a.parquet", prompt=["own", None])
    assert re.search("--prompt-column prompt.* --ignore-column prompt", refusal(job(prompt="job")))
    own, jobs = (result.generated_text for result in Generator(llama_folder, max_new_tokens=6).generate(["own", "job"]))
    assert job(prompt="job", prompt_column="prompt").column("generated_text") == [own, jobs]
    ignoring = job(prompt="job", ignore_column="prompt", output=tmp_path / "b")
    assert (ignoring.column("generated_text"), ignoring.column("input_prompt")) == ([jobs] * 2, ["own", None])


def test_one_request_for_all_rows_is_meant_only_with_sampling(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", topic=["a", "b"])
    assert "--prompt-template '... {topic}'" in refusal(job(prompt="Write."))
    assert job(prompt="Write.", temperature=1).code == 0


def test_a_file_that_lacks_the_named_column_and_a_tar_of_arrays(caption, tmp_path):
    write_shard(tmp_path / "in/a.parquet", jpg=[CAT])
    write_shard(tmp_path / "in/b.parquet", JPG=[CAT])
    assert "b.parquet has no column jpg" in refusal(caption(prompt="a", image_column="jpg"))
    put(tmp_path, {"a.tar": tar_bytes({"0.npy": ARRAY.getvalue(), "0.txt": b"a"})})
    assert "--ignore-column npy" in refusal(caption(input=tmp_path / "a.tar", prompt_template="{txt}"))


@pytest.mark.parametrize(
    ("others", "counts"),
    [
        ({"0.tar": tar_bytes(samples(2)), "more/1.tar.gz": tar_bytes(samples(2, 2), "w:gz")}, [3, 4]),
        ({"notes.jsonl": [{"image": base64.b64encode(CAT).decode()}]}, [1, 3]),
    ],
    ids=["tars", "table"],
)
def test_a_folder_with_two_forms_prints_an_input_for_each(caption, tmp_path, others, counts):
    put(tmp_path / "in", {"a.png": CAT, "b.PNG": CAT, "sub dir/c.png": CUP} | others)
    readings = re.findall(r"give (--input .*?)\.(?: To|$)", refusal(caption(prompt="a")))
    outcomes = (
        caption(prompt="a", input=shlex.split(flags)[1::2], output=tmp_path / f"{number}")
        for number, flags in enumerate(readings)
    )
    assert sorted(len(outcome.table) for outcome in outcomes) == counts


def test_only_known_names_are_skipped(caption, tmp_path):
    names = ["_raw/a.png", "b.png", "b-masklabel.png", "__MACOSX/c.png", "_temporary/d.png", ".cache/e.png"]
    put(tmp_path / "in", dict.fromkeys(names, CAT) | {"f.mkv": FILM, "f.m4a": b"its sound"})
    assert caption(prompt="a").column("id") == ["_raw/a.png", "b.png", "f.mkv"]


def test_video2datasets_parquet_has_its_clips_in_mp4(caption, tmp_path):
    write_shard(
        tmp_path / "in/0.parquet", url=["w"], key=["0"], status=["success"], clips=[[["1:10", "1:12"]]], mp4=[FILM]
    )
    write_shard(tmp_path / "plain/a.parquet", video=[FILM])
    plain = caption(prompt="a", input=tmp_path / "plain", output=tmp_path / "b")
    assert caption(prompt="a").column("token_ids") == plain.column("token_ids") != [None]


def test_a_segment_is_one_stretch_however_it_is_written(caption, tmp_path):
    spans = [[4, 8], ["00:00:04.000", "00:00:08.000"], "['0:00:04', '0:00:08']", "(4.0, 8)", [[4, 8]]]
    spans += [["4.000000000000001", "7.999999999999999"], ["0 days 00:00:04", "0 days 00:00:08"]]
    spans += [{"end": 8, "start": 4}, "0:04 - 0:08", [0, 4], [1, 2, 3]]
    put(tmp_path / "in", {"a.jsonl": [{"video": "film.mkv", "span": span} for span in spans], "film.mkv": FILM})
    *same, other, bad = caption(prompt="a", segment_column="span").column("generated_text")
    assert len(set(same)) == 1 and same[0] not in (other, None) and bad is None


def test_conversations_are_asked_without_their_reference(caption, tmp_path, smolvlm_folder):
    turns = [{"from": "human", "value": "Is <image> red?"}, {"from": "gpt", "value": "No."}]
    messages = [{"role": "user", "content": "Is <image> red?"}, {"role": "assistant", "content": "No."}]
    llava = [{"id": "0", "image": "cat.png", "conversations": turns}]
    files = {"a.json": json.dumps(llava, indent=2), "b.jsonl": llava, "cat.png": CAT}
    files |= {
        "c.jsonl": [{"images": ["cat.png"], "messages": messages}],
        "d.jsonl": [{"image": "cat.png", "prompt": messages}],
    }
    others = [{"from": ["human", "bing"], "value": ["Is <image> red?", "No."]}, str(messages)]
    files |= {"e.jsonl": [{"image": "cat.png", "messages": one} for one in others]}
    put(tmp_path / "in", files)
    parts = [{"type": "text", "text": "Is "}, {"type": "image", "image": CAT}, {"type": "text", "text": " red?"}]
    generator = Generator(smolvlm_folder, max_new_tokens=6, processor_option={"do_image_splitting": False})
    (expected,) = generator.generate([Request(messages=[{"role": "user", "content": parts}])])
    outcome = caption(input=[tmp_path / "in/a.json", tmp_path / "in/*.jsonl"])
    named = caption(input=tmp_path / "in/a.json", prompt_column="conversations", output=tmp_path / "b")
    assert outcome.column("token_ids") + named.column("token_ids") == [expected.token_ids] * 7
    assert "No." in named.column("input_conversations")[0]
    assert "--ignore-column conversations" in refusal(
        caption(input=tmp_path / "in/a.json", prompt="a", output=tmp_path / "c")
    )


@pytest.mark.parametrize("settings", [{"prompt_template": "{note}"}, {"ask": {"one": "{note}"}}], ids=list)
@pytest.mark.parametrize("column", ["messages", "conversations"])
def test_templates_and_asks_keep_the_media_of_messages(caption, tmp_path, settings, column):
    messages = [{"role": "user", "content": [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "old"}]}]
    tables = {"a.jsonl": [{column: messages, "note": "a"}], "b.jsonl": [{"image": "cat.png", "note": "a"}]}
    put(tmp_path / "in", tables | {"cat.png": CAT})
    assert column != "messages" or "--prompt-template" in refusal(caption(prompt="a"))
    first, second = caption(**settings).column("token_ids")
    assert first == second is not None


def test_files_that_were_written_again_under_new_names(job, tmp_path):
    def rewrite(old, new):
        write_shard(tmp_path / f"in/part-{new}.parquet", prompt=[new])
        (tmp_path / f"in/part-{old}.parquet").unlink(missing_ok=True)

    rewrite("", "a")
    job()
    rewrite("a", "b")
    assert re.search("--overwrite.* --keep-removed", refusal(job()))
    assert job(overwrite=True).column("input_prompt") == ["b"] and status_of(tmp_path / "out")["audit"]["ok"]
    rewrite("b", "c")
    assert job(keep_removed=True).column("input_prompt") == job().column("input_prompt") == ["b", "c"]


@pytest.mark.parametrize(
    "twice",
    [
        ["--model", "b"],
        ["--prompt", "a", "--prompt=b"],
        ["--raw", "--no-raw"],
        ["--processor-option", "size=1", "--processor-option", "size=2"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_flag_with_two_values(tmp_path, twice):
    done = shardgen("plan", "--input", tmp_path, "--model", "a", "--model", "a", *twice)
    assert done.exit_code == 2 and "twice" in done.stderr


def test_a_table_that_was_written_again_with_fewer_parts(job, tmp_path):
    for name in "ab":
        write_shard(tmp_path / f"in/{name}.parquet", prompt=[name])
    job()
    write_shard(tmp_path / "in/a.parquet", prompt=["c"])
    (tmp_path / "in/b.parquet").unlink()
    assert job(overwrite=True).column("input_prompt") == ["c"]


TIMES = {"start": 4, "end": 8}


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": [{"file_name": "a.mkv", **TIMES}], "a.mkv": FILM},
        {"a.json": json.dumps(TIMES), "a.mkv": FILM},
        {"a.tar": tar_bytes({"a.json": json.dumps(TIMES).encode(), "a.mkv": FILM})},
    ],
    ids=["metadata", "sidecar", "tar"],
)
def test_times_are_noticed_in_every_layout(caption, tmp_path, files):
    put(tmp_path / "in", files)
    assert "--start-column start --end-column end" in refusal(caption(prompt="a"))
    cut = caption(prompt="a", start_column="start", end_column="end")
    whole = caption(prompt="a", ignore_column=list(TIMES), output=tmp_path / "b")
    assert cut.column("prompt_tokens") < whole.column("prompt_tokens")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"metadata.jsonl": [{"file_name": "a.png", "edited_file_name": "b.png"}]}, "edited_file_name"),
        ({"a.tar": tar_bytes({"0.png": CAT, "0.wav": b"RIFF"})}, "wav"),
    ],
    ids=["metadata", "tar"],
)
def test_further_media_is_noticed_in_every_layout(caption, tmp_path, files, named):
    put(tmp_path / "in", files | {"a.png": CAT, "b.png": CUP})
    assert f"--ignore-column {named}" in refusal(caption(prompt="a", input=tmp_path / "in" / min(files)))


def test_a_last_turn_of_an_unknown_role_and_an_image_mark_for_a_clip(caption, tmp_path):
    unknown = [{"from": "human", "value": "a"}, {"from": "claude", "value": "The answer."}]
    rows = [{"messages": unknown}, *({"prompt": f"a <{kind}> b", "video": "a.mkv"} for kind in ("image", "video"))]
    put(tmp_path / "in", {"a.jsonl": rows, "a.mkv": FILM})
    refused, image, video = caption().table.to_pylist()
    assert "role claude" in refused["error"] and image["prompt_tokens"] == video["prompt_tokens"] > 0


def test_openai_lines_are_read_alike_when_a_flag_names_their_messages(job, tmp_path):
    body = {"messages": [{"role": "user", "content": "a"}], "temperature": 0}
    put(tmp_path / "in", {"a.jsonl": [{"custom_id": "0", "body": body}]})
    assert job().column("prompt_tokens") == job(prompt_column="messages", output=tmp_path / "b").column("prompt_tokens")


def test_a_header_may_have_a_name_like_a_files(job, tmp_path):
    put(tmp_path / "in", {"a.csv": "prompt,event.ts\na,1\n"})
    assert job().column("status") != ["invalid"]


def test_the_export_of_a_copied_project_does_not_write_into_the_original(caption, tmp_path):
    def run(name):
        caption(prompt="a", input=tmp_path / name / "in", output=tmp_path / name / "out")

    put(tmp_path / "a/in", {"cat.png": CAT})
    run("a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    export = partial(shardgen, "export", tmp_path / "b/out", "--format", "txt", "--status", "truncated")
    assert "copied or moved" in export().stderr
    run("b")
    assert export().exit_code == 0 and list(tmp_path.glob("*/in/*.txt")) == [tmp_path / "b/in/cat.txt"]
