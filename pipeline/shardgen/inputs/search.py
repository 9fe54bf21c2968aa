"""Walking the folders that one `--input` reaches."""

import glob
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice

import numpy as np
from braceexpand import braceexpand

from shardgen.errors import BadJobError
from shardgen.inputs.files import ARROW_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.tar import is_tar
from shardgen.inputs.sources import FoundFile
from shardgen.media.modalities import media_kind
from shardgen.stores.base import Entry, Wanted
from shardgen.stores.location import METADATA_FOLDER, Location, map_requests

TABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *TEXT_SUFFIXES)
# File servers and desktops keep thumbnails, snapshots and deleted files in these. Others start with a dot.
SYSTEM_FOLDERS = re.compile(
    r"@(eaDir|tmp|sharebin|Recycle|Recently-Snapshot|Transcode|__thumb)|#(recycle|snapshot)|~snapshot|\$RECYCLE\.BIN"
    r"|RECYCLER|System Volume Information|lost\+found|Network Trash Folder|Temporary Items",
    re.IGNORECASE,
)
# Parquet writers, archivers and Python keep markers, logs and unfinished files under these names.
WRITERS_NAMES = re.compile(
    rf"{METADATA_FOLDER}|_(temporary|SUCCESS|metadata|common_metadata|delta_log|change_data|spark_metadata|_MACOSX"
    r"|_pycache__|symlink_format_manifest|impala_insert_staging|(task_)?tmp(\..*)?|(started|committed)_.*)"
    r"|.*_\$folder\$"
)
MASKS = re.compile(r".+-(mask|cond)label\.png", re.IGNORECASE)  # OneTrainer's
# Nobody expects these to be read, so they are skipped without a word.
NOTES = re.compile(
    r"thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\..*)?|(state|dataset_infos?|dataset_dict)\.json|.*\.(crc|lock)|\d+_stats\.json",
    re.IGNORECASE,
)
SIDECAR_SUFFIXES = (".txt", ".json", ".caption", ".tags", ".cls", ".xmp", ".aae")
BRACES = re.compile(r"\{[^{}/]*(,|\.\.)[^{}/]*\}")
MAX_EXPANDED = 1_000_000
# Only a table's log says which of its Parquet files are current.
TABLE_LOGS = {"_delta_log": "a Delta table", ".hoodie": "a Hudi table", "_spark_metadata": "a Spark stream's sink"}


