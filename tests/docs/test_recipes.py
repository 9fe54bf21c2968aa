"""Runs the commands of docs/recipes.md as they are written, on tiny models that stand under the real ones' names."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.jobs import COMMAND, read_folder, status_of, write_shard
from support.kubernetes import PROGRAMS, Cluster
from support.media import encoded, picture
from support.programs import needs, program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))


@pytest.fixture
def follow(tmp_path, llama_folder, smolvlm_folder):
    (hub := tmp_path / "HuggingFaceTB").mkdir()
    (hub / "SmolLM2-135M-Instruct").symlink_to(llama_folder)
    (hub / "SmolVLM2-256M-Video-Instruct").symlink_to(smolvlm_folder)

    def run(title, block=None, bucket="", **variables):
        blocks = re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.S)
        script = "".join(blocks if block is None else blocks[block]).replace("s3://my-bucket", bucket)
        folders = [Path(COMMAND).parent, Path(program("kubectl") or COMMAND).parent, os.environ["PATH"]]
        environment = os.environ | {"PATH": os.pathsep.join(map(str, folders))} | variables
        return subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

    return run


def test_every_recipe_has_a_test():
    assert {"test_" + title.lower().replace(" ", "_") for title in SECTIONS} <= globals().keys()


def test_caption_a_folder(follow, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        picture(number).save(tmp_path / f"photos/{number}.jpg")
    follow("Caption a folder")
    rows = read_folder(tmp_path / "captions").to_pylist()
    captions = {f"photos/{row['id'][0]}.txt": row["generated_text"] for row in rows if row["status"] == "ok"}
    assert len(rows) == 3 and "2.jpg" in (tmp_path / "report.html").read_text()
    assert captions == {
        str(path.relative_to(tmp_path)): path.read_bytes().decode() for path in tmp_path.glob("photos/*.txt")
    }


def test_caption_parquet_on_s3(follow, s3_server):
    bucket = s3_server.new_folder()
    write_shard(f"{bucket}/input/a.parquet", jpg=[encoded(picture(n)) for n in range(3)], category=["a", "b", "c"])
    assert "Audit passed" in follow("Caption Parquet on S3", bucket=bucket)
    assert read_folder(f"{bucket}/output")["input_category"].to_pylist() == ["a", "b", "c"]


def test_generate_synthetic_text(follow, tmp_path):
    follow("Generate synthetic text")
    exported = list(map(json.loads, (tmp_path / "stories.jsonl").read_text().splitlines()))
    topics = [row["topic"] for row in csv.DictReader((tmp_path / "topics.csv").read_text().splitlines())]
    assert [row["input_topic"] for row in exported] == topics and topics[0] == topics[1]
    assert exported[0]["generated_text"] != exported[1]["generated_text"]


@needs(*PROGRAMS)
def test_run_on_kubernetes(follow, tmp_path, s3_server, llama_folder):
    bucket, manifests = s3_server.new_folder(), shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
    write_shard(f"{bucket}/input/a.parquet", prompt=["a", "b"])
    # The edits that the recipe asks for.
    overlay = manifests / "overlays/many-on-s3/kustomization.yaml"
    overlay.write_text(
        overlay.read_text().replace("s3://my-bucket", bucket).replace("completions: 8", "completions: 1")
    )
    (manifests / "base/job.toml").write_text(f"model = '{llama_folder}'\nmax_new_tokens = 2\n")
    (tmp_path / "s3.env").write_text("".join(f"{k}={v}\n" for k, v in os.environ.items() if k.startswith("AWS_")))
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.start()
        variables = {"KUBECONFIG": str(tmp_path / "cluster/config"), "HOME": str(tmp_path), "HF_TOKEN": "none"}
        follow("Run on Kubernetes", 0, **variables)
        cluster.waiting_pods("shardgen", 1)[0].start().finish()
        assert "condition met" in follow("Run on Kubernetes", 1, bucket, **variables)
    assert status_of(f"{bucket}/output")["rows_done"] == 2
