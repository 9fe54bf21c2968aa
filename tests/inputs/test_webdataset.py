"""Tars as input, and as an export."""

import json
import os
import tarfile
from collections import Counter
from contextlib import suppress

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from shardgen import Generator, Request
from shardgen.cli.main import main
from shardgen.inputs.readers import webdataset
from shardgen.inputs.readers.tar import DamagedTarError, read_samples
from shardgen.stores import remote
from shardgen.stores.local import LocalStore
from shardgen.stores.location import Stores
from support.jobs import files_at, run_command, status_of, write_shard
from support.media import encoded, noise_clip, picture
from support.tars import read_back, samples, tar_bytes, write_tar

ONE_TILE = {"do_image_splitting": False}
ANY_ANSWER = ["--status", "ok", "--status", "truncated"]


@pytest.fixture
def caption(job, smolvlm_folder):
    def run(**settings):
        return job(
            **{"model": smolvlm_folder, "prompt_template": "Was {txt}.", "processor_option": ONE_TILE} | settings
        )

    return run


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def export(outcome, to, *more):
    return command("export", outcome.output, "--format", "webdataset", "-o", to, *ANY_ANSWER, *more)


def test_a_sample_is_a_row_whose_metadata_is_carried_and_never_obeyed(caption, tmp_path, smolvlm_folder):
    members = samples(3)
    write_tar(tmp_path / "in/a.tar", members)
    generator = Generator(smolvlm_folder, max_new_tokens=6, processor_option=ONE_TILE)
    for template, more in (("Was alt {}.", {}), ("Look.", {"prompt_template": None, "prompt": "Look."})):
        outcome = caption(output=tmp_path / template, **more)
        expected = generator.generate(Request(template.format(n), image=members[f"{n:05}.jpg"]) for n in range(3))
        assert outcome.column("generated_text") == [result.generated_text for result in expected]
    carried = {name: value for name, value in outcome.table.to_pylist()[2].items() if name.startswith("input_")}
    assert carried == {"input_txt": "alt 2", "input_width": 2, "input_prompt": "a made-up prompt", "input_id": "own 2"}
    assert outcome.column("id") == ["00000", "00001", "00002"] and status_of(outcome.output)["audit"]["ok"]
    assert "no column text" in caption(prompt_template="{text}").end["error"]


