"""Exports and the report, for rows with parts. The system's ffmpeg reads the clips."""

import csv
import json
from itertools import pairwise

import numpy as np
import pytest

from shardgen.media.pdf import Pdf
from support import tiny
from support.documents import book, pdf
from support.films import RATE, SHOTS, join
from support.jobs import put, shardgen, write_shard
from support.media import encoded, picture, tones, wav
from support.programs import ffmpeg, needs
from support.reports import articles, browsing, report

LINES = "Title\n\n- one\n- two"


@pytest.fixture
def run(job, smolvlm_folder):
    """Every answer is ok, and has line breaks."""
    usual = {"model": smolvlm_folder, "prompt": "read", "answer_prefix": LINES, "max_new_tokens": 500}
    return lambda **settings: job(**usual | settings)


def exported(outcome, *flags):
    done = shardgen("export", outcome.output, *flags)
    assert done.exit_code == 0, done.output
    return done


def frames_of(path):
    raw = ffmpeg("-i", path, "-vsync", "passthrough", "-s", "64x36", "-f", "rawvideo", "-pix_fmt", "gray", "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, 64 * 36).astype(int)


def sound_of(path):
    return np.frombuffer(ffmpeg("-i", path, "-ac", 1, "-ar", 16000, "-f", "s16le", "-"), "<i2") / 2**15


def test_a_documents_text_keeps_its_lines_and_a_pictures_does_not(run, tmp_path):
    put(tmp_path / "in", {"a.pdf": pdf("one", None, "three"), "b.png": encoded(picture())})
    outcome = run()
    exported(outcome, "--format", "txt", "--extension", "md")
    assert (tmp_path / "in/a.md").read_bytes().decode() == outcome.column("generated_text")[0]
    assert "\n" not in (tmp_path / "in/b.md").read_text()
    exported(outcome, "--format", "txt", "--each-part")
    assert sorted(path.name for path in tmp_path.glob("in/*.txt")) == ["a.page0001.txt", "a.page0003.txt", "b.txt"]
    assert (tmp_path / "in/a.page0003.txt").read_bytes().decode() == outcome.column("parts")[0][2]["text"]


def test_each_part_is_a_line_with_its_own_status(run, tmp_path, job):
    put(tmp_path / "in", {"a.pdf": pdf("one", None, "three"), "b.pdf": b"broken"})
    outcome = run(max_failed=1)
    lines = list(map(json.loads, exported(outcome, "--each-part").stdout.splitlines()))
    expected = [("a.pdf", 1, "ok"), ("a.pdf", 2, "skipped"), ("a.pdf", 3, "ok"), ("b.pdf", None, "invalid")]
    assert [(line["id"], line["page"], line["status"]) for line in lines] == expected
    exported(outcome, "--each-part", "--status", "ok", "-o", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["generated_text"] for row in csv.DictReader(file)] == [
            line["generated_text"] for line in lines[:3:2]
        ]
    write_shard(tmp_path / "text/a.parquet", prompt=["a"])
    plain = job(input=tmp_path / "text", output=tmp_path / "plain")
    assert shardgen("export", plain.output, "--each-part").exit_code == 2


def test_a_dataset_has_the_documents_and_a_second_job_reads_them(run, tmp_path):
    put(tmp_path / "in", {"a.pdf": book(2)})
    outcome = run()
    exported(outcome, "--format", "parquet", "-o", tmp_path / "set")
    for number, source in enumerate((tmp_path / "set", outcome.output)):
        assert run(input=source, output=tmp_path / str(number)).column("parts") == outcome.column("parts")


@needs("ffmpeg")
@pytest.mark.parametrize("name", ["film.mp4", "film.mkv", "film.ts"])
def test_clips_start_and_end_on_their_scenes_frames_and_keep_their_sound(run, tmp_path, name):
    (tmp_path / "in").mkdir()
    join(film := tmp_path / "in" / name, SHOTS)
    outcome = run(split="scenes", max_frames=1)
    exported(outcome, "--format", "clips", "-o", tmp_path / "clips")
    whole, borders = frames_of(film), np.cumsum([0, *(frames for *_, frames in SHOTS)])
    assert len(list(tmp_path.glob("clips/*"))) == 2 * len(SHOTS)
    for n, (start, stop) in enumerate(pairwise(borders)):
        frames, sound = frames_of(path := tmp_path / f"clips/film-{n:04}.mp4"), sound_of(path)
        assert len(frames) == stop - start and abs(frames - whole[start:stop]).mean(1).max() < 1.5
        assert abs(len(sound) / 16000 - len(frames) / RATE) < 0.07
        for piece in (sound[640:1440], sound[len(frames) * 640 - 1600 :][:800]):
            assert abs(np.fft.rfft(piece)).argmax() * 20 == 400 * (n + 1)
        assert path.with_suffix(".txt").read_text().split() == outcome.column("parts")[0][n]["text"].split()
    (tmp_path / "clips/film-0001.mp4").unlink()
    assert "1 clip written" in exported(outcome, "--format", "clips", "-o", tmp_path / "clips").output


@needs("ffmpeg")
def test_clips_of_films_with_one_name_stay_apart_and_a_changed_film_gives_none(run, tmp_path):
    for folder in ("in/a", "in/a_b"):
        (tmp_path / folder).mkdir(parents=True)
    join(tmp_path / "in/a/b_c.mp4", SHOTS[:2], after="transpose")
    join(tmp_path / "in/a_b/c.mp4", SHOTS[2:4])
    outcome = run(split="scenes", max_frames=1)
    exported(outcome, "--format", "clips", "-o", tmp_path / "clips")
    assert sorted(len(frames_of(path)) for path in tmp_path.glob("clips/*.mp4")) == [53, 58, 60, 77]
    join(tmp_path / "in/a_b/c.mp4", SHOTS[:2])
    done = shardgen("export", outcome.output, "--format", "clips", "-o", tmp_path / "later")
    assert done.exit_code == 4 and len(list(tmp_path.glob("later/*.mp4"))) == 2


@needs("ffmpeg")
def test_a_recordings_clips_are_its_samples(job, tmp_path):
    put(tmp_path / "in", {"talk.wav": wav(whole := tones(0, 5))})
    model = tiny.save(tmp_path / "model", *tiny.qwen3_asr())
    outcome = job(model=model, split=2, answer_prefix="Said", max_new_tokens=500)
    exported(outcome, "--format", "clips", "-o", tmp_path / "clips")
    assert np.array_equal(np.concatenate(list(map(sound_of, sorted(tmp_path.glob("clips/*.wav"))))), whole)
    assert articles(report(outcome.output))[0].count("<img") == 3


@needs("chromium")
@pytest.mark.slow
def test_the_report_shows_each_page_beside_its_text(run, tmp_path, monkeypatch):
    put(tmp_path / "in", {"a.pdf": book(3)})
    render = Pdf.render
    monkeypatch.setattr(Pdf, "render", lambda self, page, size: render(self, 99 if page == 2 else page, size))
    with browsing(report(run(max_failed=1).output)) as tab:
        parts = tab.locator("article").first.locator(".part").all()
        assert [part.locator(".note").first.text_content() for part in parts] == [
            "ok page 1",
            "invalid page 2",
            "ok page 3",
        ]
        pictures = [part.locator("img").get_attribute("src") for part in parts[::2]]
        assert pictures[0] != pictures[1] and "- two" in parts[2].text_content()
