"""Comparing a run's settings and inputs with what its output folder holds. Nothing is written here."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from shardgen.errors import BadJobError, and_others, two_readings
from shardgen.inputs.columns import Columns, check_columns
from shardgen.inputs.discovery import find_files, input_roots, named_files
from shardgen.inputs.files import InputFile, inspect_file, schema_text
from shardgen.inputs.hub import follow_versions, is_hub_name, pins_of
from shardgen.inputs.media_files import MediaFiles, pass_over_existing
from shardgen.inputs.media_shards import MediaShard, media_shard_of, sidecar_names
from shardgen.inputs.members import Members
from shardgen.inputs.parts import files_have_parts
from shardgen.inputs.readers.tar import is_tar
from shardgen.inputs.sidecars import SAMPLED_FILES, require_sidecars
from shardgen.inputs.sources import FoundFile, location_of, locations_of
from shardgen.job.checks import check_readings
from shardgen.job.context import RunContext
from shardgen.job.shares import OTHER_MEDIA_ROWS, PICTURE_ROWS, TABLE_ROWS, shard_size
from shardgen.media.modalities import media_kind
from shardgen.media.reach import media_roots
from shardgen.migration import Rules
from shardgen.outputs.answers import answer_fields
from shardgen.outputs.fingerprint import OVERRIDES, JobRecord, overrides_of, record_for
from shardgen.outputs.folder import ListedFile, OutputFolder
from shardgen.outputs.job_results import with_earlier_jobs
from shardgen.outputs.listings import StoredListing
from shardgen.outputs.manifest import Manifest
from shardgen.outputs.schema import unify_schema
from shardgen.outputs.state import OutputState, ShardState, is_verified, outdated_metadata, replaced_members
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.programs.precedence import overridden_options
from shardgen.stores.base import Entry
from shardgen.stores.location import Location, map_requests
from shardgen.types.answer import DONE
from shardgen.types.fields import flag

# Finished inputs that only have a new time are compared up to this much at the start, and the rest after the work.
COMPARED_AT_START_BYTES = 1 << 30


@dataclass
class ResumeState:
    """What a run keeps of an output folder, and what it has to change there. `Work` plans its tasks from this."""

    output_state: OutputState  # with only the results that are still valid
    manifest: Manifest  # as it is to become
    record: JobRecord
    sources: list[str]  # of the tables and the media shards
    tables: dict[str, FoundFile]  # by source
    passed_over: list[tuple[int, str]]  # as `Listing` has it
    columns: Columns
    files: dict[str, InputFile] = field(default_factory=dict)  # by source; only those that had to be opened
    outdated: list[ListedFile] = field(default_factory=list)  # results of other settings or inputs
    reasons: list[str] = field(default_factory=list)  # why those are outdated
    outdated_rows: dict[int, int] = field(default_factory=dict)  # by shard: how many results it had, if it loses any
    obsolete: list[ListedFile] = field(default_factory=list)  # no longer needed, though nothing has changed
    replaced: list[str] = field(default_factory=list)  # sources whose place new files have taken
    deferred: list[str] = field(default_factory=list)  # sources that have yet to be compared
    joined: StoredListing | None = None  # if the inputs were not listed again

    @property
    def listing(self) -> StoredListing:
        """For the other workers. It is empty if they could not reach the files by it."""
        streamed = all(text in self.manifest.pinned for text in filter(is_hub_name, self.manifest.inputs))
        if not streamed or any(file.location.query for file in self.tables.values()):
            return StoredListing()
        tables = {source: [str(file.location), *file.entry[2:]] for source, file in self.tables.items()}
        media = {source: sorted(file.gone) for source, file in self.files.items() if isinstance(file, MediaShard)}
        return StoredListing(files=self.manifest.files_digest, tables=tables, media=media)


def resume(
    run: RunContext,
    output: OutputFolder,
    cache: VerificationCache,
    others_running: bool,
    may_defer: bool,
    shared: StoredListing | None = None,
) -> ResumeState:
    existing = OutputState.read(output, cache)
    if shared and (joined := _join(run, cache, existing, shared)):
        return joined
    is_begun = existing.has_results_to_keep or others_running or run.has_peers
    rules = existing.manifest.job.rules if existing.manifest.job and is_begun else Rules()
    resumed = _resume(run, output, cache, existing, others_running, may_defer, rules)
    if rules not in (Rules(), resumed.record.rules):  # nothing is left of the earlier release's work
        return _resume(run, output, cache, OutputState.read(output, cache), others_running, may_defer, Rules())
    return resumed


def _join(
    run: RunContext, cache: VerificationCache, existing: OutputState, shared: StoredListing
) -> ResumeState | None:
    """Relies on the worker that has listed and checked the inputs. None if this run asks for anything else."""
    spec, stored, states = run.spec, existing.manifest, existing.states.values()
    if not stored.job or (stored.files_digest, stored.inputs) != (shared.files, _inputs(run)):
        return None
    has_options = any(OVERRIDES in saved.metadata.uses for state in states for saved in state.saved)
    record, changes = record_for(spec, stored.job, cache, run.stores, has_options)
    if changes or not all(record.made(saved.metadata) for state in states for saved in state.saved):
        return None
    columns = with_earlier_jobs(Columns.of(dict(spec), record.rules), stored, run.stores, spec.input)
    columns = replace(columns, roots=input_roots(spec.input, stored.roots, run.stores))
    tables = {}
    for source, (text, size, stamp) in shared.tables.items():
        location = run.stores.at(text)
        tables[source] = FoundFile(location, Entry(location.name, False, size, stamp), location.parent)
    joined = ResumeState(existing, stored.copy(), record, [*tables, *shared.media], tables, [], columns, joined=shared)
    joined.manifest.media_roots = _media_roots(run, stored)
    joined.obsolete = [file for state in states for file in state.remove_obsolete_checkpoints()]
    for source, gone in shared.media.items():
        joined.files[source] = media_shard_of(
            source, stored.files[source].members, gone, stored.roots, columns, run.stores
        )
    return joined


def _inputs(run: RunContext) -> list[str]:
    return [text if is_hub_name(text) else str(run.stores.at(text)) for text in run.spec.input]


def _media_roots(run: RunContext, manifest: Manifest) -> list[str]:
    return sorted({*manifest.media_roots, *map(str, media_roots(run.spec.media_root, run.stores))})


def _resume(
    run: RunContext,
    output: OutputFolder,
    cache: VerificationCache,
    existing: OutputState,
    others_running: bool,
    may_defer: bool,
    rules: Rules,
) -> ResumeState:
    spec, stored, columns = run.spec, existing.manifest, Columns.of(dict(run.spec), rules)
    is_begun = existing.has_results_to_keep or others_running or run.has_peers
    columns = with_earlier_jobs(columns, stored if is_begun else Manifest(), run.stores, spec.input)
    options, had = columns.read_options(cache), _result_counts(existing)
    forms = stored.forms if existing.has_results_to_keep else {}
    pinned = pins_of(spec.input, stored.pinned, stored.roots) if is_begun else {}
    listing = find_files(spec.input, output.location, columns, options, forms, pinned)
    if (others := existing.orphans + (existing.foreign if stored.job is None else [])) and not spec.overwrite:
        raise BadJobError(
            f"output {output.location} holds {others[0].entry.name}, which is not a result of this job; "
            "choose another --output"
        )

    has_options = any(OVERRIDES in saved.metadata.uses for state in existing.states.values() for saved in state.saved)
    record, changes = record_for(spec, stored.job, cache, run.stores, has_options)
    # Peers may be loading, or have ended, and rely on the manifest.
    others_running |= run.has_peers and not changes and stored.inputs == _inputs(run)
    # A first try that saved nothing does not tie the folder to its settings or its inputs.
    is_tied = stored.job is not None and (others_running or existing.has_results_to_keep)
    if changes and is_tied and not spec.overwrite:
        raise BadJobError(
            f"output {output.location} belongs to a different job: {'; '.join(changes.values())}. Restore those "
            "settings, choose another --output, or add --overwrite to redo what they affect"
            + (" (--retry-failed redoes only the rows that are not ok)" if "max_new_tokens" in changes else "")
        )

    @lru_cache  # only a folder that may have moved needs these
    def known_media() -> set[int]:
        return {hash(pair) for file in stored.files.values() for pair in file.members.items()}

    def inspect(file: FoundFile, source: str) -> InputFile:
        return inspect_file(file.location, file.entry, source, options)

    def is_known_as(file: FoundFile, source: str) -> bool:
        if media_kind(file.entry.name):
            return hash((source, file.entry.size)) in known_media()
        return source in stored.files and stored.files[source].signature == inspect(file, source).signature

    known_roots = follow_versions(stored.roots, {str(file.root) for file in listing.files}) if is_tied else {}
    tables, media, roots = named_files(listing, known_roots, is_known_as)
    manifest = stored.copy() if is_tied else Manifest()
    manifest.inputs, manifest.roots, manifest.location = _inputs(run), roots, str(output.location)
    manifest.media_roots, manifest.pinned = _media_roots(run, manifest), manifest.pinned | listing.pinned
    columns = replace(columns, roots=input_roots(spec.input, roots, run.stores))
    resumed = ResumeState(existing, manifest, record, list(tables), tables, listing.passed_over, columns)
    resumed.outdated, resumed.reasons = list(existing.orphans), list(changes.values()) if is_tied else []
    for shard in existing.states.values():
        resumed.obsolete += shard.remove_obsolete_checkpoints() if is_tied else shard.remove(lambda metadata: True)
        resumed.outdated += shard.remove(lambda metadata: not record.made(metadata))
    media_shards = {shard.source: shard for shard in _known_media_shards(run, resumed, media, others_running)}
    to_open = [source for source in tables if not _is_finished(run, existing, source, tables[source], cache)]
    near = tables[to_open[0]].location if to_open else output.location
    opened = map_requests(lambda source: inspect(tables[source], source), to_open, near)
    resumed.files = dict(zip(to_open, opened, strict=True))
    changed = _compare_inputs(run, resumed, cache, may_defer)
    if not spec.keep_removed and (new := [source for source in tables if source not in manifest.files] + changed):
        _drop_replaced(run, resumed, new[0], output.location)
    for source in manifest.files.keys() - tables.keys() - media_shards.keys():  # no longer among the inputs
        if (source in resumed.replaced or not others_running) and not any(
            shard.saved for shard in existing.states_of(source)
        ):
            del manifest.files[source]
    known_rows = {source: file.rows for source, file in manifest.files.items()}
    new_rows = sum(max(0, file.rows - known_rows.get(file.source, 0)) for file in opened if file.is_counted)
    for file in opened:
        manifest.add_file(file, shard_size(spec, new_rows, TABLE_ROWS, file.remote_group_rows))
    media_shards |= {shard.source: shard for shard in _new_media_shards(run, resumed, media)}
    resumed.sources += media_shards
    resumed.files |= media_shards

    opened, old = list(resumed.files.values()), existing.states
    check_columns(columns, opened, all_files=len(opened) == len(resumed.sources))
    # How a file is read was settled when the job took it, and stays so.
    taken = {source: file.signature for source, file in stored.files.items()} if is_tied and not changes else {}
    check_readings([file for file in opened if taken.get(file.source) != file.signature], columns)
    if is_tied:
        resumed.outdated_rows = {
            shard: had[shard] for shard, now in _result_counts(existing).items() if now < had[shard]
        }
    request_options = {name for file in opened for name in file.request_options}
    if request_options and not has_options:  # no result depends on them yet
        resumed.record = record = replace(record, settings={**record.settings, OVERRIDES: overrides_of(spec)})
    # The schema and the chat format are frozen for as long as any result has them.
    if not any(state.saved for state in old.values()) and (not is_tied or changes or resumed.outdated):
        options_in_use = request_options - overridden_options(spec).keys() - set(spec.ignore_option)
        answers = answer_fields(spec, options_in_use, files_have_parts(opened, columns, spec))
        resumed.record = replace(record, schema=schema_text(unify_schema(opened, columns, answers)), chat_format=None)
    existing.states = {
        shard.number: replace(old.get(shard.number, ShardState(shard)), shard=shard) for shard in manifest.shards
    }
    return resumed


def _result_counts(existing: OutputState) -> dict[int, int]:
    """By shard. A retry's checkpoints hold rows that are published too."""
    return {
        number: min(state.rows, sum(sum(metadata.counts.values()) for _, metadata in state.saved))
        for number, state in existing.states.items()
    }


