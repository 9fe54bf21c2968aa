"""`shardgen run`: the order of a job's steps, and how each way of ending becomes an exit code."""

import hashlib
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

from shardgen.errors import ExitCode, JobError, Stopped, describe
from shardgen.runner.events import EventLog, Sink, default_sink
from shardgen.runner.progress import Progress
from shardgen.runner.tally import Tally
from shardgen.runner.work import find_work, warn_of_surprises
from shardgen.runner.worker import Worker
from shardgen.settings import JobSpec
from shardgen.storage.output import PRIVATE_SETTINGS

LOG_PROGRESS_S = 10
TERMINAL_PROGRESS_S = 0.5


def run_job(spec: JobSpec, *, on_event: Sink | None = None) -> int:
    """Runs or resumes a job, and returns the exit code of `shardgen run`.

    Events go to standard output, or as dictionaries to `on_event`, which may be called from other threads.
    """
    on_terminal = on_event is None and sys.stdout.isatty()
    emit = EventLog(on_event or default_sink(spec.log_prefix))
    tally = Tally(spec.max_failed, spec.strict)
    progress = Progress(tally, emit, TERMINAL_PROGRESS_S if on_terminal else LOG_PROGRESS_S)
    # Standard output is for events alone, whatever a library prints.
    with redirect_stdout(sys.stdout if on_event else sys.stderr):
        code, message = _outcome(lambda: _run(spec, emit, tally, progress))
    progress.stop()
    return _end(emit, code, message, tally, progress.generation_s)


def refuse_job(error: JobError, log_prefix: str) -> int:
    """Ends a job whose settings could not be read, in the way that monitors expect of any job."""
    return _end(EventLog(default_sink(log_prefix)), error.exit_code, str(error), Tally(), 0)


def _run(spec: JobSpec, emit: EventLog, tally: Tally, progress: Progress) -> None:
    work = find_work(spec)
    tally.earlier = work.published_counts
    rows_left = sum(task.rows_left for task in work.tasks)
    emit("job_start", settings=_loggable(spec), shards=len(work.tasks), rows=tally.earlier.total() + rows_left)
    warn_of_surprises(spec, work, emit)
    progress.start(rows_left)
    if work.unfinished or spec.require_fast_kernels:
        from shardgen.runner import startup

        startup.check_machine(spec, emit)
    for task in work.tasks:
        if task.finished:
            emit("shard_skipped", shard=task.shard.source, rows=task.start)
    if work.unfinished:
        work.output.create()
        inference = startup.start_model(spec, work, emit)
        progress.start_timing(inference)
        Worker(work, tally, emit, spec.token_ids).run(inference)
        progress.stop()
        progress.report()
    tally.conclude(emit)


def _outcome(run: Callable[[], None]) -> tuple[ExitCode, str | None]:
    try:
        run()
    except JobError as error:
        return error.exit_code, str(error)
    except (KeyboardInterrupt, Stopped):
        return ExitCode.STOPPED, "stopped by a signal. Published shards are kept; run again to do the rest"
    except Exception as error:
        if not isinstance(error, OSError):  # a full disk needs no traceback, and a bug does
            traceback.print_exc()
        return ExitCode.FAULT, describe(error)
    return ExitCode.DONE, None


def _end(emit: EventLog, code: ExitCode, message: str | None, tally: Tally, generation_s: float) -> int:
    with suppress(JobError):  # standard output may be what failed
        emit(
            "job_end",
            "error" if code else "info",
            exit_code=int(code),
            error=message,
            rows_generated=tally.now.total(),
            counts=tally.counts,
            prompt_tokens=tally.prompt_tokens,
            completion_tokens=tally.completion_tokens,
            drafted_tokens=0,  # no engine drafts
            accepted_tokens=0,
            generation_s=round(generation_s, 3),
        )
    if message:
        print(f"shardgen: {message}", file=sys.stderr)
    return int(code)


def _loggable(spec: JobSpec) -> dict[str, Any]:
    settings = spec.model_dump(mode="json")
    for name in PRIVATE_SETTINGS:
        if settings[name]:
            settings[name] = f"sha256:{hashlib.sha256(settings[name].encode()).hexdigest()[:16]}"
    return settings
