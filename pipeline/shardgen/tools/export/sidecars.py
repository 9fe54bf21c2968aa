"""A text file beside each media file, as training tools read captions."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from shardgen.errors import BadJobError, InvalidRowError, JobError
from shardgen.inputs.content import parse_content
from shardgen.inputs.conversations import as_question
from shardgen.inputs.layouts import FILE_NAME_COLUMNS
from shardgen.inputs.media_shards import sidecar_names
from shardgen.inputs.readers.base import BATCH_ROWS, python_rows
from shardgen.inputs.readers.parquet import read_batches
from shardgen.inputs.sidecars import is_blank, sidecar_of
from shardgen.media.modalities import MEDIA_FIELDS
from shardgen.outputs.answers import PARTS
from shardgen.outputs.changed_media import ChangedMedia
from shardgen.outputs.results import FILES, SavedFile, read_reads
from shardgen.outputs.schema import PREFIX
from shardgen.stores.location import Location, map_requests
from shardgen.tools.export.base import BY_STATUS, UNCHANGED, WRITTEN, ExportOptions, Outcomes
from shardgen.tools.export.parts import each_part
from shardgen.tools.export.text import NO_TEXT, ExportText
from shardgen.tools.published import PublishedResults
from shardgen.types.media import FileRead, InputFolder

KEPT = "exist with other text, and were kept; --overwrite replaces them"
SHARED = "rows were left out, as an earlier row has the same .txt or other sidecar"
NO_FILE = "rows were left out, as they have no single media file that the job read and that is still there"
CHANGED = "rows were left out, as their files have changed since; run the job again with --overwrite"
LINE_BREAK = re.compile(r"\s*[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]\s*")


class Caption(NamedTuple):
    source: str
    reads: Sequence[FileRead]
    media: Location
    target: Location
    content: bytes


def export_sidecars(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    text = ExportText(published, options)
    outcomes = SidecarExport(published, text, options).run(options.overwrite)
    yield from outcomes.lines(f".{text.extension} file")
    outcomes.require_done()


class SidecarExport:
    def __init__(self, published: PublishedResults, text: ExportText, options: ExportOptions) -> None:
        self._published, self._text, self._options = published, text, options
        _require_same_place(published)
        self._changed = ChangedMedia(published.output, published.manifest, published.cache)
        columns, names, files = published.columns, published.schema.names, published.manifest.files.values()
        fields = {field: columns.fields.get(field, "") for field in ("messages", *MEDIA_FIELDS)}
        self._fields = {field: PREFIX + name for field, name in fields.items() if PREFIX + name in names}
        if self._fields.keys().isdisjoint(MEDIA_FIELDS):
            listed = zip(("image", "images"), FILE_NAME_COLUMNS, strict=True)
            self._fields |= {field: PREFIX + name for field, name in listed if PREFIX + name in names}
        has_reads = any(FILES in saved.metadata.uses for saved in published.saved)
        if not (self._fields or has_reads) or not any(file.is_counted for file in files):
            hint = "; for tars, use --format webdataset" if any(not file.is_counted for file in files) else ""
            raise BadJobError(
                f"this job has no media column with paths, so there is nothing to put a .{text.extension} beside{hint}"
            )

    def run(self, overwrite: bool) -> Outcomes:
        published, extension, outcomes = self._published, self._text.extension, Outcomes()
        read = (
            sidecar_names(published.columns) if any(file.members for file in published.manifest.files.values()) else []
        )
        if extension in read or (read and extension == "json"):
            self._changed.note_exports({caption.content for caption in self._captions(Outcomes())})

        def write(caption: Caption) -> tuple[str, Location]:
            return _write(caption.media, caption.target, caption.content, overwrite)

        captions = self._captions(outcomes)
        while group := list(islice(captions, BATCH_ROWS)):
            changed = self._changed.among([caption[:2] for caption in group])
            for location in filter(None, changed):
                outcomes.add(CHANGED, str(location))
            same = [caption for caption, location in zip(group, changed, strict=True) if not location]
            for outcome, location in map_requests(write, same, group[0].media):
                outcomes.add(outcome, str(location))
        return outcomes

    def _captions(self, outcomes: Outcomes) -> Iterator[Caption]:
        taken = set[int]()  # digests, as there may be millions
        for saved in self._published.saved:
            sizes = self._published.manifest.files[saved.metadata.source].members
            for row, reads in self._rows(saved):
                source, place = row["source"], f"{row['source']} row {row['row']}"
                page, index, parts = row.get("page"), row.get("index"), row.get(PARTS)
                part = f"page{page:04}." if page else "" if index is None else f"part{index:04}."
                if not self._text.is_wanted(row):
                    outcomes.add(BY_STATUS, place)
                elif (text := self._text.of(row)) is None:
                    outcomes.add(NO_TEXT, place)
                elif (
                    not (media := self._media(row, reads))
                    or (target := sidecar_of(media, part + self._text.extension)) == media
                ):
                    outcomes.add(NO_FILE, place)
                elif not reads and source in sizes and (entry := media.stat()) and entry.size != sizes[source]:
                    outcomes.add(CHANGED, str(media))  # an earlier release kept only its size
                elif (digest := xxhash.xxh3_128_intdigest(os.fsencode(str(target)))) in taken:
                    outcomes.add(SHARED, str(media))
                else:
                    taken.add(digest)
                    keeps_lines = self._options.keep_lines or page or (parts and parts[0]["page"])  # a document's
                    yield Caption(source, reads, media, target, (text if keeps_lines else on_one_line(text)).encode())

    def _rows(self, saved: SavedFile) -> Iterator[tuple[dict[str, Any], Sequence[FileRead]]]:
        names = list(dict.fromkeys(["source", "row", *self._text.needed, *self._fields.values()]))
        names += [PARTS] if PARTS in self._published.schema.names and PARTS not in names else []
        reads = read_reads(saved)
        pending = next(reads, None)
        for first, batch in read_batches(*saved.file, names):
            for index, row in enumerate(python_rows(batch), first):
                own: Sequence[FileRead] = ()
                if pending and pending[0] == index:
                    own, pending = pending[1], next(reads, None)
                yield from ((one, own) for one in (each_part(row) if self._options.each_part else [row]))

    def _media(self, row: Mapping[str, Any], reads: Sequence[FileRead]) -> Location | None:
        """The one file that the row's answer was made from."""
        paths, named = {read.path for read in reads if read.kind != "sidecar"}, self._named_paths(row)
        if paths or self._published.job.rules.records_reads:
            location = self._changed.location_of(row["source"], min(paths)) if len(paths) == 1 >= len(named) else None
            return location if not location or not location.origin.startswith("http") else None
        # An earlier release kept no record of that. A row with its own bytes may name any place, so it is checked.
        with suppress(InvalidRowError):
            if len(named) == 1 and named[0] and (folder := self._changed.folder_of(row["source"])):
                reach = self._published.reach(InputFolder(str(folder), self._published.columns.roots or ()))
                return place if isinstance(place := reach.locate(named[0], "image"), Location) else None
        return None

    def _named_paths(self, row: Mapping[str, Any]) -> list[str | None]:
        """Of the row's media, in its columns or inside its messages."""
        cells = as_question({field: row[name] for field, name in self._fields.items()})
        with suppress(InvalidRowError):
            return [ref.path for ref in parse_content(cells, only_media=True).media]
        return []


