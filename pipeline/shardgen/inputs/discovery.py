"""From `--input` values to input files."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from shardgen.errors import BadJobError, and_others
from shardgen.inputs import hub
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import ReadOptions
from shardgen.inputs.formats import FormatChoice, skipped_for_suffix
from shardgen.inputs.media_files import FoundMedia, MediaFiles
from shardgen.inputs.search import FileSearch, searches_for
from shardgen.inputs.sources import FoundFile, name_sources
from shardgen.media.modalities import media_kind
from shardgen.migration import was_skipped
from shardgen.stores.location import Location, Stores


class Listing(NamedTuple):
    files: list[FoundFile]  # the tables and tars, and samples of the media, in the order of the inputs and then by name
    media: FoundMedia
    passed_over: list[tuple[int, str]]  # each a number of files, and a warning about them
    pinned: dict[str, str]  # by hub input that is streamed: its root, which names a commit


def find_files(
    inputs: Sequence[str],
    output: Location,
    columns: Columns,
    read_options: ReadOptions,
    forms: Mapping[str, Collection[str]] = MappingProxyType({}),
    pinned: Mapping[str, str | None] = MappingProxyType({}),
) -> Listing:
    """A file that is reached twice counts once. The last two say how the job has read its inputs, and so goes on.

    `forms` has what each root has given. `pinned` has a hub input's root, or None if it goes through `datasets`.
    """
    tables: dict[Location, tuple[int, FoundFile]] = {}
    passed_over: dict[str, list[Location]] = {}
    media, skipped, now_pinned, output = FoundMedia(), list[tuple[int, str]](), dict[str, str](), output.resolved()

    def files_in(text: str) -> Iterator[FoundFile]:
        if hub.is_hub_name(text):
            if pinned.get(text, "") is not None and (
                streamed := hub.streamed_files(text, pinned.get(text), output.stores)
            ):
                now_pinned[text] = str(streamed[0].root)
                yield from streamed
                return
            for path in hub.cached_files(text, output.stores):
                yield from FileSearch(output.stores.at(path), output).tables()
        elif columns.earlier_jobs and (results := columns.earlier_jobs.files_in(output.stores.at(text), output)):
            yield from results
        else:
            for search in searches_for(output.stores.at(text), output):
                for file in FormatChoice(search, columns, read_options, passed_over).choose(forms):
                    for folder in filter(file.location.below, search.logged):
                        raise _logged_table(folder, search.logged[folder])
                    yield file
                skipped.extend([(search.skipped.total(), skipped_for_suffix(search))] if search.skipped else [])

    for number, text in enumerate(inputs):
        own = []
        try:
            for file in files_in(text):
                if not (kind := media_kind(name := file.location.name)):
                    own.append((number, file))
                elif columns.rules.has_parts or not was_skipped(name, kind):
                    media.add(number, file)
        except OSError as error:
            raise BadJobError(f"cannot list input {error.filename or text}: {error.strerror}") from error
        for pair in sorted(own, key=_order):
            tables.setdefault(pair[1].location.resolved(), pair)
    files, resolved = (
        [file for _, file in sorted([*tables.values(), *media.samples], key=_order)],
        cache(Location.resolved),
    )
    if inside := next((file.location for file in files if resolved(file.location.parent) == output), None):
        raise BadJobError(f"input {inside} lies in the output folder; choose another --output")
    taken = {file.location for file in files}
    left = {
        why: [file for file in group if not (file in taken or (media_kind(file.name) and media.has(file)))]
        for why, group in passed_over.items()
    }
    warnings = [
        (len(group), f"{and_others(group[0], len(group))} is not read: it {why}")
        for why, group in left.items()
        if group
    ]
    return Listing(files, media, warnings + skipped, now_pinned)


def named_files(
    listing: Listing, known_roots: Mapping[str, str], is_known_as: Callable[[FoundFile, str], bool]
) -> tuple[dict[str, FoundFile], MediaFiles, dict[str, str]]:
    """The tables by source, the media, and the roots' labels, as `name_sources` has them."""
    names, roots = name_sources(listing.files, known_roots, is_known_as) if listing.files else ([], dict(known_roots))
    by_source = dict(zip(names, listing.files, strict=True))
    media = listing.media.named({file.location: source for source, file in by_source.items()})
    return {source: file for source, file in by_source.items() if not media_kind(source)}, media, roots


def input_roots(inputs: Sequence[str], roots: Collection[str], stores: Stores) -> tuple[str, ...]:
    """What a job's rows may reach by default: its input folders, or their whole buckets or servers."""
    own = (f"{root.origin}/" if root.origin else root.path for root in map(stores.at, roots))
    downloaded = filter(hub.is_hub_name, inputs if any(root.startswith("/") for root in roots) else ())
    return tuple(dict.fromkeys([*own, *(path for text in downloaded for path in hub.roots(text))]))


def _order(pair: tuple[int, FoundFile]) -> tuple[int, list[str]]:
    return pair[0], pair[1].location.path.split("/")


def _logged_table(folder: Location, kind: str) -> BadJobError:
    return BadJobError(
        f"{folder} is {kind}, whose Parquet files also hold rows that were overwritten or deleted. Read it with its "
        "own library and write the current rows as plain Parquet, or name its current files one by one"
    )
