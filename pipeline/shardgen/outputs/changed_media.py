"""Finding the answers whose pictures, clips or sidecars are no longer what was read."""

import hashlib
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice

from shardgen.inputs.sidecars import MAX_SIDECAR_BYTES
from shardgen.inputs.sources import location_of
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.manifest import Manifest
from shardgen.outputs.results import SavedFile, read_reads, read_results
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.stores.base import Entry
from shardgen.stores.digests import digest_now, digest_of
from shardgen.stores.location import URL, Location, map_requests
from shardgen.types.media import FileRead

ROWS_AT_ONCE = 4096
# In a store, a folder with more of the wanted files is listed, as one request then serves a thousand.
MOST_LOOKED_UP = 64


class ChangedMedia:
    """A file is read again only if its size or time is new. One that is gone, or cannot be read, has not changed."""

    def __init__(self, output: OutputFolder, manifest: Manifest, cache: VerificationCache) -> None:
        self._output, self._manifest, self._cache = output, manifest, cache
        self._listing = lru_cache(maxsize=16)(_listing)
        self.folder_of = lru_cache(maxsize=1024)(self._folder_of)

    def rows_of(self, saved: SavedFile) -> dict[int, Location]:
        """By the row of its shard's source: a file that has changed."""
        members, changed = list(self._manifest.files[saved.metadata.source].members), dict[int, Location]()
        reads, numbers = read_reads(saved), self._row_numbers(saved)
        while group := list(islice(reads, ROWS_AT_ONCE)):
            rows = [(numbers(index), own) for index, own in group]
            sources = [(members[row] if members else saved.metadata.source, own) for row, own in rows]
            changed |= {row: file for (row, _), file in zip(rows, self.among(sources), strict=True) if file}
        return changed

    def among(self, rows: Sequence[tuple[str, Sequence[FileRead]]]) -> list[Location | None]:
        """For each row, given as its `source` and what it read: a file that has changed, if there is one."""
        files = [
            (index, read, location)
            for index, (source, reads) in enumerate(rows)
            for read in reads
            if (location := self.location_of(source, read.path))
        ]
        entries, changed = self._entries({location for *_, location in files}), dict[int, Location]()
        touched = [
            (index, read, location, entry)
            for index, read, location in files
            if (entry := entries.get(location)) and entry.stamp != read.stamp and not entry.is_folder
        ]
        # One fact stands for them all, as copying a folder gives every file a new time.
        states = [(read.digest, str(location), entry.stamp) for _, read, location, entry in touched]
        fact = f"media {hashlib.sha256(ascii(states).encode()).hexdigest()[:32]}"
        if touched and not self._cache.get(fact):
            same = map_requests(lambda one: self._is_same(*one[1:]), touched, touched[0][2])
            changed = {one[0]: one[2] for one, is_same in zip(touched, same, strict=True) if not is_same}
            if not changed:
                self._cache.add(fact)
        return list(map(changed.get, range(len(rows))))

    def location_of(self, source: str, path: str) -> Location | None:
        if URL.fullmatch(path) or path.startswith("/"):
            return self._output.location.stores.at(path)
        return folder / path if (folder := self.folder_of(source)) else None

    def note_exports(self, texts: Collection[bytes]) -> None:
        """Call this before writing sidecars that the job's prompts read, so that they count as no change."""
        if new := sorted(set(map(digest_of, texts)) - self._exported):
            self._output.write_json(self._output.metadata_folder / "exports" / f"{uuid.uuid4().hex}.json", new)

    def _folder_of(self, source: str) -> Location | None:
        return (location := location_of(source, self._manifest.roots, self._output.location)) and location.parent

    def _row_numbers(self, saved: SavedFile) -> Callable[[int], int]:
        if saved.is_checkpoint:
            return [row for row, _ in read_results(saved)].__getitem__
        return lambda index: saved.metadata.start + index

    def _is_same(self, read: FileRead, location: Location, entry: Entry) -> bool:
        if read.kind == "sidecar" and entry.size > MAX_SIDECAR_BYTES:
            return False
        with suppress(OSError):
            digest = digest_now(read, location, entry)
            return digest == read.digest or (read.kind == "sidecar" and digest in self._exported)
        return True

    @cached_property
    def _exported(self) -> set[str]:
        return {digest for file in self._output.files("exports") for digest in self._output.read_json(file[0]) or ()}

    def _entries(self, locations: Collection[Location]) -> dict[Location, Entry | None]:
        counts = Counter(location.parent for location in locations if location.origin)
        listings = {folder: self._listing(folder) for folder, count in counts.items() if count > MOST_LOOKED_UP}

        def entry_of(location: Location) -> Entry | None:
            with suppress(OSError):
                listing = listings.get(location.parent) if location.origin else None
                return listing.get(location.name) if listing else location.stat()
            return None

        near = next(iter(counts), self._output.location.stores.at("/"))
        return dict(zip(locations, map_requests(entry_of, list(locations), near), strict=True))


def _listing(folder: Location) -> Mapping[str, Entry]:
    with suppress(OSError):  # a role may be allowed to read, and not to list
        return {entry.name: entry for entry in folder.entries()}
    return {}
