"""Whatever a row says about its request is obeyed, or the row is invalid."""

import base64
import json
import math

import pyarrow as pa
import pytest
import torch

from shardgen import Generator, JobSpec, Request
from shardgen.errors import InvalidRowError
from shardgen.inputs.template import Template
from shardgen.models.loading import LoadedModel
from support import preparing, tiny
from support.media import clip, encoded, noise_clip, picture

PICTURES = [picture(seed, (64, 64)) for seed in range(4)]


@pytest.fixture(scope="module")
def qwen():
    return LoadedModel(*tiny.qwen3_5())


def prepare(loaded, request, **settings):
    return preparing.prepare(loaded, request, max_new_tokens=8, **settings)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def assert_same(one, other):
    assert one.tokens == other.tokens and one.media
    torch.testing.assert_close(one.media, other.media, atol=0, rtol=0)


def write_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_videos_column_reaches_the_model_unless_it_is_a_count(job, tmp_path, smolvlm_folder):
    rows = [{"messages": user("hi"), "videos": ["a.mkv"]}, {"prompt": "hi", "video": "a.mkv"}, {"prompt": "hi"}]
    write_lines(tmp_path / "in/a.jsonl", rows)
    (tmp_path / "in/a.mkv").write_bytes(noise_clip())
    write_lines(tmp_path / "in/b.jsonl", [{"prompt": "hi", "videos": 12}])
    write_lines(tmp_path / "in/c.jsonl", [{"prompt": "hi", "videos": "12"}])
    listed, single, none, *counted = job(model=smolvlm_folder).column("prompt_tokens")
    assert listed == single > none and counted == [none] * 2


def test_a_stretch_of_a_clip_is_what_a_clip_of_just_that_stretch_gives(qwen):
    frames = [picture(seed, (64, 64)) for seed in range(8)]
    for start, end in ((2, 6.0), ("0:02", "00:00:06"), ("2.0", "6")):
        part = {"type": "video", "video": clip(frames, rate=1), "video_start": start, "video_end": end}
        cut = Request("hi", video=clip(frames[2:6], rate=1))
        assert_same(prepare(qwen, Request(messages=user(part, "hi"))), prepare(qwen, cut))


def test_a_parts_frames_and_pixels_beat_the_jobs(qwen):
    def grid(kind, value, **keys):
        prepared = prepare(qwen, Request(messages=user({"type": kind, kind: value, **keys})), max_frames=2)
        time, height, width = prepared.media[f"{kind}_grid_thw"][0].tolist()
        return time, height * width * 16 * 16

    data, large = clip([picture(seed, (160, 128)) for seed in range(40)]), picture(0, (200, 150))
    assert [grid("video", data, **keys)[0] for keys in ({}, {"nframes": 8.0}, {"fps": 3, "max_frames": 99})] == [
        1,
        4,
        6,
    ]
    for kind, value in (("video", data), ("image", large)):
        assert grid(kind, value, max_pixels=9000)[1] <= 9000 < grid(kind, value)[1]


def test_frames_in_a_list_or_a_data_url_are_one_clip(qwen):
    def as_part(value, **keys):
        return prepare(qwen, Request(messages=user({"type": "video", "video": value, **keys}, "hi")))

    files = [encoded(image, "JPEG") for image in PICTURES]
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(data).decode() for data in files)
    listed = as_part(files)
    assert listed.visuals == 1 and listed.media["video_grid_thw"][:, 0].tolist() == [2]
    assert_same(prepare(qwen, Request(messages=user({"type": "video_url", "video_url": {"url": url}}, "hi"))), listed)
    assert_same(prepare(qwen, Request("hi", video=url)), listed)
    assert_same(prepare(qwen, Request("hi", video=PICTURES)), as_part(PICTURES))
    assert not torch.equal(as_part(files[::-1]).media["pixel_values_videos"], listed.media["pixel_values_videos"])
    assert as_part(files, fps=0.1).tokens != listed.tokens


