"""Comparing a run's settings and inputs with what its output folder holds. Nothing is written here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from shardgen.errors import BadJobError, and_others, two_readings
from shardgen.inputs.columns import Columns, check_columns
from shardgen.inputs.discovery import Listing, find_files, input_roots
from shardgen.inputs.files import InputFile, inspect_file, schema_text
from shardgen.inputs.hub import follow_versions, is_hub_name
from shardgen.inputs.media_shards import MediaShard, media_shard_of, sidecar_names
from shardgen.inputs.parts import files_have_parts
from shardgen.inputs.readers.tar import is_tar
from shardgen.inputs.sidecars import require_sidecars, with_sidecar
from shardgen.inputs.sources import FoundFile, locations_of, name_sources
from shardgen.job.checks import check_readings
from shardgen.job.context import RunContext
from shardgen.media.modalities import media_kind
from shardgen.media.reach import media_roots
from shardgen.migration import Rules
from shardgen.outputs.answers import answer_fields
from shardgen.outputs.fingerprint import OVERRIDES, JobRecord, overrides_of, record_for
from shardgen.outputs.folder import ListedFile, OutputFolder
from shardgen.outputs.job_results import with_earlier_jobs
from shardgen.outputs.manifest import Manifest
from shardgen.outputs.schema import unify_schema
from shardgen.outputs.state import OutputState, ShardState, is_verified, outdated_metadata, replaced_members
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.programs.precedence import overridden_options
from shardgen.settings import MEDIA_SHARD_ROWS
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
    listing: Listing
    columns: Columns
    files: dict[str, InputFile] = field(default_factory=dict)  # by source; only those that had to be opened
    outdated: list[ListedFile] = field(default_factory=list)  # results of other settings or inputs
    reasons: list[str] = field(default_factory=list)  # why those are outdated
    outdated_rows: dict[int, int] = field(default_factory=dict)  # by shard: how many results it had, if it loses any
    obsolete: list[ListedFile] = field(default_factory=list)  # no longer needed, though nothing has changed
    replaced: list[str] = field(default_factory=list)  # sources whose place new files have taken
    deferred: list[str] = field(default_factory=list)  # sources that have yet to be compared


def resume(
    run: RunContext, output: OutputFolder, cache: VerificationCache, others_running: bool, may_defer: bool
) -> ResumeState:
    existing = OutputState.read(output, cache)
    is_begun = existing.has_results_to_keep or others_running or run.has_peers
    rules = existing.manifest.job.rules if existing.manifest.job and is_begun else Rules()
    resumed = _resume(run, output, cache, existing, others_running, may_defer, rules)
    if rules not in (Rules(), resumed.record.rules):  # nothing is left of the earlier release's work
        return _resume(run, output, cache, OutputState.read(output, cache), others_running, may_defer, Rules())
    return resumed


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
    listing = find_files(spec.input, output.location, columns, options, forms)
    listed = listing.files
    if (others := existing.orphans + (existing.foreign if stored.job is None else [])) and not spec.overwrite:
        raise BadJobError(
            f"output {output.location} holds {others[0].entry.name}, which is not a result of this job; "
            "choose another --output"
        )

    has_options = any(OVERRIDES in saved.metadata.uses for state in existing.states.values() for saved in state.saved)
    record, changes = record_for(spec, stored.job, cache, run.stores, has_options)
    others_running |= run.has_peers and not changes  # they may be loading, or have ended, and rely on the manifest
    # A first try that saved nothing does not tie the folder to its settings or its inputs.
    is_tied = stored.job is not None and (others_running or existing.has_results_to_keep)
    if changes and is_tied and not spec.overwrite:
        raise BadJobError(
            f"output {output.location} belongs to a different job: {'; '.join(changes.values())}. Restore those "
            "settings, choose another --output, or add --overwrite to redo what they affect"
            + (" (--retry-failed redoes only the rows that are not ok)" if "max_new_tokens" in changes else "")
        )

    known_media = {name: size for file in stored.files.values() for name, size in file.members.items()}

    def inspect(file: FoundFile, source: str) -> InputFile:
        return inspect_file(file.location, file.entry, source, options)

    def is_known_as(file: FoundFile, source: str) -> bool:
        if media_kind(file.entry.name):
            return known_media.get(source) == file.entry.size
        return source in stored.files and stored.files[source].signature == inspect(file, source).signature

    known_roots = follow_versions(stored.roots, {str(file.root) for file in listed}) if is_tied else {}
    names, roots = name_sources(listed, known_roots, is_known_as)
    tables = dict(zip(names, listed, strict=True))
    media = {source: tables.pop(source) for source in names if media_kind(source)}
    manifest = stored.copy() if is_tied else Manifest()
    if spec.skip_existing:
        media = _without_existing(spec.skip_existing, media, tables, manifest)
    if not existing.has_results_to_keep:
        flags = {name: flag(columns.named[name]) for name in sidecar_names(columns)}
        require_sidecars(list(media.values()), flags, columns.optional)
    manifest.inputs = [text if is_hub_name(text) else str(run.stores.at(text)) for text in spec.input]
    manifest.roots, manifest.location = roots, str(output.location)
    manifest.media_roots = sorted({*manifest.media_roots, *map(str, media_roots(spec.media_root, run.stores))})
    columns = replace(columns, roots=input_roots(spec.input, roots, run.stores))
    resumed = ResumeState(existing, manifest, record, list(tables), tables, listing, columns)
    resumed.outdated, resumed.reasons = list(existing.orphans), list(changes.values()) if is_tied else []
    for shard in existing.states.values():
        resumed.obsolete += shard.remove_obsolete_checkpoints() if is_tied else shard.remove(lambda metadata: True)
        resumed.outdated += shard.remove(lambda metadata: not record.made(metadata))
    media_shards = _known_media_shards(run, resumed, media, columns, others_running)
    to_open = [source for source in tables if not _is_finished(run, existing, source, tables[source], cache)]
    opened = map_requests(lambda source: inspect(tables[source], source), to_open, listed[0].location)
    resumed.files = dict(zip(to_open, opened, strict=True))
    changed = _compare_inputs(run, resumed, cache, may_defer)
    if not spec.keep_removed and (new := [source for source in tables if source not in manifest.files] + changed):
        _drop_replaced(run, resumed, new[0], output.location)
    for source in manifest.files.keys() - tables.keys() - media_shards.keys():  # no longer among the inputs
        if (source in resumed.replaced or not others_running) and not any(
            shard.saved for shard in existing.states_of(source)
        ):
            del manifest.files[source]
    for file in opened:
        manifest.add_file(file, spec.shard_rows)
    media_shards |= _new_media_shards(run, manifest, media, columns)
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


def _without_existing(
    extension: str, media: Mapping[str, FoundFile], tables: Mapping[str, FoundFile], manifest: Manifest
) -> dict[str, FoundFile]:
    """A file that the job has taken stays in it, though an export has since given it a sidecar."""
    if not media and not any(map(is_tar, tables)):
        raise BadJobError("skip_existing (--skip-existing) is for media folders and tars, and the input is a table")
    taken = {member for file in manifest.files.values() for member in file.members}
    skipped = with_sidecar([file for source, file in media.items() if source not in taken], extension)
    return {source: file for source, file in media.items() if file.location not in skipped}


def _known_media_shards(
    run: RunContext, resumed: ResumeState, media: Mapping[str, FoundFile], columns: Columns, others_running: bool
) -> dict[str, MediaShard]:
    """Returns the media shards that still have a file among the inputs, and updates them in the manifest."""
    sizes, media_shards = {source: file.entry.size for source, file in media.items()}, {}
    for source, known in list(resumed.manifest.files.items()):
        if not any(member in media for member in known.members):
            continue
        shards = resumed.output_state.states_of(source)
        if replaced := replaced_members(resumed.output_state, source, sizes):
            if not run.spec.overwrite:
                raise changed_error(media[replaced[0]].location, "it has another size")
            resumed.outdated += [file for shard in shards for file in shard.remove(lambda metadata: True)]
            resumed.reasons.append(f"input {replaced[0]} has changed")
        # Results are saved by position, so once there are any, a deleted file keeps its row.
        is_fixed = others_running or any(shard.saved for shard in shards)
        members = {name: sizes.get(name, size) for name, size in known.members.items() if is_fixed or name in sizes}
        media_shards[source] = media_shard_of(source, members, media, columns)
        resumed.manifest.add_file(media_shards[source], len(members))
    return media_shards


def _new_media_shards(
    run: RunContext, manifest: Manifest, media: Mapping[str, FoundFile], columns: Columns
) -> dict[str, MediaShard]:
    taken = {member for file in manifest.files.values() for member in file.members}
    new, media_shards = ((source, file.entry.size) for source, file in media.items() if source not in taken), {}
    size = run.spec.shard_rows if "shard_rows" in run.spec.model_fields_set else MEDIA_SHARD_ROWS
    while members := dict(islice(new, size)):
        source = f"media-{manifest.next_number:06}"
        media_shards[source] = media_shard_of(source, members, media, columns)
        manifest.add_file(media_shards[source], size)
    return media_shards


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
