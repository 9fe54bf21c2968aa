"""Media files as input. They are gathered into media shards, which have one row per file.

The output folder lists each shard's members, so a file that arrives later joins a new shard and moves no other row.
"""

import json
import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from shardgen.errors import escaped, is_utf8
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile
from shardgen.inputs.members import Members
from shardgen.inputs.readers.base import (
    BATCH_BYTES,
    BATCH_ROWS,
    CAUSE,
    FOLDER,
    PROBLEM,
    READS,
    SOURCE,
    Batches,
    Cursor,
    Layout,
)
from shardgen.inputs.readers.jsonl import array_of
from shardgen.inputs.sidecars import Sidecars, read_sidecars
from shardgen.inputs.sources import location_of, locations_of
from shardgen.media.modalities import MODALITIES, media_kind
from shardgen.stores.base import Entry
from shardgen.stores.location import REQUESTS_AT_ONCE, Location, Stores, map_requests


@dataclass(frozen=True)
class MediaShard(InputFile):
    """A set of media files that is read like a table with one row per file."""

    members: Members
    gone: frozenset[str]  # the members that are no longer among the inputs
    roots: Mapping[str, str]  # as the manifest has them
    columns: Columns

    def location_of(self, source: str) -> Location | None:
        return None if source in self.gone else location_of(source, self.roots, self.location)

    def entry_now(self) -> Entry:
        return self.entry

    def batches(self, columns: list[str] | None = None, cursor: Cursor = int) -> Batches:
        members, first = list(self.members), 0
        while (first := max(first, cursor())) < self.rows:
            sources = members[first : first + BATCH_ROWS]
            sidecars = self._sidecars(sources) if sidecar_names(self.columns) else None
            yield first, (batch := self._batch(sources[: len(sidecars or sources)], sidecars))
            first += batch.num_rows

    def _sidecars(self, sources: Sequence[str]) -> list[Sidecars]:
        """Of as many as fill a batch."""
        named, found = sidecar_names(self.columns), list[Sidecars]()

        def read(source: str) -> Sidecars:
            file = self.location_of(source)
            own = read_sidecars(file, named, self.columns.encoding) if file else Sidecars({})
            return own._replace(values={name: own.values.get(name) for name in named})

        while len(found) < len(sources) and sum(one.size for one in found) < BATCH_BYTES:
            found += map_requests(read, list(sources[len(found) :][:REQUESTS_AT_ONCE]), self.location)
        return found

    def _batch(self, sources: Sequence[str], sidecars: Sequence[Sidecars] | None) -> pa.RecordBatch:
        files = list(map(self.location_of, sources))
        values: dict[str, Sequence[str | None]] = {self.columns.id: sources, SOURCE: sources}
        # As in a table, the path starts at its source's folder. Only a URL can spell a name that is not UTF-8.
        paths = [
            Path(file.path).as_uri() if file and not is_utf8(file.path) else posixpath.basename(source)
            for source, file in zip(sources, files, strict=True)
        ]
        for kind in (kind for kind in MODALITIES if self.columns.fields.get(kind, kind) in self.schema.names):
            values[self.columns.fields.get(kind, kind)] = [path if media_kind(path) == kind else None for path in paths]
        values[FOLDER] = [escaped(str(file.parent)) if file else None for file in files]
        problems = [
            None if file else f"media file not found among the inputs: {source}"
            for source, file in zip(sources, files, strict=True)
        ]
        values[CAUSE] = [problem and "media_not_found" for problem in problems]
        if sidecars:
            for name in sidecar_names(self.columns):
                values[name] = array_of([one.values.get(name) for one in sidecars]).cast(pa.string())
            values[READS] = [json.dumps(one.reads) for one in sidecars]
            problems = [missing or one.problem for missing, one in zip(problems, sidecars, strict=True)]
        return pa.record_batch(
            {name: pa.array(column, pa.string()) for name, column in (values | {PROBLEM: problems}).items()}
        )


def sidecar_names(columns: Columns) -> list[str]:
    """The columns that the job names, and that a media folder can only have in sidecars."""
    own = (columns.id, *(columns.fields.get(kind, kind) for kind in MODALITIES))
    return [name for name in columns.named if name not in own]


def media_shard_of(
    source: str, members: Members, gone: Collection[str], roots: Mapping[str, str], columns: Columns, stores: Stores
) -> MediaShard:
    first, signature = locations_of(members.examples[0], roots, stores.at("/"))[0], members.signature
    root = next(filter(first.below, map(stores.at, roots)))
    has = {"image", "video", *map(media_kind, members.examples if columns.rules.has_parts else ())}
    names = (
        columns.id,
        *(columns.fields.get(kind, kind) for kind in MODALITIES if kind in has),
        *sidecar_names(columns),
    )
    layout = Layout(len(members), pa.schema(dict.fromkeys(names, pa.string())), signature)
    return MediaShard(
        source, root, Entry(source, True, 0, signature), layout, None, members, frozenset(gone), roots, columns
    )
