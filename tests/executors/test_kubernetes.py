"""The shipped manifests under a real Job controller, in a namespace that enforces the restricted profile."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from shardgen import JobSpec
from shardgen.cli.main import run
from shardgen.cli.options import gather
from support import faults
from support.jobs import Events, prompts, read_folder, status_of, until, write_shard
from support.kubernetes import PROGRAMS, Cluster
from support.programs import needs

ROOT = Path(__file__).parents[2]


@needs(*PROGRAMS)
def test_the_manifests_on_a_real_control_plane(job, tmp_path, llama_folder, s3_server):
    bucket, manifests = s3_server.new_folder(), shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
    write_shard(f"{bucket}/input/a.parquet", prompt=prompts(24))
    expected = job(input=f"{bucket}/input", shard_rows=6).table
    # What a user edits: the bucket, the number of workers and the job file.
    overlay = manifests / "overlays/many-on-s3/kustomization.yaml"
    overlay.write_text(
        overlay.read_text().replace("s3://my-bucket", bucket).replace("completions: 8", "completions: 2")
    )
    settings = f"model = '{llama_folder}'\nmax_new_tokens = 6\nshard_rows = 6\nbatch_size = 1\ncheckpoint_seconds = 0\n"
    (tmp_path / "cluster").mkdir()

    with Cluster(tmp_path / "cluster") as cluster:

        def apply(name, job_file):
            (manifests / "base/job.toml").write_text(job_file)
            cluster.kubectl(
                "apply",
                "-f",
                "-",
                input=cluster.kubectl("kustomize", overlay.parent).replace(
                    "  name: shardgen\nspec", f"  name: {name}\nspec"
                ),
            )

        cluster.start()
        for shipped in (ROOT / "manifests/overlays").iterdir():
            cluster.kubectl("apply", "-k", shipped, "--dry-run=server", "--warnings-as-errors", "--validate=strict")
        keys = [f"--from-literal={name}={value}" for name, value in os.environ.items() if name.startswith("AWS_")]
        cluster.kubectl("create", "secret", "generic", "shardgen-s3", *keys)
        for name, job_file in [("good", settings), ("bad", settings + "top_p = 7\n"), ("policy", settings)]:
            apply(name, job_file)

        first, second = cluster.waiting_pods("good", 2)
        first.start(), second.start(**faults.environment(tmp_path, "slow 0.1"))
        until(second.events, "checkpoint")
        assert second.passes_its_probe()
        second.process.terminate()
        events, message = second.finish(disrupted=True)
        assert message.startswith("exit 75") and Events(first.finish()[0])[-1]["rows_generated"] == 12
        (again,) = cluster.waiting_pods("good", 1)
        assert (
            again.index == 1
            and Events(again.start().finish()[0])[-1]["rows_generated"] == 12 - events[-1]["rows_generated"] < 12
        )
        condition, status = cluster.ending("good")
        assert condition["type"] == "Complete" and not status.get("failed")
        assert status_of(f"{bucket}/output")["audit"]["ok"] and read_folder(f"{bucket}/output") == expected

        assert "top_p (--top-p) must be" in cluster.waiting_pods("bad", 2)[0].start().finish()[1]
        assert cluster.ending("bad")[0]["reason"] == "PodFailurePolicy"

        # The other codes are only reported: 4 ends its index alone, 75 is free, and 3 gets four tries.
        cluster.waiting_pods("policy", 2)[0].report(4)
        for code in (75, 3, 3, 3, 3):
            (pod,) = cluster.waiting_pods("policy", 1)
            assert pod.index == 1
            pod.report(code)
        condition, status = cluster.ending("policy")
        assert (condition["reason"], status["failedIndexes"]) == ("FailedIndexes", "0,1")


@pytest.mark.parametrize("path", sorted((ROOT / "manifests").rglob("job.toml")), ids=lambda path: path.parent.name)
def test_the_job_files_are_valid(path):
    assert JobSpec(**gather(str(path), {}, {})).model


def test_the_ray_jobs_command_is_valid_and_fits_its_cluster():
    spec = yaml.safe_load((ROOT / "manifests/ray/rayjob.yaml").read_text())["spec"]
    flags = run.make_context("run", shlex.split(spec["entrypoint"])[2:]).params
    settings = JobSpec(**gather(f"{ROOT}{flags.pop('job_file')}", {}, flags))
    assert settings.workers == spec["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
    assert " wget" in (ROOT / "Dockerfile.h200").read_text().partition("apt-get install")[2].partition("&&")[0]
