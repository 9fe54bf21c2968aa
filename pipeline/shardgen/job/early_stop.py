"""Stopping a job at its start when nearly all rows fail, because a setting or the machine must be wrong.

Only the job's own first rows decide that, so the outcome is the same wherever a run resumes and whichever worker has
which shard. A run that starts elsewhere and sees its rows fail tries those first rows again, without saving them.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from shardgen.causes import CauseCounts
from shardgen.errors import RowsFailedError
from shardgen.inputs.files import RowReader
from shardgen.inputs.readers.tar import DamagedTarError
from shardgen.inputs.rows import Row, rows_in
from shardgen.job.stats import commonest_cause
from shardgen.job.tasks import FIRST_ROWS, Work
from shardgen.llm.in_flight import row_key
from shardgen.outputs.previous import PreviousResults
from shardgen.programs.driver import Finished
from shardgen.types.answer import FAILED, Verdict, verdict_of
from shardgen.types.parts import has_answers

FAILURE_SHARE = 0.95
TRIAL_PARTS = 4  # of each row that is tried again


class EarlyStop:
    """Watches a run's first rows. The reader names them in input order, since bad rows finish first."""

    def __init__(self, work: Work, max_failed: float) -> None:
        self._work, self._share = work, max(FAILURE_SHARE, max_failed)
        self._watched: set[int] = set()
        self._seen, self._failed, self._causes = 0, 0, CauseCounts()
        self._is_cleared = self._is_stopped = False
        # By key, whether each of the job's first rows has failed: in an earlier run, or so far in this one.
        self._first: dict[int, bool | None] = {}
        if {state.shard for state, _ in work.first_rows} & {task.shard for task in work.tasks}:
            for state, rows in work.first_rows:
                earlier = PreviousResults(state).take(rows.start, rows.stop)
                for row in rows:
                    self._first[row_key(state.shard.number, row)] = (
                        earlier[row].result.is_lost if row in earlier else None
                    )
        self._unknown = list(self._first.values()).count(None)

    @property
    def is_failing(self) -> bool:
        """While this holds, failures are not saved: after a fix, the rerun must not skip those rows."""
        return self._is_stopped or (not self._is_cleared and self._failed > self._share * self._seen)

    @property
    def needs_verdict(self) -> bool:
        return self._seen == FIRST_ROWS and self.is_failing

    def watch(self, key: int) -> None:
        if len(self._watched) < FIRST_ROWS:
            self._watched.add(key)

    def add(self, finished: Finished, verdict: Verdict) -> None:
        key, has_failed = finished.key, _has_failed(finished, verdict)
        if key in self._watched:
            if has_failed:
                self._failed += 1
                self._causes.add(verdict.cause, verdict.error or verdict.status)
            self._seen += 1
        if self._first.get(key, False) is None:
            self._first[key], self._unknown = has_failed, self._unknown - 1
            if (
                not self._unknown
                and len(self._first) == FIRST_ROWS
                and (failed := sum(map(bool, self._first.values()))) > self._share * FIRST_ROWS
            ):
                self._is_stopped = True
                raise self._error(failed)

    def decide(self, first_rows: Iterable[Finished]) -> None:
        """Raises if the job's first rows fail here and now."""
        worked = 0
        for finished in first_rows:
            worked += not _has_failed(finished, verdict_of(finished.answers))
            if FIRST_ROWS - worked <= self._share * FIRST_ROWS:
                self._is_cleared = True
                return
        raise self._error(FIRST_ROWS - worked)

    def first_rows(self) -> Iterator[Row]:
        """Each asks for one token."""
        work, reader = self._work, RowReader()
        for state, rows in work.first_rows:
            file, earlier = work.open(state.shard.source), PreviousResults(state).take(rows.start, rows.stop)
            crashed = {row for row, previous in earlier.items() if previous.result.cause == "crash"}
            with suppress(DamagedTarError):
                for first, batch in reader.read(file, rows.start, rows.stop):
                    indices = (index for index in range(len(batch)) if first + index not in crashed)
                    for row in rows_in(batch, indices, file, work.columns, row_key(state.shard.number, first)):
                        yield replace(row, options={**row.options, "max_new_tokens": 1})

    def _error(self, failed: int) -> RowsFailedError:
        return RowsFailedError(
            f"stopped early, as {failed} of the job's first {FIRST_ROWS} rows failed "
            f"(--max-failed 1 goes on regardless).{commonest_cause(self._causes)}"
        )


def _has_failed(finished: Finished, verdict: Verdict) -> bool:
    """A bad page in a book that is otherwise answered says nothing against the settings."""
    return verdict.status in FAILED and not has_answers(finished.parts)
