"""A `.txt` beside each picture or clip, as training tools read captions."""

import io
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from shardgen.errors import BadJobError, JobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.sources import locations_of
from shardgen.outputs.folder import map_requests
from shardgen.outputs.schema import PREFIX
from shardgen.prepare.parts import media_values
from shardgen.records import MEDIA_FIELDS
from shardgen.stores.location import URL, Location
from shardgen.tools.export import PublishedResults

WRITTEN, UNCHANGED = "written", "were there already, with the same text"
KEPT = "exist with other text, and were kept; --overwrite replaces them"
SHARED = "rows were left out, as an earlier row has the same .txt"
NO_FILE = "rows were left out, as they have no single media file that is here"


@dataclass
class Outcomes:
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, outcome: str, example: str) -> None:
        self.counts[outcome] += 1
        self.examples.setdefault(outcome, example)


def write_sidecars(published: PublishedResults, statuses: Collection[str], overwrite: bool) -> Outcomes:
    columns, near = Columns.of(published.job.settings), published.output.location
    names = [PREFIX + columns.fields[kind] for kind in MEDIA_FIELDS if kind in columns.fields]
    if not (names := [name for name in names if name in published.schema.names]):
        raise BadJobError("this job has no image or video column with paths, so there is nothing to put a .txt beside")
    outcomes, taken = Outcomes(), set[str]()

    @lru_cache(maxsize=1024)
    def folder_of(source: str) -> Location | None:
        locations = locations_of(source, published.manifest.roots, near)
        return next((location.parent for location in locations if len(locations) == 1 or location.stat()), None)

    def captions() -> Iterator[list[tuple[Location, Location, str]]]:
        for batch in published.batches(statuses):
            batch_captions = []
            for row in batch.select(["source", "row", "generated_text", *names]).to_pylist():
                paths = [path for name in names for path in _paths(row[name])]
                media = _location(paths[0], folder_of(row["source"])) if len(paths) == 1 else None
                target = media and replace(media, path=posixpath.splitext(media.path)[0] + ".txt")
                if not media or not target or target == media or row["generated_text"] is None:
                    outcomes.add(NO_FILE, f"{row['source']} row {row['row']}")
                elif str(target) in taken:
                    outcomes.add(SHARED, str(media))
                else:
                    taken.add(str(target))
                    batch_captions.append((media, target, row["generated_text"]))
            yield batch_captions

    for group in captions():
        for outcome, location in map_requests(lambda caption: _write(*caption, overwrite), group, near):
            outcomes.add(outcome, str(location))
    return outcomes


def _paths(cell: Any) -> list[Any]:
    return [item.get("path") if isinstance(item, dict) else item for item in media_values(cell)]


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
