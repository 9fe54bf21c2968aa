"""Which of a folder's files are the input. If files of two forms could be, the user must say."""

import glob
import json
import os
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby, islice

import pyarrow as pa

from shardgen.errors import BadJobError, and_others, counted, two_readings
from shardgen.inputs.columns import Columns, has_prompts
from shardgen.inputs.files import ARROW_SUFFIXES, TEXT_SUFFIXES, InputFile, ReadOptions, inspect_file
from shardgen.inputs.layouts import IMG2DATASET_COLUMNS, IMG2DATASET_FORMATS, ImageFolder, is_metadata
from shardgen.inputs.media_cells import media_in
from shardgen.inputs.readers.compression import suffix_of
from shardgen.inputs.readers.tar import is_tar
from shardgen.inputs.readings import rows_at
from shardgen.inputs.search import FileSearch, ending_of
from shardgen.inputs.sources import FoundFile
from shardgen.media.modalities import MEDIA_FIELDS, media_kind
from shardgen.stores.location import Location
from shardgen.types.fields import as_flag

# Each as a message calls it.
MEDIA, TARS, METADATA, PARQUET, ARROW, TEXT = (
    *("media files", "tars", "metadata files", "Parquet files", "Arrow files", "JSONL and CSV files"),
)
RESULT_COLUMNS = ({"finish_reason", "generated_text"}, {"custom_id", "response", "error"})
SHOWN_SUFFIXES = 8
OPENED = 4  # of each form, to see what its tables hold


def form_of(name: str) -> str:
    if media_kind(name) or is_tar(name) or is_metadata(name):
        return MEDIA if media_kind(name) else TARS if is_tar(name) else METADATA
    return TEXT if (suffix := suffix_of(name)) in TEXT_SUFFIXES else ARROW if suffix in ARROW_SUFFIXES else PARQUET


