"""What must be settled about a job's inputs before its model loads: how to read them, and where their rows point."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from shardgen.errors import BadJobError, InvalidRowError, row_guard, two_readings
from shardgen.inputs.columns import RENAMING, Columns
from shardgen.inputs.files import InputFile
from shardgen.inputs.readings import SAMPLED_ROWS, check_file
from shardgen.inputs.rows import rows_in
from shardgen.media.modalities import MEDIA_FIELDS
from shardgen.media.reach import OutsideInputError, Reach
from shardgen.stores.location import Location
from shardgen.types.fields import as_flag, flag

SAMPLED_FILES = 16
SHOWN_FOLDERS = 5
# A row that lacks one of these would be answered all the same, about something else.
NEEDED = [setting for field, setting in RENAMING.items() if field != "prompt"]


def check_readings(files: Sequence[InputFile], columns: Columns) -> None:
    tables = [file for file in files if file.rows and not file.entry.is_folder]
    for file in tables:
        for name, setting in columns.named.items():
            if setting in NEEDED and file.layout.is_table and name not in file.schema.names:
                raise two_readings(
                    f"{file.location} has no column {name} ({flag(setting)})",
                    ("If it has that under another name", "rename the column"),
                    ("If its rows need none", "give it to a job of its own, as its only --input"),
                )
    for file in [*_sample(tables), *_sample([file for file in files if file.entry.is_folder])]:
        check_file(file, columns, as_flag)


def check_paths(files: Sequence[InputFile], columns: Columns, roots: Sequence[Location]) -> None:
    """Only a sample of rows is read. Any other row that points out of the input is `invalid`."""
    for file in _sample([file for file in files if file.rows and file.layout.is_table and not file.entry.is_folder]):
        if outside := list(_paths_outside(file, columns, roots)):
            folders = sorted({error.location.parent for error in outside})
            if len(folders) > SHOWN_FOLDERS and len({folder.origin for folder in folders}) == 1:
                folders = [replace(folders[0], path=posixpath.commonpath([folder.path for folder in folders]))]
            flags = " ".join(as_flag("media_root", str(folder)) for folder in folders[:SHOWN_FOLDERS])
            raise BadJobError(
                f"rows of {file.location} name files outside the input's folder, such as {outside[0].location}. "
                f"If they may read those, add {flags}"
            )


def _paths_outside(file: InputFile, columns: Columns, roots: Sequence[Location]) -> Iterator[OutsideInputError]:
    if not columns.for_file(file).present(file.schema, "messages", "prompt", *MEDIA_FIELDS):
        return
    try:
        with closing(file.batches()) as batches:
            batch = next(batches)[1]
    except BadJobError:  # it ends the job when its turn comes, after the shards before it
        return
    for row in rows_in(batch, range(min(SAMPLED_ROWS, len(batch))), file, columns):
        for ref in (one for media in row.media for one in media.files):
            try:
                with row_guard("bad_value", "its path is malformed"):
                    if ref.file_path:
                        Reach.of(ref.folder, file.location.stores, roots).locate(ref.file_path, ref.modality)
            except OutsideInputError as error:
                yield error
            except InvalidRowError:
                continue


def _sample(files: Sequence[InputFile]) -> Iterable[InputFile]:
    """One of each set of columns, and some that are spread over the job."""
    kinds = {id(file.layout.schema): file for file in reversed(files)}
    return {file.source: file for file in (*files[:: len(files) // SAMPLED_FILES + 1], *kinds.values())}.values()
