"""Each stretch as a clip with its text beside it, in one folder, as video trainers read them."""

import hashlib
import io
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from shardgen.errors import BadJobError, InvalidRowError, JobError, row_guard
from shardgen.inputs.readers.base import MEDIA_COLUMNS, PROBLEM, python_rows
from shardgen.inputs.readers.parquet import read_batches
from shardgen.media.clip_cache import ClipCache
from shardgen.media.modalities import media_kind
from shardgen.media.opening import MediaPolicy, RowMedia
from shardgen.media.parsing import parse_media
from shardgen.media.reach import Reach
from shardgen.media.video import measure
from shardgen.outputs.answers import PARTS
from shardgen.outputs.joining import join
from shardgen.outputs.results import SavedFile
from shardgen.stores.location import Location
from shardgen.tools.export.base import BY_STATUS, UNCHANGED, WRITTEN, ExportOptions, Outcomes
from shardgen.tools.export.dataset_folder import require_apart
from shardgen.tools.export.parts import PLACE, each_part
from shardgen.tools.export.sidecars import KEPT, on_one_line
from shardgen.tools.export.text import NO_TEXT, ExportText
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import STATUSES
from shardgen.types.media import InputFolder, MediaRef

NO_CLIP = "rows were left out, as they have no single clip or sound"
NO_MEDIA = "were left out, as their media is gone, is a URL, or is not what the job read"
LONGEST_STEM = 150  # bytes


