"""A result file joined with the input rows that it answers. A second job reads this, and so does a dataset's export.

Rows are paired by their place, and only once the input is known to be what the job read.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardgen.errors import BadJobError, InvalidRowError, JobError, escaped, row_guard
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile, RowReader
from shardgen.inputs.readers.base import (
    CAUSE,
    DIGESTED,
    FOLDER,
    FRAMES,
    MEDIA_COLUMNS,
    PROBLEM,
    READS,
    Batches,
    Cursor,
    python_values,
)
from shardgen.inputs.rows import rows_in
from shardgen.inputs.sources import locations_of
from shardgen.media.modalities import MEDIA_FIELDS, MODALITIES
from shardgen.media.parsing import TIMES, parse_media, values_in
from shardgen.outputs.joined_media import MEDIA_TYPE, MediaValue, digest_of_media, media_value
from shardgen.outputs.results import SavedFile, read_reads
from shardgen.outputs.schema import PREFIX
from shardgen.stores.location import Location
from shardgen.types.answer import Failure
from shardgen.types.media import FileRead

if TYPE_CHECKING:
    from shardgen.outputs.job_results import JobResults

# A row whose media cells are all blank is refused, as its picture is missing. Here a row may rightly have none, so each
# has this cell, which is an empty list and yet no blank.
NO_MEDIA = "[ ]"

RowMedia = dict[str, list[MediaValue]]  # by modality


@dataclass(frozen=True, kw_only=True)
class JoinedFile(InputFile):
    """Its rows have the earlier job's id, its input's columns and its answers, and their media in reserved columns."""

    results: "JobResults" = field(compare=False)
    saved: SavedFile
    statuses: Sequence[str]
    stored: InputFile = field(compare=False)  # the result file as a plain table
    original: InputFile = field(compare=False)  # what that answers
    # By their names here: the names that columns have there. Results lack the bytes, so those come from the input.
    from_results: Mapping[str, str] = field(compare=False)
    from_input: Mapping[str, str] = field(compare=False)
    media_sources: Mapping[str, Sequence[str]] = field(compare=False)  # by modality: the columns that it came from
    wanted: Columns | None = field(compare=False)  # of the job that reads this

    @property
    def chain(self) -> list["JoinedFile"]:
        """This, and then the same rows in each job before."""
        return [self, *(self.original.chain if isinstance(self.original, JoinedFile) else ())]

    @property
    def roots(self) -> tuple[str, ...]:
        """The earlier jobs' input folders."""
        return tuple(root for file in self.chain for root in file.results.columns.roots or ())

    @property
    def media_roots(self) -> tuple[str, ...]:
        return tuple(root for file in self.chain for root in file.results.manifest.media_roots)

    def own_columns(self, columns: Columns) -> Columns:
        """What instructed the earlier job is only data now, unless a flag names it."""
        fields = {name: column for name, column in columns.renamed.items() if name not in MEDIA_FIELDS}
        media = {
            MODALITIES[kind].columns[1]: MEDIA_COLUMNS[kind] for kind in MEDIA_COLUMNS if not is_ignored(kind, columns)
        }
        roots = tuple(dict.fromkeys([*(columns.roots or ()), *self.roots, *self.media_roots]))
        with_bytes = [*self.from_input, *columns.media_members.values()]
        return replace(columns, fields=fields | media | {"video": FRAMES}, roots=roots, with_bytes=with_bytes)

    def batches(self, columns: list[str] | None = None, cursor: Cursor = int) -> Batches:
        is_stored = columns is not None and self.from_results.keys() >= set(columns)
        if not (is_stored or self._members):
            self.results.require_same_input(self.saved)
        marks = (pc.is_in(batch["status"], pa.array(self.statuses)) for _, batch in self.stored.batches(["status"]))
        places = np.flatnonzero(pa.chunked_array(marks, pa.bool_()).to_numpy())
        idle, stored_reader, start, number = self.results.idle_readers, RowReader(), self.saved.metadata.start, 0
        reader, reads = idle.pop() if idle else RowReader(), _Reads(self.saved)
        while (number := max(number, cursor())) < len(places):
            first, stop = int(places[number]), int(places[-1]) + 1
            if is_stored or self._members:
                answers = inputs = next(stored_reader.read(self.stored, first, stop))[1]
            else:  # the input's batches are bounded by their bytes, so they set the size
                inputs = self._input_batch(reader, start + first, start + stop)
                parts = stored_reader.read(self.stored, first, first + len(inputs))
                answers = pa.concat_batches([batch for _, batch in parts])
            own = places[number : np.searchsorted(places, first + len(answers))]
            answers, inputs = (picked(batch, own - first) for batch in (answers, inputs))
            arrays = {name: answers[there] for name, there in self.from_results.items()}
            if not is_stored:
                arrays |= {name: inputs[there] for name, there in self.from_input.items()}
                arrays |= self._media_columns(arrays, answers, inputs, [reads.at(place) for place in own])
            self._require_unchanged()
            if own[-1] == places[-1]:
                idle[:] = [reader]
            yield number, pa.record_batch(arrays)
            number += len(own)

    @property
    def _members(self) -> Mapping[str, int]:
        return self.results.manifest.files[self.saved.metadata.source].members

    def _input_batch(self, reader: RowReader, start: int, stop: int) -> pa.RecordBatch:
        if not (found := next(reader.read(self.original, start, stop), None)):
            raise BadJobError(self.results.changed(self.original.location))
        return found[1]

    def _require_unchanged(self) -> None:
        for file in (self.stored, *(() if self._members else [self.original])):
            if file.entry_now() != file.entry:
                raise JobError(f"{file.location} was changed or removed while it was read; run again")

    def _media_columns(
        self,
        arrays: Mapping[str, pa.Array],
        answers: pa.RecordBatch,
        inputs: pa.RecordBatch,
        reads: Sequence[Sequence[FileRead]],
    ) -> dict[str, pa.Array]:
        sources = answers["source"].to_pylist()
        files = [[read for read in own if read.kind != "sidecar"] for own in reads]  # those values are in the results
        changed = self.results.changed_media.among(list(zip(sources, files, strict=True)))
        media, problems = list[RowMedia](), list[Failure | None]()
        for index, found in enumerate(self._media_of(answers, inputs)):
            if location := changed[index] or (None if files[index] else self._resized(sources[index])):
                found = Failure("bad_value", escaped(self.results.changed(location)))
            elif not isinstance(found, Failure):
                found = self._as_wanted(found, arrays, index)
            media.append({} if isinstance(found, Failure) else found)
            problems.append(found if isinstance(found, Failure) else None)
        texts = {
            FRAMES: [NO_MEDIA] * len(media),
            PROBLEM: [problem and problem.message for problem in problems],
            CAUSE: [problem and problem.cause for problem in problems],
            READS: [json.dumps(self._unseen(*pair)) for pair in zip(sources, files, strict=True)],
            # Another picture makes another row, even if its answer is the same.
            DIGESTED + "status": [digest_of_media([one for kind in own for one in own[kind]]) for own in media],
        }
        lists = {
            name: pa.array([own.get(kind, []) for own in media], MEDIA_TYPE) for kind, name in MEDIA_COLUMNS.items()
        }
        return lists | {name: pa.array(values, pa.string()) for name, values in texts.items()}

    def _media_of(self, answers: pa.RecordBatch, inputs: pa.RecordBatch) -> Iterator[RowMedia | Failure]:
        """Rows are made as the earlier job made them, so every form of input gives the media that the model saw."""
        columns, stores = self.results.columns, self.location.stores
        if self._members:
            folders = [escaped(self._folder_of(source)) for source in answers["source"].to_pylist()]
            values = {name: answers[PREFIX + name] for name in self.original.schema.names}
            inputs = pa.record_batch(values | {FOLDER: pa.array(folders)})
        elif isinstance(self.original, JoinedFile):  # a job that left the media out still hands it on
            columns = replace(columns, ignored=())
        if self.wanted and (name := self.from_input.get(self.wanted.renamed.get("prompt", ""))):
            # The conversation is asked again, and brings the media of its own parts.
            fields = columns.for_file(self.original).fields
            columns = replace(columns, fields={key: column for key, column in fields.items() if column != name})
        for row in rows_in(inputs, range(len(inputs)), self.original, columns):
            if isinstance(row.content, Failure):
                yield row.content
            else:
                yield {
                    kind: [media_value(ref, stores) for ref in row.media if ref.modality == kind]
                    for kind in MEDIA_COLUMNS
                }

    def _as_wanted(self, media: RowMedia, arrays: Mapping[str, pa.Array], index: int) -> RowMedia | Failure:
        """A job's flags may name other media or other times than the earlier job's."""
        if not self.wanted:
            return media
        try:
            with row_guard("bad_value", "the row's media cannot be read"):
                for kind, name in self.other_media.items():
                    values = values_in(kind, python_values(arrays[name].slice(index, 1))[0], None)
                    if not values:
                        return Failure("missing_value", f"the row's {name} is missing or empty")
                    folder = self._folder_of(arrays["id"][index].as_py())
                    refs = (parse_media(kind, value, folder)[0] for value in values)
                    media[kind] = [media_value(ref, self.location.stores) for ref in refs]
        except InvalidRowError as error:
            return Failure.of(error)
        if self.wanted.renamed.keys() & {*TIMES, "segment"}:
            for kind in ("video", "audio"):
                media[kind] = [value | dict.fromkeys(TIMES) for value in media[kind]]
        return media

    def _folder_of(self, id: str) -> str:
        """Where a row's relative paths start. A media file's id is its source."""
        first = self.chain[-1]
        if not first.original.entry.is_folder:
            return str(first.original.location.parent)
        folder = first.results.changed_media.folder_of(id)
        return str(folder or locations_of(id, first.results.manifest.roots, self.location)[0].parent)

    @property
    def other_media(self) -> dict[str, str]:
        """By modality: a column that the reading job names in place of the media that the earlier job saw."""
        named = self.wanted.media_members if self.wanted else {}
        return {
            kind: name
            for kind, name in named.items()
            if name in self.schema.names and name not in self.media_sources[kind]
        }

    def _resized(self, source: str) -> Location | None:
        """An earlier release kept only a media file's size."""
        if source not in self._members or self.results.job.rules.records_reads:
            return None
        places = locations_of(source, self.results.manifest.roots, self.location)
        return next((one for one in places if (entry := one.stat()) and entry.size != self._members[source]), None)

    def _unseen(self, source: str, files: Sequence[FileRead]) -> list[FileRead]:
        """The files that a job leaves out. Its answers are about them all the same, and may become their sidecars."""
        unseen = (read for read in files if self.wanted and is_ignored(read.kind, self.wanted))
        return [read._replace(path=str(self.results.changed_media.location_of(source, read.path))) for read in unseen]


def is_ignored(kind: str, columns: Columns) -> bool:
    return not set(columns.ignored).isdisjoint(MODALITIES[kind].columns)


def picked(batch: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    """Joined from slices, as `take` does not take every type."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    slices = [batch.slice(int(run[0]), len(run)) for run in runs]
    return slices[0] if len(slices) == 1 else pa.concat_batches(slices)


class _Reads:
    """The files that a result file's answers were made from, for rows that are asked for in order."""

    def __init__(self, saved: SavedFile) -> None:
        self._reads = read_reads(saved)
        self._next: tuple[int, list[FileRead]] | None = (-1, [])

    def at(self, row: int) -> list[FileRead]:
        while self._next and self._next[0] < row:
            self._next = next(self._reads, None)
        return self._next[1] if self._next and self._next[0] == row else []
