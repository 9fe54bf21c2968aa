"""The first day on an H100 or H200, in two parts of under nine minutes: `kernels`, and then `jobs`.

It needs no network and no weights. The report, profiles and compiled kernels go to --out as they come, and a step that
fails does not stop the next. Where shardgen's packages are not installed, it unpacks those of `make gpu-wheels`.
"""

import argparse
import os
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["kernels", "jobs", "vllm"], help="default: kernels, then jobs")
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check", help="default: out/gpu-check")
    parser.add_argument("--minutes", type=float, default=9, help="for each part; steps that do not fit are listed")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="the steps whose title has this")
    parser.add_argument("--rows", type=int, help="for each job")
    parser.add_argument("--vllm", metavar="PYTHON", default=sys.executable, help="of an environment with vLLM")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and rows, to try this on a CPU")
    return parser.parse_args()


def main() -> int:
    asked = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        for wheel in () if find_spec("pydantic") else (ROOT / ".wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(Path(scratch, "packages"))
        sys.path[:0] = paths = [str(ROOT / "pipeline"), str(Path(scratch, "packages"))]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        cache = asked.out.resolve() / "cache"
        os.environ |= {"XDG_CACHE_HOME": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        from gpu_check_steps import run_part

        parts = [asked.part] if asked.part else ["kernels", "jobs"]
        outcomes = [outcome for part in parts for outcome in run_part(part, asked, Path(scratch))]
    print(f"{outcomes.count('done')} of {len(outcomes)} steps are done. The reports are in {asked.out}")
    return int(not outcomes or set(outcomes) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
