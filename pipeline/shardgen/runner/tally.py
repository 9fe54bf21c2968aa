"""Counting results, and deciding from the counts whether the job has failed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardgen.errors import RowsFailedError
from shardgen.records import FAILED, STATUSES, Emit, Result

# A run stops when this share of its first rows fail: the fault is then the job's, not the rows'.
OPENING_ROWS = 256
HOPELESS_SHARE = 0.95
MANY_TRUNCATED_SHARE = 0.1
MAX_CAUSES = 100
SAVINGS = ("drafted_tokens", "accepted_tokens", "reused_prompt_tokens", "reused_images", "reused_answers")
SUMMED = ("rows_generated", "prompt_tokens", "completion_tokens", *SAVINGS, "generation_s")
NOTHING_MEASURED = {**dict.fromkeys(SAVINGS, 0), "generation_s": 0.0}


def kind_of_error(error: str) -> str:
    """One cause has many wordings, which differ in file names and numbers."""
    return re.sub(r"\S*[\d/.]\S*", "", re.sub(r"(?<=^cannot read (image|video) ).*?(?=: )|(?<=not found).*", "", error))


class Causes:
    """Counts errors by kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, error: str, count: int = 1) -> None:
        cause = kind_of_error(error)
        if cause in self._counts or len(self._counts) < MAX_CAUSES:
            self._counts[cause] += count
            self._examples.setdefault(cause, error)

    def commonest(self, most: int) -> list[tuple[str, int]]:
        """An example of each, and its count."""
        return [(self._examples[cause], count) for cause, count in self._counts.most_common(most)]


class Tally:
    def __init__(self, max_failed: float = 1, strict: bool = False) -> None:
        self._max_failed, self._strict = max_failed, strict
        self.rows = self.rows_left = self.answered = self.failed = self.truncated = 0  # the last three in this run
        self._by_shard: dict[int, Counter[str]] = {}
        self.counts: dict[str, int] = dict.fromkeys(STATUSES, 0)  # of all this run's shards, whenever they were done
        self._saved = dict.fromkeys(("rows_generated", "prompt_tokens", "completion_tokens"), 0)
        self._opening_rows = self._opening_failures = 0
        self.causes, self._has_worked = Causes(), False

    @property
    def looks_hopeless(self) -> bool:
        return self._opening_failures > max(HOPELESS_SHARE, self._max_failed) * self._opening_rows

    @property
    def unsaved(self) -> int:
        return self.answered - self._saved["rows_generated"]

    def begin(self, counts: Mapping[int, Counter[str]], rows: int, rows_left: int) -> None:
        self.rows, self.rows_left = rows, rows_left
        self._has_worked = any(own[status] for own in counts.values() for status in STATUSES if status not in FAILED)
        for shard, own in counts.items():
            self.set_counts(shard, own)

    def set_counts(self, shard: int, counts: Counter[str]) -> None:
        old, self._by_shard[shard] = self._by_shard.get(shard, Counter()), counts.copy()
        self.counts = {status: total + counts[status] - old[status] for status, total in self.counts.items()}

    def add(self, shard: int, result: Result, replaced: Result | None, opening: bool) -> RowsFailedError | None:
        """`opening` marks the first rows of the run's input: bad rows finish first, so arrival order would mislead.

        Returns the error with which to stop, when those have nearly all failed.
        """
        self.answered, self.rows_left = self.answered + 1, max(0, self.rows_left - 1)
        for status, change in [(result.status, 1), *([(replaced.status, -1)] if replaced else [])]:
            self._by_shard[shard][status] += change
            self.counts[status] += change
        self.truncated += result.status == "truncated"
        if result.status in FAILED:
            self.failed += 1
            self.causes.add(result.error or result.status)
        if opening:
            self._opening_rows += 1
            # Settings that have worked before are sound. Only the machine can have changed, as by a missing mount.
            is_the_rows_own = result.status == "invalid" and not re.search("not found|cannot read", result.error or "")
            self._opening_failures += result.status in FAILED and not (self._has_worked and is_the_rows_own)
            if self._opening_rows == OPENING_ROWS and self.looks_hopeless:
                return RowsFailedError(
                    f"stopped early, as {self._opening_failures} of the first {OPENING_ROWS} rows failed "
                    f"(--max-failed 1 goes on regardless).{self._commonest_cause()}"
                )
        return None

    def note_saved(self, results: Sequence[Result]) -> None:
        self._saved["rows_generated"] += len(results)
        self._saved["prompt_tokens"] += sum(result.prompt_tokens for result in results)
        self._saved["completion_tokens"] += sum(result.completion_tokens for result in results)

    def totals(self, measured: Mapping[str, float] = NOTHING_MEASURED) -> dict[str, Any]:
        """For `job_end`."""
        return {**self._saved, "counts": dict(self.counts), **measured}

    def conclude(self, emit: Emit) -> None:
        counts = self.counts
        rows, truncated = sum(counts.values()), counts["truncated"]
        if truncated > MANY_TRUNCATED_SHARE * rows:
            message = (
                f"{truncated} of {rows} rows were cut off at their token limit. To redo them, run again with "
                "--retry-failed and a higher --max-new-tokens"
            )
            emit("many_truncated", level="warning", truncated=truncated, rows=rows, message=message)
        failed = sum(counts[status] for status in FAILED)
        if rows and failed / rows > self._max_failed:
            problem = f"{failed} of {rows} rows failed, more than --max-failed {self._max_failed} allows."
            raise RowsFailedError(problem + self._commonest_cause())
        if self._strict and counts["ok"] < rows:
            listed = ", ".join(f"{count} {status}" for status, count in counts.items() if count and status != "ok")
            raise RowsFailedError(f"--strict wants every row ok, and of {rows} there are {listed}")

    def _commonest_cause(self) -> str:
        if not (commonest := self.causes.commonest(1)):
            return " They failed in an earlier run: `shardgen status` has the causes, and --retry-failed redoes them"
        example, count = commonest[0]
        return f" The commonest cause ({count} rows) is like this one: {example}"
