"""`shardgen status`: how far a job is, and an audit that trusts no earlier check. Nothing is written."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from shardgen.errors import BadJobError
from shardgen.records import STATUSES
from shardgen.runner.tally import Causes
from shardgen.storage.discovery import FoundFile, find_files
from shardgen.storage.inputs import inspect_file, read_batches
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import FORMAT_VERSION, shard_name
from shardgen.storage.notes import LAST_RUN, RunNote, parse_note, read_notes
from shardgen.storage.output import OutputFolder, map_requests
from shardgen.storage.results import Saved
from shardgen.storage.sources import places_of
from shardgen.storage.survey import ShardState, Survey, is_verified, outdated_receipts, take_survey
from shardgen.stores.location import Location, Stores

State = Literal["done", "under_way", "waiting", "removed"]
# `removed` is gone from a folder that is there. `unreachable` is in a folder that is not, as on another machine.
InputState = Literal["same", "changed", "removed", "unreachable"]
PATIENCE_S = 15
SHOWN_ERRORS = 5
SHOWN_PROBLEMS = 20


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


@dataclass
class Audit:
    ok: bool = True
    problems: list[str] = field(default_factory=list)  # the first few
    remarks: list[str] = field(default_factory=list)  # these do not fail it

    def fail(self, problem: str) -> None:
        self.ok, self.problems = False, [*self.problems, problem][:SHOWN_PROBLEMS]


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
        for file in state.remove(lambda receipt: receipt.fingerprint != job.fingerprint(receipt.uses)):
            audit.fail(f"{file.entry.name} was made with other settings; a rerun redoes it")
        state.remove_spent_checkpoints()
    _audit_folder(survey, audit)
    causes = _audit_results(output, survey, audit)
    inputs, new_rows = _audit_inputs(output, survey, ledger, audit)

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
    ended = [*notes, *filter(None, [parse_note(output.read_json(output.own / LAST_RUN), RunNote)])]
    timed = [note for note in alive if note.rows_per_second] or sorted(
        (note for note in ended if note.rows_per_second), key=lambda note: note.written
    )[-1:]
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


def _audit_folder(survey: Survey, audit: Audit) -> None:
    for file in survey.damaged:
        audit.fail(
            f"{file.entry.name} is damaged; a rerun redoes it (delete it first if its size and time are as they were)"
        )
    for file in survey.strays:
        audit.fail(f"{file.entry.name} is a result of another job")
    for file in survey.foreign:
        audit.fail(
            f"{file.entry.name} is not one of this job's result files, but readers of the folder will see its rows"
        )


def _audit_results(output: OutputFolder, survey: Survey, audit: Audit) -> Causes:
    """Reads each result's place in the input, and the errors of those that are not ok."""
    causes = Causes()

    def read(saved: Saved) -> tuple[bool, Counter[str]]:
        is_result, receipt = saved.file.place.parent == output.place, saved.receipt
        errors: Counter[str] = Counter()
        rows, exact = 0, True
        with suppress(BadJobError):  # a worker has just replaced it
            for first, batch in read_batches(*saved.file, columns=["row", "error", *["source"] * is_result]):
                errors.update(batch["error"].drop_null().to_pylist())
                rows += batch.num_rows
                exact &= not is_result or (
                    np.array_equal(batch["row"], np.arange(len(batch)) + receipt.start + first)
                    and pc.all(pc.equal(batch["source"], receipt.source)).as_py()
                )
        return not is_result or (exact and rows == receipt.rows), errors

    # A retry's checkpoints hold rows that are published too.
    files = [saved for state in survey.states.values() for saved in state.saved[: 1 if state.complete else None]]
    for start in range(0, len(files), 256):
        some = files[start : start + 256]
        for saved, (exact, errors) in zip(some, map_requests(read, some, output.place), strict=True):
            if not exact:
                audit.fail(f"{saved.file.entry.name} does not have each of its rows exactly once")
            for error, count in errors.items():
                causes.add(error, count)
    return causes


def _audit_inputs(
    output: OutputFolder, survey: Survey, ledger: Ledger, audit: Audit
) -> tuple[dict[str, InputState], int]:
    """Each source's state, and the number of rows in input files that no run has seen."""
    manifest, stores = survey.manifest, output.place.stores
    found: dict[Location, FoundFile] = {}
    for location in manifest.inputs:
        with suppress(BadJobError):
            found |= {file.place: file for file in find_files([stores.at(location)], output.place)}
    seen: set[Location] = set()

    def state_of(source: str) -> InputState:
        states = survey.states_of(source)
        places = places_of(source, manifest.roots, output.place)
        with suppress(BadJobError, OSError):  # such as a store for which this machine has no credentials
            for place in places:
                if entry := found[place].entry if place in found else place.stat():
                    seen.add(place.resolved())
                    receipts = [receipt for state in states for _, receipt in state.saved]
                    if all(is_verified(receipt, entry.stamp, ledger) for receipt in receipts):
                        return "same"
                    try:
                        file = inspect_file(place, entry, source)
                        changed = file.rows != manifest.files[source].rows or outdated_receipts(file, states, ledger)
                    except BadJobError:
                        return "changed"
                    return "changed" if changed else "same"
            if any(stores.at(root).stat() for root in manifest.roots if places and places[0].below(stores.at(root))):
                return "removed"
        return "unreachable"

    inputs = {source: state_of(source) for source in manifest.files}
    for source in (source for source, state in inputs.items() if state == "changed"):
        audit.fail(f"input {source} has changed since its results were written; --overwrite redoes them")
    for state, remark in (
        ("removed", "were removed, and their results are kept"),
        ("unreachable", "cannot be reached from here, and were not compared"),
    ):
        if sources := [source for source in inputs if inputs[source] == state]:
            audit.remarks.append(f"{len(sources)} input files, such as {sources[0]}, {remark}")
    new_rows, new = 0, [file for file in found.values() if file.place.resolved() not in seen]
    for file in new:
        with suppress(BadJobError):
            new_rows += inspect_file(file.place, file.entry, "").rows
    if new:
        audit.fail(f"{len(new)} input files, such as {new[0].place}, are new and have no results")
    return inputs, new_rows