def _drop_replaced(run: RunContext, resumed: ResumeState, new: str, near: Location) -> None:
    """Spark and others write a table again under new names. Its old rows would then stay beside the new ones."""
    manifest, states_of = resumed.manifest, resumed.output_state.states_of
    gone = [
        source
        for source, file in manifest.files.items()
        if source not in resumed.tables
        and not file.members
        and any(state.saved for state in states_of(source))
        and not any(location.stat() for location in locations_of(source, manifest.roots, near))
    ]
    if gone and not run.spec.overwrite:
        raise two_readings(
            f"input {and_others(gone[0], len(gone))} has results and is gone, and {new} is new",
            ("If the new files replace the old ones", "add --overwrite, which deletes the old results"),
            ("If they add to them", "add --keep-removed"),
        )
    for source in gone:
        resumed.outdated += [file for state in states_of(source) for file in state.remove(lambda metadata: True)]
        resumed.reasons.append(f"input {source} is gone")
    resumed.replaced = gone


def _known_media_shards(
    run: RunContext, resumed: ResumeState, media: MediaFiles, others_running: bool
) -> Iterator[MediaShard]:
    """Those that still have a file among the inputs. They are updated in the manifest."""
    manifest = resumed.manifest
    for source, known in list(manifest.files.items()):
        if not (sizes := media.take(list(members := known.members))):
            continue
        shards, gone = resumed.output_state.states_of(source), [name for name in members if name not in sizes]
        if any(sizes.get(name, size) != size for name, size in members.items()) or gone:
            if replaced := replaced_members(resumed.output_state, source, sizes):
                if not run.spec.overwrite:
                    place = locations_of(replaced[0], manifest.roots, run.stores.at("/"))[0]
                    raise changed_error(place, "it has another size")
                resumed.outdated += [file for shard in shards for file in shard.remove(lambda metadata: True)]
                resumed.reasons.append(f"input {replaced[0]} has changed")
            # Results are saved by position, so once there are any, a deleted file keeps its row.
            is_fixed = others_running or any(shard.saved for shard in shards)
            now = {name: sizes.get(name, size) for name, size in members.items() if is_fixed or name in sizes}
            if now != dict(members.items()):
                members = Members.of(now.copy)
            gone = gone if is_fixed else []
        yield (shard := media_shard_of(source, members, gone, manifest.roots, resumed.columns, run.stores))
        manifest.add_file(shard, len(members))


