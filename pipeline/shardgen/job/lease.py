"""A file in the output folder that says that this worker is alive."""

import time
from collections.abc import Sequence

from shardgen.job.context import RunContext
from shardgen.job.progress import ProgressReporter
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.run_records import LAST_RUN, LeaseRecord, write_record

MIN_INTERVAL_S = 5
# A lease expires after this many missed checkpoints. Loading a model gets longer.
MISSED_CHECKPOINTS = 3
LOADING_S = 600


class Lease:
    """Tells `shardgen status` and other runs which shards are in progress, and how fast. It locks nothing."""

    def __init__(self, run: RunContext, output: OutputFolder, progress: ProgressReporter) -> None:
        self._run, self.output, self._progress = run, output, progress
        self._location, self._written = output.metadata_folder / "running" / run.lease_name, -float(MIN_INTERVAL_S)
        write_record(output, self._location, LeaseRecord(time.time(), time.time() + LOADING_S))

    def renew(self, shards: Sequence[int]) -> None:
        if time.monotonic() - self._written >= MIN_INTERVAL_S and not self._run.cancellation.requested:
            write_record(self.output, self._location, self._record(shards))
            self._written = time.monotonic()

    def release(self) -> None:
        self.output.delete([self._location])
        if self._run.stats.answered:
            write_record(self.output, self.output.metadata_folder / LAST_RUN, self._record([]))

    def _record(self, shards: Sequence[int]) -> LeaseRecord:
        lifetime = MISSED_CHECKPOINTS * max(MIN_INTERVAL_S, self._run.spec.checkpoint_seconds)
        return LeaseRecord(time.time(), time.time() + lifetime, shards, *self._progress.speeds())
