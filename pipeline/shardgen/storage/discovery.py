"""From `--input` values to input files."""

import glob
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby
from typing import NamedTuple

from shardgen.errors import BadJobError, is_utf8, one_line
from shardgen.storage import hub
from shardgen.storage.columns import MEDIA_FIELDS, Columns
from shardgen.storage.inputs import ARROW_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES, Reading, inspect_file
from shardgen.storage.output import OWN_FOLDER
from shardgen.storage.readers.text import suffix_of
from shardgen.storage.sources import FoundFile, media_kind
from shardgen.stores.base import Entry, Wanted
from shardgen.stores.location import Location

TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *TEXT_SUFFIXES)


class Listing(NamedTuple):
    files: list[FoundFile]  # in the order of the inputs, then by name. One that is reached twice counts once
    passed_over: dict[str, list[FoundFile]]  # by the reason, in words that follow "N files"


def find_files(
    inputs: Sequence[str], output: Location, columns: Columns, reading: Reading, media_roots: Collection[str] = ()
) -> Listing:
    """`media_roots` are those that have given the job media files, and go on doing so."""
    files: dict[Location, FoundFile] = {}
    passed_over: dict[str, list[FoundFile]] = {}
    output, resolved = output.resolved(), cache(Location.resolved)
    for text in inputs:
        try:
            if hub.is_hub_name(text):
                found = [
                    file for path in hub.cached_files(text) for file in Search(output.stores.at(path), output).tables()
                ]
            else:
                found = _choose(Search(output.stores.at(text), output), columns, reading, media_roots, passed_over)
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or text}: {error.strerror}") from error
        for file in sorted(found, key=lambda file: file.place.path.split("/")):
            place, folder = file.place, resolved(file.place.parent)
            if folder == output:
                raise BadJobError(f"input {place} lies in the output folder; choose another --output")
            if not is_utf8(place.path):
                raise BadJobError(f"input {one_line(str(place))} has a name that is not UTF-8; rename it")
            # Two links to one picture are two rows, as each name expects its caption.
            files.setdefault(folder / place.name if media_kind(place.name) else place.resolved(), file)
    taken = {file.place for file in files.values()}
    left = {why: [file for file in own if file.place not in taken] for why, own in passed_over.items()}
    return Listing(list(files.values()), {why: own for why, own in left.items() if own})


def _choose(
    search: "Search",
    columns: Columns,
    reading: Reading,
    media_roots: Collection[str],
    passed_over: dict[str, list[FoundFile]],
) -> list[FoundFile]:
    """A folder gives one form of file, as the others there are mostly its media, its notes, or copies of it."""

    def pass_over(files: list[FoundFile], why: str) -> None:
        passed_over.setdefault(why, []).extend(files)

    def has_column(file: FoundFile, *names: str | None) -> bool:
        with suppress(BadJobError):
            return not set(names).isdisjoint(inspect_file(*file[:2], "", reading).schema.names)
        return False

    found = search.tables()
    results = {file for file in found if file.place.parent in search.other_outputs}
    # Writers leave such files for parts with no rows. A broken link has no stamp, and is an error later.
    empty = {file for file in found if not file.entry.size and file.entry.stamp and not media_kind(file.entry.name)}
    found = [file for file in found if file not in results and file not in empty]
    named, tables = ([file for file in found if (file in search.named) is kind] for kind in (True, False))
    found = named + (_of_form(tables, "", *PARQUET_SUFFIXES) or _saved_by_datasets(_of_form(tables, *ARROW_SUFFIXES)))
    texts, media = _of_form(tables, *TEXT_SUFFIXES), []
    if str(search.root) in media_roots and not search.named and (media := search.media()):
        texts, found = tables, media
    elif not found and not search.named:
        results |= {file for file in texts if has_column(file, "finish_reason") and has_column(file, "generated_text")}
        texts = [file for file in texts if file not in results]
        media_columns = [columns.fields.get(field) for field in ("messages", *MEDIA_FIELDS)]
        media = [] if any(has_column(file, *media_columns) for file in texts) else search.media()
        wants_media = columns.has_default_prompt and not columns.named
        found = media if media and (wants_media or not texts) else texts
    pass_over(texts + media, "lie beside input of another form; give them a glob of their own to read them")
    if not (found := found or list(results or empty)):
        raise BadJobError(f"input {search.location} has no Parquet, Arrow, JSONL, CSV, TSV, image or video files")
    pass_over(sorted(results), "are results of a job")
    pass_over(sorted(empty), "have no bytes")
    return found


