"""Rounds of `--retry-failed`. An interrupted retry goes on with its round, and a finished one starts the next."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardgen.records import FAILED
from shardgen.storage.earlier import Earlier
from shardgen.storage.results import Receipt
from shardgen.storage.survey import ShardState


class Round(NamedTuple):
    number: int
    limit: int  # the retry's max_new_tokens; 0 in an ordinary run, which redoes nothing

    def rows_due(self, receipt: Receipt) -> int:
        """How many of a file's rows this round redoes, at most."""
        return sum(count for status, count in receipt.counts.items() if self._redoes(status, receipt))

    def redoes(self, earlier: Earlier) -> bool:
        return self._redoes(earlier.result.status, earlier.receipt) and earlier.result.completion_tokens <= self.limit

    def _redoes(self, status: str, receipt: Receipt) -> bool:
        if status == "ok" or not self.limit or receipt.round >= self.number:
            return False
        # Greedy decoding would end the same way under a limit that a retry has already given it.
        return status in FAILED or receipt.retry_limit < self.limit


def choose_round(states: Sequence[ShardState], limit: int, crashed: Collection[int]) -> Round:
    """`crashed` has the numbers of the rounds in which a worker died, and whose notes still stand."""
    receipts = [receipt for state in states for _, receipt in state.saved]
    latest = max((Round(receipt.round, receipt.retry_limit) for receipt in receipts), default=Round(0, 0))
    checkpointed = any(receipt.round == latest.number for state in states for _, receipt in state.checkpoints)
    is_open = bool(latest.limit) and (checkpointed or latest.number in crashed or any(map(latest.rows_due, receipts)))
    if not limit:  # an ordinary run's failures join an open round, and else wait for the next
        return Round(0 if is_open else latest.number, 0)
    return latest if is_open and latest.limit == limit else Round(latest.number + 1, limit)