def test_placeholders_get_their_pictures(qwen):
    first, second = ({"type": "image", "image": image} for image in PICTURES[:2])
    marked = Request("Is <image> like <image>?", images=PICTURES[:2])
    expected = prepare(qwen, Request(messages=user("Is ", first, " like ", second, "?")))
    assert_same(prepare(qwen, marked), expected)
    assert "like <image>?" in qwen.tokenizer.decode(prepare(qwen, marked, media_placeholders=False).tokens)
    in_prose = Request("What does a <video> tag do?")
    assert "a <video> tag" in qwen.tokenizer.decode(prepare(qwen, in_prose).tokens)
    for request, settings, message in (
        (Request("<image> What is it?"), {}, "has 1 <image>, and its images are 0"),
        (Request("<image>", images=PICTURES[:2]), {}, "has 1 <image>, and its images are 2"),
        (Request(messages=user("<image>", "<image>"), image=PICTURES[0]), {}, "has 2 <image>"),
        (in_prose, {"media_placeholders": True}, "has 1 <video>"),
    ):
        with pytest.raises(InvalidRowError, match=message):
            prepare(qwen, request, **settings)
    filled = Template("Alt: {alt} <image>").fill({"alt": "an <image> tag"}, pa.schema({"alt": pa.string()}))
    spelt = Request(messages=user("Alt: an <image> tag ", first))
    assert_same(prepare(qwen, Request(filled, image=PICTURES[0])), prepare(qwen, spelt, media_placeholders=False))
    by_index = user("Is ", {"type": "image", "index": 1}, " like ", {"type": "image", "index": 0}, "?")
    assert_same(prepare(qwen, Request(messages=by_index, images=PICTURES[1::-1])), expected)


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (Request(messages=user({"type": "image", "image": PICTURES[0], "resized_width": 28})), "resized_width"),
        (
            Request(messages=user({"type": "image_url", "image_url": {"url": PICTURES[0], "detail": "finest"}})),
            "detail",
        ),
        (Request(messages=user({"type": "image", "image": PICTURES[0], "video_start": 0})), "video_start"),
        (Request(messages=user({"type": "text", "text": "a", "image": "b.png"})), "image"),
        (Request("a", image={"bytes": encoded(PICTURES[0]), "crop": [0, 0, 9, 9]}), "crop"),
        (Request(messages=[{"role": "user", "content": "a", "name": "Ann"}]), "name"),
        (Request("other", messages=user("a")), "prompt"),
        (Request(messages=[{"role": "system", "content": "a"}, *user("b")], system="other"), "system text"),
        (Request(messages=user({"type": "video", "video": PICTURES, "video_end": 60})), "video_end"),
        (Request("a", image=PICTURES[0], video_start=2), "no clip"),
        (Request(messages=user({"type": "input_audio", "input_audio": {"data": "AAAA"}})), "audio input"),
    ],
)
def test_what_is_not_obeyed_is_refused(qwen, request_, named):
    with pytest.raises(InvalidRowError, match=named):
        prepare(qwen, request_)


def test_a_key_may_be_ignored_and_notes_for_a_trainer_are(qwen):
    plain, noted = Request("a"), Request(messages=[{"role": "user", "content": "a", "name": "Ann", "weight": 0}])
    assert prepare(qwen, noted, ignore_option="name").tokens == prepare(qwen, plain).tokens


def test_low_detail_is_a_smaller_picture(qwen):
    def pixels(**keys):
        part = {"type": "image_url", "image_url": {"url": picture(0, (1024, 768)), **keys}}
        return preparing.generation_request(Request(messages=user(part))).conversation.media()[0]

    assert [pixels(detail=detail).options.max_pixels for detail in ("low", "high")] == [512 * 512, None]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "video", "video": PICTURES, "nframes": 0}, "nframes must be a whole number"),
        ({"type": "video", "video": PICTURES, "video_start": "1:75"}, "video_start must be seconds"),
        ({"type": "video", "video": PICTURES, "video_start": 2, "video_end": 1}, "later than"),
        ({"type": "video", "video": []}, "empty list"),
        ({"type": "image", "image": "data:image/png;base64,AAAA,BBBB"}, "several pieces"),
    ],
)
def test_parts_that_cannot_be_obeyed(qwen, part, message):
    with pytest.raises(InvalidRowError, match=message):
        prepare(qwen, Request(messages=user(part)))


def test_media_beside_a_messages_content_is_refused(qwen):
    with pytest.raises(InvalidRowError, match="has the key images"):
        prepare(qwen, Request(messages=[{"role": "user", "content": "a", "images": ["a.png"]}]))


