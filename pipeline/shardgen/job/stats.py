"""Counting results, and deciding from the counts whether the job has failed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardgen.causes import CauseCounts
from shardgen.errors import RowsFailedError, counted
from shardgen.outputs.answers import RowResult
from shardgen.types.answer import DONE, FAILED, STATUSES
from shardgen.types.events import SAVINGS, Emit

MANY_TRUNCATED_SHARE = 0.1
SUMMED = ("rows_generated", "parts_generated", "prompt_tokens", "completion_tokens", *SAVINGS, "generation_s")
NOTHING_MEASURED = {**dict.fromkeys(SAVINGS, 0), "generation_s": 0.0}


class PartCounts:
    """The parts of the rows that this run has split."""

    def __init__(self) -> None:
        self.done = self.left = 0
        self.answered = self.saved = 0  # in this run
        # In rows: what is done of the unfinished ones, and how much of all rows' work earlier runs had done.
        self.open_share = self.earlier_share = 0.0
        self._open: dict[int, list[int]] = {}  # by a row's key: its parts, and those of them that are done

    def open(self, key: int, count: int, done: int) -> None:
        self._open[key], self.done, self.left = [count, done], self.done + done, self.left + count - done
        self.open_share, self.earlier_share = self.open_share + done / count, self.earlier_share + done / count

    def add(self, key: int) -> None:
        self._open[key][1] += 1
        self.done, self.left, self.answered = self.done + 1, self.left - 1, self.answered + 1
        self.open_share += 1 / self._open[key][0]

    def close(self, key: int) -> None:
        if counts := self._open.pop(key, None):
            self.open_share = self.open_share - counts[1] / counts[0] if self._open else 0


class JobStats:
    """A run's counts of rows and tokens. The writer updates them, and they decide whether the run exits 4."""

    def __init__(self, max_failed: float = 1, strict: bool = False) -> None:
        self._max_failed, self._strict = max_failed, strict
        self.rows = self.rows_left = self.answered = self.failed = self.truncated = 0  # the last three in this run
        self._by_shard: dict[int, Counter[str]] = {}
        self.counts: dict[str, int] = dict.fromkeys(STATUSES, 0)  # of all this run's shards, whenever they were done
        self._saved = dict.fromkeys(("rows_generated", "prompt_tokens", "completion_tokens"), 0)
        self.causes, self.parts = CauseCounts(), PartCounts()
        self.damaged: dict[int, str] = {}  # by shard: why its tar could not be read to its end

    @property
    def unsaved(self) -> int:
        return self.answered - self._saved["rows_generated"]

    def begin(self, counts: Mapping[int, Counter[str]], rows: int, rows_left: int) -> None:
        self.rows, self.rows_left = rows, rows_left
        for shard, by_status in counts.items():
            self.set_counts(shard, by_status)

    def correct_estimate(self, more_rows: int) -> None:
        """For a tar that has been read to its end."""
        self.rows, self.rows_left = self.rows + more_rows, max(0, self.rows_left + more_rows)

    def set_counts(self, shard: int, counts: Counter[str]) -> None:
        old, self._by_shard[shard] = self._by_shard.get(shard, Counter()), counts.copy()
        self.counts = {status: total + counts[status] - old[status] for status, total in self.counts.items()}

    def add(self, shard: int, result: RowResult, replaced: RowResult | None) -> None:
        self.answered, self.rows_left = self.answered + 1, max(0, self.rows_left - 1)
        for status, change in [(result.status, 1), *([(replaced.status, -1)] if replaced else [])]:
            self._by_shard[shard][status] += change
            self.counts[status] += change
        self.truncated += result.status == "truncated"
        if result.status in FAILED:
            self.failed += 1
            self.causes.add(result.cause, result.values["error"] or result.status)

    def note_saved(self, results: Sequence[RowResult]) -> None:
        self._saved["rows_generated"] += len(results)
        self._saved["prompt_tokens"] += sum(result.spent[0] for result in results)
        self._saved["completion_tokens"] += sum(result.spent[1] for result in results)

    def totals(self, measured: Mapping[str, float] = NOTHING_MEASURED) -> dict[str, Any]:
        """For `job_end`."""
        return {**self._saved, "parts_generated": self.parts.saved, "counts": dict(self.counts), **measured}

    def check_results(self, emit: Emit) -> None:
        """At the end of a job: warns of many truncated rows, and raises if too many failed."""
        counts = self.counts
        rows, truncated = sum(counts.values()) - counts["skipped"], counts["truncated"]
        if truncated > MANY_TRUNCATED_SHARE * rows:
            message = (
                f"{truncated} of {rows} rows were cut off at their token limit. To redo them, run again with "
                "--retry-failed and a higher --max-new-tokens. That does not raise a limit that a row has of its own"
            )
            emit("many_truncated", level="warning", truncated=truncated, rows=rows, message=message)
        if self.damaged:
            others = f" (like {counted(len(self.damaged) - 1, 'other tar')})" if len(self.damaged) > 1 else ""
            raise RowsFailedError(
                f"{self.damaged[min(self.damaged)]}{others}. All other rows are done; "
                "mend it, and run again to do the rest"
            )
        failed = sum(counts[status] for status in FAILED)
        if rows and failed / rows > self._max_failed:
            problem = f"{failed} of {rows} rows failed, more than --max-failed {self._max_failed} allows."
            raise RowsFailedError(problem + commonest_cause(self.causes))
        if self._strict and counts["ok"] < rows:
            listed = ", ".join(f"{count} {status}" for status, count in counts.items() if count and status not in DONE)
            raise RowsFailedError(f"--strict wants every row ok, and of {rows} there are {listed}")


def commonest_cause(causes: CauseCounts) -> str:
    """A sentence to end a message with."""
    if not (commonest := causes.commonest(1)):
        return " They failed in an earlier run: `shardgen status` has the causes, and --retry-failed redoes them"
    example, count = commonest[0]
    return f" The commonest cause ({counted(count, 'row')}) is like this one: {example}"