class FormatChoice:
    """A form is no reading if it belongs to another, or if the settings cannot apply to it. One must be left."""

    def __init__(
        self, search: FileSearch, columns: Columns, read_options: ReadOptions, passed_over: dict[str, list[Location]]
    ) -> None:
        """What is not chosen is added to `passed_over`, by the reason in words that follow "it"."""
        self._search, self._columns, self._read_options, self._passed_over = search, columns, read_options, passed_over
        self._opened: dict[Location, InputFile | None] = {}

    def choose(self, before: Mapping[str, Collection[str]]) -> Iterator[FoundFile]:
        """`before` has, by root, the forms that the job has read there. It goes on with those."""
        search, tables = self._search, dict[str, list[FoundFile]]()
        results, empty, named = list[FoundFile](), list[FoundFile](), list[FoundFile]()
        for file in search.tables():
            form = form_of(file.entry.name)
            # Writers leave files of no bytes for parts with no rows. A broken link has no stamp, and is an error later.
            if not file.entry.size and file.entry.stamp and form not in (MEDIA, TARS):
                empty.append(file)
            elif file.location.parent in search.other_outputs or (file not in search.named and self._is_export(file)):
                results.append(file)
            else:
                (named if file in search.named else tables.setdefault(form, [])).append(file)
        if ARROW in tables:
            tables[ARROW] = _saved_by_datasets(tables[ARROW])
        # Every table, and a few of the other files: those are listed in full only if they are read.
        forms = {form: [file.location for file in files] for form, files in tables.items() if files}
        for locations in search.met.values():
            forms.setdefault(form_of(locations[0].name), []).extend(locations)
        taken = before.get(str(search.source_root or search.root), ())
        chosen = [form for form in forms if form in taken] or self._only_reading(forms, tables)
        listers = {MEDIA: search.media, TARS: search.tars}
        found = chain(named, (file for form in chosen for file in tables.get(form) or listers[form]()))
        if not (first := list(islice(found, 1)) or results or empty):
            hint = (
                f"; {skipped_for_suffix(search)}. Name a .txt or .json file itself to read it" if search.skipped else ""
            )
            raise BadJobError(
                f"input {search.input_location} has no Parquet, Arrow, JSONL, CSV, TSV, tar, PDF or media files{hint}"
            )
        for form in forms.keys() - {*chosen, *self._parts_of_others(forms, tables)} if len(forms) > 1 else ():
            self._pass_over(forms[form], "is of a form that this job does not read")
        self._pass_over([file.location for file in results], "is a result of a job")
        self._pass_over([file.location for file in empty], "has no bytes")
        return chain(first, found)

    def _only_reading(self, forms: Mapping[str, list[Location]], tables: Mapping[str, list[FoundFile]]) -> list[str]:
        if len(forms) < 2:
            return list(forms)
        parts = set(self._parts_of_others(forms, tables))
        left = [form for form in forms if form not in parts]
        left = [form for form in left if self._can_apply(form, tables.get(form, []))] or left
        if left == [METADATA] and MEDIA in parts and (unlisted := self._unlisted(tables[METADATA])):
            subject = f"{and_others(unlisted[0], len(unlisted))} has no row in {forms[METADATA][0].name}"
            left = [METADATA, MEDIA]
        else:
            subject = f"input {self._search.input_location} has files of several forms"
        if len(left) > 1:
            readings = ((f"To read its {form}, such as {forms[form][0].name}", forms[form]) for form in left)
            raise two_readings(subject, *((meant, f"give {self._flags(files)}") for meant, files in readings))
        return left

    def _parts_of_others(self, forms: Collection[str], tables: Mapping[str, list[FoundFile]]) -> Iterator[str]:
        columns = self._columns
        for form, files in tables.items():
            for file in self._some(files):
                names, stem = set(file.schema.names), file.location.parent / posixpath.splitext(file.entry.name)[0]
                is_list_of_downloads = names >= IMG2DATASET_COLUMNS and not names & {
                    *IMG2DATASET_FORMATS,
                    *MEDIA_FIELDS,
                }
                if is_list_of_downloads and (stem.stat() or (stem.parent / f"{stem.name}.tar").stat()):
                    yield from (MEDIA, TARS) if names & set(columns.renamed.values()) else [form]
                elif isinstance(file.known, ImageFolder):
                    yield form if columns.skip_existing else MEDIA
                elif MEDIA in forms:
                    own = columns.for_file(file)
                    used = own.present(file.schema, "messages", *MEDIA_FIELDS)
                    cells = (row.get(name) for row in (rows_at(file, 0) if used else ()) for name in used)
                    if any((media := media_in(cell)) and media.path for cell in cells):
                        yield MEDIA

    def _can_apply(self, form: str, files: list[FoundFile]) -> bool:
        columns = self._columns
        if form in (MEDIA, TARS):
            has_prompt = columns.has_default_prompt or bool(columns.has_templates) or "prompt" in columns.renamed
            needs_columns = columns.named.keys() - {*columns.optional, columns.id}
            return has_prompt and (form == TARS or self._search.has_sidecars or not needs_columns)
        opened = self._some(files)
        return not opened or any(
            columns.named.keys() <= set(file.schema.names) and has_prompts(columns.for_file(file), file.schema)
            for file in opened
        )

    def _flags(self, files: list[Location]) -> str:
        if len(files) == 1:
            return as_flag("input", str(files[0]))
        given = str(self._search.input_location)
        is_in_glob = str(files[0]).count("/") == given.count("/")
        start = given if is_in_glob else f"{given if given.endswith('*') else glob.escape(given)}/**/"
        stem = os.path.commonprefix([file.name for file in files])  # noqa: RUF071
        names = (
            file.name if is_metadata(file.name) else f"*{ending}" if (ending := ending_of(file.name)) else f"{stem}*"
            for file in files
        )
        return " ".join(as_flag("input", (start + name).replace("**.", "*.")) for name in dict.fromkeys(names))

    def _unlisted(self, metadata: list[FoundFile]) -> list[Location]:
        listed = set()
        for file in (file for file in map(self._open, metadata) if file):
            if not isinstance(file.known, ImageFolder):
                return []
            for _, batch in file.batches():
                names = (name for column in file.known.columns(batch).values() for name in _listed(column))
                listed |= {posixpath.normpath((file.location.parent / name).path) for name in names}
        files = (file.location for file in self._search.media() if file.location.path not in listed)
        kinds = set(map(media_kind, listed))  # a PDF or a sound beside a set of pictures is no part of it
        return [file for file in files if media_kind(file.name) in {"image", "video", *kinds}]

    def _is_export(self, file: FoundFile) -> bool:
        opened = self._open(file) if suffix_of(file.entry.name) in TEXT_SUFFIXES else None
        return opened is not None and any(names <= set(opened.schema.names) for names in RESULT_COLUMNS)

    def _some(self, files: list[FoundFile]) -> list[InputFile]:
        """The first may be one that is still being written."""
        return [file for file in map(self._open, files[:OPENED]) if file]

    def _open(self, file: FoundFile) -> InputFile | None:
        if file.location not in self._opened:
            self._opened[file.location] = None
            with suppress(BadJobError):
                self._opened[file.location] = inspect_file(*file[:2], "", self._read_options)
        return self._opened[file.location]

    def _pass_over(self, files: Collection[Location], why: str) -> None:
        self._passed_over.setdefault(why, []).extend(sorted(files))


def _listed(column: pa.Array) -> list[str]:
    return list(column.flatten().to_pylist()) if pa.types.is_list(column.type) else []


def skipped_for_suffix(search: FileSearch) -> str:
    suffixes = ", ".join(f"{count:,} {suffix:.20}" for suffix, count in search.skipped.most_common(SHOWN_SUFFIXES))
    return (
        f"skipped {counted(search.skipped.total(), 'file')} with a suffix that is not read from folders ({suffixes}), "
        f"such as {search.skipped_example}"
    )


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
