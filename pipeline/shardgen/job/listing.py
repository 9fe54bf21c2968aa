"""Which of a job's workers lists its inputs. The first to come does, and the others wait for its listing.

A later one uses that listing too, while other workers are at work. Worker 0 does not, so that a rerun finds new files
even when a killed run's leases have yet to expire.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from shardgen.errors import JobError, Stopped
from shardgen.job.context import RunContext
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.listings import StoredListing, latest_listing, listing_location, write_listing
from shardgen.outputs.run_records import LeaseRecord, read_records

LOOKING_S, RENEWING_S, EXPIRING_S = 0.5, 5, 30


class ListingTurn:
    """One worker's turn to list. `shared` is another's listing, if there is one to use instead."""

    def __init__(self, run: RunContext, output: OutputFolder) -> None:
        self._run, self._output, self._started = run, output, time.time()
        self._number: int | None = None  # under which this worker is listing
        self._outcome = StoredListing()
        self.shared: StoredListing | None = None

    @property
    def is_awaited(self) -> bool:
        return self._number is not None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """A folder that cannot be written is no fault yet, as its job may be finished."""
        with suppress(JobError):
            self._wait_or_begin()
        self._run.cancellation.check()
        done = threading.Event()
        if self.is_awaited:
            (renewer := threading.Thread(target=self._renew, args=[done], name="listing", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            if self._number is not None:
                renewer.join()
                with suppress(JobError, Stopped):
                    write_listing(self._output, self._number, replace(self._outcome, time=self._started))
                    self._output.delete([listing_location(self._output, self._number - 1)])

    def share(self, listing: StoredListing) -> None:
        self._outcome = listing

    def _wait_or_begin(self) -> None:
        run, has_waited, has_told = self._run, False, False
        while run.has_peers or run.spec.has_pool:
            number, listing = latest_listing(self._output)
            if listing.is_under_way and run.spec.worker_count > 1:
                if not has_told:
                    run.emit("waiting_for_listing")
                has_waited = has_told = True
                run.cancellation.pause(LOOKING_S)
            elif run.worker.in_pool or (not listing.expires and (has_waited or (listing.files and self._is_late()))):
                self.shared = listing if listing.files else None
                return
            else:
                with suppress(FileExistsError):
                    write_listing(self._output, number + 1, StoredListing(time.time() + EXPIRING_S), replace=False)
                    self._number = number + 1
                    return
                has_waited = True

    def _is_late(self) -> bool:
        leases = read_records(self._output, "running", LeaseRecord).values()
        # With --overwrite, a dead run's listing could hide the changes that this run is for.
        may_join = self._run.spec.worker_index and not self._run.spec.overwrite
        return bool(may_join) and any(lease.expires > time.time() for lease in leases)

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(RENEWING_S) and self._number is not None:
            with suppress(JobError, Stopped):
                write_listing(self._output, self._number, StoredListing(time.time() + EXPIRING_S))
