"""A job from start to end. Every executor calls `run_lifecycle`, with a `Worker` or a `Pool` to do the tasks."""

from contextlib import suppress
from typing import Any, Protocol

from shardgen.errors import ExitCode, Stopped
from shardgen.job.announce import announce_skipped, announce_start
from shardgen.job.commit import clean_up, commit_manifest, has_new_shards
from shardgen.job.context import RunContext
from shardgen.job.listing import ListingTurn
from shardgen.job.messages import ExitStatus, Totals
from shardgen.job.seeds import Seeds
from shardgen.job.tasks import Work
from shardgen.outputs.fingerprint import JobRecord
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.listings import latest_listing
from shardgen.outputs.verification_cache import VerificationCache


class TaskRunner(Protocol):
    """Does a job's tasks: `Worker` in this process, or `Pool` through several workers."""

    @property
    def has_shards_left(self) -> bool:
        """Whether the last `run` left some of its tasks undone."""

    def start(self, work: Work) -> None:
        """Called once, when the inputs and the output have been checked."""

    def prepare(self, work: Work) -> JobRecord | None:
        """Gets ready for the tasks. Returns the job's record to commit, or None to leave that to a worker."""

    def run(self, work: Work) -> None:
        """Answers the tasks' rows and publishes their result files."""

    def close(self, error: BaseException | None) -> None: ...

    def totals(self) -> dict[str, Any]:
        """Returns the fields of `job_end`."""


def run_lifecycle(run: RunContext, runner: TaskRunner) -> ExitStatus:
    """Runs or resumes the job. A failure becomes an exit status."""
    try:
        try:
            _do_job(run, runner)
        except BaseException as error:
            run.cancellation.request(error)  # so that closing does not wait long for a store that is down
            runner.close(error)
            raise
        runner.close(None)
        if not run.worker.in_pool:
            run.stats.check_results(run.emit)
    except (Exception, Stopped, KeyboardInterrupt) as error:
        return ExitStatus(*run.exit_code_of(error), runner.totals())
    return ExitStatus(ExitCode.DONE, None, runner.totals())


def _do_job(run: RunContext, runner: TaskRunner) -> None:
    """Finds the work, loads the model, commits the manifest, does the tasks and cleans up, until no work is left."""
    output = OutputFolder(run.stores.at(run.spec.output))
    with run.cancellation.interruptible():
        work = _find_work(run, runner, output, None, is_first_pass := True)
        announce_start(run, work)
        runner.start(work)
        announce_skipped(run, work)
    while True:
        record = runner.prepare(work)
        if record is None or commit_manifest(run, work, record):  # False if a peer changed it first; plan again
            try:
                runner.run(work)
                if run.worker.in_pool:  # the pool's process does the clean-up, and any further passes
                    return
                clean_up(run, work)
            finally:
                with suppress(Stopped):
                    work.save_cache()
            if not (work.resumed.deferred or has_new_shards(run, work) or runner.has_shards_left):
                return
            is_first_pass = False
        with run.cancellation.interruptible():
            work = _find_work(run, runner, output, work, is_first_pass)


def _find_work(
    run: RunContext, runner: TaskRunner, output: OutputFolder, before: Work | None, is_first_pass: bool
) -> Work:
    """`before` is the last pass's. Its listing serves again, unless tables or shards are left to look at."""
    if before and not runner.has_shards_left and before.resumed.tables.keys().isdisjoint(before.resumed.deferred):
        stored = latest_listing(output)[1] if run.has_peers else before.resumed.listing
        work = Work(run, output, before.cache, is_first_pass, stored)
    else:
        with (turn := ListingTurn(run, output)).taken():
            work = Work(run, output, before.cache if before else VerificationCache(output), is_first_pass, turn.shared)
            # Others wait, so this does not wait for the model. Only a worker that has loaded it deletes results.
            if turn.is_awaited and not work.resumed.outdated and commit_manifest(run, work, work.record):
                if work.draws and work.tasks:
                    Seeds(work)  # which reads the whole job's ids, and so only here
                work.save_cache()
                turn.share(work.resumed.listing)
    run.stats.begin(work.counts, work.rows, work.rows_left)
    run.send(Totals(runner.totals()))
    return work
