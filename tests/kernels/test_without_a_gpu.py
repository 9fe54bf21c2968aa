"""What can be known of the CUDA path on a machine with no GPU. Each needs a process with its own Triton settings."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.wgmma_hazards import hazards

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
KERNEL_PACKAGES = TESTS.parent / ".venv/kernel-packages"
FLASHINFER = TESTS.parent / ".venv/flashinfer"
HOPPER_SHARED_MEMORY = 227 * 1024
# Launches, and gigabytes read and written apart from the caches. support/run_on_fake_cuda.py has the sizes.
BUDGETS = {
    ("Qwen3.5-9B", "vision"): (280, 32),
    ("Qwen3.5-9B", "decode"): (420, 24),
    ("Qwen3.5-9B", "sampled"): (430, 25),
    ("Qwen3.5-9B", "scored"): (1010, 28),
    ("Qwen3.5-9B", "mixed"): (1120, 78),
    ("Qwen3.5-9B", "drafted"): (440, 45),
    ("Qwen3.5-35B-A3B", "vision"): (280, 32),
    ("Qwen3.5-35B-A3B", "decode"): (1015, 78),
    ("Qwen3.5-35B-A3B", "sampled"): (1025, 80),
    ("Qwen3.5-35B-A3B", "scored"): (1740, 82),
    ("Qwen3.5-35B-A3B", "mixed"): (1880, 137),
    ("Qwen3.5-35B-A3B", "drafted"): (1040, 100),
    ("Qwen3-VL-8B", "vision"): (295, 33),
    ("Qwen3-VL-8B", "decode"): (485, 24),
    ("Qwen3-VL-8B", "sampled"): (495, 24),
    ("Qwen3-VL-8B", "mixed"): (725, 62),
    ("Qwen3-VL-8B", "scored"): (595, 26),
    ("Qwen3-VL-8B", "drafted"): (510, 46),
    ("Gemma-4-31B", "vision"): (530, 37),
    ("Gemma-4-31B", "decode"): (930, 87),
    ("Gemma-4-31B", "sampled"): (945, 88),
    ("Gemma-4-31B", "scored"): (1095, 91),
    ("Gemma-4-31B", "mixed"): (1315, 137),
    ("Gemma-4-31B", "drafted"): (980, 158),
    ("Qwen3.5-9B-FP8", "vision"): (280, 32),
    ("Qwen3.5-9B-FP8", "decode"): (475, 17),
    ("Qwen3.5-9B-FP8", "sampled"): (485, 18),
    ("Qwen3.5-9B-FP8", "mixed"): (1180, 70),
    ("Qwen3.5-9B-FP8", "scored"): (1065, 20),
    ("Qwen3.5-9B-FP8", "drafted"): (535, 40),
    ("Qwen3.5-35B-A3B-FP8", "vision"): (280, 32),
    ("Qwen3.5-35B-A3B-FP8", "decode"): (1045, 44),
    ("Qwen3.5-35B-A3B-FP8", "sampled"): (1055, 46),
    ("Qwen3.5-35B-A3B-FP8", "mixed"): (1915, 101),
    ("Qwen3.5-35B-A3B-FP8", "scored"): (1775, 48),
    ("Qwen3.5-35B-A3B-FP8", "drafted"): (1075, 65),
    ("Qwen3-VL-8B-FP8", "vision"): (295, 33),
    ("Qwen3-VL-8B-FP8", "decode"): (525, 17),
    ("Qwen3-VL-8B-FP8", "sampled"): (535, 17),
    ("Qwen3-VL-8B-FP8", "mixed"): (765, 54),
    ("Qwen3-VL-8B-FP8", "scored"): (630, 19),
    ("Qwen3-VL-8B-FP8", "drafted"): (545, 39),
}


def reports_of(module, *paths, **variables):
    path = os.pathsep.join(map(str, [TESTS, TESTS.parent / "pipeline", *paths]))
    env = os.environ | variables | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", module], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def test_every_kernel_compiles_for_hopper_without_spills_and_with_wgmma_for_large_tiles():
    reports = reports_of("support.compile_for_hopper", TRITON_INTERPRET="0")
    source = "".join(path.read_text() for path in (TESTS.parent / "pipeline/shardgen/kernels/gpu").glob("*.py"))
    assert {report["kernel"] for report in reports} == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    assert {report["size"] for report in reports if report["kernel"] == "_attend"} >= {64, 128, 256, 512}
    for report in reports:
        assert report["shared"] <= HOPPER_SHARED_MEMORY and report["spilled_bytes"] <= 32, report
        assert report["wgmma"] == ((report["tile_rows"] or 0) >= 64), report
        assert not report["hazards"], report
        assert not report["narrow_loads"] or report["kernel"] != "_rotate" or report["size"] < 64, report
        assert report["in_fp8"] == (report["wgmma"] and report["kernel"].endswith("_fp8")), report
        assert report["wgmma"] or report["kernel"] not in ("_attend", "_attend_picture"), report


@pytest.mark.skipif(not KERNEL_PACKAGES.exists(), reason="`make test-slow` fetches fla for this")
def test_no_pass_of_a_true_size_model_waits_for_the_device_and_each_keeps_to_its_budget():
    refused, *counts = reports_of("support.run_on_fake_cuda", TESTS.parent / "benchmarks", TRITON_INTERPRET="0")
    assert refused == dict.fromkeys(refused, True) and len(refused) == 9
    assert {(count["model"], count["pass"]) for count in counts} == BUDGETS.keys()
    for count in counts:
        launches, gigabytes = BUDGETS[count["model"], count["pass"]]
        # A figure far under its budget means that the budget is due to be lowered, or that the count is broken.
        assert 0.8 * launches <= count["launches"] <= launches, count
        assert 0.8 * gigabytes <= count["gigabytes"] <= gigabytes, count


@pytest.mark.skipif(not KERNEL_PACKAGES.exists(), reason="`make test-slow` fetches fla for this")
def test_our_calls_suit_the_real_fla():
    (names,) = reports_of("support.call_kernel_packages", KERNEL_PACKAGES, TRITON_INTERPRET="1")
    assert names["delta_prefill"] == "fla"


@pytest.mark.skipif(not FLASHINFER.exists(), reason="`make test-slow` fetches FlashInfer for this")
def test_our_call_suits_the_real_flashinfer(tmp_path):
    places = {"FLASHINFER_FOLDER": str(FLASHINFER), "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    reports = reports_of("support.call_flashinfer", TRITON_INTERPRET="1", CUTE_DSL_ARCH="sm_90a", **places)
    assert reports == [{"compiled": 1}]


PRODUCT, WAIT = "HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ([PRODUCT, WAIT, "MOV R89, R3"], 0),
        ([PRODUCT, "MOV R92, R88", "STS [R88], R89", WAIT], 0),
        ([PRODUCT, "MOV R89, R3", WAIT], 1),
        ([PRODUCT, "LDS.128 R86, [R3]", WAIT], 1),
        ([PRODUCT, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R89, R3"], 1),
        (["MOV R91, R3", PRODUCT, "@P0 BRA 0x0", WAIT], 1),
    ],
)
def test_the_scan_finds_a_register_that_is_written_while_a_product_reads_it(code, count):
    assert len(hazards("".join(f"/*{16 * n:04x}*/  {line} ;\n" for n, line in enumerate(code)))) == count
