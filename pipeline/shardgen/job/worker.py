"""Doing a job's tasks in this process: rows go from the reader through their programs to the writer."""

import time
from collections import abc
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardgen.errors import BadJobError, BrokenDeviceError, JobError, Stopped, one_line, shown
from shardgen.inputs.rows import Row
from shardgen.job.context import RunContext
from shardgen.job.early_stop import TRIAL_PARTS, EarlyStop
from shardgen.job.lease import Lease
from shardgen.job.messages import Totals
from shardgen.job.progress import ProgressReporter
from shardgen.job.reader import TaskReader
from shardgen.job.tasks import Work
from shardgen.job.writer import OutputWriter
from shardgen.llm.remarks import warn_of_settings
from shardgen.outputs.fingerprint import JobRecord
from shardgen.outputs.run_records import write_crash_record
from shardgen.programs.driver import Finished, Pause, Program, drive
from shardgen.programs.parts import PartsProgram
from shardgen.programs.steps import StepProgram

if TYPE_CHECKING:
    from shardgen.endpoint.server import Server
    from shardgen.llm.llm import LLM


class Worker:
    """The `TaskRunner` that holds a model, or uses a server. It imports torch only when it has to load the model."""

    has_shards_left = False

    def __init__(self, run: RunContext) -> None:
        self._run, self._progress = run, ProgressReporter(run)
        self._lease: Lease | None = None
        self._llm: LLM | Server | None = None
        self._resolved: Mapping[str, Any] = {}
        self._closing = ExitStack()

    def start(self, work: Work) -> None:
        self._progress.start()
        if (work.tasks or self._run.spec.require_fast_kernels) and not self._run.spec.endpoint:
            from shardgen.job.startup import check_machine

            check_machine(self._run.spec, self._run.emit, self._run.stores)

    def prepare(self, work: Work) -> JobRecord:
        if not work.tasks:
            return work.record
        # Writing the lease also finds an unwritable output before the model is loaded.
        self._lease = Lease(self._run, work.output, self._progress)
        with self._run.cancellation.interruptible():
            if not self._llm and self._run.spec.endpoint:
                self._llm = self._connect(work)
            elif not self._llm:
                from shardgen.job.startup import start_llm

                self._llm, self._resolved = start_llm(self._run, work)
            return _with_resolved_model(work.record, self._resolved)

    def run(self, work: Work) -> None:
        if not (work.tasks and self._llm):
            return
        self._progress.start_timing(self._llm)
        early_stop = EarlyStop(work, self._run.spec.max_failed)
        writer = OutputWriter(self._run, work, early_stop, self._note_saved)
        llm, steps = self._llm, StepProgram(work.columns.graph, work.precedence, self._llm.takes_media)
        program = PartsProgram(steps, work.settings, work.has_parts)
        saving = replace(program, on_split=writer.add_split, on_part=writer.add_part) if work.has_parts else program

        def answered(rows: Iterable[Row | Pause], program: Program) -> closing[abc.Generator[Finished, None, None]]:
            return closing(drive(llm.open(), program, rows, self._run.cancellation.check))

        with writer.running(), self._run.cancellation.interruptible():
            for rows in TaskReader(self._run, work, writer, early_stop).streams():
                with answered(rows, saving) as finished_rows:
                    for finished in finished_rows:
                        writer.add_result(finished)
                if early_stop.needs_verdict:
                    with answered(early_stop.first_rows(), replace(program, most_parts=TRIAL_PARTS)) as finished_rows:
                        early_stop.decide(finished_rows)
        if writer.has_open_shards:
            raise Stopped
        self._run.stats.rows_left = 0  # in a retry it was an upper bound
        self._progress.stop_timing()
        self._progress.report()

    def close(self, error: BaseException | None) -> None:
        rows = self._run.in_flight.keys()._replace(preparing=[])
        with suppress(JobError, Stopped):
            if self._lease and rows.running and isinstance(error, BrokenDeviceError):
                # A row may have broken the device, and would do so again in every rerun.
                cause = one_line(f"the row broke the device twice: {error}")
                write_crash_record(self._lease.output, self._run.crash_record(cause, False, rows))
        with suppress(JobError, Stopped):
            if self._lease:
                self._lease.release()
        self._progress.stop()
        self._closing.close()

    def totals(self) -> dict[str, Any]:
        return self._run.stats.totals(self._progress.measured())

    def _connect(self, work: Work) -> "Server":
        from shardgen.endpoint.server import Server

        run, spec, started = self._run, work.settings, time.perf_counter()
        server = Server(spec, run.stores, run.in_flight, run.emit, run.worker.workers_per_machine)
        self._closing.callback(server.close)
        server.connect(work.precedence.expected)
        warn_of_settings(spec, True, "endpoint", run.emit, work.rows_sample)
        elapsed_s = round(time.perf_counter() - started, 3)
        run.emit("endpoint_ready", endpoint=shown(spec.endpoint), model=spec.model, elapsed_s=elapsed_s)
        return server

    def _note_saved(self, open_shards: list[int]) -> None:
        self._run.send(Totals(self.totals()))
        if self._lease:
            self._lease.renew(open_shards)


def _with_resolved_model(record: JobRecord, resolved: Mapping[str, Any]) -> JobRecord:
    """Fills in what a job's record leaves open until a model has been loaded."""
    differing = [name for name, value in resolved.items() if getattr(record, name) not in (None, "auto", value)]
    if differing == ["chat_format"]:
        raise BadJobError(
            "the model has another chat template or other end tokens here than in this job's other workers or earlier "
            "runs. Check that its cached files are complete, or choose another --output"
        )
    if differing:
        raise JobError("another worker has just begun this job with another commit or dtype; run again to use those")
    return replace(record, **resolved)
