"""`shardgen run` and `run_job`: where a job's work is done, and its last event."""

import sys
from contextlib import redirect_stdout, suppress

from shardgen.errors import ExitCode, JobError
from shardgen.runner.context import Ending, Run, new_id
from shardgen.runner.events import Backlog, EventLog, Sink, default_sink, on_terminal
from shardgen.runner.stop import Stop
from shardgen.runner.tally import Tally
from shardgen.settings import JobSpec
from shardgen.storage.output import OutputFolder
from shardgen.stores.location import Stores

LOG_PROGRESS_S = 10
TERMINAL_PROGRESS_S = 0.5


def run_job(spec: JobSpec, *, on_event: Sink | None = None, isolate: bool | None = None) -> int:
    """Runs or resumes a job, and returns the exit code of `shardgen run`.

    Events go to standard output, or as dictionaries to `on_event`, which may be called from other threads.

    With `isolate` the work is done in a child process, as the command does it, so that a row which crashes or hangs
    that process can be found. By default that is so when an earlier run has died, or `stall_seconds` is given.
    """
    run_id, stop = new_id(), Stop()
    sink = on_event or Backlog(default_sink(spec.log_prefix), stop)
    emit = EventLog(sink, run_id)
    run = Run(spec, run_id, emit, stop, TERMINAL_PROGRESS_S if not on_event and on_terminal() else LOG_PROGRESS_S)
    # Standard output is for events alone, whatever a library prints.
    with stop.watching(spec.deadline), redirect_stdout(sys.stdout if on_event else sys.stderr):
        if isolate or (isolate is None and _needs_isolation(spec)):
            from shardgen.runner.supervisor import supervise

            ending = supervise(run)
        else:
            from shardgen.runner.steps import take_steps

            ending = take_steps(run)
        return _end(emit, ending, sink if isinstance(sink, Backlog) else None)


def refuse_job(error: JobError, log_prefix: str) -> int:
    """Ends a job whose settings could not be read, in the way that monitors expect of any job."""
    return _end(EventLog(default_sink(log_prefix), new_id()), Ending(error.exit_code, str(error), Tally().totals()))


def _needs_isolation(spec: JobSpec) -> bool:
    with suppress(JobError):  # the job itself will say what is wrong with its output
        if OutputFolder(Stores(patience_s=0).at(spec.output)).files("running"):
            return not spec.output.startswith("memory:")  # no other process can see that store
    return "stall_seconds" in spec.model_fields_set


def _end(emit: EventLog, ending: Ending, backlog: Backlog | None = None) -> int:
    with suppress(JobError):  # standard output may be what failed
        emit(
            "job_end",
            "error" if ending.code else "info",
            exit_code=int(ending.code),
            error=ending.message,
            **ending.totals,
        )
    if backlog and not backlog.drain():  # standard error may be the same blocked pipe
        return int(ending.code)
    if backlog and backlog.error and not ending.code:
        ending = ending._replace(code=ExitCode.FAULT, message=str(backlog.error))
    if ending.message:
        print(f"shardgen: {ending.message}", file=sys.stderr)
    return int(ending.code)