def test_a_turn_that_the_template_drops_is_refused_and_one_that_it_rewrites_is_not():
    template = "{% for m in messages if m.role not in ('system', 'tool') %}{{ m.content | upper }}{% endfor %}"
    generator = Generator(tiny.text_model()[0], tiny.byte_tokenizer(chat_template=template), max_new_tokens=1)
    with_tool = Request(messages=[*user("a"), {"role": "tool", "content": "42"}, *user("b")])
    results = generator.generate([Request("a", system="Be brief."), with_tool, Request("a")])
    assert [result.status == "invalid" for result in results] == [True, True, False]
    assert "a system message" in results[0].error and "a tool message" in results[1].error


def test_a_tool_calls_arguments_reach_the_template_as_a_mapping():
    template = (
        "{% for key, value in messages[1].tool_calls[0].function.arguments | items %}{{ key }}={{ value }}{% endfor %}"
        "{{ messages[0].content }}{{ messages[2].content }}"
    )
    loaded = LoadedModel(tiny.text_model()[0], tiny.byte_tokenizer(chat_template=template))

    def with_arguments(text):
        call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": text}}]}
        return prepare(loaded, Request(messages=[*user("a"), call, {"role": "tool", "content": "b"}]))

    assert loaded.tokenizer.decode(with_arguments('{"city": "Oslo"}').tokens) == "city=Osloab"
    with pytest.raises(InvalidRowError, match="arguments are not JSON"):
        with_arguments("{city")


@pytest.mark.parametrize(
    "settings", [{}, {"prompt": "Look.", "prompt_column": "prompt"}, {"prompt_template": "{prompt} {system?}"}]
)
@pytest.mark.parametrize("has_values", [True, False])
def test_nan_is_a_missing_value(job, tmp_path, smolvlm_folder, settings, has_values):
    picture().save(tmp_path / "a.png")
    full = {"prompt": "a", "system": "b", "image": "../a.png", "messages": user("a"), "max_new_tokens": "2"}

    def results(name, missing):
        rows = [{"prompt": "a"} | {key: missing} for key in full] + [full] * has_values
        write_lines(tmp_path / name / "a.jsonl", rows)
        places = {"input": tmp_path / name, "output": tmp_path / f"{name}-out"}
        table = job(model=smolvlm_folder, media_root=tmp_path, **places, **settings).table
        return table.select(["status", "error", "prompt_tokens", "generated_text", "input_prompt"]).to_pylist()

    assert results("nan", math.nan) == results("null", None)


def test_openai_lines_are_asked_as_their_endpoints_would(job, tmp_path, llama_folder):
    developer = [{"role": "developer", "content": "Rhyme."}, {"type": "message", "role": "user", "content": "Hi"}]
    bodies = [
        ("completions", {"prompt": "<|im_start|>Once"}),
        ("completions", {"prompt": ["<|im_start|>Once"]}),
        ("responses", {"instructions": "Be brief.", "input": developer}),
        ("completions", {"prompt": ["a", "b"]}),
        ("completions", {"prompt": [1, 2]}),
        ("completions", {"prompt": math.nan}),
    ]
    write_lines(
        tmp_path / "in/a.jsonl",
        [{"custom_id": str(n), "url": f"/v1/{url}", "body": body} for n, (url, body) in enumerate(bodies)],
    )
    outcome = job(token_ids=True, temperature=0)
    (raw,) = Generator(llama_folder, max_new_tokens=6, raw=True).generate([Request("<|im_start|>Once")])
    (chat,) = Generator(llama_folder, max_new_tokens=6).generate([Request("Hi", system="Be brief.\n\nRhyme.")])
    for name in ("prompt_tokens", "token_ids"):
        assert outcome.column(name)[:3] == [getattr(result, name) for result in (raw, raw, chat)]
    assert "several prompts" in outcome.column("error")[3] and "token ids" in outcome.column("error")[4]
    assert "blank or missing" in outcome.column("error")[5]
    assert "need the chat template" in job(system="The job's.", output=tmp_path / "b").column("error")[0]


def test_a_table_is_not_taken_for_a_list_of_paths(tmp_path):
    import datasets
    import pandas
    import polars
    import pyarrow

    for make in (pandas.DataFrame, polars.DataFrame, pyarrow.table, datasets.Dataset.from_dict, dict):
        with pytest.raises(ValueError, match="must name files"):
            JobSpec(input=make({"prompt": ["a"]}), output="out", model="model")
    assert JobSpec(input=iter([tmp_path]), output="out", model="model").input == (str(tmp_path),)
