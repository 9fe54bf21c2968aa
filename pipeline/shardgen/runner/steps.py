"""The order of a job's steps in the process that does its work, and how each way of ending becomes an exit code."""

from contextlib import suppress
from typing import TYPE_CHECKING

from shardgen.errors import BrokenDeviceError, ExitCode, JobError, Stopped, one_line
from shardgen.runner.announcing import announce, announce_skipped
from shardgen.runner.context import Ending, Run, crash_note, ending_of
from shardgen.runner.presence import Presence
from shardgen.runner.progress import Progress
from shardgen.runner.work import Work
from shardgen.storage.ledger import Ledger
from shardgen.storage.notes import write_crash_note
from shardgen.storage.output import OutputFolder

if TYPE_CHECKING:
    from shardgen.runner.startup import StartedModel


def take_steps(run: Run) -> Ending:
    progress = Progress(run.tally, run.emit, run.progress_interval)
    code, message = ExitCode.DONE, None
    try:
        _Job(run, progress).do()
    except (Exception, Stopped, KeyboardInterrupt) as raised:
        code, message = ending_of(raised, run)
    finally:
        progress.stop()
    return Ending(code, message, run.tally.totals(progress.measured()))


class _Job:
    def __init__(self, run: Run, progress: Progress) -> None:
        self._run, self._progress = run, progress
        self._output = OutputFolder(run.stores.at(run.spec.output))
        self._presence = Presence(run, self._output, progress)
        self._model: StartedModel | None = None

    def do(self) -> None:
        run = self._run
        with run.stop.interruptible():
            self._ledger = Ledger(self._output)
            work = self._find_work()
            if not run.claim:  # a pool's coordinator speaks for the job
                announce(work, run)
            self._progress.start()
            if work.tasks or run.spec.require_fast_kernels:
                from shardgen.runner import startup

                startup.check_machine(run.spec, run.emit)
            if not run.claim:
                announce_skipped(work, run.emit)
        try:
            work = self._complete(work, compare_all=False)
            while not run.claim and (work.put_off or work.has_grown()):
                with run.stop.interruptible():
                    work = self._find_work(compare_all=True)
                work = self._complete(work, compare_all=True)
        except BaseException as error:
            run.stop.request(error)  # so that the clean-up does not wait long for a store that is down
            if isinstance(error, BrokenDeviceError):
                self._note_broken_device(error)
            raise
        finally:
            with suppress(JobError, Stopped):
                self._presence.leave()
        if not run.claim:
            run.tally.conclude(run.emit)

    def _find_work(self, compare_all: bool = False) -> Work:
        work = Work(self._run, self._output, self._ledger, compare_all)
        self._run.tally.begin(work.counts, work.rows, sum(task.rows_left for task in work.tasks))
        self._run.tell_supervisor("totals", self._run.tally.totals(self._progress.measured()))
        return work

    def _complete(self, work: Work, compare_all: bool) -> Work:
        run = self._run
        while True:
            if work.tasks:
                self._presence.arrive()  # also finds an unwritable output, before the model is paid for
            with run.stop.interruptible():
                record = self._model_for(work).record(work.record) if work.tasks else work.record
            if work.begin(record):
                break
            with run.stop.interruptible():
                work = self._find_work(compare_all)
        try:
            if work.tasks and self._model:
                from shardgen.runner.saver import Saver
                from shardgen.runner.worker import Worker

                self._progress.start_timing(self._model.inference)
                saver = Saver(run, work, self._presence.refresh)
                with saver.saving(), run.stop.interruptible():
                    Worker(run, work, saver).answer_all(self._model.inference)
                if saver.unfinished:
                    raise Stopped
                run.tally.rows_left = 0  # in a retry it was an upper bound
                self._progress.stop_timing()
                self._progress.report()
            if not run.claim:
                work.finish()
        finally:
            with suppress(Stopped):
                self._ledger.save(merge=not work.put_off)
        return work

    def _model_for(self, work: Work) -> "StartedModel":
        from shardgen.runner import startup

        self._model = self._model or startup.start_model(self._run, work)
        return self._model

    def _note_broken_device(self, error: BrokenDeviceError) -> None:
        """A row may have caused it, and would again in every rerun."""
        at_work = self._run.board.at_work()._replace(preparing=[])
        if at_work.running:
            note = crash_note(one_line(f"the row broke the device twice: {error}"), False, at_work, self._run.tags)
            with suppress(JobError, Stopped):
                write_crash_note(self._output, note)
