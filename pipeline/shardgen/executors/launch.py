"""`shardgen run` and `run_job`: sets up the log, chooses an executor, and reports how the job ended."""

import sys
from collections.abc import Mapping
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardgen.errors import ExitCode, JobError
from shardgen.executors.local import local_launchers
from shardgen.executors.pool import Pool
from shardgen.executors.ray_cluster import RayCluster
from shardgen.executors.supervisor import supervise
from shardgen.job.cancellation import Cancellation
from shardgen.job.context import RunContext, WorkerConfig, new_run_id
from shardgen.job.lifecycle import run_lifecycle
from shardgen.job.messages import ExitStatus, Liveness, Message
from shardgen.job.stats import JobStats
from shardgen.job.worker import Worker
from shardgen.monitoring.archive import EventArchive
from shardgen.monitoring.events import EventLog, Sink
from shardgen.monitoring.heartbeat import Heartbeat
from shardgen.monitoring.library_warnings import warnings_as_events
from shardgen.monitoring.sinks import QueuedSink, default_sink, on_terminal
from shardgen.outputs.folder import OutputFolder
from shardgen.settings import JobSpec
from shardgen.stores.location import Stores

LOG_PROGRESS_S = 10
TERMINAL_PROGRESS_S = 0.5
# Kubernetes cuts a termination message at 4,096 bytes.
TERMINATION_BYTES = 4000


def run_job(spec: JobSpec, *, on_event: Sink | None = None, isolate: bool | None = None) -> int:
    """Runs or resumes a job, and returns the exit code of `shardgen run`.

    Events go to standard output, or as dictionaries to `on_event`, which may be called from other threads.

    With `isolate` the work is done in a child process, as the command does it, so that a row which crashes or hangs
    that process can be found. By default that is so when an earlier run has died, or `stall_seconds` is given.
    """
    interval = TERMINAL_PROGRESS_S if not on_event and on_terminal() else LOG_PROGRESS_S
    worker, cancellation = WorkerConfig(new_run_id(), interval, spec.worker_index or 0), Cancellation()
    sink = on_event or QueuedSink(
        default_sink(spec.log_prefix), cancellation.request, lambda: cancellation.is_told_to_stop
    )
    archive = EventArchive(spec.output, f"{worker.run_id}-{worker.index}")
    heartbeat, emit = Heartbeat(spec.stall_seconds), EventLog([archive, sink], worker.run_id, worker.index)

    def receive(message: Message) -> None:
        if isinstance(message, Liveness):
            heartbeat.record(*message)

    run = RunContext(spec, worker, emit, cancellation, receive)
    # Standard output is for events alone, whatever a library prints.
    with (
        cancellation.watching(spec.deadline),
        redirect_stdout(sys.stdout if on_event else sys.stderr),
        closing(archive),
    ):
        try:
            with warnings_as_events(emit), closing(heartbeat):
                if spec.heartbeat_file:
                    heartbeat.start(spec.heartbeat_file)
                status = _execute(run, isolate)
            if heartbeat.has_stalled and status.code == ExitCode.STOPPED:
                # A liveness probe stopped the job. That must count as a failure, or it could repeat for ever.
                status = status._replace(code=ExitCode.FAULT, message="stopped after its engine had stalled; run again")
            elif (
                spec.require_progress
                and status.code == ExitCode.STOPPED
                and not any(status.totals[name] for name in ("rows_generated", "parts_generated"))
            ):
                status = status._replace(code=ExitCode.FAULT, message="stopped before it had saved a row; run again")
        except JobError as error:
            status = ExitStatus(error.exit_code, str(error), run.stats.totals())
        return _report_end(emit, status, spec.termination_log, sink if isinstance(sink, QueuedSink) else None)


def refuse_job(error: JobError, values: Mapping[str, Any]) -> int:
    """Ends a job whose settings could not be read, in the way that monitors expect of any job."""
    index, sink = str(values.get("worker_index", "")), default_sink(str(values.get("log_prefix") or ""))
    emit = EventLog([sink], new_run_id(), int(index) if index.isdecimal() else 0)
    return _report_end(
        emit, ExitStatus(error.exit_code, str(error), JobStats().totals()), values.get("termination_log")
    )


def _execute(run: RunContext, isolate: bool | None) -> ExitStatus:
    spec = run.spec
    if spec.ray:
        with closing(RayCluster(spec)) as cluster:
            return run_lifecycle(run, Pool(run, cluster.launchers))
    if spec.workers not in (None, 1):
        return run_lifecycle(run, Pool(run, partial(local_launchers, spec)))
    if isolate or (isolate is None and _needs_isolation(spec)):
        return supervise(run)
    return run_lifecycle(run, Worker(run))


def _needs_isolation(spec: JobSpec) -> bool:
    with suppress(JobError):  # the job itself will say what is wrong with its output
        if OutputFolder(Stores(retry_seconds=0).at(spec.output)).files("running"):
            return not spec.output.startswith("memory:")  # no other process can see that store
    return "stall_seconds" in spec.model_fields_set


def _report_end(emit: EventLog, status: ExitStatus, termination_log: Any, queued: QueuedSink | None = None) -> int:
    if termination_log and status.message:
        with suppress(OSError):
            text = f"exit {int(status.code)}: {status.message}".encode(errors="replace")[:TERMINATION_BYTES]
            Path(str(termination_log)).write_bytes(text.decode(errors="ignore").encode())
    with suppress(JobError):  # standard output may be what failed
        level = "error" if status.code else "info"
        emit("job_end", level, exit_code=int(status.code), error=status.message, **status.totals)
    if queued and not queued.drain():  # standard error may be the same blocked pipe
        return int(status.code)
    if queued and queued.error and not status.code:
        status = status._replace(code=ExitCode.FAULT, message=str(queued.error))
    if status.message:
        print(f"shardgen: {status.message}", file=sys.stderr)
    return int(status.code)
