"""A shard's results from earlier runs, handed out in row order as its input is read again."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from shardgen.errors import BadJobError
from shardgen.outputs.answers import PARTS, RowResult
from shardgen.outputs.results import SPLIT, FileMetadata, SavedFile, read_results
from shardgen.outputs.state import ShardState
from shardgen.types.answer import DONE
from shardgen.types.parts import Part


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
        self._parts: defaultdict[int, list[PreviousResult]] = defaultdict(list)  # by row, from checkpoints of parts
        # By row: the latest round in which it was answered from media that has changed since.
        in_order = sorted(state.saved, key=lambda saved: saved.metadata.round)
        self._stale_rounds = {
            row: one.metadata.round for one in in_order for row in state.stale.get(one.file.location, ())
        }

    def take(self, start: int, stop: int) -> dict[int, PreviousResult]:
        """By row. Ranges must be asked for in order."""
        for row in [row for row in self._parts if row < start]:
            del self._parts[row]
        while self._next_published < min(stop, self._published_stop):
            self._next_published += 1
            if found := next(self._published, None):
                self._offer(*found)
        while self._checkpoints and self._checkpoints[0][0] < stop:
            for found in _results_in(self._checkpoints.popleft()[1]):
                self._offer(*found)
        return {row: self._held.pop(row) for row in range(start, stop) if row in self._held}

    def parts_of(self, row: int, whole: PreviousResult | None) -> dict[Part, PreviousResult | None]:
        """For a row of the last range, whose result is `whole`: its parts, each with any latest result."""
        since = max(self._stale_rounds.get(row, -1), whole.metadata.round if whole else -1)
        records = sorted((one for one in self._parts.get(row, ()) if one.metadata.round > since), key=_round)
        lists = [one for one in records if one.result.status == SPLIT]
        if whole and whole.result.values.get(PARTS):
            lists = records = [whole, *records]
        parts: dict[Part, PreviousResult | None] = dict.fromkeys(lists[0].result.parts if lists else ())
        for record in records:
            for part, result in record.result.parts.items():
                if part in parts and result.status and _replaces(new := record._replace(result=result), parts[part]):
                    parts[part] = new
        return parts

    def _offer(self, row: int, new: PreviousResult) -> None:
        if new.saved.has_only_parts:
            self._parts[row].append(new)
        elif row not in self._stale.get(new.saved.file.location, ()) and _replaces(new, self._held.get(row)):
            self._held[row] = new


def _replaces(new: PreviousResult, old: PreviousResult | None) -> bool:
    """The latest retry's result wins, but nothing replaces one that is ok."""
    return old is None or (old.result.status not in DONE and _round(new) > _round(old))


def _round(previous: PreviousResult) -> int:
    return previous.metadata.round


def _results_in(saved: SavedFile) -> Iterator[tuple[int, PreviousResult]]:
    with suppress(BadJobError):  # another worker has deleted or replaced it, and its rows are simply done again
        for row, result in read_results(saved):
            yield row, PreviousResult(result, saved)
