"""A run's note in the output folder, from which `shardgen status` knows what is under way and how fast."""

import time
from collections.abc import Sequence

from shardgen.runner.context import Run
from shardgen.runner.progress import Progress
from shardgen.storage.notes import LAST_RUN, RunNote, write_note
from shardgen.storage.output import OutputFolder

LEAST_INTERVAL_S = 5
# A run is taken for dead after missing this many checkpoints. Loading a model gets the longer time.
MISSED_CHECKPOINTS = 3
LOADING_S = 600


class Presence:
    def __init__(self, run: Run, output: OutputFolder, progress: Progress) -> None:
        self._run, self._output, self._progress = run, output, progress
        self._place = output.own / "running" / run.note_name
        self._arrived, self._written = False, -float(LEAST_INTERVAL_S)

    def arrive(self) -> None:
        write_note(self._output, self._place, RunNote(time.time(), time.time() + LOADING_S))
        self._arrived = True

    def refresh(self, shards: Sequence[int]) -> None:
        self._run.tell_supervisor("totals", self._run.tally.totals(self._progress.measured()))
        if time.monotonic() - self._written >= LEAST_INTERVAL_S and not self._run.stop.requested:
            write_note(self._output, self._place, self._note(shards))
            self._written = time.monotonic()

    def leave(self) -> None:
        if self._arrived:
            self._output.delete([self._place])
            if self._run.tally.answered:
                write_note(self._output, self._output.own / LAST_RUN, self._note([]))

    def _note(self, shards: Sequence[int]) -> RunNote:
        lifetime = MISSED_CHECKPOINTS * max(LEAST_INTERVAL_S, self._run.spec.checkpoint_seconds)
        return RunNote(time.time(), time.time() + lifetime, shards, *self._progress.speeds())
