"""Offline batch captioning and generation. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardgen.api.generator import Generator
    from shardgen.executors.launch import run_job
    from shardgen.settings import JobSpec
    from shardgen.types.answer import Result
    from shardgen.types.request import Request

__all__ = ["Generator", "JobSpec", "Request", "Result", "run_job"]

# Imported on first use, so that `shardgen --help` does not wait for torch.
_HOMES = {
    "Generator": "api.generator",
    "JobSpec": "settings",
    "Request": "types.request",
    "Result": "types.answer",
    "run_job": "executors.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardgen' has no attribute {name!r}")
    return getattr(import_module(f"shardgen.{_HOMES[name]}"), name)