def _of_form(files: list[FoundFile], *suffixes: str) -> list[FoundFile]:
    return [file for file in files if suffix_of(file.entry.name) in suffixes]


def _saved_by_datasets(files: list[FoundFile]) -> list[FoundFile]:
    """`map` and `filter` leave their own Arrow files beside those that a saved dataset lists."""

    kept = []
    for folder, group in groupby(files, lambda file: file.place.parent):
        own = {file.place.name: file for file in group}
        listed = list(own)
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            listed = [file["filename"] for file in json.loads((folder / "state.json").read())["_data_files"]]
        if missing := [name for name in listed if name not in own]:
            raise BadJobError(f"the dataset saved in {folder} lacks its file {missing[0]}")
        kept += [own[name] for name in listed]
    return kept


class Search:
    """The files that one input reaches. Links are followed, and the output folder is not entered."""

    def __init__(self, location: Location, output: Location) -> None:
        self.location, self._output = location, output
        self.other_outputs: set[Location] = set()  # the folders that were met which hold another job
        self.named: set[FoundFile] = set()  # those that are surely meant, by their name or by a glob's ending
        self._entry, self.root = location.stat(), location
        if self._entry is None:
            while glob.has_magic(self.root.path):
                self.root = self.root.parent
            if self.root == location:
                is_name = not location.origin and re.search(r"/[\w-]+$", location.path) and not location.parent.stat()
                hint = "; a dataset on the hub is written hf:OWNER/NAME" if is_name else ""
                raise BadJobError(f"input {location} does not exist{hint}")

    def tables(self) -> list[FoundFile]:
        """And whatever else is named exactly."""
        # Hive and Athena write their parts with no suffix.
        found = self._files(lambda name: suffix_of(name) in ("", *TABLE_SUFFIXES))
        return [file for file in found if file in self.named or suffix_of(file.entry.name) or _starts_as_parquet(file)]

    def media(self) -> list[FoundFile]:
        return self._files(lambda name: bool(media_kind(name)))

    def _files(self, wanted: Wanted) -> list[FoundFile]:
        if self._entry and not self._entry.is_folder:
            self.named = {FoundFile(self.location, self._entry, self.location.parent)}
            return list(self.named)
        parts = ["**"] if self._entry else (self.location.below(self.root) or "").split("/")
        return list(self._match(self.root, parts, wanted))

    def _match(self, folder: Location, parts: list[str], wanted: Wanted) -> Iterator[FoundFile]:
        part, *rest = parts
        if part == "**":
            for below, entries in self._walk(folder, (lambda name: False) if rest else wanted, set()):
                if rest:
                    yield from self._match(below, rest, wanted)
                yield from (FoundFile(below / entry.name, entry, self.root) for entry in entries if not entry.is_folder)
            return
        for entry in self._visible(
            folder, lambda name: not rest and fnmatchcase(name, part) and (not part.endswith("*") or wanted(name))
        ):
            place = folder / entry.name
            if not entry.is_folder:
                yield (file := FoundFile(place, entry, self.root))
                self.named.update(() if part.endswith("*") else [file])
            elif fnmatchcase(entry.name, part) and place.resolved() != self._output:
                yield from self._match(place, rest or ["**"], wanted)

    def _walk(self, folder: Location, wanted: Wanted, seen: set[Location]) -> Iterator[tuple[Location, list[Entry]]]:
        """`seen` ends a loop of links."""
        if (real := folder.resolved()) not in seen and (real != self._output or not seen):
            seen.add(real)
            yield folder, (entries := self._visible(folder, wanted))
            for entry in entries:
                if entry.is_folder:
                    yield from self._walk(folder / entry.name, wanted, seen)

    def _visible(self, folder: Location, wanted: Wanted) -> list[Entry]:
        """Parquet writers keep markers and unfinished files under the other names. Cameras write _DSC0001.JPG."""
        entries = folder.entries(wanted)
        if folder != self.root and any(entry.name == OWN_FOLDER for entry in entries):
            self.other_outputs.add(folder)
        return [entry for entry in entries if entry.name[0] != "." and (entry.name[0] != "_" or media_kind(entry.name))]


def _starts_as_parquet(file: FoundFile) -> bool:
    return file.entry.size >= 4 and file.place.read(0, 4) == b"PAR1"
