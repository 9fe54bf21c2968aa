"""Picking one format from a folder, because its other files are usually media, notes or copies."""

import json
import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Literal

from shardgen.errors import BadJobError, counted
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import ARROW_SUFFIXES, PARQUET_SUFFIXES, TEXT_SUFFIXES, InputFile, ReadOptions, inspect_file
from shardgen.inputs.layouts import IMG2DATASET_COLUMNS, IMG2DATASET_FORMATS, ImageFolder, is_metadata
from shardgen.inputs.readers.tar import is_tar
from shardgen.inputs.readers.text import suffix_of
from shardgen.inputs.search import FileSearch
from shardgen.inputs.sources import FoundFile, media_kind
from shardgen.records import MEDIA_FIELDS

Form = Literal["media", "tars", "tables"]
SHOWN_SUFFIXES = 8


def form_of(name: str) -> Form:
    return "media" if media_kind(name) else "tars" if is_tar(name) else "tables"


class FormatChoice:
    """docs/input.md has the order of its cases."""

    def __init__(
        self, search: FileSearch, columns: Columns, read_options: ReadOptions, passed_over: dict[str, list[FoundFile]]
    ) -> None:
        """What is not chosen is added to `passed_over`, by the reason in words that follow "it"."""
        self._search, self._columns, self._read_options, self._passed_over = search, columns, read_options, passed_over

    def choose(self, forms: Mapping[str, Form]) -> list[FoundFile]:
        search = self._search
        found, before = search.tables(), forms.get(str(search.source_root or search.root))
        results = {file for file in found if file.location.parent in search.other_outputs}
        # Writers leave such files for parts with no rows. A broken link has no stamp, and is an error later.
        empty = {
            file for file in found if not file.entry.size and file.entry.stamp and form_of(file.entry.name) == "tables"
        }
        found = [file for file in found if file not in results and file not in empty]
        named, tables = ([file for file in found if (file in search.named) is kind] for kind in (True, False))
        binary = _of_form(tables, "", *PARQUET_SUFFIXES) or _saved_by_datasets(_of_form(tables, *ARROW_SUFFIXES))
        texts = _of_form(tables, *TEXT_SUFFIXES)
        if search.named:
            found, others = named + binary, texts
        elif before in ("media", "tars") and (found := search.media() if before == "media" else search.tars()):
            others = texts if binary and self._describes_media(binary) else tables
        elif binary and before != "tables" and self._describes_media(binary) and (found := self._media_or_tars()):
            others = texts
        elif binary:
            found, others = binary, texts
        else:
            results |= {file for file in texts if self._names(file) >= {"finish_reason", "generated_text"}}
            found, others = self._texts_or_media([file for file in texts if file not in results], before)
        self._pass_over(others, "lies beside input of another form; name it with a glob to read it")
        if not (found := found or list(results or empty)):
            hint = f"; {skipped_for_suffix(search)}. Name a .txt or .json file itself to read it" * bool(search.skipped)
            raise BadJobError(
                f"input {search.input_location} has no Parquet, Arrow, JSONL, CSV, TSV, tar, image or video files{hint}"
            )
        self._pass_over(sorted(results), "is a result of a job")
        self._pass_over(sorted(empty), "has no bytes")
        return found

    def _texts_or_media(self, texts: list[FoundFile], before: Form | None) -> tuple[list[FoundFile], list[FoundFile]]:
        """Returns what is read, and what is not."""
        columns = self._columns
        media_columns = {columns.fields.get(field) for field in ("messages", *MEDIA_FIELDS)}
        if any(self._names(file) & media_columns for file in texts):
            return texts, []
        media = self._media_or_tars()
        metadata = [opened for file in texts if is_metadata(file.entry.name) and (opened := self._opened(file))]
        if (
            metadata := [file for file in metadata if isinstance(file.known, ImageFolder)]
        ) and not columns.skip_existing:
            self._pass_over_unlisted(media, metadata)
            return [file for file in texts if file.location in {one.location for one in metadata}], texts
        has_named = bool(columns.named) and any(self._names(file) >= columns.named.keys() for file in texts)
        wants_media = (columns.has_default_prompt or bool(columns.templates)) and not has_named and before != "tables"
        return (media, texts) if media and (wants_media or not texts) else (texts, media)

    def _media_or_tars(self) -> list[FoundFile]:
        """The commoner of the two: a dataset may come with a preview, and photos with a backup."""
        fewer, more = sorted((self._search.tars(), self._search.media()), key=len)
        self._pass_over(fewer, "lies beside input of another form; name it with a glob to read it")
        return more

    def _describes_media(self, tables: list[FoundFile]) -> bool:
        """Whether these are img2dataset's metadata, which lists the downloads that its tars or folders hold."""
        # The first may be one that is still being written.
        names = next(filter(None, map(self._names, tables[:3])), set())
        if (
            names & {*self._columns.renamed.values(), *IMG2DATASET_FORMATS, *MEDIA_FIELDS}
            or not names >= IMG2DATASET_COLUMNS
        ):
            return False
        stem = posixpath.splitext(tables[0].entry.name)[0]
        return any((tables[0].location.parent / name).stat() for name in (f"{stem}.tar", stem))

    def _pass_over_unlisted(self, media: list[FoundFile], metadata: list[InputFile]) -> None:
        listed = set()
        for file in metadata:
            for _, batch in file.batches():
                names = (name for column in batch.columns[-2:] for name in column.flatten().to_pylist())
                listed |= {posixpath.normpath((file.location.parent / name).path) for name in names}
        self._pass_over([file for file in media if file.location.path not in listed], "has no row in the metadata")

    def _opened(self, file: FoundFile) -> InputFile | None:
        with suppress(BadJobError):
            return inspect_file(*file[:2], "", self._read_options)
        return None

    def _names(self, file: FoundFile) -> set[str]:
        return set(opened.schema.names) if (opened := self._opened(file)) else set()

    def _pass_over(self, files: Collection[FoundFile], why: str) -> None:
        self._passed_over.setdefault(why, []).extend(files)


def skipped_for_suffix(search: FileSearch) -> str:
    suffixes = ", ".join(f"{count:,} {suffix:.20}" for suffix, count in search.skipped.most_common(SHOWN_SUFFIXES))
    return (
        f"skipped {counted(search.skipped.total(), 'file')} with a suffix that is not read from folders ({suffixes}), "
        f"such as {search.skipped_example}"
    )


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
