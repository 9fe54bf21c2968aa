"""What can be known of the CUDA path on a machine with no GPU. Each needs a process with its own Triton settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
KERNEL_PACKAGES = TESTS.parent / ".venv/kernel-packages"
HOPPER_SHARED_MEMORY = 227 * 1024


def reports_of(module, *paths, **variables):
    path = os.pathsep.join(map(str, [TESTS, TESTS.parent / "pipeline", *paths]))
    env = os.environ | variables | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", module], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_kernel_compiles_for_hopper_and_fits_its_shared_memory():
    reports = reports_of("support.compile_for_hopper", TRITON_INTERPRET="0")
    names = {
        "_norm",
        "_rotate",
        "_gate",
        "_store",
        "_attend_split",
        "_merge_splits",
        "_attend",
        "_attend_shared",
        "_step",
    }
    assert {report["kernel"] for report in reports} == names
    assert {report["size"] for report in reports if report["kernel"] == "_attend"} >= {64, 128, 256, 512}
    assert all(report["binary_bytes"] and report["shared"] <= HOPPER_SHARED_MEMORY for report in reports)


@pytest.mark.skipif(not KERNEL_PACKAGES.exists(), reason="`make test` fetches fla and causal-conv1d for this")
def test_our_calls_suit_the_real_fla_and_causal_conv1d():
    both, fla_alone = reports_of("support.call_kernel_packages", KERNEL_PACKAGES, TRITON_INTERPRET="1")
    assert (both["delta_prefill"], both["convolution_step"]) == ("fla", "causal_conv1d")
    assert (fla_alone["delta_prefill"], fla_alone["convolution_step"]) == ("fla", "fla")
