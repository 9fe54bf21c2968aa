"""`shardgen status`: how far a job is, and its audit. Nothing is written."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from shardgen.errors import BadJobError, counted
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.manifest import shard_name
from shardgen.outputs.run_records import LeaseRecord, latest_speed, read_records
from shardgen.outputs.state import OutputState, ShardState
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.stores.location import Stores
from shardgen.tools.audit import Audit, InputState, audit_folder, audit_inputs, audit_results
from shardgen.types.answer import STATUSES

State = Literal["done", "under_way", "waiting", "removed"]
PATIENCE_S = 15
SHOWN_ERRORS = 5


@dataclass(frozen=True)
class ShardStatus:
    shard: int
    source: str
    first_row: int
    rows: int
    rows_done: int
    state: State
    input: InputState
    file: str | None


@dataclass(frozen=True)
class JobStatus:
    output: str
    format: int
    model: str
    shard_counts: dict[str, int]  # by state
    rows: int
    rows_done: int
    rows_left: int
    counts: dict[str, int]  # by status
    errors: list[dict[str, str | int]]
    workers: int  # that are alive
    rows_per_second: float | None  # theirs together, or else the latest run's
    tokens_per_second: float | None
    seconds_left: float | None
    audit: Audit
    shards: list[ShardStatus]
    rows_estimated: bool = False  # whether some are in tars that have not been read to their end


def read_status(output_name: str) -> JobStatus:
    output = OutputFolder(Stores(PATIENCE_S).at(output_name))
    cache = VerificationCache(output, read_only=True)
    output_state, audit = OutputState.read(output, cache, trust_cache=False), Audit()
    if (job := output_state.manifest.job) is None:
        raise BadJobError(f"{output.location} holds no job; give the --output of a run that has loaded its model")
    for state in output_state.states.values():
        for file in state.remove(lambda metadata: not job.made(metadata)):
            audit.fail(f"{file.entry.name} was made with other settings; a rerun redoes it")
        state.remove_obsolete_checkpoints()
    audit_folder(output, output_state, audit)
    causes = audit_results(output, output_state, audit)
    inputs, new_rows = audit_inputs(output, output_state, cache, audit)

    leases = list(read_records(output, "running", LeaseRecord).values())
    alive = [lease for lease in leases if lease.expires > time.time()]
    active_shards = {number for lease in alive for number in lease.shards}
    counts = {number: state.counts() for number, state in output_state.states.items()}
    shards = [
        _shard_status(state, counts[number].total(), inputs[state.shard.source], number in active_shards)
        for number, state in output_state.states.items()
    ]
    is_estimate = any(not state.shard.is_counted and not state.complete for state in output_state.states.values())
    if unfinished := [shard for shard in shards if shard.state in ("under_way", "waiting")]:
        missing = sum(shard.rows - output_state.states[shard.shard].published_rows for shard in unfinished)
        audit.fail(
            f"no published result for {'about ' if is_estimate else ''}{counted(missing, 'row')} "
            f"in {counted(len(unfinished), 'shard')}, "
            f"from shard {unfinished[0].shard} ({unfinished[0].source})"
        )

    done, left = (
        sum(shard.rows_done for shard in shards),
        new_rows + sum(shard.rows - shard.rows_done for shard in unfinished),
    )
    timed = [lease for lease in alive if lease.rows_per_second] or list(filter(None, [latest_speed(output)]))
    speed = sum(lease.rows_per_second for lease in timed)
    statuses: Counter[str] = Counter()
    for shard_counts in counts.values():
        statuses.update(shard_counts)
    return JobStatus(
        output=str(output.location),
        format=output_state.manifest.format,
        model=job.model,
        shard_counts={
            name: sum(shard.state == name for shard in shards) for name in ("done", "under_way", "waiting", "removed")
        },
        rows=done + left,
        rows_done=done,
        rows_left=left,
        counts={status: statuses[status] for status in STATUSES},
        errors=[{"rows": count, "example": example} for example, count in causes.commonest(SHOWN_ERRORS)],
        workers=len(alive),
        rows_per_second=round(speed, 3) if timed else None,
        tokens_per_second=round(sum(lease.tokens_per_second for lease in timed), 1) if timed else None,
        seconds_left=0 if not left else round(left / speed, 1) if timed else None,
        audit=audit,
        shards=shards,
        rows_estimated=is_estimate,
    )


def _shard_status(state: ShardState, rows_done: int, source: InputState, active_shards: bool) -> ShardStatus:
    shard = state.shard
    name: State = "under_way" if rows_done or active_shards else "waiting"
    name = "done" if state.complete else "removed" if source == "removed" else name
    file = f"{shard_name(shard.source, shard.start)}.parquet" if state.published else None
    return ShardStatus(shard.number, shard.source, shard.start, state.rows, rows_done, name, source, file)
