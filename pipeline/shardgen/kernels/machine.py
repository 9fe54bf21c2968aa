"""The memory and cores that this process may really use. In a container they are less than the host's."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def free_host_memory(root: Path = Path("/")) -> int:
    """Bytes left under the tightest of the host's memory, the cgroup limits and `ulimit -v`."""
    return max(0, min(psutil.virtual_memory().available, *_cgroup_headroom(root), _address_space_headroom()))


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():  # "max" and "-1" mean no quota
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _address_space_headroom() -> int:
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return limit - process.memory_info().vms if limit >= 0 else 2**63


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Usage includes the file cache, whose idle part the kernel gives up on demand.
            idle_cache = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
            yield int(limit[0]) - int(used[0]) + idle_cache


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it, in version 1 or 2: a limit on any of them binds."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup = Path(path.lstrip("/"))
            yield from (mount / level for level in (cgroup, *cgroup.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def allow_open_files(more: int) -> None:
    """Many systems allow a process only 1,024 unless it asks, and each connection is one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 1024 + more):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
