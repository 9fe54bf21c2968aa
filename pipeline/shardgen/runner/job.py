"""`shardgen run` and `run_job`: where a job's work is done, where its events go, and its last one."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shardgen.errors import ExitCode, JobError
from shardgen.runner.context import Ending, Run, new_id
from shardgen.runner.monitoring.events import Backlog, EventLog, Sink, default_sink, on_terminal
from shardgen.runner.monitoring.heartbeat import Heartbeat
from shardgen.runner.monitoring.journal import Journal
from shardgen.runner.monitoring.libraries import warnings_as_events
from shardgen.runner.stop import Stop
from shardgen.runner.tally import Tally
from shardgen.settings import JobSpec
from shardgen.storage.output import OutputFolder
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
    run_id, stop, worker = new_id(), Stop(), spec.worker_index or 0
    sink = on_event or Backlog(default_sink(spec.log_prefix), stop)
    interval = TERMINAL_PROGRESS_S if not on_event and on_terminal() else LOG_PROGRESS_S
    journal = Journal(spec.output, f"{run_id}-{worker}")
    heartbeat = Heartbeat(spec.heartbeat_file, spec.stall_seconds) if spec.heartbeat_file else None
    emit = EventLog([journal, *filter(None, [heartbeat]), sink], run_id, worker)
    run = Run(spec, run_id, emit, stop, interval, worker=worker)
    # Standard output is for events alone, whatever a library prints.
    with stop.watching(spec.deadline), redirect_stdout(sys.stdout if on_event else sys.stderr), closing(journal):
        try:
            with ExitStack() as stack:
                stack.enter_context(warnings_as_events(emit))
                if heartbeat:
                    stack.enter_context(closing(heartbeat)).start()
                ending = _launch(run, isolate)
            if heartbeat and heartbeat.has_stalled and ending.code == ExitCode.STOPPED:
                # A probe's doing, which must count as a failure or it could go on for ever.
                ending = ending._replace(code=ExitCode.FAULT, message="stopped after its engine had stalled; run again")
        except JobError as error:
            ending = Ending(error.exit_code, str(error), run.tally.totals())
        return _end(emit, ending, spec.termination_log, sink if isinstance(sink, Backlog) else None)


def refuse_job(error: JobError, values: Mapping[str, Any]) -> int:
    """Ends a job whose settings could not be read, in the way that monitors expect of any job."""
    index = str(values.get("worker_index", ""))
    emit = EventLog(
        [default_sink(str(values.get("log_prefix") or ""))], new_id(), int(index) if index.isdecimal() else 0
    )
    return _end(emit, Ending(error.exit_code, str(error), Tally().totals()), values.get("termination_log"))


def _launch(run: Run, isolate: bool | None) -> Ending:
    spec = run.spec
    if spec.ray:
        from shardgen.runner.on_ray import Cluster
        from shardgen.runner.pool import coordinate

        with closing(Cluster(spec)) as cluster:
            return coordinate(run, cluster.crew)
    if spec.workers not in (None, 1):
        from shardgen.runner.local import local_crew
        from shardgen.runner.pool import coordinate

        return coordinate(run, partial(local_crew, spec))
    if isolate or (isolate is None and _needs_isolation(spec)):
        from shardgen.runner.supervisor import supervise

        return supervise(run)
    from shardgen.runner.steps import take_steps

    return take_steps(run)


def _needs_isolation(spec: JobSpec) -> bool:
    with suppress(JobError):  # the job itself will say what is wrong with its output
        if OutputFolder(Stores(patience_s=0).at(spec.output)).files("running"):
            return not spec.output.startswith("memory:")  # no other process can see that store
    return "stall_seconds" in spec.model_fields_set


def _end(emit: EventLog, ending: Ending, termination_log: Any, backlog: Backlog | None = None) -> int:
    if termination_log and ending.message:
        with suppress(OSError):
            text = f"exit {int(ending.code)}: {ending.message}".encode(errors="replace")[:TERMINATION_BYTES]
            Path(str(termination_log)).write_bytes(text.decode(errors="ignore").encode())
    with suppress(JobError):  # standard output may be what failed
        level = "error" if ending.code else "info"
        emit("job_end", level, exit_code=int(ending.code), error=ending.message, **ending.totals)
    if backlog and not backlog.drain():  # standard error may be the same blocked pipe
        return int(ending.code)
    if backlog and backlog.error and not ending.code:
        ending = ending._replace(code=ExitCode.FAULT, message=str(backlog.error))
    if ending.message:
        print(f"shardgen: {ending.message}", file=sys.stderr)
    return int(ending.code)