def on_one_line(text: str) -> str:
    return LINE_BREAK.sub(" ", text.strip())


def _require_same_place(published: PublishedResults) -> None:
    """In a copy of a whole project, the manifest still names the original's files."""
    before, now = published.manifest.location, published.output.location
    for root in published.manifest.roots if before.startswith("/") and not now.origin else ():
        copy = Path(os.path.normpath(Path(now.path, os.path.relpath(root, before))))
        if root.startswith("/") and copy.exists() and copy.resolve() != Path(root).resolve():
            raise BadJobError(
                f"{now} was copied or moved from {before}, so its media could be in {root} or in {copy}. Run the job "
                "again with the --input that you mean, which redoes nothing, and then export"
            )


def _write(media: Location, target: Location, content: bytes, overwrite: bool) -> tuple[str, Location]:
    try:
        if not (entry := media.stat()) or entry.is_folder:
            return NO_FILE, media
        old = target.stat()
        if old and old.size == len(content) and not old.is_folder and (not content or target.read() == content):
            return UNCHANGED, target
        if old and not (overwrite or (not old.is_folder and is_blank(target, old.size))):
            return KEPT, target
        target.put(io.BytesIO(content), None, replace=overwrite or old is not None)
        return WRITTEN, target
    except FileExistsError:
        return KEPT, target
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