class FileSearch:
    """The files that one input reaches. Links are followed, and the output folder is not entered."""

    def __init__(self, input_location: Location, output: Location) -> None:
        self.input_location, self._output = input_location, output
        self.other_outputs: set[Location] = set()  # the folders that were met which hold another job
        self.named: set[FoundFile] = set()  # those that are surely meant, by their name or by a glob's ending
        self.logged: dict[Location, str] = {}  # the folders that were met which hold a table with a log, and its kind
        self.skipped: Counter[str] = Counter()  # by suffix: the files that are neither tables nor media
        self.skipped_example: Location | None = None
        self.met: dict[str, list[Location]] = {}  # by its ending: the first two tars or media files
        self.has_sidecars = False
        self.source_root: Location | None = None  # where sources start, if not at this input's own root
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

    def media(self) -> Iterator[FoundFile]:
        return self._files(lambda name: bool(media_kind(name)))

    def tars(self) -> Iterator[FoundFile]:
        return self._files(is_tar)

    def _files(self, wanted: Wanted) -> Iterator[FoundFile]:
        if self._entry and not self._entry.is_folder:
            self.named = {FoundFile(self.input_location, self._entry, self.source_root or self.input_location.parent)}
            return iter(self.named)
        parts = ["**"] if self._entry else (self.input_location.below(self.root) or "").split("/")
        self.skipped.clear()
        self.met.clear()
        folder = self.root
        while folder.name == "data" or "=" in folder.name:  # a part of a table that lies further up
            with suppress(OSError):
                self._note_log(folder := folder.parent, folder.entries(lambda name: False))
        return self._match(self.root, parts, wanted)

    def _match(self, folder: Location, parts: list[str], wanted: Wanted) -> Iterator[FoundFile]:
        (part, *rest), root = parts, self.source_root or self.root
        if part == "**":
            for below, entries in self._walk(folder, "" if rest else "*", wanted, set()):
                if rest:
                    yield from self._match(below, rest, wanted)
                yield from (FoundFile(below / entry.name, entry, root) for entry in entries if not entry.is_folder)
            return
        for entry in self._visible(folder, "" if rest else part, wanted if part.endswith("*") else bool, part):
            location = folder / entry.name
            if not entry.is_folder:
                yield (file := FoundFile(location, entry, root))
                self.named.update(() if part.endswith("*") else [file])
            elif fnmatchcase(entry.name, part) and location.resolved() != self._output:
                yield from self._match(location, rest or ["**"], wanted)

    def _walk(
        self, folder: Location, pattern: str, wanted: Wanted, seen: set[Location]
    ) -> Iterator[tuple[Location, list[Entry]]]:
        """`seen` ends a loop of links."""
        if (real := folder.resolved()) not in seen and (real != self._output or not seen):
            seen.add(real)
            yield folder, (entries := self._visible(folder, pattern, wanted))
            for entry in entries:
                if entry.is_folder:
                    yield from self._walk(folder / entry.name, pattern, wanted, seen)

    def _visible(self, folder: Location, pattern: str, wanted: Wanted, named_folder: str = "") -> list[Entry]:
        """The folder's folders, and those of its files that match the pattern and are wanted."""
        names: list[str] = []  # of all that match

        def is_taken(name: str) -> bool:
            if matches := pattern == "*" or fnmatchcase(name, pattern):
                names.append(name)
            return matches and wanted(name)

        entries = folder.entries(is_taken)
        if folder != self.root and any(entry.name == METADATA_FOLDER for entry in entries):
            self.other_outputs.add(folder)
        self._note_log(folder, entries)
        companions = _companions(names, pattern)
        left = [name for name in names if not (wanted(name) or name in companions or _is_hidden(name))]
        self._note_skipped(folder, left, names)
        return [
            entry
            for entry in entries
            if not (_is_hidden(entry.name) or entry.name in companions)
            and (entry.name == named_folder or not SYSTEM_FOLDERS.fullmatch(entry.name))
        ]

    def _note_log(self, folder: Location, entries: list[Entry]) -> None:
        names = {entry.name for entry in entries if entry.is_folder}
        if log := next(filter(TABLE_LOGS.get, names), None):
            self.logged[folder] = TABLE_LOGS[log]
        elif {"snapshot", "manifest", "schema"} <= names:
            self.logged[folder] = "a Paimon table"
        elif "metadata" in names and any(
            not entry.is_folder for entry in (folder / "metadata").entries(lambda name: ".metadata.json" in name)
        ):
            self.logged[folder] = "an Iceberg table"

    def _note_skipped(self, folder: Location, left: list[str], names: list[str]) -> None:
        others = []
        for name in left:
            if not (media_kind(name) or is_tar(name)):
                others += [] if NOTES.fullmatch(name) else [name]
            elif len(met := self.met.setdefault(ending_of(name), [])) < 2:
                met.append(folder / name)
        # As hashes, which take a tenth of the memory in a folder of a million pictures and their captions.
        media = (hash(one) for name in filter(media_kind, names if others else ()) for one in (name, _stem(name)))
        others.sort()
        has_media = np.isin(np.fromiter((hash(_stem(name)) for name in others), np.int64), np.fromiter(media, np.int64))
        for name, is_beside_media in zip(others, has_media.tolist(), strict=True):
            is_sidecar = is_beside_media and suffix_of(name) in SIDECAR_SUFFIXES
            self.has_sidecars |= is_sidecar
            if not is_sidecar and suffix_of(name) not in TABLE_SUFFIXES:
                self.skipped[suffix_of(name) or "no suffix"] += 1
                self.skipped_example = self.skipped_example or folder / name


def searches_for(location: Location, output: Location) -> list[FileSearch]:
    """One, or one for each name that braces stand for, as in {00000..00099}.tar. Each of those must exist."""
    root = location
    while BRACES.search(root.path) and not root.stat():
        root = root.parent
    if not BRACES.search(below := location.below(root) or ""):
        return [FileSearch(location, output)]
    try:
        names = list(islice(braceexpand(below, escape=False), MAX_EXPANDED + 1))
    except ValueError as error:
        raise BadJobError(f"input {location} has braces that do not match") from error
    if len(names) > MAX_EXPANDED:
        raise BadJobError(f"the braces of input {location} stand for over {MAX_EXPANDED:,} names")
    places = [replace(root / name, query=location.query) for name in names]
    searches = map_requests(lambda place: FileSearch(place, output), places, root)
    while glob.has_magic(root.path) and not root.stat():
        root = root.parent
    for search in searches:
        search.source_root = root
    return searches


def ending_of(name: str) -> str:
    """As it is spelt, with that of any compression."""
    return (
        name[name.lower().rfind(suffix if (suffix := suffix_of(name)) in name.lower() else ".") :]
        if "." in name
        else ""
    )


def _is_hidden(name: str) -> bool:
    return name[0] == "." or bool(WRITERS_NAMES.fullmatch(name))


def _companions(names: list[str], pattern: str) -> set[str]:
    """Media files that belong to another: a picture's mask, and a clip's sound as video2dataset saves it."""
    masks = set() if "label" in pattern else set(filter(MASKS.fullmatch, names))
    sounds = {name for name in names if name.lower().endswith(".m4a")}
    clips = {_stem(name) for name in names if media_kind(name) == "video"} if sounds else ()
    return masks | {name for name in sounds if _stem(name) in clips}


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _starts_as_parquet(file: FoundFile) -> bool:
    return file.entry.size >= 4 and file.location.read(0, 4) == b"PAR1"
