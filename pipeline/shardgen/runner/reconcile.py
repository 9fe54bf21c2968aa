"""Holding a run's settings and inputs against what its output folder has. Nothing is written here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from shardgen.errors import BadJobError
from shardgen.runner.context import Run
from shardgen.storage.albums import DEFAULT_MEMBERS, Album, album_of
from shardgen.storage.columns import Columns, check_columns
from shardgen.storage.discovery import find_files
from shardgen.storage.fingerprint import JobRecord, record_for
from shardgen.storage.hub import follow_versions, is_hub_name
from shardgen.storage.inputs import InputFile, inspect_file, schema_text
from shardgen.storage.ledger import Ledger
from shardgen.storage.manifest import Manifest
from shardgen.storage.output import Listed, OutputFolder, map_requests
from shardgen.storage.schema import unify_schema
from shardgen.storage.sources import FoundFile, media_kind, name_sources
from shardgen.storage.survey import ShardState, Survey, is_verified, outdated_receipts, replaced_members, take_survey
from shardgen.stores.location import Location

# Finished inputs that only have a new time are compared up to this much at the start, and the rest after the work.
COMPARED_AT_START_BYTES = 1 << 30


@dataclass
class Reconciled:
    survey: Survey  # its states hold only what is still valid
    wanted: Manifest  # as it is to become
    record: JobRecord
    sources: list[str]  # of the tables and albums
    passed_over: dict[str, list[FoundFile]]
    files: dict[str, InputFile] = field(default_factory=dict)  # by source; only those that had to be opened
    outdated: list[Listed] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why they are
    spent: list[Listed] = field(default_factory=list)  # files that are of no more use, though nothing has changed
    put_off: list[str] = field(default_factory=list)  # sources that have yet to be compared


def reconcile(run: Run, output: OutputFolder, ledger: Ledger, others_running: bool, compare_all: bool) -> Reconciled:
    spec = run.spec
    columns = Columns.of(dict(spec))
    reading = columns.reading(ledger)
    survey = take_survey(output, ledger)
    stored = survey.manifest
    media_roots = stored.media_roots if survey.is_worth_keeping else ()
    listed, passed_over = find_files(spec.input, output.place, columns, reading, media_roots)
    _refuse_strangers(run, output, survey)

    record, changes = record_for(spec, stored.job, ledger, run.stores)
    others_running |= run.has_peers and not changes  # they may be loading, or have ended, and rely on the manifest
    # With nothing to mix with, a failed first try does not tie the folder to its settings or its inputs.
    tied = stored.job is not None and (others_running or survey.is_worth_keeping)
    if changes and tied and not spec.overwrite:
        raise BadJobError(
            f"output {output.place} belongs to a different job: {'; '.join(changes)}. Restore those settings, "
            "choose another --output, or add --overwrite to redo what they affect"
            + (" (--retry-failed redoes only the rows that are not ok)" if "max_new_tokens (" in str(changes) else "")
        )

    known_media = {member: size for cut in stored.files.values() for member, size in cut.members.items()}

    def is_known_as(file: FoundFile, source: str) -> bool:
        if media_kind(file.entry.name):
            return known_media.get(source) == file.entry.size
        cut = stored.files.get(source)
        return cut is not None and cut.signature == inspect_file(file.place, file.entry, source, reading).signature

    known_roots = follow_versions(stored.roots, {str(file.root) for file in listed}) if tied else {}
    names, roots = name_sources(listed, known_roots, is_known_as)
    found = dict(zip(names, listed, strict=True))
    media = {source: found.pop(source) for source in names if media_kind(source)}
    wanted = stored.copy() if tied else Manifest()
    wanted.inputs = [text if is_hub_name(text) else str(run.stores.at(text)) for text in spec.input]
    wanted.roots = roots
    state = Reconciled(survey, wanted, record, list(found), passed_over)
    state.outdated, state.reasons = list(survey.strays), changes if tied else []
    for shard in survey.states.values():
        state.spent += shard.remove_spent_checkpoints() if tied else shard.remove(lambda receipt: True)
        state.outdated += shard.remove(lambda receipt: not record.made(receipt))
    albums = _known_albums(run, state, media, columns, others_running)
    for source in wanted.files.keys() - found.keys() - albums.keys():  # no longer an input, and with nothing to keep
        if not others_running and not any(shard.saved for shard in survey.states_of(source)):
            del wanted.files[source]

    to_open = [source for source in found if not _is_settled(run, survey, source, found[source], ledger)]
    opened = map_requests(lambda source: inspect_file(*found[source][:2], source, reading), to_open, listed[0].place)
    state.files = dict(zip(to_open, opened, strict=True))
    _compare_inputs(run, state, ledger, compare_all)
    for file in opened:
        wanted.cut(file, spec.shard_rows)
    albums |= _new_albums(run, wanted, media, columns)
    state.sources += albums
    state.files |= albums

    opened = list(state.files.values())
    check_columns(columns, opened, all_files=len(opened) == len(state.sources))
    if not _any_saved(survey) and (not tied or changes or state.outdated):  # nothing is left to share a schema with
        state.record = replace(record, schema=schema_text(unify_schema(opened, columns)))
    old = survey.states
    survey.states = {
        shard.number: replace(old.get(shard.number, ShardState(shard)), shard=shard) for shard in wanted.shards
    }
    return state


def _known_albums(
    run: Run, state: Reconciled, media: Mapping[str, FoundFile], columns: Columns, others_running: bool
) -> dict[str, Album]:
    """Those that still have a file among the inputs, brought up to date in the wanted manifest."""
    sizes, albums = {source: file.entry.size for source, file in media.items()}, {}
    for source, cut in list(state.wanted.files.items()):
        if not any(member in media for member in cut.members):
            continue
        shards = state.survey.states_of(source)
        if replaced := replaced_members(state.survey, source, sizes):
            if not run.spec.overwrite:
                raise _changed(media[replaced[0]].place, "it has another size")
            state.outdated += [listed for shard in shards for listed in shard.remove(lambda receipt: True)]
            state.reasons.append(f"input {replaced[0]} has changed")
        # Saved results are tied to their rows' positions, so then a file that has gone keeps its row.
        is_fixed = others_running or any(shard.saved for shard in shards)
        members = {name: sizes.get(name, size) for name, size in cut.members.items() if is_fixed or name in sizes}
        albums[source] = album_of(source, members, media, columns)
        state.wanted.cut(albums[source], len(members))
    return albums


def _new_albums(run: Run, wanted: Manifest, media: Mapping[str, FoundFile], columns: Columns) -> dict[str, Album]:
    taken = {member for cut in wanted.files.values() for member in cut.members}
    new, albums = ((source, file.entry.size) for source, file in media.items() if source not in taken), {}
    size = run.spec.shard_rows if "shard_rows" in run.spec.model_fields_set else DEFAULT_MEMBERS
    while members := dict(islice(new, size)):
        source = f"media-{wanted.next_number:06}"
        albums[source] = album_of(source, members, media, columns)
        wanted.cut(albums[source], size)
    return albums


def _any_saved(survey: Survey) -> bool:
    return any(state.saved for state in survey.states.values())


def _refuse_strangers(run: Run, output: OutputFolder, survey: Survey) -> None:
    strangers = survey.strays + (survey.foreign if survey.manifest.job is None else [])
    if strangers and not run.spec.overwrite:
        raise BadJobError(
            f"output {output.place} holds {strangers[0].entry.name}, which is not a result of this job; "
            "choose another --output"
        )


def _is_settled(run: Run, survey: Survey, source: str, file: FoundFile, ledger: Ledger) -> bool:
    """Whether a file's listing alone shows that it needs no work."""
    receipts = [
        state.published.receipt if state.complete and state.published else None for state in survey.states_of(source)
    ]
    return bool(receipts) and all(
        receipt
        and is_verified(receipt, file.entry.stamp, survey.manifest.files[source].rows, ledger)
        and not (run.spec.retry_failed and receipt.counts.get("ok", 0) < receipt.rows)
        for receipt in receipts
    )


