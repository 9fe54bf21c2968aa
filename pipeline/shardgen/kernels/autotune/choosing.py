"""From timings to a choice of kernels, and keeping that choice for this machine and for a job's other workers."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from shardgen.kernels.autotune.measuring import Timing, Timings, measure
from shardgen.kernels.autotune.trials import Trial
from shardgen.kernels.portable import Kernels

# A later candidate must be so many times as fast as the best before it.
MARGIN = 1.05
PACKAGES = ("torch", "triton", "fla-core", "flashinfer-python", "nvidia-cutlass-dsl")

# Gets a key, and a way to make its value. Returns the value that was first given for that key, by any worker.
Agree = Callable[[str, Callable[[], Any]], Any]


class Tuning(NamedTuple):
    """One model's trials on one machine."""

    kernels: Kernels
    trials: Sequence[Trial]
    device: torch.device
    dtype: torch.dtype

    @property
    def key(self) -> str:
        """Of all that a choice depends on, the kernels' own source included."""
        candidates, package = self.kernels.candidates(), Path(__file__).parents[1]
        names = [(trial, list(candidates[trial.operation])) for trial in self.trials]
        facts = [_machine(self.device), torch.version.cuda, [*map(_version, PACKAGES)], str(self.dtype), names]
        sources = [path.read_bytes() for path in sorted(package.rglob("*")) if path.suffix in (".py", ".c", ".h")]
        return hashlib.sha256(b"".join([json.dumps(facts).encode(), *sources])).hexdigest()[:32]

    def timings(self, agree: Agree | None = None) -> Timings:
        """The job's, or else this machine's, or else new ones."""
        key = self.key
        stored = agree(key, lambda: self._on_this_machine(key)) if agree else None
        return self._parsed(stored) or self._parsed(self._on_this_machine(key)) or {}

    def measured_anew(self) -> Timings:
        return self._parsed(self._on_this_machine(self.key, anew=True)) or {}

    def apply(self, timings: Timings) -> list[str]:
        """Returns the operations of which every candidate is at fault. Plain torch takes those over."""
        broken = []
        for operation in dict.fromkeys(trial.operation for trial in timings):
            own = {trial.tokens: named for trial, named in timings.items() if trial.operation == operation}
            if winners := {tokens: name for tokens, named in own.items() if (name := winner(named))}:
                self.kernels.use(operation, winners)
                continue
            has_failed = not any(timing.may_pass for named in own.values() for timing in named.values())
            if has_failed and self.kernels.fall_back(operation):
                broken.append(operation)
        return broken

    def _on_this_machine(self, key: str, anew: bool = False) -> Any:
        """One worker of a machine measures, and the others wait. A cache that cannot be used costs only time."""
        path = cache_folder() / f"{key}.json"
        with ExitStack() as stack:
            with suppress(OSError, ValueError, NotImplementedError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
                if not anew and self._parsed(stored := json.loads(path.read_bytes())):
                    return stored
            timings = measure(*self)
            stored = [{"trial": trial, "timings": named} for trial, named in timings.items()]
            # Where no candidate works, the fault is probably the machine's, and may be repaired.
            if all(winner(named) and not any(one.may_pass for one in named.values()) for named in timings.values()):
                with suppress(OSError):
                    path.write_text(json.dumps(stored))
            return stored

    def _parsed(self, stored: Any) -> Timings | None:
        """None if it is damaged."""
        candidates = self.kernels.candidates()
        with suppress(TypeError, ValueError, LookupError):
            return {
                trial: {name: _timing(*entry["timings"][name]) for name in candidates[trial.operation]}
                for trial, entry in zip(self.trials, stored, strict=True)
            }
        return None


def winner(named: dict[str, Timing]) -> str | None:
    best, least = None, float("inf")
    for name, timing in named.items():
        if timing.seconds is not None and timing.seconds * MARGIN < least:
            best, least = name, timing.seconds
    return best


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardgen", "kernels")  # noqa: PTH111


def _timing(seconds: Any, fault: Any, may_pass: Any) -> Timing:
    return Timing(None, str(fault), bool(may_pass)) if seconds is None else Timing(float(seconds))


def _machine(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device)]
    with suppress(OSError):  # a virtual machine's name for its processor may not say which generation it is
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return re.findall(r"^(?:model name|cpu family|model|CPU part)\s*:.*", first, re.MULTILINE)
    return [platform.machine(), platform.processor()]


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
