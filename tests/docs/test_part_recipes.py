"""Runs the commands of docs/parts.md as they are written, after a first run that was killed in the middle of a row."""

import json
import os
import re
import shlex
import signal

import pytest

from support import faults, tiny
from support.documents import pdf
from support.films import BIKES, CAR, join
from support.jobs import put, read_folder, started, status_of
from support.media import tones, wav
from support.programs import needs
from support.recipes import run_recipe, script_of

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Returns the row's parts."""
    monkeypatch.chdir(tmp_path)

    def run(title, env=None):
        flags = shlex.split(script_of("parts.md", title).replace("\\\n", "").splitlines()[0])[2:]
        output = flags[flags.index("--output") + 1]
        with started(output, *flags, "--batch-size=1", "--checkpoint-seconds=0", env=env) as (process, events):
            saved = next(event for event in events if event["event"] == "checkpoint" and event["parts"])["parts"]
            os.killpg(process.pid, signal.SIGKILL)
        assert status_of(output)["rows_done"] == 0
        events = [json.loads(line) for line in run_recipe("parts.md", title, tmp_path).splitlines()]
        (parts,) = read_folder(output)["parts"].to_pylist()
        assert 0 < events[-1]["parts_generated"] <= len(parts) - saved and status_of(output)["audit"]["ok"]
        return parts

    return run


def test_turn_pdfs_into_text(follow, tmp_path):
    """The pages are strips, which take five tiles and not thirteen."""
    lines = ["The ferry leaves at nine.", "It calls at three islands."]
    pages = (lambda page, line=line: page.drawString(40, 60, line) for line in lines)
    put(tmp_path / "pdfs", {"report.pdf": pdf(*pages, size=(400, 100))})
    follow("Turn PDFs into text")
    assert [line for line in (tmp_path / "pdfs/report.md").read_text().splitlines() if line] == lines


@needs("ffmpeg")
def test_cut_a_film_into_captioned_clips(follow, tmp_path):
    (tmp_path / "films").mkdir()
    join(tmp_path / "films/film.mp4", [(CAR, 0, 60), (BIKES, 3.1, 53), (CAR, 1, 55)])
    assert [part["end"] for part in follow("Cut a film into captioned clips")] == [2.4, 4.52, 6.72]
    assert len(list(tmp_path.glob("clips/*.mp4"))) == 3
    assert re.search("man|person", (tmp_path / "clips/film-0000.txt").read_text())


def test_transcribe_recordings(follow, tmp_path):
    """With a tiny model under the real one's name."""
    model, processor = tiny.qwen3_asr()
    model.generation_config.eos_token_id = list(range(94, 256))
    tiny.save(tmp_path / "Qwen/Qwen3-ASR-1.7B-hf", model, processor)
    put(tmp_path / "recordings", {"talk.wav": wav(tones(0, 300))})
    parts = follow("Transcribe recordings", faults.environment(tmp_path, "slow 0.2"))
    lines = list(map(json.loads, (tmp_path / "stretches.jsonl").read_text().splitlines()))
    assert [line["start"] for line in lines] == [0, *(part["end"] for part in parts[:-1])] and lines[-1]["end"] == 300