def test_members_as_tars_really_have_them(caption, tmp_path):
    image, text = encoded(picture()), b"a"
    members = [
        ("./README", text),
        ("__meta__", text),
        ("d/._a.png", b"junk"),
        ("d/a.PNG", image),
        ("d/a.seg.png", b"label"),
    ]
    members += [("d/a.txt", "\ufeffcafé\r\n".encode("utf-16")), ("b.mkv", noise_clip()), ("b.txt", text)]
    members += [("../../c.png", image), ("../../c.txt", text), ("../../c.json", b'{"late": 1}'), ("no_media.txt", text)]
    members += [
        ("twice.png", image),
        ("twice.png", image),
        ("no_text.png", image),
        ("bad.png", b"junk"),
        ("bad.txt", text),
    ]
    write_tar(tmp_path / "in/a.tar", members)
    outcome = caption(max_failed=1, processor_option={})
    errors = dict(zip(outcome.column("id"), outcome.column("error"), strict=True))
    assert list(errors) == ["d/a", "b", "../../c", "no_media", "twice", "no_text", "bad"]
    assert "invalid" not in outcome.column("status")[:3] and outcome.column("input_txt")[0].strip("\ufeff") == "café"
    for key, part in {
        "no_media": "picture or clip",
        "twice": "two members",
        "no_text": "no txt",
        "bad": "cannot read",
    }.items():
        assert part in errors[key]
    assert "seg.png" in outcome.events.named("input_remark")[0]["message"]
    export(outcome, tmp_path / "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "new", "out"]


@pytest.mark.parametrize("given", ["in", "in/*.tar*", "in/{00..01}.tar", "in/{00.tar,01.tar}"])
def test_folders_globs_and_braces_name_the_same_rows(caption, tmp_path, given):
    for n in range(2):
        write_tar(tmp_path / f"in/{n:02}.tar", samples(2, 2 * n))
    assert caption(input=tmp_path / given).column("source") == ["00.tar"] * 2 + ["01.tar"] * 2
    assert "02.tar does not exist" in caption(input=tmp_path / "in/{00..02}.tar").end["error"]


def test_a_worker_reads_only_its_own_tars_and_each_once(caption, tmp_path, monkeypatch):
    paths = [write_tar(tmp_path / f"in/{n}.tar", samples(40, 40 * n)) for n in range(4)]
    monkeypatch.setattr(webdataset, "HEAD_SAMPLES", 2)
    read, taken = LocalStore.read, Counter()

    def counting(self, url, *more):
        taken[os.path.basename(url)] += len(data := read(self, url, *more))  # noqa: PTH119
        return data

    monkeypatch.setattr(LocalStore, "read", counting)
    outcome = caption(worker_count=2, worker_index=1, max_new_tokens=1)
    shares = {path.name: taken[path.name] / path.stat().st_size for path in paths}
    assert sorted(set(outcome.column("source"))) == ["1.tar", "3.tar"]
    assert shares["0.tar"] < 0.2 and not shares["2.tar"] and 0.9 < shares["1.tar"] < 1.1 > shares["3.tar"]
    assert status_of(outcome.output)["rows_estimated"]
    assert len(caption(worker_count=2, worker_index=0, max_new_tokens=1).table) == 160
    assert (status := status_of(outcome.output))["audit"]["ok"] and status["rows"] == 160


def test_limits_plans_retries_and_reports_count_real_rows(caption, tmp_path, smolvlm_folder, monkeypatch):
    monkeypatch.setattr(webdataset, "HEAD_SAMPLES", 1)
    # The first sample is large, so the estimates are too low.
    write_tar(tmp_path / "in/a.tar", {"big.jpg": encoded(picture(0, (200, 200))), "big.txt": b"a"} | samples(3))
    write_tar(tmp_path / "in/b.tar.gz", samples(5, 3), "w:gz")
    write_tar(tmp_path / "in/c.tar", {})
    flags = ["--input", tmp_path / "in", "--model", smolvlm_folder, "--prompt", "a", "--max-new-tokens", 2]
    made = json.loads(command("plan", *flags, "--json").stdout)
    assert (made["rows"], made["rows_estimated"], made["columns_used"]) == (9, False, ["jpg"])
    assert [caption(limit=limit).end["rows_generated"] for limit in (2, 4, 6, 6, None, None)] == [2, 2, 2, 0, 3, 0]
    whole = caption(output=tmp_path / "whole")
    assert caption().table == whole.table and status_of(tmp_path / "out")["audit"]["ok"]
    assert caption(retry_failed=True, max_new_tokens=7).end["rows_generated"] == whole.column("status").count(
        "truncated"
    )
    command("report", tmp_path / "out", "-o", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("<img ") == 9


def cut_in_a_member(data):
    return data[: data.index(b"00003.txt") + 514]


def cut_between_members(data):
    return data[: data.index(b"00003.txt")]


def garbled(data):
    return data.replace(b"00003.txt", b"00003.tXt")


def zeroed(data):
    return cut_between_members(data).ljust(len(data), b"\0")


@pytest.mark.parametrize("damage", [cut_in_a_member, cut_between_members, garbled, zeroed])
def test_a_damaged_tar_costs_only_its_remaining_rows_until_it_is_mended(caption, tmp_path, damage):
    path = write_tar(tmp_path / "in/a.tar", samples(9))
    write_tar(tmp_path / "in/b.tar", samples(2, 9))
    expected, whole = caption(output=tmp_path / "whole").table, path.read_bytes()
    path.write_bytes(damage(whole))
    for rows in (5, 0):
        outcome = caption()
        assert (outcome.code, outcome.end["rows_generated"]) == (4, rows) and "a.tar" in outcome.end["error"]
    assert outcome.events.named("damaged_input") and "a.tar" in status_of(outcome.output)["audit"]["problems"][0]
    assert export(outcome, tmp_path / "new").exit_code == 2 and not (tmp_path / "new").exists()
    assert (
        "end early" in export(outcome, tmp_path / "new", "--partial").stderr
        and len(read_back(tmp_path / "new/a.tar")) == 3
    )
    path.write_bytes(whole)
    outcome = caption()
    assert (outcome.code, outcome.end["rows_generated"], outcome.table) == (0, 6, expected)
    export(outcome, tmp_path / "new")
    assert status_of(outcome.output)["audit"]["ok"] and len(read_back(tmp_path / "new/a.tar")) == 9


@pytest.mark.slow
def test_a_pool_finishes_the_other_tars_and_names_the_damaged_one(tmp_path, smolvlm_folder):
    for n in range(4):
        write_tar(tmp_path / f"in/{n}.tar", samples(5, 5 * n))
    (tmp_path / "in/0.tar").write_bytes(cut_in_a_member((tmp_path / "in/0.tar").read_bytes()))
    flags = ["--input", tmp_path / "in", "--model", smolvlm_folder, "--prompt", "a", "--max-new-tokens", 2]
    outcome = run_command(tmp_path / "out", *flags, "--workers", 2)
    assert outcome.code == 4 and "0.tar" in outcome.stderr and len(outcome.table) == 18


@pytest.mark.parametrize(("members", "code"), [(samples(3), 0), (samples(4), 2), (samples(2), 2), (samples(3, 1), 2)])
def test_a_finished_tar_that_is_written_again_is_compared(caption, tmp_path, members, code):
    path = write_tar(tmp_path / "in/a.tar", samples(3))
    caption()
    os.utime(write_tar(path, members), (1, 1))
    assert caption().code == code and status_of(tmp_path / "out")["audit"]["ok"] == (code == 0)
    assert len(caption(overwrite=True).table) == len(members) // 3 and status_of(tmp_path / "out")["audit"]["ok"]


@settings(max_examples=100)
@given(st.integers(0, 12_000), st.none() | st.binary(min_size=1, max_size=9), st.sampled_from(["a.tar", "a.tgz"]))
def test_any_damage_is_named_and_a_cut_gives_only_whole_samples(tmp_path_factory, place, junk, name):
    members = {f"{key}.{field}": key.encode() * 400 for key in "abc" for field in ("jpg", "txt")}
    data, path = tar_bytes(members, "w:gz" if name == "a.tgz" else "w"), tmp_path_factory.getbasetemp() / name
    place %= len(data)
    path.write_bytes(data[:place] + (junk + data[place + len(junk) :] if junk else b""))
    found = []
    with suppress(DamagedTarError):
        found += read_samples(Stores().at(str(path)), path.stat().st_size)
        assert len(found) == 3
    assert junk or all(
        [member.data for member in sample.members] == [sample.key.encode() * 400] * 2 for sample in found
    )


def test_an_export_is_the_same_tars_with_the_answers(caption, tmp_path):
    members = samples(4) | {"00002.jpg": b"junk"}
    before = write_tar(tmp_path / "in/a.tar", members).read_bytes()
    write_tar(tmp_path / "in/sub/b.tgz", samples(2, 4), "w:gz")
    outcome, new = caption(), tmp_path / "new"
    answers = dict(zip(outcome.column("id"), outcome.column("generated_text"), strict=True))
    assert "2 tars written" in (told := export(outcome, new).stderr) and "1 were left out" in told
    read = read_back(new / "a.tar", new / "sub/b.tgz")
    assert {sample["__key__"]: sample["txt"].decode() for sample in read} == {k: v for k, v in answers.items() if v}
    assert all(read[0][field] == members[f"00000.{field}"] for field in ("jpg", "json"))

    (new / "sub/b.tgz").unlink()
    assert "1 tar written" in (told := export(outcome, new).stderr) and "1 were there already" in told
    options = ["--extension", "new.txt", "--text-template", "{id}: {input_txt}"]
    assert "were kept" in export(outcome, new, *options).stderr and "new.txt" not in read_back(new / "a.tar")[0]
    export(outcome, new, *options, "--overwrite")
    assert [read_back(new / "a.tar")[0][field] for field in ("txt", "new.txt")] == [b"alt 0", b"00000: alt 0"]
    for place in ("in", "in/inside", "out/inside"):
        assert export(outcome, tmp_path / place, "--overwrite").exit_code == 2
    assert (tmp_path / "in/a.tar").read_bytes() == before

    write_tar(tmp_path / "in/a.tar", {name.replace("0000", "9000"): data for name, data in members.items()})
    changed = export(outcome, tmp_path / "other")
    assert changed.exit_code == 2 and "has changed" in changed.stderr
    assert [path.name for path in (tmp_path / "other").rglob("*.t*") if ".shardgen" not in path.parts] == ["b.tgz"]


def test_samples_that_have_a_text_are_skipped_and_exported_as_they_are(caption, tmp_path):
    members = samples(4) | {"00001.txt": b"\n"}
    del members["00003.txt"]
    write_tar(tmp_path / "in/a.tar", members)
    outcome = caption(prompt_template="Look. {txt?}", skip_existing="txt")
    assert outcome.column("id") == ["00001", "00003"] and status_of(outcome.output)["audit"]["ok"]
    export(outcome, tmp_path / "new")
    first, second = outcome.column("generated_text")
    assert [sample["txt"].decode() for sample in read_back(tmp_path / "new/a.tar")] == ["alt 0", first, "alt 2", second]


def test_tars_in_a_store(caption, root, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "MAX_PUT_IN_MEMORY_BYTES", 15_000)
    for n in range(2):
        write_tar(f"{root}/in/{n}.tar", samples(4, 4 * n))
    outcome = caption(input=f"{root}/in/{{0..1}}.tar", output=f"{root}/out")
    assert "2 tars written" in export(outcome, f"{root}/new").stderr
    assert "2 were there already" in export(outcome, f"{root}/new").stderr
    files, path = files_at(f"{root}/new/1.tar")
    (tmp_path / "copy.tar").write_bytes(files.cat_file(path))
    assert [sample["txt"].decode() for sample in read_back(tmp_path / "copy.tar")] == outcome.column("generated_text")[
        4:
    ]


def test_an_export_refuses_other_pictures_in_a_tar_of_the_same_size(caption, tmp_path):
    members = samples(2)
    size = write_tar(tmp_path / "in/a.tar", members).stat().st_size
    outcome = caption()
    assert write_tar(tmp_path / "in/a.tar", members | {"00001.jpg": members["00000.jpg"]}).stat().st_size == size
    done = export(outcome, tmp_path / "new")
    assert done.exit_code == 2 and "has changed" in done.stderr and not (tmp_path / "new/a.tar").exists()


def test_a_later_sample_changes_no_carried_value(caption, tmp_path):
    members = samples(67) | {"00065.json": b'{"width": 0.93}', "00066.json": b'{"width": "01067"}'}
    write_tar(tmp_path / "in/a.tar", members)
    outcome = caption(max_new_tokens=1)
    assert outcome.column("input_width")[64:66] == [64, 0.93] and outcome.column("cause")[65:] == [
        "token_limit",
        "bad_value",
    ]
    assert "'01067', does not fit" in outcome.column("error")[66]
    assert caption(max_new_tokens=1, ignore_column="width", retry_failed=True).column("status")[66] != "invalid"


def test_a_link_is_a_row_that_says_so(caption, tmp_path):
    with tarfile.open(write_tar(tmp_path / "in/a.tar", samples(2)), "a") as archive:
        link = tarfile.TarInfo("same.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, "00000.jpg"
        archive.addfile(link)
    assert "--hard-dereference" in caption().column("error")[2]


@pytest.mark.parametrize(
    ("names", "is_merged"),
    [
        (["Shot at 10.15.30.png", "Shot at 10.48.02.png"], True),
        (["cat.1.png", "cat.2.png"], True),
        (["photo.png", "photo.2.png"], True),
        (["a.left.png", "a.left.txt", "a.right.png", "a.right.txt"], True),
        (["007.0.png", "007.1.png"], False),
        (["a.left.png", "a.right.png", "a.txt"], False),
        (["a.png", "a.seg.png"], False),
    ],
)
def test_pictures_that_only_their_dots_make_one_sample_get_no_answer(caption, tmp_path, names, is_merged):
    write_tar(tmp_path / "in/a.tar", {name: encoded(picture()) if "png" in name else b"text" for name in names})
    (error,) = caption(prompt_template="Look.", max_failed=1).column("error")
    assert ("fall into one sample" in (error or "")) == is_merged


@pytest.mark.parametrize(
    ("stem", "settings", "kind"),
    [("frames.", {}, "video"), ("page", {}, "images"), ("v", {"video_column": "v"}, "video")],
)
def test_numbered_members_go_in_the_order_of_their_numbers(caption, tmp_path, stem, settings, kind):
    frames = [encoded(picture(number)) for number in range(12)]
    write_tar(tmp_path / "in/a.tar", sorted((f"a.{stem}{number}.png", frame) for number, frame in enumerate(frames)))
    write_shard(tmp_path / "table/a.parquet", **{kind: [frames]})
    small = {"processor_option": {"do_image_splitting": False}, "token_ids": True, "prompt_template": "Look."}
    expected = caption(input=tmp_path / "table", output=tmp_path / "b", **small).column("token_ids")
    assert caption(**settings, **small).column("token_ids") == expected != [None]


def test_an_unsorted_tar_is_named_before_any_row_goes_without_its_text(caption, tmp_path):
    for count, code in ((4, 2), (300, 4)):
        write_tar(tmp_path / "in/a.tar", sorted(samples(count).items(), key=lambda pair: pair[0].endswith("txt")))
        outcome = caption(prompt=None, prompt_template="Alt: {txt?}")
        assert (outcome.code, outcome.end["rows_generated"]) == (code, 0) and "--sort=name" in outcome.end["error"]


def test_xz_is_read_and_written(caption, tmp_path):
    write_tar(tmp_path / "in/a.tar.xz", samples(2), "w:xz")
    assert export(caption(input=tmp_path / "in/a.tar.xz"), tmp_path / "new").exit_code == 0
    with tarfile.open(tmp_path / "new/a.tar.xz", "r:xz") as archive:
        assert sorted(archive.getnames()) == sorted(samples(2))


def test_an_export_mends_its_own_tars_and_keeps_others(caption, tmp_path):
    write_tar(tmp_path / "in/a.tar", samples(5))
    new, target = tmp_path / "new", tmp_path / "new/a.tar"
    assert export(caption(limit=2), new, "--partial").exit_code == 0
    assert export(outcome := caption(), new).exit_code == 0 and len(read_back(target)) == 5
    whole = target.read_bytes()
    target.write_bytes(whole[:3000])
    assert export(outcome, new).exit_code == 0 and target.read_bytes() == whole
    mine = write_tar(target, samples(1)).read_bytes()
    assert export(outcome, new).exit_code == 4 and target.read_bytes() == mine
