"""From a dataset on the hub to a published one, with the real client and a hub on loopback."""

import io
import os
import re
import shlex
import signal
import subprocess
from collections import Counter
from itertools import repeat

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

from shardgen import JobSpec
from shardgen.inputs import hub as hub_inputs
from shardgen.tools.export import dataset_folder, hub_dataset
from support.hub import TOKEN, sha256
from support.jobs import COMMAND, prompts, put, shardgen, started, status_of, until, write_shard
from support.media import encoded, picture
from support.recipes import run_script, script_of
from support.tars import samples, tar_bytes

CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: en/train-*}, {split: test, path: en/test-*}]
- config_name: fr
  data_files: [{split: train, path: fr/*}]
---
"""


def parquet(features=None, **columns):
    datasets.Dataset.from_dict(columns, features).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def reviews(hub):
    features = datasets.Features(prompt=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    names = ["en/train-0", "en/train-1", "en/test-0", "fr/all"]
    files = {f"{name}.parquet": parquet(features, prompt=[name], label=[n % 2]) for n, name in enumerate(names)}
    hub.publish("own/reviews", files | {"README.md": CARD.encode()})
    return files


def publish(outcome, *flags):
    return shardgen("export", outcome.output, "--format", "parquet", "-o", "hf:own/made", *flags)


def loaded():
    return datasets.load_dataset("own/made", split="train", download_mode="force_redownload")


def test_configs_splits_and_classes_are_kept_and_nothing_is_cached(ask, reviews, tmp_path, hub):
    def read(name):
        return ask(input=f"hf:own/reviews{name}", output=tmp_path / str(len(name)), prompt_template="{prompt} {label}")

    assert sorted(read("").column("generated_text")) == ["en/test-0 bad", "en/train-0 bad", "en/train-1 good"]
    assert read(":fr").column("source") == ["fr/all.parquet"] and read("::test").column("input_prompt") == ["en/test-0"]
    assert "no split dev, but train, test" in read(":en:dev").end["error"] and read(":german_x").code == 2
    assert not [path for path in tmp_path.glob("[cd]*/**/*") if path.suffix in (".arrow", ".parquet")]
    assert hub.cdn.tokens == {None}


def test_a_job_keeps_its_commit_until_another_is_named(ask, reviews, hub):
    settings = {"input": "hf:own/reviews::train"}
    assert ask(limit=1, **settings).code == 0
    more = {
        "en/train-1.parquet": parquet(prompt=["changed"], label=[0]),
        "en/train-2.parquet": parquet(prompt=["new"], label=[0]),
    }
    commit = hub.publish("own/reviews", hub.files("own/reviews") | more)
    kept = ask(**settings)
    hub.asked.clear()
    assert kept.column("generated_text") == ["en/train-0", "en/train-1"] and status_of(kept.output)["audit"]["ok"]
    assert not hub.asked and "has changed" in ask(input=f"hf:own/reviews@{commit}::train").end["error"]
    moved = ask(input=f"hf:own/reviews@{commit}::train", overwrite=True)
    assert moved.column("generated_text") == ["en/train-0", "changed", "new"] and moved.end["rows_generated"] == 2


def test_tars_are_streamed_and_an_address_that_has_expired_is_renewed(ask, hub):
    hub.publish("own/tars", {f"{n}.tar": tar_bytes(samples(2, 2 * n)) for n in range(2)})

    def expire(event):
        hub.cdn.signature = event["event"] if event["event"] == "shard_start" else hub.cdn.signature

    outcome = ask(on_event=expire, input="hf:own/tars", prompt_template="{txt}")
    assert outcome.column("generated_text") == [f"alt {n}" for n in range(4)] and outcome.column("source")[0] == "0.tar"


def test_what_only_datasets_can_read_goes_through_it(ask, hub, tmp_path):
    features = "dataset_info: {features: [{name: label, dtype: {class_label: {names: {'0': bad, '1': good}}}}]}"
    hub.publish("own/plain", {"train.parquet": parquet(label=[1]), "README.md": f"---\n{features}\n---\n".encode()})
    outcome = ask(input="hf:own/plain", prompt_template="{label}")
    assert outcome.column("generated_text") == ["good"] and outcome.column("source")[0].endswith(".arrow")


def test_a_job_that_was_begun_through_datasets_goes_on_so(ask, reviews, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hub_inputs, "streamed_files", lambda *_: [])
        assert ask(input="hf:own/reviews::train", limit=1).code == 0
    rest = ask(input="hf:own/reviews::train")
    assert rest.end["rows_generated"] == 1 and rest.column("source") == ["reviews-train.arrow"] * 2


def test_64_workers_ask_the_hub_once_for_the_listing_and_read_only_their_own_files(ask, hub, tmp_path):
    files = {f"data/train-{n:05}.parquet": parquet(id=[n], prompt=[f"row {n}"]) for n in range(128)}
    hub.publish("own/rows", files)
    settings = {"input": "hf:own/rows", "worker_count": 64, "temperature": 1}
    counts = []

    def start_the_others(event):
        for index in range(1, 64) if event["event"] == "endpoint_ready" else ():
            hub.asked.clear()
            hub.cdn.read.clear()
            own = [one["source"] for one in ask(worker_index=index, **settings).events.named("shard_end")]
            assert {digest for digest, _ in hub.cdn.read} == {sha256(files[name]) for name in own}
            counts.append(Counter("api" if "/api/" in path else "file" for path in hub.asked))

    outcome = ask(on_event=start_the_others, worker_index=0, **settings)
    assert outcome.column("id") == list(range(128)) and counts == [{"file": 2}] * 63


def test_a_429_is_waited_out_for_as_long_as_it_says(ask, hub, reviews):
    hub.faults["/resolve/"] = repeat(503)
    assert ask(input="hf:own/reviews", store_retry_seconds=0).code == 1
    hub.faults.clear()
    hub.asked.clear()
    hub.limit = 1, 1.5
    outcome = ask(
        on_event=lambda event: event["event"] == "store_retry" and setattr(hub, "limit", None),
        input="hf:own/reviews",
        store_retry_seconds=0.1,
    )
    assert outcome.code == 0 and outcome.events.named("store_retry")[0]["pause_s"] == 2 and not hub.too_soon


@pytest.mark.parametrize("output", ["hf:own/name", "hf://datasets/own/name/out"])
def test_a_repository_is_no_output(output):
    with pytest.raises(ValueError, match=r"each checkpoint would be a commit.*export OUTPUT"):
        JobSpec(input="a", model="b", output=output)


def test_a_dataset_is_private_and_its_card_tells_of_the_job_and_of_no_secret(job, hub, tmp_path, smolvlm_folder, web):
    signed = f"{web.url}/a.png?X-Amz-Signature=abc123"
    put(tmp_path / "in", {"a.png": encoded(picture())})
    write_shard(
        tmp_path / "in/t.parquet",
        image=[str(tmp_path / "in/a.png"), signed, "gone.png"],
        notes=[[signed], None, [f"see {tmp_path}/in/a.png", "https://a.example/?q=1"]],
    )
    prompt = f"Describe it.\n```\n<script>{TOKEN}"
    outcome = job(
        input=tmp_path / "in/t.parquet",
        model=smolvlm_folder,
        prompt=prompt,
        allow_host=web.host,
        top_p=0.5,
        temperature=1,
    )
    done = publish(outcome, *(f"--status={status}" for status in ("ok", "truncated", "invalid")))
    assert done.exit_code == 0 and "private" in done.output and hub.private == {"own/made"} and hub.made_commits == [2]
    rows, card = (
        loaded().cast_column("image", datasets.Image(decode=False)),
        hub.files("own/made")["README.md"].decode(),
    )
    assert rows[0]["image"]["bytes"] == encoded(picture()) and rows["generated_text"] == outcome.column(
        "generated_text"
    )
    assert rows[2]["notes"] == ["see a.png", "https://a.example/?q=1"] and rows[1]["notes"] is None
    assert not [secret for secret in ("abc123", TOKEN, "/tmp", "pytest") if secret in f"{card} {rows[:]}"]
    assert all(
        fact in card
        for fact in ('"model": "smolvlm', "````text\nDescribe it.", '"top_p": 0.5', '"invalid": 1', "3 rows")
    )
    assert "shardgen" in DatasetCard(card).data.tags


@pytest.fixture
def many_files(ask, tmp_path, monkeypatch):
    """A job that makes seven files, of which three fit a commit."""
    monkeypatch.setattr(dataset_folder, "FILE_BYTES", 1)
    monkeypatch.setattr(dataset_folder, "ROW_GROUP_ROWS", 1)
    monkeypatch.setattr(hub_dataset, "FILES_A_COMMIT", 3)
    write_shard(tmp_path / "in/a.parquet", prompt=prompts(7))
    return ask(shard_rows=1)


def test_an_interrupted_export_uploads_nothing_twice_and_becomes_public_only_when_whole(many_files, hub):
    hub.faults["/batch"] = iter([0] * 5 + [403])
    assert publish(many_files, "--public").exit_code == 2 and hub.private and hub.made_commits == [3]
    assert publish(many_files, "--public").exit_code == 0 and not hub.private
    assert len(hub.cdn.uploads) == 7 and hub.made_commits == [3, 3, 2]
    assert loaded()["generated_text"] == many_files.column("generated_text")
    assert publish(many_files, "--public").exit_code == 0 and len(hub.made_commits) == 3
    assert "is public; add --public" in publish(many_files).output


def test_another_export_replaces_the_first_in_one_commit_and_only_if_asked(many_files, ask, hub):
    assert publish(many_files).exit_code == 0
    other = ask(prompt_template="new {prompt}", overwrite=True, limit=7)
    assert "add --overwrite" in publish(other).output
    hub.lost_replies = 3
    assert publish(other, "--overwrite").exit_code == 0 and max(hub.made_commits) <= 4
    assert loaded()["generated_text"] == other.column("generated_text") and len(hub.files("own/made")) == 9


def test_no_one_elses_files_are_replaced(many_files, hub, monkeypatch):
    hub.publish("own/made", {"train.csv": b"a\n1"})
    hub.private.add("own/made")
    assert "holds train.csv" in publish(many_files, "--overwrite").output
    del hub.commits["own/made", "main"]
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "set HF_TOKEN" in publish(many_files).output and not hub.made_commits
    assert shardgen("export", many_files.output, "-o", "hf:own/made").exit_code == 2


@pytest.mark.slow
def test_the_recipe_goes_from_the_hub_to_the_hub_through_kills_and_429s(hub, tmp_path, smolvlm_folder, monkeypatch):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    files = {
        f"data/train-{n}.parquet": parquet(
            features, image=[{"bytes": encoded(picture(n * 99 + k))} for k in range(40)], label=[n % 2] * 40
        )
        for n in range(4)
    }
    hub.publish("acme/photos", files)
    hub.publish("HuggingFaceTB/tiny", smolvlm_folder)
    for name, value in (hub.environment | {"HF_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    script = re.sub(
        r"--model \S+",
        "--model HuggingFaceTB/tiny --answer-prefix A",
        script_of("hub.md", "From a dataset to a dataset"),
    )
    run, export = (shlex.split(line)[1:] for line in script.replace("\\\n", "").splitlines())
    hub.limit = 11, 1
    with started("captions/", *run[1:], "--batch-size=1", "--checkpoint-seconds=0") as (process, events):
        until(events, "checkpoint")
        os.killpg(process.pid, signal.SIGKILL)
    run_script(shlex.join(["shardgen", *run]), tmp_path)
    with subprocess.Popen([COMMAND, *export]) as process:
        hub.on_upload = process.kill
    assert process.returncode == -signal.SIGKILL and "README.md" not in hub.files("acme/captions")
    hub.on_upload = lambda: None
    run_script(script, tmp_path)
    hub.limit, hub.closed_until = None, 0
    rows = datasets.load_dataset("acme/captions", split="train")
    ok = [row for row in pq.read_table("captions").to_pylist() if row["status"] == "ok"]
    assert (
        len(ok) > 100 and rows["generated_text"] == [row["generated_text"] for row in ok] and len(hub.cdn.uploads) == 1
    )
    assert rows.features["label"] == features["label"] and rows[0]["image"].size == picture().size


def test_only_secrets_are_taken_out_of_the_rows(ask, hub, tmp_path):
    kept = [
        "hf_dataset_sample_000001_left",
        "sk-learn-classification-pipeline",
        "https://a.example/?keywords=a&author=b",
    ]
    private = [f"file://{tmp_path}/in/a", f"a,{tmp_path}/in", "https://a.example/?a=1&sig=abc123"]
    pairs = pa.array([[("key", text)] for text in private], pa.map_(pa.string(), pa.string()))
    write_shard(tmp_path / "in/a.parquet", id=kept, prompt=kept, pairs=pairs)
    assert "taken out of: pairs" in publish(ask()).output
    (data,) = (data for path, data in hub.files("own/made").items() if path.endswith(".parquet"))
    rows = pq.read_table(io.BytesIO(data)).to_pydict()
    assert rows["id"] == rows["generated_text"] == kept
    assert [own[0][1] for own in rows["pairs"]] == ["file://a", "a,", "https://a.example/"]


def test_a_dataset_that_lacks_a_row_stays_private_and_another_jobs_does_not_replace_it(ask, hub, tmp_path):
    put(tmp_path / "in", {f"{n}.png": encoded(picture(n)) for n in range(2)})
    outcome, other = (ask(prompt="look", output=tmp_path / name) for name in "ab")
    (tmp_path / "in/1.png").rename(tmp_path / "1.png")
    assert publish(outcome, "--public").exit_code == 4 and hub.private
    (tmp_path / "1.png").rename(tmp_path / "in/1.png")
    assert publish(outcome, "--public").exit_code == 0 and b"has 2 rows" in hub.files("own/made")["README.md"]
    assert "add --overwrite" in publish(other, "--public").output


def test_shards_hold_whole_row_groups(ask, hub):
    pq.write_table(pa.table({"prompt": prompts(2000)}), buffer := io.BytesIO(), row_group_size=100)
    hub.publish("own/rows", {"train.parquet": buffer.getvalue()})
    ends = ask(input="hf:own/rows", worker_count=8, worker_index=1).events.named("shard_end")
    assert {(event["first_row"] % 100, event["rows"]) for event in ends} == {(0, 100)}
