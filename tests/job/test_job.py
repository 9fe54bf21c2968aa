import json
import os
import signal
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardgen import Generator, Request
from shardgen.executors import launch
from shardgen.kernels import gate
from shardgen.llm.llm import LLM
from support.jobs import prompts, write_shard
from support.media import encoded, picture

pytestmark = pytest.mark.usefixtures("windows_fill")


def test_each_shard_gets_one_file_with_its_rows_in_order(engine, job, tmp_path, llama_folder):
    texts = prompts(700)
    write_shard(tmp_path / "in/a.parquet", prompt=texts[:600])
    write_shard(tmp_path / "in/sub/a.parquet", prompt=texts[600:])
    outcome = job(engine=engine, token_ids=True, batch_size=16, max_new_tokens=3, shard_rows=600)

    assert outcome.code == 0 and len(list(outcome.output.glob("*.parquet"))) == 2
    assert outcome.column("id") == [f"a.parquet:{n}" for n in range(600)] + [f"sub/a.parquet:{n}" for n in range(100)]
    assert outcome.column("row") == [*range(600), *range(100)] and outcome.column("input_prompt") == texts
    direct = Generator(llama_folder, max_new_tokens=3).generate(map(Request, texts))
    assert outcome.column("token_ids") == [result.token_ids for result in direct]

    end, groups = outcome.end, outcome.events.named("generation_end")
    assert end["rows_generated"] == sum(end["counts"].values()) == sum(group["batch_size"] for group in groups) == 700
    assert end["prompt_tokens"] == sum(outcome.column("prompt_tokens"))
    assert end["completion_tokens"] == sum(sum(group["generated_tokens"]) for group in groups)
    assert max(group["batch_size"] for group in groups) == 16
    assert outcome.events.named("model_loaded")[0]["engine"] == engine


def test_events_are_stamped_and_hold_no_text(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["row-secret", "long-secret" * 200, None])
    outcome = job(prompt="job-secret", prompt_column="prompt", system="system-secret")
    names = [event["event"] for event in outcome.events if event["event"] != "progress"]
    assert names[:4] == ["job_start", "kernel_check", "model_loaded", "shard_start"] and "shard_end" in names
    assert all({"utc", "level", "run_id", "worker"} <= event.keys() for event in outcome.events)
    assert len({event["run_id"] for event in outcome.events}) == 1 and "secret" not in json.dumps(outcome.events)
    (failed,) = outcome.events.named("row_failed")
    assert (failed["source"], failed["row"], failed["status"]) == ("a.parquet", 1, "invalid")
    assert outcome.events.named("progress")[-1]["rows_left"] == 0


def test_progress_comes_while_the_model_is_busy(job, tmp_path, monkeypatch):
    open_session = LLM.open

    def slow(self):
        session = open_session(self)
        poll = session.poll
        session.poll = lambda: time.sleep(0.1) or poll()
        return session

    monkeypatch.setattr(LLM, "open", slow)
    monkeypatch.setattr(launch, "LOG_PROGRESS_S", 0.01)
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    names = [event["event"] for event in job().events]
    during = names[names.index("shard_start") : names.index("generation_end")]
    assert "progress" in during


def test_bad_rows_are_invalid_and_cost_no_other_row(job, tmp_path, smolvlm_folder):
    good = encoded(picture())
    prompt = pa.array([b"a", b"b", b"c", None, b"\xff", b"e", b"f"]).view(pa.string())
    write_shard(
        tmp_path / "in/a.parquet",
        prompt=prompt,
        image=[good, b"", good[:50], None, good, None, good],
        max_new_tokens=[1, None, None, None, None, 2, -1],
    )
    outcome = job(model=smolvlm_folder, prompt="describe", prompt_column="prompt", max_failed=1)
    rows = outcome.table.drop_columns("input_prompt").to_pylist()
    assert outcome.code == 0 and [row["completion_tokens"] for row in rows] == [1, 0, 0, 0, 0, 2, 0]
    causes = {1: "empty", 2: "cannot read", 3: "image is missing", 4: "UTF-8", 6: "max_new_tokens"}
    for number, cause in causes.items():
        assert rows[number]["status"] == "invalid" and cause in rows[number]["error"]
        assert rows[number]["generated_text"] is None


@pytest.mark.parametrize(
    ("bad", "settings", "code"),
    [(2, {}, 0), (3, {}, 4), (4, {"max_failed": 1}, 0), (1, {"max_failed": 0}, 4), (0, {"strict": True}, 4)],
)
def test_exit_4_follows_the_whole_jobs_counts_also_on_a_rerun(job, tmp_path, bad, settings, code):
    write_shard(tmp_path / "in/a.parquet", prompt=[""] * bad + prompts(4 - bad))
    first, again = job(**settings), job(**settings)
    assert first.code == again.code == again.end["exit_code"] == code and len(first.table) == 4


def test_many_truncated_rows_bring_advice(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(5))
    assert "--max-new-tokens" in job(max_new_tokens=1).events.named("many_truncated")[0]["message"]


def test_a_missing_mount_stops_the_run_early_and_leaves_nothing_to_skip(job, tmp_path, smolvlm_folder):
    for shard in range(20):
        write_shard(tmp_path / f"in/{shard}.parquet", image=[f"mount/{shard}-{n}.png" for n in range(100)])
    outcome = job(model=smolvlm_folder, prompt="look")
    assert outcome.code == 4 and "stopped early" in outcome.end["error"]
    assert "(256 rows)" in outcome.end["error"] and "image file not found" in outcome.end["error"]
    assert not list(outcome.output.glob("*.parquet"))
    regardless = job(model=smolvlm_folder, prompt="look", max_failed=1)
    assert regardless.code == 0 and regardless.end["counts"]["invalid"] == 2000