def _new_media_shards(run: RunContext, resumed: ResumeState, media: MediaFiles) -> Iterator[MediaShard]:
    """Files that the job has taken stay in it, though an export has since given them what --skip-existing looks for."""
    manifest, columns, near = resumed.manifest, resumed.columns, run.stores.at("/")
    if extension := run.spec.skip_existing:
        if not len(media) and not any(map(is_tar, resumed.tables)):
            raise BadJobError("skip_existing (--skip-existing) is for media folders and tars, and the input is a table")
        pass_over_existing(media, extension, manifest.roots, near)
    sample = media.sample(SAMPLED_FILES)
    if not resumed.output_state.has_results_to_keep:
        places = [place for source in sample if (place := location_of(source, manifest.roots, near))]
        require_sidecars(places, {name: flag(columns.named[name]) for name in sidecar_names(columns)}, columns.optional)
    bounds = PICTURE_ROWS if {*map(media_kind, sample)} == {"image"} else OTHER_MEDIA_ROWS
    for own in media.new(size := shard_size(run.spec, media.new_count, bounds)):
        source, members = f"media-{manifest.next_number:06}", Members.of(partial(media.at, own))
        yield (shard := media_shard_of(source, members, (), manifest.roots, columns, run.stores))
        manifest.add_file(shard, size)


