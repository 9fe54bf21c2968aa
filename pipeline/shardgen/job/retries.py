"""Rounds of `--retry-failed`. An interrupted retry goes on with its round, and a finished one starts the next."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardgen.outputs.answers import PARTS
from shardgen.outputs.previous import PreviousResult
from shardgen.outputs.results import FileMetadata
from shardgen.outputs.state import ShardState
from shardgen.types.answer import DONE, FAILED


class Round(NamedTuple):
    number: int
    limit: int  # the retry's max_new_tokens; 0 in an ordinary run, which redoes nothing
    has_steps: bool = False  # asks have limits of their own, and further attempts have new draws

    def rows_due(self, metadata: FileMetadata) -> int:
        """How many of a file's rows this round redoes, at most."""
        return sum(count for status, count in metadata.counts.items() if self._redoes(status, metadata))

    def redoes(self, earlier: PreviousResult) -> bool:
        values = earlier.result.values
        has_room = self.has_steps or bool(values.get(PARTS)) or values["completion_tokens"] <= self.limit
        return has_room and self._redoes(earlier.result.status, earlier.metadata)

    def _redoes(self, status: str, metadata: FileMetadata) -> bool:
        if status in DONE or not self.limit or metadata.round >= self.number:
            return False
        # Greedy decoding would end the same way under a limit that a retry has already given it.
        return status in FAILED or self.has_steps or metadata.retry_limit < self.limit


def choose_round(states: Sequence[ShardState], limit: int, crashed: Collection[int], has_steps: bool) -> Round:
    """`crashed` has the numbers of the rounds in which a worker died, and whose crash records still exist."""
    file_metadata = [metadata for state in states for _, metadata in state.saved]
    rounds = (Round(metadata.round, metadata.retry_limit, has_steps) for metadata in file_metadata)
    latest = max(rounds, default=Round(0, 0))
    checkpointed = any(metadata.round == latest.number for state in states for _, metadata in state.checkpoints)
    is_open = bool(latest.limit) and (
        checkpointed or latest.number in crashed or any(map(latest.rows_due, file_metadata))
    )
    if not limit:  # not a retry: let an unfinished round redo this run's failures, or else the next round
        return Round(0 if is_open else latest.number, 0)
    return latest if is_open and latest.limit == limit else Round(latest.number + 1, limit, has_steps)
