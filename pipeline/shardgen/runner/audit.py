"""Checking that each input row has exactly one result, without trusting any earlier check."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from shardgen.errors import BadJobError
from shardgen.runner.tally import Causes
from shardgen.storage.discovery import FoundFile, find_files
from shardgen.storage.inputs import inspect_file, read_batches
from shardgen.storage.ledger import Ledger
from shardgen.storage.output import OutputFolder, map_requests
from shardgen.storage.results import Saved
from shardgen.storage.sources import places_of
from shardgen.storage.survey import Survey, is_verified, outdated_receipts
from shardgen.stores.location import Location

# `removed` is no longer among the inputs. `unreachable` is in a folder that is not there, as on another machine.
InputState = Literal["same", "changed", "removed", "unreachable"]
SHOWN_PROBLEMS = 20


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
    with suppress(BadJobError):  # it has no Parquet files yet
        everything = find_files([output.place], output.own)
        others += [
            file.place
            for file in everything
            if file.place.parent != output.place or not file.place.name.endswith(".parquet")
        ]
    for place in others:
        audit.fail(
            f"{place.below(output.place)} is not a result of this job, but readers of the folder will see its rows"
        )


def audit_results(output: OutputFolder, survey: Survey, audit: Audit) -> Causes:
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


def audit_inputs(
    output: OutputFolder, survey: Survey, ledger: Ledger, audit: Audit
) -> tuple[dict[str, InputState], int]:
    """Each source's state, and the number of rows in input files that no run has seen."""
    manifest, stores = survey.manifest, output.place.stores
    found: dict[Location, FoundFile] = {}
    listed = 0
    for location in manifest.inputs:
        with suppress(BadJobError):
            found |= {file.place: file for file in find_files([stores.at(location)], output.place)}
            listed += 1
    seen: set[Location] = set()

    def state_of(source: str) -> InputState:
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
                        file = inspect_file(place, entry, source)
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
    new_rows, new = 0, [file for file in found.values() if file.place.resolved() not in seen]
    for file in new:
        with suppress(BadJobError):
            new_rows += inspect_file(file.place, file.entry, "").rows
    if new:
        audit.fail(f"{len(new)} input files, such as {new[0].place}, are new and have no results")
    return inputs, new_rows
