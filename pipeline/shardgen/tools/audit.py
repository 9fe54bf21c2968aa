"""Checking that each input row has exactly one result, without trusting any earlier check."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from shardgen.causes import Cause, CauseCounts
from shardgen.errors import BadJobError, JobError, counted
from shardgen.inputs.columns import Columns
from shardgen.inputs.discovery import Listing, find_files, named_files
from shardgen.inputs.files import PARQUET_SUFFIXES, inspect_file
from shardgen.inputs.hub import is_hub_name
from shardgen.inputs.media_files import pass_over_existing
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.parquet import read_batches
from shardgen.inputs.repeated_ids import RepeatedIds
from shardgen.inputs.search import FileSearch
from shardgen.inputs.sources import location_of, locations_of
from shardgen.outputs.changed_media import ChangedMedia
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.job_results import with_earlier_jobs
from shardgen.outputs.results import SavedFile, read_causes
from shardgen.outputs.state import OutputState, is_verified, outdated_metadata, replaced_members
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.stores.location import Location, map_requests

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


def audit_folder(output: OutputFolder, output_state: OutputState, audit: Audit) -> None:
    for file in output_state.damaged:
        audit.fail(
            f"{file.entry.name} is damaged; a rerun redoes it (delete it first if its size and time are as they were)"
        )
    for file in output_state.orphans:
        audit.fail(f"{file.entry.name} is a result of another job")
    others = [file.location for file in output_state.foreign]
    others += [
        file.location
        for file in FileSearch(output.location, output.metadata_folder).tables()
        if suffix_of(file.entry.name) in ("", *PARQUET_SUFFIXES)
        and (file.location.parent != output.location or not file.location.name.endswith(".parquet"))
    ]
    for location in others:
        audit.fail(
            f"{location.below(output.location)} is not this job's result, but readers of the folder will see its rows"
        )


def audit_results(output: OutputFolder, output_state: OutputState, audit: Audit) -> CauseCounts:
    """Reads each result's place in the input, and the errors of those that are not ok."""
    causes, repeats = CauseCounts(), RepeatedIds()

    def read(saved: SavedFile) -> tuple[bool, list[tuple[Cause | None, str]], list[pa.RecordBatch]]:
        metadata, batches = saved.metadata, []
        members = list(output_state.manifest.files[metadata.source].members)
        errors: list[tuple[Cause | None, str]] = []
        rows, exact = 0, True
        with suppress(BadJobError):  # a worker has just replaced it
            codes = read_causes(saved)
            for first, batch in read_batches(*saved.file, ["error", *PLACE_COLUMNS * (not saved.is_checkpoint)]):
                errors += [
                    (codes.get(row), error) for row, error in enumerate(batch["error"].to_pylist(), first) if error
                ]
                rows += batch.num_rows
                if not saved.is_checkpoint and len(batch):
                    numbers = np.zeros(len(batch)) if members else np.arange(first, rows) + metadata.start
                    exact &= np.array_equal(batch["row"], numbers)
                    exact &= batch["source"].to_pylist() == (members[first:rows] or [metadata.source] * len(batch))
                    batches.append(batch.select(PLACE_COLUMNS))
        return saved.is_checkpoint or (exact and rows == metadata.rows), errors, batches

    # A retry's checkpoints hold rows that are published too.
    files = [saved for state in output_state.states.values() for saved in state.saved[: 1 if state.complete else None]]
    for start in range(0, len(files), FILES_AT_ONCE):
        group = files[start : start + FILES_AT_ONCE]
        for saved, (exact, errors, batches) in zip(group, map_requests(read, group, output.location), strict=True):
            if not exact:
                audit.fail(f"{saved.file.entry.name} does not have each of its rows exactly once")
            for cause, error in errors:
                causes.add(cause, error)
            for batch in batches:
                repeats.add(batch)
    if repeated := repeats.find():
        audit.remarks.append(repeated.message)
    return causes