def _compare_inputs(run: Run, state: Reconciled, ledger: Ledger, compare_all: bool) -> None:
    allowance, announced = COMPARED_AT_START_BYTES, False
    for source, file in state.files.items():
        shards = state.survey.states_of(source)
        receipts = [receipt for shard in shards for _, receipt in shard.saved]
        cut = state.survey.manifest.files.get(source)
        if not cut or all(is_verified(receipt, file.entry.stamp, cut.rows, ledger) for receipt in receipts):
            continue
        if cut.signature == file.signature and all(shard.complete for shard in shards) and not run.spec.retry_failed:
            allowance -= file.entry.size
            if allowance < 0 and not compare_all:
                state.put_off.append(source)
                continue
        if cut.rows != file.rows and not run.spec.overwrite:
            raise _changed(file.place, f"it had {cut.rows} rows, and has {file.rows}")
        if not announced:
            run.emit("comparing_inputs", source=source)
            announced = True
        if outdated := outdated_receipts(file, shards, ledger):
            if not run.spec.overwrite:
                first = outdated[0]
                raise _changed(
                    file.place, f"there is a difference in rows {first.start} to {first.start + first.rows - 1}"
                )
            state.outdated += [listed for shard in shards for listed in shard.remove(outdated.__contains__)]
            state.reasons.append(f"input {source} has changed")
        ledger.save_if_due()


def _changed(place: Location, how: str) -> BadJobError:
    return BadJobError(
        f"input {place} has changed since its results were written: {how}. "
        "Add --overwrite to redo the shards that this affects, or choose another --output"
    )
