"""What an export is asked for, and what became of it."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardgen.errors import RowsFailedError, counted
from shardgen.stores.location import Location

WRITTEN, UNCHANGED = "written", "were there already, with the same text"
BY_STATUS = "were left out because of their status; --status chooses which to take"
PARTIAL = "tars end early, as the job has not answered all of their samples"


class ExportOptions(NamedTuple):
    """The flags of `shardgen export`."""

    to: Location | None = None
    statuses: Sequence[str] = ()
    overwrite: bool = False
    extension: str | None = None
    text_template: str | None = None
    remove: Sequence[str] = ()
    keep_lines: bool = False
    each_part: bool = False
    public: bool = False
    hub: str | None = None  # an -o that names a dataset on the hub, in place of `to`


@dataclass
class Outcomes:
    """What became of an export's files or rows, each in words that follow a number. Any thread may add to it."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def undone(self) -> list[str]:
        """The outcomes of what the export was asked to do, and has not done."""
        return [outcome for outcome in self.counts if outcome not in (WRITTEN, UNCHANGED, BY_STATUS, PARTIAL)]

    def add(self, outcome: str, example: str, count: int = 1) -> None:
        with self._lock:
            self.counts[outcome] += count
            self.examples.setdefault(outcome, example)

    def lines(self, noun: str) -> Iterator[str]:
        yield f"{counted(self.counts[WRITTEN], noun)} written."
        for outcome, count in self.counts.items():
            if outcome != WRITTEN:
                yield f"{count:,} {outcome}" + ("." if outcome == UNCHANGED else f". One is {self.examples[outcome]}")

    def require_done(self) -> None:
        if undone := self.undone:
            raise RowsFailedError(f"the export is not complete: {self.counts[undone[0]]:,} {undone[0]}")
