"""Checks that the image's pins resolve together, leave nothing loose, and agree with its base images."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NOT_PINNED = ("nvidia-", "cuda-", "shardgen")


def main() -> None:
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)$", (HERE / "constraints.txt").read_text(), re.MULTILINE))
    bases = set(re.findall(r"^FROM pytorch/pytorch:([\d.]+)", (HERE.parent / "Dockerfile.h200").read_text(), re.M))
    if bases != {pins["torch"]}:
        sys.exit(f"the base images have torch {', '.join(bases)}, and the pin is {pins['torch']}")

    # shardgen is installed, so its own metadata gives the requirements. Only causal-conv1d's metadata is built.
    command = ["install", "--dry-run", "--no-build-isolation", "--constraint", HERE / "constraints.txt"]
    no_build = {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE", "CAUSAL_CONV1D_SKIP_CUDA_BUILD": "TRUE"}
    log = subprocess.check_output(
        [sys.executable, "-m", "pip", *command, "shardgen[cuda,s3]"], env=os.environ | no_build, text=True
    )
    names = re.findall(r"^(?:Requirement already satisfied:|Collecting) ([\w.-]+)", log, re.MULTILINE)
    needed = {re.sub(r"[_.]", "-", name.lower()) for name in names}
    if "torch" not in needed:
        sys.exit(f"cannot read pip's output:\n{log}")
    if loose := sorted(name for name in needed - pins.keys() if not name.startswith(NOT_PINNED)):
        sys.exit(f"docker/constraints.txt has no pin for {', '.join(loose)}")
    print(f"{len(pins)} pins resolve together")


if __name__ == "__main__":
    main()
