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
from shardgen.inputs import hub
from shardgen.inputs.columns import MEDIA_FIELDS, Columns
from shardgen.inputs.files import ARROW_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES, ReadOptions, inspect_file
from shardgen.inputs.readers.text import suffix_of
from shardgen.inputs.sources import FoundFile, media_kind
from shardgen.records import METADATA_FOLDER
from shardgen.stores.base import Entry, Wanted
from shardgen.stores.location import Location

TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *TEXT_SUFFIXES)


class Listing(NamedTuple):
    files: list[FoundFile]  # in the order of the inputs, then by name. One that is reached twice counts once
    passed_over: dict[str, list[FoundFile]]  # by the reason, in words that follow "it"


def find_files(
    inputs: Sequence[str],
    output: Location,
    columns: Columns,
    read_options: ReadOptions,
    media_roots: Collection[str] = (),
) -> Listing:
    """`media_roots` are those that have given the job media files, and go on doing so."""
    files: dict[Location, FoundFile] = {}
    passed_over: dict[str, list[FoundFile]] = {}
    output, resolved = output.resolved(), cache(Location.resolved)
    for text in inputs:
        try:
            if hub.is_hub_name(text):
                found = [
                    file
                    for path in hub.cached_files(text, output.stores)
                    for file in FileSearch(output.stores.at(path), output).tables()
                ]
            else:
                found = _choose(
                    FileSearch(output.stores.at(text), output), columns, read_options, media_roots, passed_over
                )
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or text}: {error.strerror}") from error
        for file in sorted(found, key=lambda file: file.location.path.split("/")):
            location, folder = file.location, resolved(file.location.parent)
            if folder == output:
                raise BadJobError(f"input {location} lies in the output folder; choose another --output")
            if not is_utf8(location.path):
                raise BadJobError(f"input {one_line(str(location))} has a name that is not UTF-8; rename it")
            # Two links to one picture are two rows, as each name expects its caption.
            files.setdefault(folder / location.name if media_kind(location.name) else location.resolved(), file)
    taken = {file.location for file in files.values()}
    left = {why: [file for file in skipped if file.location not in taken] for why, skipped in passed_over.items()}
    return Listing(list(files.values()), {why: skipped for why, skipped in left.items() if skipped})


def _choose(
    search: "FileSearch",
    columns: Columns,
    read_options: ReadOptions,
    media_roots: Collection[str],
    passed_over: dict[str, list[FoundFile]],
) -> list[FoundFile]:
    """Picks one format from a folder, because its other files are usually media, notes or copies."""

    def pass_over(files: list[FoundFile], why: str) -> None:
        passed_over.setdefault(why, []).extend(files)

    def has_column(file: FoundFile, *names: str | None) -> bool:
        with suppress(BadJobError):
            return not set(names).isdisjoint(inspect_file(*file[:2], "", read_options).schema.names)
        return False

    found = search.tables()
    results = {file for file in found if file.location.parent in search.other_outputs}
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
    pass_over(texts + media, "lies beside input of another form; name it with a glob to read it")
    if not (found := found or list(results or empty)):
        raise BadJobError(f"input {search.input_location} has no Parquet, Arrow, JSONL, CSV, TSV, image or video files")
    pass_over(sorted(results), "is a result of a job")
    pass_over(sorted(empty), "has no bytes")
    return found


def _of_form(files: list[FoundFile], *suffixes: str) -> list[FoundFile]:
    return [file for file in files if suffix_of(file.entry.name) in suffixes]


def _saved_by_datasets(files: list[FoundFile]) -> list[FoundFile]:
    """`map` and `filter` leave their own Arrow files beside those that a saved dataset lists."""

    kept = []
    for folder, group in groupby(files, lambda file: file.location.parent):
        by_name = {file.location.name: file for file in group}
        listed = list(by_name)
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            listed = [file["filename"] for file in json.loads((folder / "state.json").read())["_data_files"]]
        if missing := [name for name in listed if name not in by_name]:
            raise BadJobError(f"the dataset saved in {folder} lacks its file {missing[0]}")
        kept += [by_name[name] for name in listed]
    return kept


class FileSearch:
    """The files that one input reaches. Links are followed, and the output folder is not entered."""

    def __init__(self, input_location: Location, output: Location) -> None:
        self.input_location, self._output = input_location, output
        self.other_outputs: set[Location] = set()  # the folders that were met which hold another job
        self.named: set[FoundFile] = set()  # those that are surely meant, by their name or by a glob's ending
        self._entry, self.root = input_location.stat(), input_location
        if self._entry is None:
            while glob.has_magic(self.root.path):
                self.root = self.root.parent
            if self.root == input_location:
                is_name = (
                    not input_location.origin
                    and re.search(r"/[\w-]+$", input_location.path)
                    and not input_location.parent.stat()
                )
                hint = "; a dataset on the hub is written hf:OWNER/NAME" if is_name else ""
                raise BadJobError(f"input {input_location} does not exist{hint}")

    def tables(self) -> list[FoundFile]:
        """Returns the table files, and any other file that the input names exactly."""
        # Hive and Athena write their parts with no suffix.
        found = self._files(lambda name: suffix_of(name) in ("", *TABLE_SUFFIXES))
        return [file for file in found if file in self.named or suffix_of(file.entry.name) or _starts_as_parquet(file)]

    def media(self) -> list[FoundFile]:
        return self._files(lambda name: bool(media_kind(name)))

    def _files(self, wanted: Wanted) -> list[FoundFile]:
        if self._entry and not self._entry.is_folder:
            self.named = {FoundFile(self.input_location, self._entry, self.input_location.parent)}
            return list(self.named)
        parts = ["**"] if self._entry else (self.input_location.below(self.root) or "").split("/")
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
            location = folder / entry.name
            if not entry.is_folder:
                yield (file := FoundFile(location, entry, self.root))
                self.named.update(() if part.endswith("*") else [file])
            elif fnmatchcase(entry.name, part) and location.resolved() != self._output:
                yield from self._match(location, rest or ["**"], wanted)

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
        if folder != self.root and any(entry.name == METADATA_FOLDER for entry in entries):
            self.other_outputs.add(folder)
        return [entry for entry in entries if entry.name[0] != "." and (entry.name[0] != "_" or media_kind(entry.name))]


def _starts_as_parquet(file: FoundFile) -> bool:
    return file.entry.size >= 4 and file.location.read(0, 4) == b"PAR1"
