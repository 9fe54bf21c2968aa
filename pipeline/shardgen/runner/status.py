"""`shardgen status`: how far a job is, and its audit. Nothing is written."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from shardgen.errors import BadJobError
from shardgen.records import STATUSES
from shardgen.runner.audit import Audit, InputState, audit_folder, audit_inputs, audit_results
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import FORMAT_VERSION, shard_name
from shardgen.storage.notes import RunNote, latest_speed, read_notes
from shardgen.storage.output import OutputFolder
from shardgen.storage.survey import ShardState, take_survey
from shardgen.stores.location import Stores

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


def read_status(location: str) -> JobStatus:
    output = OutputFolder(Stores(PATIENCE_S).at(location))
    ledger = Ledger(output, read_only=True)
    survey, audit = take_survey(output, ledger, trust_ledger=False), Audit()
    if (job := survey.manifest.job) is None:
        raise BadJobError(f"{output.place} holds no job; give the --output of a run that has loaded its model")
    for state in survey.states.values():
        for file in state.remove(lambda receipt: not job.made(receipt)):
            audit.fail(f"{file.entry.name} was made with other settings; a rerun redoes it")
        state.remove_spent_checkpoints()
    audit_folder(output, survey, audit)
    causes = audit_results(output, survey, audit)
    inputs, new_rows = audit_inputs(output, survey, ledger, audit)

    notes = list(read_notes(output, "running", RunNote).values())
    alive = [note for note in notes if note.expires > time.time()]
    at_work = {number for note in alive for number in note.shards}
    counts = {number: state.counts() for number, state in survey.states.items()}
    shards = [
        _shard_status(state, counts[number].total(), inputs[state.shard.source], number in at_work)
        for number, state in survey.states.items()
    ]
    if unfinished := [shard for shard in shards if shard.state in ("under_way", "waiting")]:
        missing = sum(shard.rows - survey.states[shard.shard].published_rows for shard in unfinished)
        audit.fail(
            f"{missing} rows in {len(unfinished)} shards have no published result, from shard {unfinished[0].shard}"
        )

    done, left = (
        sum(shard.rows_done for shard in shards),
        new_rows + sum(shard.rows - shard.rows_done for shard in unfinished),
    )
    timed = [note for note in alive if note.rows_per_second] or list(filter(None, [latest_speed(output)]))
    speed = sum(note.rows_per_second for note in timed)
    verdicts: Counter[str] = Counter()
    for own in counts.values():
        verdicts.update(own)
    return JobStatus(
        output=str(output.place),
        format=FORMAT_VERSION,
        model=job.model,
        shard_counts={
            name: sum(shard.state == name for shard in shards) for name in ("done", "under_way", "waiting", "removed")
        },
        rows=done + left,
        rows_done=done,
        rows_left=left,
        counts={status: verdicts[status] for status in STATUSES},
        errors=[{"rows": count, "example": example} for example, count in causes.commonest(SHOWN_ERRORS)],
        workers=len(alive),
        rows_per_second=round(speed, 3) if timed else None,
        tokens_per_second=round(sum(note.tokens_per_second for note in timed), 1) if timed else None,
        seconds_left=0 if not left else round(left / speed, 1) if timed else None,
        audit=audit,
        shards=shards,
    )


def _shard_status(state: ShardState, rows_done: int, source: InputState, at_work: bool) -> ShardStatus:
    shard = state.shard
    name: State = "under_way" if rows_done or at_work else "waiting"
    name = "done" if state.complete else "removed" if source == "removed" else name
    file = f"{shard_name(shard.source, shard.start)}.parquet" if state.published else None
    return ShardStatus(shard.number, shard.source, shard.start, shard.rows, rows_done, name, source, file)