@pytest.mark.parametrize(
    "runs",
    [
        [{}],
        [{"limit": 300}, {}],
        [{"worker_count": 2, "worker_index": index, "shard_rows": 300, "max_failed": 0.92} for index in (1, 0)],
    ],
    ids=["straight", "resumed", "pods"],
)
def test_a_stretch_of_bad_rows_stops_no_run_that_starts_in_it(job, tmp_path, smolvlm_folder, runs):
    picture().save(tmp_path / "a.png")
    write_shard(tmp_path / "in/a.parquet", image=["gone.png" if 300 <= n < 570 else "../a.png" for n in range(900)])
    settings = {"prompt": "look", "max_new_tokens": 1, "processor_option": {"do_image_splitting": False}}
    outcomes = [job(model=smolvlm_folder, media_root=tmp_path, **settings, **more) for more in runs]
    assert [outcome.code for outcome in outcomes] == [0] * len(runs)
    assert len(outcomes[-1].table) == 900 and outcomes[-1].column("status").count("invalid") == 270
    assert sum(outcome.end["rows_generated"] for outcome in outcomes) == 900


def test_a_job_whose_first_rows_fail_stops_also_after_a_trial(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"] + [""] * 269 + prompts(630))
    job(limit=100)
    for outcome in (job(), job(output=tmp_path / "straight")):
        assert outcome.code == 4 and "255 of the job's first 256" in outcome.end["error"]


def test_bad_rows_finishing_first_do_not_stop_a_sound_run(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["", "a", "b"] * 330)
    assert job(max_new_tokens=1).code == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input": "nowhere"}, "nowhere does not exist"),
        ({"input": "junk.parquet"}, "junk.parquet as Parquet"),
        ({"input": "other.parquet"}, "no column prompt or messages; it has question, answer"),
        ({"image_column": "jpg"}, "no column jpg (--image-column); it has prompt"),
        ({"output": "junk.parquet"}, "is a file"),
        ({"output": "junk.parquet/below"}, "cannot write to output"),
        ({"output": ".", "input": "in/a.parquet"}, "not a result of this job"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"max_new_tokens": 1024}, "from 1 to 1023"),
        ({"system": "long " * 300}, "too long"),
    ],
)
def test_a_bad_job_gives_one_message_and_exit_2(job, tmp_path, monkeypatch, capsys, settings, message):
    monkeypatch.chdir(tmp_path)
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    write_shard(tmp_path / "other.parquet", question=["a"], answer=["b"])
    (tmp_path / "junk.parquet").write_text("not Parquet")
    outcome = job(**settings)
    assert outcome.code == outcome.end["exit_code"] == 2 and message in outcome.end["error"]
    assert capsys.readouterr().err == f"shardgen: {outcome.end['error']}\n"
    assert job().code == 0  # the failed try has not claimed the output folder


def test_a_bad_processor_option_value_is_found_before_any_row(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture())])
    outcome = job(model=smolvlm_folder, prompt="look", processor_option={"do_image_splitting": "False"})
    assert outcome.code == 2 and "do_image_splitting" in outcome.end["error"]


def test_a_file_damaged_inside_ends_the_job_after_the_shards_before_it(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    path = write_shard(tmp_path / "in/b.parquet", prompt=prompts(50))
    path.write_bytes(b"PAR1" + b"\xff" * 100 + path.read_bytes()[104:])
    assert pq.read_metadata(path).num_rows == 50
    outcome = job()
    assert outcome.code == 2 and "b.parquet" in outcome.end["error"] and outcome.column("source") == ["a.parquet"]


def test_the_gate_fails_before_the_model_is_looked_up(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    outcome = job(model="./nowhere", require_fast_kernels=True, engine="padded")
    assert outcome.code == 3 and outcome.events.named("kernel_check")[0]["fast_kernels"] == "missing"
    for piece in ("CUDA", "compute capability 9.0", "flash-linear-attention", "causal-conv1d"):
        assert f"\n  {piece}: " in outcome.end["error"]
    assert outcome.end["error"].count("Fix: ") == 4 and not outcome.output.exists()


def test_a_passed_gate_logs_the_versions(job, tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "inspect_machine", lambda *_: [gate.Finding("CUDA", True, "injected")])
    write_shard(tmp_path / "in/a.parquet", prompt=["a"])
    outcome = job(require_fast_kernels=True)
    (event,) = outcome.events.named("kernel_check")
    assert outcome.code == 0 and event["fast_kernels"] == "ready" and event["versions"]["torch"]


@pytest.mark.parametrize(("moment", "code"), [("kernel_check", 1), ("checkpoint", 75)])
def test_a_stop_before_any_progress_can_count_as_a_failure(job, tmp_path, moment, code):
    """As when a pod is evicted for its disk limit during the model's download, which would repeat for ever."""
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(200))
    outcome = job(
        lambda event: event["event"] == moment and os.kill(os.getpid(), signal.SIGUSR1),
        require_progress=True,
        checkpoint_seconds=0,
        batch_size=1,
    )
    assert outcome.code == code
