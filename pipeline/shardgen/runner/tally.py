"""Counting results, and deciding from the counts whether the job has failed."""

import re
from collections import Counter

from shardgen.errors import RowsFailedError
from shardgen.records import FAILED, STATUSES, Emit, Result

# A run stops when this share of its first rows fail: the fault is then the job's, not the rows'.
OPENING_ROWS = 256
HOPELESS_SHARE = 0.95
MANY_TRUNCATED_SHARE = 0.1
MAX_CAUSES = 100


class Tally:
    def __init__(self, max_failed: float = 1, strict: bool = False) -> None:
        self._max_failed, self._strict = max_failed, strict
        self.earlier: Counter[str] = Counter()  # by status, published before this run
        self.now: Counter[str] = Counter()
        self.prompt_tokens = self.completion_tokens = 0
        self._opening_rows = self._opening_failures = 0
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    @property
    def counts(self) -> dict[str, int]:
        return {status: self.earlier[status] + self.now[status] for status in STATUSES}

    @property
    def looks_hopeless(self) -> bool:
        """While this holds nothing should be published, or a rerun would skip rows that a fix could save."""
        return self._opening_failures > max(HOPELESS_SHARE, self._max_failed) * self._opening_rows

    def add(self, number: int, result: Result) -> None:
        """`number` is the row's place in this run's input. Bad rows finish first, so arrival order would mislead."""
        self.now[result.status] += 1
        self.prompt_tokens += result.prompt_tokens
        self.completion_tokens += result.completion_tokens
        if result.status in FAILED:
            self._note_cause(result.error or result.status)
        if number < OPENING_ROWS:
            self._opening_rows += 1
            self._opening_failures += result.status in FAILED
            if self._opening_rows == OPENING_ROWS and self.looks_hopeless:
                raise RowsFailedError(
                    f"stopped early, as {self._opening_failures} of the first {OPENING_ROWS} rows failed "
                    f"(--max-failed 1 goes on regardless).{self._commonest_cause()}"
                )

    def conclude(self, emit: Emit) -> None:
        counts = self.counts
        rows, truncated = sum(counts.values()), counts["truncated"]
        if truncated > MANY_TRUNCATED_SHARE * rows:
            message = (
                f"{truncated} of {rows} rows were cut off at their token limit. To redo them, run again with a "
                "higher --max-new-tokens and a new --output"
            )
            emit("many_truncated", level="warning", truncated=truncated, rows=rows, message=message)
        failed = sum(counts[status] for status in FAILED)
        if rows and failed / rows > self._max_failed:
            problem = f"{failed} of {rows} rows failed, more than --max-failed {self._max_failed} allows."
            raise RowsFailedError(problem + self._commonest_cause())
        if self._strict and counts["ok"] < rows:
            listed = ", ".join(f"{count} {status}" for status, count in counts.items() if count and status != "ok")
            raise RowsFailedError(f"--strict wants every row ok, and of {rows} there are {listed}")

    def _note_cause(self, error: str) -> None:
        # One cause has many wordings, which differ in file names and numbers.
        cause = re.sub(r"\S*[\d/.]\S*", "", error)
        if cause in self._causes or len(self._causes) < MAX_CAUSES:
            self._causes[cause] += 1
            self._examples.setdefault(cause, error)

    def _commonest_cause(self) -> str:
        if not self._causes:
            return " They failed in an earlier run: see the results' error column, and delete a result file to redo it"
        cause, count = self._causes.most_common(1)[0]
        return f" The commonest cause ({count} rows) is like this one: {self._examples[cause]}"
