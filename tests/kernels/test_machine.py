import pytest
import torch

from shardgen.errors import JobError, UnfitMachineError
from shardgen.kernels import device
from shardgen.kernels.machine import free_host_memory, usable_cores


def tree(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/\n",
            "memory.max": "5000\n",
            "memory.current": "3000\n",
            "memory.stat": "anon 2000\ninactive_file 700\n",
        },
        {
            "proc/self/cgroup": "0::/pod/container\n",
            "pod/container/memory.max": "max\n",
            "pod/container/memory.current": "100\n",
            "pod/memory.max": "3000\n",
            "pod/memory.current": "300\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
            "memory/memory.limit_in_bytes": "4000\n",
            "memory/memory.usage_in_bytes": "1500\n",
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
        },
    ],
    ids=["version 2", "limit on a parent", "version 1 in a container"],
)
def test_cgroup_limits_bound_free_memory(tmp_path, files):
    assert free_host_memory(tree(tmp_path, files)) == 2700


def test_without_limits_the_host_counts(tmp_path):
    root = tree(tmp_path, {"proc/self/cgroup": "0::/\n", "memory.max": "max\n", "cpu.max": "max 100000\n"})
    assert free_host_memory(root) > 10**8 and usable_cores(root) == usable_cores(tmp_path / "no cgroups")


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/\n", "cpu.max": "50000 100000\n"},
        {"proc/self/cgroup": "1:cpu,cpuacct:/\n", "cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_cpu_quota_bounds_the_cores(tmp_path, files):
    assert usable_cores(tree(tmp_path, files)) == 1


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(UnfitMachineError, match="cuda:99"):
        device.choose_devices("cuda:99")


def test_a_device_that_no_longer_answers_ends_the_worker(monkeypatch):
    def synchronize(_):
        raise RuntimeError("CUDA error: unknown error")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(JobError, match="CUDA context is broken"):
        device.recover(torch.device("cuda", 0))