def _is_finished(
    run: RunContext, existing: OutputState, source: str, file: FoundFile, cache: VerificationCache
) -> bool:
    """Whether a file's listing alone shows that it needs no work."""
    states = existing.states_of(source)
    return bool(states) and all(
        state.complete
        and state.published
        and is_verified(
            metadata := state.published.metadata, file.entry.stamp, existing.manifest.files[source].exact_rows, cache
        )
        and not (run.spec.retry_failed and sum(metadata.counts.get(status, 0) for status in DONE) < metadata.rows)
        for state in states
    )


def _compare_inputs(run: RunContext, resumed: ResumeState, cache: VerificationCache, may_defer: bool) -> list[str]:
    """Reads the files whose size or time is new, to see whether their results still hold. Returns the changed ones."""
    allowance, announced, changed = COMPARED_AT_START_BYTES, False, []
    for source, file in resumed.files.items():
        shards, known = resumed.output_state.states_of(source), resumed.output_state.manifest.files.get(source)
        saved = (saved.metadata for shard in shards for saved in shard.saved)
        if not known or all(is_verified(metadata, file.entry.stamp, known.exact_rows, cache) for metadata in saved):
            continue
        if known.signature == file.signature and all(shard.complete for shard in shards) and not run.spec.retry_failed:
            allowance -= file.entry.size
            if allowance < 0 and may_defer:
                resumed.deferred.append(source)
                continue
        if known.exact_rows != file.exact_rows and not run.spec.overwrite:
            raise changed_error(file.location, f"it had {known.rows} rows, and has {file.rows}")
        if not announced:
            run.emit("comparing_inputs", source=source)
            announced = True
        if outdated := outdated_metadata(file, shards, cache):
            if not run.spec.overwrite:
                first, last = outdated[0].start, outdated[0].start + outdated[0].rows - 1
                raise changed_error(file.location, f"there is a difference in rows {first} to {last}")
            resumed.outdated += [listed for shard in shards for listed in shard.remove(outdated.__contains__)]
            resumed.reasons.append(f"input {source} has changed")
            changed.append(source)
        cache.save_if_due()
    return changed


def changed_error(location: Location, how: str) -> BadJobError:
    return BadJobError(
        f"input {location} has changed since its results were written: {how}. "
        "Add --overwrite to redo what this affects, or choose another --output"
    )
