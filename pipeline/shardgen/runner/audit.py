"""Checking that each input row has exactly one result, without trusting any earlier check."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.runner.tally import Causes
from shardgen.storage.columns import Columns
from shardgen.storage.discovery import Search, find_files
from shardgen.storage.hub import is_hub_name
from shardgen.storage.inputs import PARQUET_SUFFIXES, inspect_file
from shardgen.storage.ledger import Ledger
from shardgen.storage.output import OutputFolder, map_requests
from shardgen.storage.readers.parquet import read_batches
from shardgen.storage.readers.text import suffix_of
from shardgen.storage.repeats import RepeatedIds
from shardgen.storage.results import Saved
from shardgen.storage.sources import FoundFile, media_kind, places_of
from shardgen.storage.survey import Survey, is_verified, outdated_receipts, replaced_members
from shardgen.stores.location import Location

# `removed` is no longer among the inputs. `unreachable` is in a folder that is not there, as on another machine.
InputState = Literal["same", "changed", "removed", "unreachable"]
SHOWN_PROBLEMS = 20
FILES_AT_ONCE = 64
PLACE_COLUMNS = ["id", "source", "row"]


@dataclass
class Audit:
    ok: bool = True
    problems: list[str] = field(default_factory=list)  # the first few
    remarks: list[str] = field(default_factory=list)  # these do not fail it

    def fail(self, problem: str) -> None:
        self.ok, self.problems = False, [*self.problems, problem][:SHOWN_PROBLEMS]


def audit_folder(output: OutputFolder, survey: Survey, audit: Audit) -> None:
    for file in survey.damaged:
        audit.fail(
            f"{file.entry.name} is damaged; a rerun redoes it (delete it first if its size and time are as they were)"
        )
    for file in survey.strays:
        audit.fail(f"{file.entry.name} is a result of another job")
    others = [file.place for file in survey.foreign]
    others += [
        file.place
        for file in Search(output.place, output.own).tables()
        if suffix_of(file.entry.name) in ("", *PARQUET_SUFFIXES)
        and (file.place.parent != output.place or not file.place.name.endswith(".parquet"))
    ]
    for place in others:
        audit.fail(
            f"{place.below(output.place)} is not a result of this job, but readers of the folder will see its rows"
        )


def audit_results(output: OutputFolder, survey: Survey, audit: Audit) -> Causes:
    """Reads each result's place in the input, and the errors of those that are not ok."""
    causes, repeats = Causes(), RepeatedIds()

    def read(saved: Saved) -> tuple[bool, Counter[str], list[pa.RecordBatch]]:
        receipt, batches = saved.receipt, []
        members = list(survey.manifest.files[receipt.source].members)
        errors: Counter[str] = Counter()
        rows, exact = 0, True
        with suppress(BadJobError):  # a worker has just replaced it
            for first, batch in read_batches(*saved.file, ["error", *PLACE_COLUMNS * (not saved.is_checkpoint)]):
                errors.update(batch["error"].drop_null().to_pylist())
                rows += batch.num_rows
                if not saved.is_checkpoint:
                    numbers = np.zeros(len(batch)) if members else np.arange(first, rows) + receipt.start
                    exact &= np.array_equal(batch["row"], numbers)
                    exact &= batch["source"].to_pylist() == (members[first:rows] or [receipt.source] * len(batch))
                    batches.append(batch.select(PLACE_COLUMNS))
        return saved.is_checkpoint or (exact and rows == receipt.rows), errors, batches

    # A retry's checkpoints hold rows that are published too.
    files = [saved for state in survey.states.values() for saved in state.saved[: 1 if state.complete else None]]
    for start in range(0, len(files), FILES_AT_ONCE):
        some = files[start : start + FILES_AT_ONCE]
        for saved, (exact, errors, batches) in zip(some, map_requests(read, some, output.place), strict=True):
            if not exact:
                audit.fail(f"{saved.file.entry.name} does not have each of its rows exactly once")
            for error, count in errors.items():
                causes.add(error, count)
            for batch in batches:
                repeats.add(batch)
    if repeated := repeats.find():
        audit.remarks.append(repeated.message)
    return causes


def audit_inputs(
    output: OutputFolder, survey: Survey, ledger: Ledger, audit: Audit
) -> tuple[dict[str, InputState], int]:
    """Each source's state, and the number of rows in input files that no run has seen."""
    manifest, stores = survey.manifest, output.place.stores
    assert manifest.job
    columns = Columns.of(manifest.job.settings)
    reading = columns.reading(ledger)
    found: dict[Location, FoundFile] = {}
    listed = 0
    for text in manifest.inputs:
        with suppress(BadJobError):
            if not is_hub_name(text):  # listing one would download it
                found |= {
                    file.place: file
                    for file in find_files([text], output.place, columns, reading, manifest.media_roots).files
                }
                listed += 1
    seen: set[Location] = set()

    def state_of_album(source: str) -> InputState:
        sizes = {}
        for member in manifest.files[source].members:
            if file := next(filter(None, map(found.get, places_of(member, manifest.roots, output.place))), None):
                sizes[member] = file.entry.size
                seen.add(file.place)
        if not sizes:
            return "removed" if listed == len(manifest.inputs) else "unreachable"
        return "changed" if replaced_members(survey, source, sizes) else "same"

    def state_of(source: str) -> InputState:
        if manifest.files[source].members:
            return state_of_album(source)
        states = survey.states_of(source)
        places = places_of(source, manifest.roots, output.place)
        if listed == len(manifest.inputs) and not any(place in found for place in places):
            return "removed"
        with suppress(BadJobError, OSError):  # such as a store for which this machine has no credentials
            for place in places:
                if entry := found[place].entry if place in found else place.stat():
                    seen.add(place.resolved())
                    receipts = [receipt for state in states for _, receipt in state.saved]
                    rows = manifest.files[source].rows
                    if all(is_verified(receipt, entry.stamp, rows, ledger) for receipt in receipts):
                        return "same"
                    try:
                        file = inspect_file(place, entry, source, reading)
                        changed = file.rows != rows or outdated_receipts(file, states, ledger)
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
        ("removed", "were removed from the job, and any results of theirs are kept"),
        ("unreachable", "cannot be reached from here, and were not compared"),
    ):
        if sources := [source for source in inputs if inputs[source] == state]:
            audit.remarks.append(f"{len(sources)} input files, such as {sources[0]}, {remark}")
    new_rows, new = 0, [file for file in found.values() if file.place not in seen and file.place.resolved() not in seen]
    for file in new:
        with suppress(BadJobError):
            new_rows += 1 if media_kind(file.entry.name) else inspect_file(*file[:2], "", reading).rows
    if new:
        audit.fail(f"{len(new)} input files, such as {new[0].place}, are new and have no results")
    return inputs, new_rows
