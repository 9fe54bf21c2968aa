"""Running a group so that one row's failure, or a lack of memory, costs no other row its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from shardgen.errors import BrokenDeviceError, describe, is_out_of_memory
from shardgen.types.answer import Failure
from shardgen.types.events import Emit

Row = TypeVar("Row")
Output = TypeVar("Output")
Attempt = Callable[[Sequence[Row]], Sequence[Output]]  # one output per row

# Attempts that must succeed in a row before the limit is doubled.
PATIENCE = 8
MAX_PATIENCE = 1024
# After these CUDA errors, every later call in the process fails too.
STICKY_CUDA_ERRORS = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "uncorrectable ecc",
    "launch timed out",
)


class BatchLimit:
    """The most rows to try at once: None until an OOM, and again once it has recovered."""

    def __init__(self, batch_size: int) -> None:
        self.rows: int | None = None
        self._batch_size = batch_size
        self._patience, self._successes, self._probing = PATIENCE, 0, False

    def lower(self, rows: int) -> None:
        if self._probing:  # the larger size still fails, so try it less often
            self._patience = min(2 * self._patience, MAX_PATIENCE)
        self.rows, self._successes, self._probing = rows, 0, False

    def note_success(self) -> None:
        self._successes += 1
        if self._successes < self._patience:
            return
        if self._probing:
            self._patience = PATIENCE
        self._successes, self._probing = 0, self.rows is not None
        if self.rows is not None:
            self.rows = 2 * self.rows if 2 * self.rows < self._batch_size else None


class BatchSplitter:
    """Runs a batch through one stage of an engine, and splits it in half when it fails."""

    def __init__(self, stage: str, batch_size: int, emit: Emit, recover: Callable[[Failure], None]) -> None:
        self.limit = BatchLimit(batch_size)
        self._stage, self._emit, self._recover = stage, emit, recover

    def run(
        self,
        rows: Sequence[Row],
        attempt: Attempt[Row, Output],
        enlarged: Attempt[Row, Output] | None = None,
        padded_rows: int = 0,
    ) -> list[Output | Failure]:
        """Returns an output or a failure for each row, in order.

        `enlarged` adds filler to the group. It goes first, unless memory has lately been short.
        """
        before = self.limit.rows
        outputs = self._run(rows, attempt, enlarged, padded_rows) if before is None else self._run(rows, attempt)
        if any(isinstance(output, Failure) and output.status == "oom" for output in outputs):
            self.limit.rows = before  # the row was too large, not the group
        return outputs

    def _run(
        self,
        rows: Sequence[Row],
        attempt: Attempt[Row, Output],
        enlarged: Attempt[Row, Output] | None = None,
        padded_rows: int = 0,
    ) -> list[Output | Failure]:
        if self.limit.rows is not None and len(rows) > self.limit.rows:
            middle = self.limit.rows
        else:
            outcome = guarded(self._stage, partial(enlarged or attempt, rows))
            if not isinstance(outcome, Failure):
                self.limit.note_success()
                return list(outcome)
            # The exception is gone by now, and with it the tensors that its traceback held.
            self._recover(outcome)
            if len(rows) == 1 and enlarged is None:
                return [outcome]
            middle = (len(rows) + 1) // 2
            if outcome.status == "oom":
                self.limit.lower(max(middle, padded_rows // 2))
            report_split(self._emit, self._stage, len(rows), outcome)
        outputs = self._run(rows[:middle], attempt)
        # Take the rest in a loop, because recursion would go as deep as the batch.
        while rest := rows[len(outputs) :]:
            outputs += self._run(rest[: self.limit.rows], attempt)
        return outputs


def guarded(stage: str, work: Callable[[], Output]) -> Output | Failure:
    """Turns an exception into a `Failure`, worded for the case that one row is left to blame."""
    try:
        return work()
    except Exception as error:
        if any(sign in str(error).lower() for sign in STICKY_CUDA_ERRORS):
            raise BrokenDeviceError(error) from error
        if is_out_of_memory(error):
            advice = "shorten it, shrink its media or use more memory"
            return Failure("out_of_memory", f"out of memory in {stage} even alone; {advice} ({describe(error)})")
        return Failure("model_error", f"{stage} failed: {describe(error)}")


def report_split(emit: Emit, stage: str, rows: int, failure: Failure) -> None:
    if failure.status == "oom":
        emit("oom_split", level="warning", batch_size=rows, stage=stage)
    else:
        emit("error_split", level="warning", error=failure.message, batch_size=rows, stage=stage)
