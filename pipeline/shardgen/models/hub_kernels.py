"""Keeping transformers from fetching kernels from the hub and running them. They are code, on branches that move."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from transformers.integrations import hub_kernels

from shardgen.errors import BadJobError

SWITCH = "USE_HUB_KERNELS"
# These need nothing but torch.
BUILT_IN = {"_attn_implementation": ("eager", "sdpa"), "_experts_implementation": ("eager", "grouped_mm", "batched_mm")}


@contextmanager
def without_hub_kernels(subject: str) -> Iterator[None]:
    """Most of transformers obeys the switch, and does without. What does not is refused."""

    def refuse(name: str, *_: Any, **__: Any) -> None:
        advice = "read that code, and if you trust it add --trust-remote-code"
        raise BadJobError(f"{subject} needs the kernel {name} to be fetched from the hub and run; {advice}")

    before, os.environ[SWITCH] = os.environ.get(SWITCH), "NO"
    try:
        with patch.object(hub_kernels, "get_kernel_hub", refuse, create=True):
            yield
    finally:
        os.environ.pop(SWITCH, None)
        os.environ.update({} if before is None else {SWITCH: before})


def use_built_in_kernels(config: Any) -> None:
    """A checkpoint's config may name a kernel, or a quantization whose kernel is fetched in the first forward pass."""
    parts = [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]
    for part in parts:
        for name, built_in in BUILT_IN.items():
            if getattr(part, name, None) not in built_in:
                setattr(part, f"{name}_internal", None)
        if isinstance(said := getattr(part, "quantization_config", None), dict) and said.get("quant_method") == "fp8":
            said["dequantize"] = True
