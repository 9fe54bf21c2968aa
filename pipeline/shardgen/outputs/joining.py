"""Setting up a `JoinedFile`: finding the input that a result file answers, and naming the columns of both."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile, ReadOptions, inspect_file
from shardgen.inputs.readers.base import (
    FRAMES,
    MEDIA_COLUMNS,
    Layout,
    ScanOptions,
    is_reserved,
)
from shardgen.inputs.sources import locations_of
from shardgen.media.modalities import MODALITIES
from shardgen.outputs.answers import PARTS
from shardgen.outputs.joined import JoinedFile, is_ignored
from shardgen.outputs.joined_media import MEDIA_TYPE
from shardgen.outputs.results import SavedFile
from shardgen.outputs.schema import PREFIX, answer_fields_in, columns_with_bytes

if TYPE_CHECKING:
    from shardgen.outputs.job_results import JobResults

# A manifest tells by this which of its files are read in this way.
SIGNATURE_PREFIX = "job:"


def join(
    results: "JobResults", saved: SavedFile, statuses: Collection[str], source: str, wanted: Columns | None = None
) -> JoinedFile:
    """Gives the rows of a result file that have one of the statuses."""
    stored = inspect_file(*saved.file, source, ReadOptions(ScanOptions()))
    original = _original(results, saved)
    own = results.columns.for_file(original)
    is_table = isinstance(original, JoinedFile) or (original.layout.is_table and not original.entry.is_folder)
    whole = columns_with_bytes(original.schema, own) if is_table else []
    # The results have the other columns already, and with one type for all of the input's files.
    carried = [name.removeprefix(PREFIX) for name in stored.schema.names if name.startswith(PREFIX)]
    carried += [own.id] if own.id != "id" and not is_reserved(own.id) and own.id in original.schema.names else []
    order = dict.fromkeys(name for name in (*original.schema.names, *carried) if name in (*carried, *whole))
    answers = [answer.name for answer in answer_fields_in(stored.schema)]
    renamed = _names_beside(order, ["id", *answers])
    fields, from_results, from_input = [stored.schema.field("id")], {"id": "id"}, {}
    for name, here in renamed.items():
        if name in whole:
            from_input[here] = name
        else:
            from_results[here] = "id" if name == own.id else PREFIX + name
        kind = (original.schema.field(name) if name in whole else stored.schema.field(from_results[here])).type
        labels = original.schema.field(name).metadata if name in original.schema.names else None
        fields.append(pa.field(here, kind, metadata=labels))
    for name in (*(place for place in ("source", "row") if place not in renamed), *answers):
        from_results[name] = name
        fields.append(stored.schema.field(name))
    fields += [*(pa.field(name, MEDIA_TYPE) for name in MEDIA_COLUMNS.values()), pa.field(FRAMES, pa.string())]

    sources = {
        kind: [renamed.get(name, name) for name in _media_sources(kind, original, own)] for kind in MEDIA_COLUMNS
    }
    shown = [name for kind in sources for name in sources[kind] if not (wanted and is_ignored(kind, wanted))]
    for kind in sources:
        if wanted and (ignored := [name for name in sources[kind] if name in shown and name in wanted.ignored]):
            raise BadJobError(f"{ignored[0]} is the earlier job's media; to leave it out, give --ignore-column {kind}")
    rows = sum(saved.metadata.counts.get(status, 0) for status in set(statuses))
    dialect = {"media": list(dict.fromkeys(shown)), "has_parts": PARTS in answers}
    layout = Layout(rows, pa.schema(fields), SIGNATURE_PREFIX + stored.signature, dialect, is_table=False)
    return JoinedFile(
        *(source, *saved.file, layout, None),
        results=results,
        saved=saved,
        statuses=list(statuses),
        stored=stored,
        original=original,
        from_results=from_results,
        from_input=from_input,
        media_sources=sources,
        wanted=wanted,
    )


def _original(results: "JobResults", saved: SavedFile) -> InputFile:
    """Makes the checks that are cheap. Of a media shard it gives only the layout, as the results have its rows."""
    source = saved.metadata.source
    known = results.manifest.files[source]
    if not known.members:
        if (file := results.input_of(source)).signature != known.signature:
            results.require_same_input(saved)
        return file
    member = known.members.examples[0]
    places = locations_of(member, results.manifest.roots, saved.file.location)
    roots = [root for root in map(saved.file.location.stores.at, results.manifest.roots) if places[0].below(root)]
    if not (entry := roots[0].stat()):
        raise results.gone(roots[0])
    carried = [one.with_name(one.name.removeprefix(PREFIX)) for one in results.schema if one.name.startswith(PREFIX)]
    layout = Layout(len(known.members), pa.schema(carried), known.signature)
    return InputFile(source, roots[0], entry._replace(is_folder=True), layout, None)


def _media_sources(kind: str, original: InputFile, columns: Columns) -> list[str]:
    if isinstance(original, JoinedFile):
        other = original.other_media.get(kind)
        return [other] if other else list(original.media_sources[kind])
    names = columns.present(original.schema, *MODALITIES[kind].columns)
    own = [name for name in names if not is_reserved(name)]
    return own or (original.media_columns if names else [])


def _names_beside(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """An input column that has an answer's name takes the prefix, as it does in the results."""
    found, used = {}, set(taken)
    for name in sorted(names, key=len):
        found[name] = name
        while found[name] in used:
            found[name] = PREFIX + found[name]
        used.add(found[name])
    return {name: found[name] for name in names}
