"""A run's changes to the output folder, other than results: the manifest before its tasks, and clean-up after."""

import time
from contextlib import suppress

from shardgen.errors import JobError, counted
from shardgen.job.context import RunContext
from shardgen.job.tasks import Work
from shardgen.outputs.fingerprint import JobRecord
from shardgen.outputs.run_records import CrashRecord, LeaseRecord, read_records


def commit_manifest(run: RunContext, work: Work, record: JobRecord) -> bool:
    """Ties the folder to `record` and the inputs. Returns False if another worker has just changed the manifest."""
    resumed, stored, wanted = work.resumed, work.resumed.output_state.manifest, work.manifest
    if resumed.outdated and not work.tasks and run.spec.worker_count > 1:
        return True  # only a worker whose model has loaded may delete results
    work.record = wanted.job = record
    try:
        # Delete first, because the new manifest may not name these files' shards. Keep any that a peer has redone.
        unwanted = resumed.outdated + resumed.output_state.damaged + resumed.obsolete
        work.output.delete(file.location for file in unwanted if file.location.stat() == file.entry)
        if not stored.append(wanted, work.output):
            return False
        resumed.output_state.manifest = wanted.copy()
    except JobError:
        if work.tasks or resumed.outdated or record != stored.job:  # a finished job's folder may be read-only
            raise
    if run.spec.worker_count > 1 and wanted.borders and (new := wanted.next_number - stored.next_number) > 0:
        message = (
            f"new input has added {counted(new, 'shard')}. Workers that are running or start later do their share of "
            "them; if some have ended already, run the job again. `shardgen status` tells"
        )
        run.emit("new_input", "warning", shards=new, message=message)
    if count := len(resumed.outdated):
        message = f"deleted {counted(count, 'outdated file')}: {'; '.join(resumed.reasons[:5]) or 'of another job'}"
        run.emit("overwriting", "warning", files=count, message=message)
    return True


def has_new_shards(run: RunContext, work: Work) -> bool:
    """Whether a peer has added shards since `work` was planned. Some of them may be this worker's."""
    return run.has_peers and work.manifest.latest(work.output).next_number > work.manifest.next_number


def clean_up(run: RunContext, work: Work) -> None:
    """Deletes the crash records of finished shards, and what dead runs have left behind."""
    output, worker = work.output, run.worker
    open_shards = {number for number, shard in work.resumed.output_state.states.items() if not shard.complete}
    open_shards -= {task.shard.number for task in work.tasks}
    with suppress(JobError):
        crashes, leases = read_records(output, "crashes", CrashRecord), read_records(output, "running", LeaseRecord)
        obsolete = [location for location, crash in crashes.items() if not open_shards & set(map(int, crash.tags))]
        # A peer's lease counts until it expires. Any other lease from before this run belongs to a dead one.
        dead = {
            location
            for location, lease in leases.items()
            if lease.expires < time.time()
            or location.name.startswith(worker.run_id)
            or (location in work.leases and (not run.has_peers or location.name.endswith(f"-{worker.index}.json")))
        }
        output.delete([*obsolete, *dead, *(work.temporary_files if dead == leases.keys() else ())])
