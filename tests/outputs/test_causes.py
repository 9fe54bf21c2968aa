"""Failed rows are grouped by a code that survives in the output folder, whatever their errors say."""

import os
import signal

from support.jobs import status_of, write_shard
from support.media import encoded, picture


def test_each_kind_of_bad_row_has_its_code(job, tmp_path, smolvlm_folder):
    good = encoded(picture())
    rows = {
        "missing_value": ("", good),
        "context_length": ("long " * 3000, good),
        "media_not_found": ("a", b"gone.png"),
        "media_undecodable": ("a", good[:50]),
        "media_not_allowed": ("a", b"http://127.0.0.1:1/a.png"),
    }
    prompts, images = zip(*rows.values(), strict=True)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts, image=images)
    failed = job(model=smolvlm_folder, max_failed=1).events.named("row_failed")
    assert [event["cause"] for event in sorted(failed, key=lambda event: event["row"])] == list(rows)


def test_codes_outlast_checkpoints_partial_files_and_reruns(job, tmp_path):
    # The three errors differ in their words, and have one code.
    bad = ["7", '{"prompt": ', "[1]"]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("".join(f'{{"prompt": "q{n}"}}\n{line}\n' for n, line in enumerate(bad * 2)))
    settings = {"max_new_tokens": 1, "checkpoint_seconds": 0, "batch_size": 1}
    job(limit=4, **settings)
    job(lambda event: event["event"] == "checkpoint" and os.kill(os.getpid(), signal.SIGTERM), **settings)
    assert job(**settings).code == 0
    errors = status_of(tmp_path / "out")["errors"]
    assert [error["rows"] for error in errors if "line" in error["example"]] == [6]
