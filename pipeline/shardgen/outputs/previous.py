"""A shard's results from earlier runs, handed out in row order as its input is read again."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from shardgen.errors import BadJobError
from shardgen.outputs.answers import RowResult
from shardgen.outputs.results import FileMetadata, SavedFile, read_results
from shardgen.outputs.state import ShardState
from shardgen.types.answer import DONE


class PreviousResult(NamedTuple):
    result: RowResult
    saved: SavedFile  # that held it

    @property
    def metadata(self) -> FileMetadata:
        return self.saved.metadata


class PreviousResults:
    """Holds only the checkpoints that reach the rows being read, and streams the published file."""

    def __init__(self, state: ShardState) -> None:
        self._published = _results_in(state.published) if state.published else iter(())
        self._stale = state.stale
        self._next_published, self._published_stop = state.shard.start, state.shard.start + state.published_rows
        starts = [(next(_results_in(saved), (0,))[0], saved) for saved in state.checkpoints]
        self._checkpoints = deque(sorted(starts, key=lambda pair: pair[0]))
        self._held: dict[int, PreviousResult] = {}

    def take(self, start: int, stop: int) -> dict[int, PreviousResult]:
        """By row. Ranges must be asked for in order."""
        while self._next_published < min(stop, self._published_stop):
            self._next_published += 1
            if found := next(self._published, None):
                self._offer(*found)
        while self._checkpoints and self._checkpoints[0][0] < stop:
            for found in _results_in(self._checkpoints.popleft()[1]):
                self._offer(*found)
        return {row: self._held.pop(row) for row in range(start, stop) if row in self._held}

    def _offer(self, row: int, new: PreviousResult) -> None:
        """The latest retry's result wins, but nothing replaces one that is ok."""
        if row in self._stale.get(new.saved.file.location, ()):
            return
        old = self._held.get(row)
        if old is None or (old.result.status not in DONE and new.metadata.round > old.metadata.round):
            self._held[row] = new


def _results_in(saved: SavedFile) -> Iterator[tuple[int, PreviousResult]]:
    with suppress(BadJobError):  # another worker has deleted or replaced it, and its rows are simply done again
        for row, result in read_results(saved):
            yield row, PreviousResult(result, saved)
