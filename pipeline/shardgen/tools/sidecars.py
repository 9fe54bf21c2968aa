"""A text file beside each picture or clip, as training tools read captions."""

import io
import posixpath
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shardgen.errors import BadJobError, InvalidRowError, JobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.layouts import FILE_NAME_COLUMNS
from shardgen.inputs.sidecars import sidecar_of
from shardgen.inputs.sources import locations_of
from shardgen.outputs.schema import PREFIX
from shardgen.prepare.conversation import build_conversation
from shardgen.records import MEDIA_FIELDS, Request
from shardgen.stores.location import URL, Location, map_requests
from shardgen.tools.export import UNCHANGED, WRITTEN, Outcomes, PublishedResults
from shardgen.tools.export_text import NO_TEXT, ExportText

KEPT = "exist with other text, and were kept; --overwrite replaces them"
SHARED = "rows were left out, as an earlier row has the same .txt or other sidecar"
NO_FILE = "rows were left out, as they have no single media file that is here"


def write_sidecars(
    published: PublishedResults, text: ExportText, statuses: Collection[str], overwrite: bool
) -> Outcomes:
    columns, near, schema = Columns.of(published.job.settings), published.output.location, published.schema
    fields = {field: PREFIX + columns.fields.get(field, "") for field in MEDIA_FIELDS}
    if not (fields := {field: name for field, name in fields.items() if name in schema.names}):
        fields = {
            field: PREFIX + name
            for field, name in zip(("image", "images"), FILE_NAME_COLUMNS, strict=True)
            if PREFIX + name in schema.names
        }
    fields |= (
        {"messages": f"{PREFIX}messages"}
        if "messages" in columns.fields and f"{PREFIX}messages" in schema.names
        else {}
    )
    if not fields or not any(file.is_counted for file in published.manifest.files.values()):
        raise BadJobError(
            f"this job has no image or video column with paths, so there is nothing to put a .{text.extension} beside"
            + "; for tars, use --format webdataset"
            * any(not file.is_counted for file in published.manifest.files.values())
        )
    outcomes, taken = Outcomes(), set[str]()

    @lru_cache(maxsize=1024)
    def folder_of(source: str) -> Location | None:
        locations = locations_of(source, published.manifest.roots, near)
        return next((location.parent for location in locations if len(locations) == 1 or location.stat()), None)

    def captions() -> Iterator[list[tuple[Location, Location, str]]]:
        for batch in published.batches(statuses):
            batch_captions = []
            for row in batch.select(
                list(dict.fromkeys(["source", "row", *text.columns, *fields.values()]))
            ).to_pylist():
                paths = _paths({field: row[name] for field, name in fields.items()})
                media = _location(paths[0], folder_of(row["source"])) if len(paths) == 1 else None
                target = media and sidecar_of(media, text.extension)
                if not media or not target or target == media:
                    outcomes.add(NO_FILE, f"{row['source']} row {row['row']}")
                elif (caption := text.of(row)) is None:
                    outcomes.add(NO_TEXT, f"{row['source']} row {row['row']}")
                elif str(target) in taken:
                    outcomes.add(SHARED, str(media))
                else:
                    taken.add(str(target))
                    batch_captions.append((media, target, caption))
            yield batch_captions

    for group in captions():
        for outcome, location in map_requests(lambda caption: _write(*caption, overwrite), group, near):
            outcomes.add(outcome, str(location))
    return outcomes


def _paths(cells: dict[str, Any]) -> list[Any]:
    """Of the row's media, in its columns or inside its messages."""
    with suppress(InvalidRowError):
        values = [part.value for part in build_conversation(Request(**cells), "any", None).media()]
        return [value.get("path") if isinstance(value, dict) else value for value in values]
    return []


def _location(path: Any, folder: Location | None) -> Location | None:
    if not isinstance(path, str) or not path or path.startswith(("http:", "https:", "data:")) or folder is None:
        return None
    if URL.fullmatch(path) or path.startswith("/"):
        # A row with its own bytes may name any place, so only the disk and the input's own bucket are written to.
        with suppress(BadJobError):
            location = folder.stores.at(path)
            return location if location.origin in ("", folder.origin) else None
        return None
    return replace(folder, path=posixpath.normpath((folder / path).path))


def _write(media: Location, target: Location, text: str, overwrite: bool) -> tuple[str, Location]:
    try:
        if not (entry := media.stat()) or entry.is_folder:
            return NO_FILE, media
        content, old = text.encode(), target.stat()
        if old and old.size == len(content) and not old.is_folder and (not content or target.read() == content):
            return UNCHANGED, target
        if old and not overwrite:
            return KEPT, target
        target.put(io.BytesIO(content), target.parent, replace=overwrite)
        return WRITTEN, target
    except FileExistsError:
        return KEPT, target
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
