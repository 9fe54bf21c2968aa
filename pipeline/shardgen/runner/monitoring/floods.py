"""Keeping a flood of failures from burying a log, and its bill."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from shardgen.records import Emit
from shardgen.runner.tally import Causes

FLOODING = ("row_failed", "store_retry", "error_split")
# Of each kind and worker, so many pass at once, and then one a second.
BURST = 100
SHOWN_CAUSES = 5


@dataclass
class _Flow:
    allowance: float = BURST
    checked: float = field(default_factory=time.monotonic)
    held: int = 0
    causes: Causes = field(default_factory=Causes)


class Floodgate:
    """What it holds back is summed up before the next `progress` or `job_end`. It is called by one thread at a time."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._flows: defaultdict[tuple[str, int], _Flow] = defaultdict(_Flow)

    def __call__(self, event: str, level: str = "info", **fields: Any) -> None:
        if event in FLOODING:
            flow, now = self._flows[event, fields["worker"]], time.monotonic()
            flow.allowance, flow.checked = min(BURST, flow.allowance + max(0, now - flow.checked)), now
            if flow.allowance < 1:
                flow.held += 1
                flow.causes.add(fields["error"])
                return
            flow.allowance -= 1
        elif event in ("progress", "job_end"):
            for (kind, worker), flow in self._flows.items():
                if flow.held:
                    causes = [{"count": count, "example": text} for text, count in flow.causes.commonest(SHOWN_CAUSES)]
                    self._emit("flood_summary", "warning", worker=worker, of=kind, count=flow.held, causes=causes)
                    flow.held, flow.causes = 0, Causes()
        self._emit(event, level, **fields)