def export_clips(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    if not options.to:
        raise BadJobError("--format clips needs -o FOLDER, for the clips and their texts")
    require_apart(options.to, published)
    if (entry := options.to.stat()) and not entry.is_folder:
        raise BadJobError(f"{options.to} is a file, and --format clips writes a folder")
    export = _ClipExport(published, options, options.to)
    for saved in published.saved:
        export.add(saved)
    yield from export.outcomes.lines("clip")
    export.outcomes.require_done()


class _ClipExport:
    def __init__(self, published: PublishedResults, options: ExportOptions, folder: Location) -> None:
        self._published, self._options, self._folder = published, options, folder
        self._text, self.outcomes, self._stems = ExportText(published, options), Outcomes(), set[str]()
        self._row_media = RowMedia(clips=ClipCache(folder.stores).get)

    def add(self, saved: SavedFile) -> None:
        published, stores = self._published, self._folder.stores
        file = join(published, saved, STATUSES, saved.file.entry.name)
        folder = InputFolder(str(file.chain[-1].original.location.parent), file.roots)
        reach = Reach.of(folder, stores, list(map(stores.at, file.media_roots)))
        names = [name for name in published.schema.names if name in (*PLACE, PARTS, *self._text.needed)]
        results = (row for _, batch in read_batches(*saved.file, names) for row in python_rows(batch))
        columns = [PROBLEM, MEDIA_COLUMNS["video"], MEDIA_COLUMNS["audio"]]
        media = (one.to_pylist()[0] for _, batch in file.batches() for one in _single_rows(batch.select(columns)))
        for row, own in zip(results, media, strict=True):
            self._add_row(row, own, MediaPolicy(reach, self._row_media))

    def _add_row(self, row: Mapping[str, Any], media: Mapping[str, Any], policy: MediaPolicy) -> None:
        from shardgen.media.encoding import can_seek_in

        stem, place, ref = self._stem(row), f"{row['source']} row {row['row']}", None
        splits_clips = any(map(self._published.job.settings.get, ("split", "sound")))
        has_clip, has_sound = (media[MEDIA_COLUMNS[kind]] for kind in ("video", "audio"))
        kind, pictures_end = "video" if has_clip and (splits_clips or not has_sound) else "audio", 0.0
        values = media[MEDIA_COLUMNS[kind]]
        if self._options.overwrite and row.get(PARTS):
            self._remove_later(stem, len(row[PARTS]))
        for part in each_part(row):
            if not self._text.is_wanted(part):
                self.outcomes.add(BY_STATUS, place)
            elif (text := self._text.of(part)) is None:
                self.outcomes.add(NO_TEXT, place)
            elif media[PROBLEM]:
                self.outcomes.add(NO_MEDIA, f"{place}: {media[PROBLEM]}")
            elif len(values) != 1 or values[0]["url"] or part["page"]:
                self.outcomes.add(NO_CLIP, place)
            else:
                try:
                    with row_guard("media_undecodable", "it cannot be cut"):
                        if not ref:
                            ref = parse_media(kind, values[0])[0]._replace(digest=uuid.uuid4().hex)
                            if kind == "video":
                                pictures_end = float(ref.options.video_start or 0) + (
                                    measure(ref, policy).duration or 0
                                )
                            ref = ref._replace(can_seek=kind == "video" or can_seek_in(ref, policy))
                        is_whole = part["index"] is None
                        name = stem if is_whole else f"{stem}-{part['index']:04}"
                        own = ref if is_whole else ref.between(part["start"], part["end"])
                        is_only_sound = not is_whole and part["start"] >= pictures_end
                        self._write(name, own._replace(modality="audio") if is_only_sound else own, text, policy)
                except InvalidRowError as error:
                    self.outcomes.add(NO_MEDIA, f"{place}: {error}")

    def _remove_later(self, stem: str, first: int) -> None:
        """An earlier export may have cut the film into more parts, which a trainer would then see twice."""
        for index in count(first):
            files = [self._folder / f"{stem}-{index:04}.{ending}" for ending in ("mp4", "wav", self._text.extension)]
            if not any(file.stat() for file in files):
                return
            for file in files:
                file.delete()

    def _write(self, name: str, ref: MediaRef, text: str, policy: MediaPolicy) -> None:
        """The text goes first, so a clip that is there with the right text is finished."""
        from shardgen.media.encoding import write_clip, write_sound

        suffix, write = ("mp4", write_clip) if ref.modality == "video" else ("wav", write_sound)
        clip, sidecar = (self._folder / f"{name}.{ending}" for ending in (suffix, self._text.extension))
        content = (text if self._options.keep_lines else on_one_line(text)).encode()
        try:
            old = None
            with suppress(FileNotFoundError):
                old = sidecar.read()
            if old is None and clip.stat() and not self._options.overwrite:  # it gets a text of another extension
                sidecar.put(io.BytesIO(content), None)
                self.outcomes.add(WRITTEN, str(clip))
                return
            if not self._options.overwrite and (clip.stat() or old not in (None, content)):
                self.outcomes.add(UNCHANGED if old == content else KEPT, str(clip))
                return
            with tempfile.TemporaryFile() as file:
                write(ref, policy, file)
                clip.delete()
                sidecar.put(io.BytesIO(content), None)
                clip.put(file, None)
        except OSError as error:
            raise JobError(f"cannot write {clip}: {error.strerror or error}") from error
        self.outcomes.add(WRITTEN, str(clip))

    def _stem(self, row: Mapping[str, Any]) -> str:
        """From its id, which is the user's text. No two rows get the same, even where letter case does not count."""
        id = str(row["id"])
        stem = re.sub(r"[^\w-]+", "_", posixpath.splitext(id)[0] if media_kind(id) else id).lstrip("_-")
        stem = stem.encode()[-LONGEST_STEM:].decode(errors="ignore")
        # A part's name is a stem and a number, so a stem that ends in one could be another row's part.
        if not stem or stem.lower() in self._stems or (not row.get(PARTS) and re.search(r"-\d{4,}$", stem)):
            stem += "_" + hashlib.sha256(ascii([row["source"], row["row"]]).encode()).hexdigest()[:8]
        self._stems.add(stem.lower())
        return stem


def _single_rows(batch: Any) -> Iterator[Any]:
    """A clip's bytes may be in its row, so one row is copied at a time."""
    return (batch.slice(index, 1) for index in range(len(batch)))
