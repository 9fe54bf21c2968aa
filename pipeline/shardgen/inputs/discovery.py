"""From `--input` values to input files."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import NamedTuple

from shardgen.errors import BadJobError, and_others, counted
from shardgen.inputs import hub
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import ARROW_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES, ReadOptions, inspect_file
from shardgen.inputs.readers.text import suffix_of
from shardgen.inputs.search import FileSearch
from shardgen.inputs.sources import FoundFile, media_kind
from shardgen.records import MEDIA_FIELDS
from shardgen.stores.location import Location

SHOWN_SUFFIXES = 8


class Listing(NamedTuple):
    files: list[FoundFile]  # in the order of the inputs, then by name. One that is reached twice counts once
    passed_over: list[tuple[int, str]]  # each a number of files, and a warning about them
    logged_tables: dict[Location, str]  # the folders of Delta tables and the like that files come from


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
    skipped: list[tuple[int, str]] = []
    logged: dict[Location, str] = {}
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
                search = FileSearch(output.stores.at(text), output)
                found = _choose(search, columns, read_options, media_roots, passed_over)
                skipped += [(search.skipped.total(), _skipped_for_suffix(search))] if search.skipped else []
                for folder, kind in search.logged.items():
                    logged |= {folder: kind} if any(file.location.below(folder) for file in found) else {}
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or text}: {error.strerror}") from error
        for file in sorted(found, key=lambda file: file.location.path.split("/")):
            location, folder = file.location, resolved(file.location.parent)
            if folder == output:
                raise BadJobError(f"input {location} lies in the output folder; choose another --output")
            # Two links to one picture are two rows, as each name expects its caption.
            files.setdefault(folder / location.name if media_kind(location.name) else location.resolved(), file)
    taken = {file.location for file in files.values()}
    left = {why: [file for file in group if file.location not in taken] for why, group in passed_over.items()}
    warnings = [
        (len(group), f"{and_others(group[0].location, len(group))} is not read: it {why}")
        for why, group in left.items()
        if group
    ]
    return Listing(list(files.values()), warnings + skipped, logged)


def logged_table_message(folder: Location, kind: str) -> str:
    return (
        f"{folder} is {kind}, whose Parquet files also hold rows that were overwritten or deleted. Read it with its "
        "own library and write the current rows as plain Parquet, or name its current files one by one"
    )


def _skipped_for_suffix(search: FileSearch) -> str:
    suffixes = ", ".join(f"{count:,} {suffix:.20}" for suffix, count in search.skipped.most_common(SHOWN_SUFFIXES))
    return (
        f"skipped {counted(search.skipped.total(), 'file')} with a suffix that is not read from folders ({suffixes}), "
        f"such as {search.skipped_example}"
    )


def _choose(
    search: FileSearch,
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
        hint = f"; {_skipped_for_suffix(search)}. Name a .txt or .json file itself to read it" * bool(search.skipped)
        raise BadJobError(
            f"input {search.input_location} has no Parquet, Arrow, JSONL, CSV, TSV, image or video files{hint}"
        )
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
