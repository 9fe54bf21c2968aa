"""From `--input` values to input files."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from shardgen.errors import BadJobError, and_others
from shardgen.inputs import hub
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import ReadOptions
from shardgen.inputs.formats import FormatChoice, skipped_for_suffix
from shardgen.inputs.search import FileSearch, searches_for
from shardgen.inputs.sources import FoundFile
from shardgen.media.modalities import media_kind
from shardgen.migration import was_skipped
from shardgen.stores.location import Location, Stores


class Listing(NamedTuple):
    files: list[FoundFile]  # in the order of the inputs, then by name. One that is reached twice counts once
    passed_over: list[tuple[int, str]]  # each a number of files, and a warning about them


def find_files(
    inputs: Sequence[str],
    output: Location,
    columns: Columns,
    read_options: ReadOptions,
    forms: Mapping[str, Collection[str]] = MappingProxyType({}),
) -> Listing:
    """`forms` says what each root has given the job before, and so goes on giving."""
    files: dict[Location, FoundFile] = {}
    passed_over: dict[str, list[Location]] = {}
    skipped: list[tuple[int, str]] = []
    output, resolved = output.resolved(), cache(Location.resolved)
    for text in inputs:
        try:
            if hub.is_hub_name(text):
                found = [
                    file
                    for path in hub.cached_files(text, output.stores)
                    for file in FileSearch(output.stores.at(path), output).tables()
                ]
            elif columns.earlier_jobs and (results := columns.earlier_jobs.files_in(output.stores.at(text), output)):
                found = results
            else:
                found = []
                for search in searches_for(output.stores.at(text), output):
                    found += (own := FormatChoice(search, columns, read_options, passed_over).choose(forms))
                    skipped += [(search.skipped.total(), skipped_for_suffix(search))] if search.skipped else []
                    for folder, kind in search.logged.items():
                        if any(file.location.below(folder) for file in own):
                            raise _logged_table(folder, kind)
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or text}: {error.strerror}") from error
        for file in sorted(found, key=lambda file: file.location.path.split("/")):
            if not columns.rules.has_parts and was_skipped(file.location.name, media_kind(file.location.name)):
                continue
            location, folder = file.location, resolved(file.location.parent)
            if folder == output:
                raise BadJobError(f"input {location} lies in the output folder; choose another --output")
            # Two links to one picture are two rows, as each name expects its caption.
            files.setdefault(folder / location.name if media_kind(location.name) else location.resolved(), file)
    taken = {file.location for file in files.values()}
    left = {why: [file for file in group if file not in taken] for why, group in passed_over.items()}
    warnings = [
        (len(group), f"{and_others(group[0], len(group))} is not read: it {why}")
        for why, group in left.items()
        if group
    ]
    return Listing(list(files.values()), warnings + skipped)


def input_roots(inputs: Sequence[str], roots: Collection[str], stores: Stores) -> tuple[str, ...]:
    """What a job's rows may reach by default: its input folders, or their whole buckets or servers."""
    own = (f"{root.origin}/" if root.origin else root.path for root in map(stores.at, roots))
    return tuple(dict.fromkeys([*own, *(path for text in inputs if hub.is_hub_name(text) for path in hub.roots(text))]))


def _logged_table(folder: Location, kind: str) -> BadJobError:
    return BadJobError(
        f"{folder} is {kind}, whose Parquet files also hold rows that were overwritten or deleted. Read it with its "
        "own library and write the current rows as plain Parquet, or name its current files one by one"
    )