def audit_inputs(
    output: OutputFolder, output_state: OutputState, cache: VerificationCache, audit: Audit
) -> tuple[dict[str, InputState], int]:
    """Each source's state, and the number of rows in input files that no run has seen."""
    manifest, stores = output_state.manifest, output.location.stores
    assert manifest.job
    columns = with_earlier_jobs(Columns.of(manifest.job.settings, manifest.job.rules), manifest, stores)
    read_options = columns.read_options(cache)
    texts = [text for text in manifest.inputs if not is_hub_name(text)]  # listing one would ask the hub

    def listing_of(texts: list[str]) -> Listing | None:
        with suppress(BadJobError):
            return find_files(texts, output.location, columns, read_options, manifest.forms)
        return None

    if not (listing := listing_of(texts)):
        listing = listing_of(texts := [text for text in texts if listing_of([text])]) or listing_of([])
    assert listing
    tables, media, roots = named_files(listing, manifest.roots, lambda file, source: False)
    found, listed, seen = {file.location: file for file in tables.values()}, len(texts), set[Location]()

    def state_of_media_shard(source: str) -> InputState:
        if not (sizes := media.take(list(manifest.files[source].members))):
            return "removed" if listed == len(manifest.inputs) else "unreachable"
        return "changed" if replaced_members(output_state, source, sizes) else "same"

    def state_of(source: str) -> InputState:
        if manifest.files[source].members:
            return state_of_media_shard(source)
        states = output_state.states_of(source)
        places = locations_of(source, manifest.roots, output.location)
        if any(str(place).startswith(f"{root}/") for place in places for root in manifest.pinned.values()):
            return "same"  # a commit never changes
        if listed == len(manifest.inputs) and not any(location in found for location in places):
            return "removed"
        with suppress(BadJobError, OSError):  # such as a store for which this machine has no credentials
            for location in places:
                if entry := found[location].entry if location in found else location.stat():
                    seen.add(location.resolved())
                    file_metadata = [metadata for state in states for _, metadata in state.saved]
                    rows = manifest.files[source].exact_rows
                    if all(is_verified(metadata, entry.stamp, rows, cache) for metadata in file_metadata):
                        return "same"
                    try:
                        file = inspect_file(location, entry, source, read_options)
                        changed = file.exact_rows != rows or outdated_metadata(file, states, cache)
                    except BadJobError:
                        return "changed"
                    return "changed" if changed else "same"
            if any(stores.at(root).stat() for root in manifest.roots if places and places[0].below(stores.at(root))):
                return "removed"
        return "unreachable"

    inputs = {source: state_of(source) for source in manifest.files}
    for source in (source for source, state in inputs.items() if state == "changed"):
        audit.fail(f"input {source} has changed since its results were written; --overwrite redoes them")
    changed_media = ChangedMedia(output, manifest, cache)
    for shard in output_state.states.values():
        with suppress(JobError):  # a worker has just replaced its file, or the media's store is out of reach
            for location in [one for saved in shard.saved for one in changed_media.rows_of(saved).values()][:1]:
                inputs[shard.shard.source] = "changed"
                audit.fail(f"input {location} has changed since its result was written; --overwrite redoes it")
    for state, remark in (
        ("removed", "removed from the job, with any results kept"),
        ("unreachable", "out of reach from here and not compared"),
    ):
        if sources := [source for source in inputs if inputs[source] == state]:
            audit.remarks.append(f"{counted(len(sources), 'input file')} {remark}, such as {sources[0]}")
    if columns.skip_existing:
        pass_over_existing(media, columns.skip_existing, roots, output.location)
    new = [file for file in found.values() if file.location not in seen and file.location.resolved() not in seen]
    new_rows = media.new_count
    for file in new:
        with suppress(BadJobError):
            new_rows += inspect_file(*file[:2], "", read_options).rows
    if count := len(new) + media.new_count:
        example = new[0].location if new else location_of(media.sample(1)[0], roots, output.location)
        audit.fail(f"no results for {counted(count, 'new input file')}, such as {example}")
    return inputs, new_rows
