"""Tables whose media is known without a flag: an ImageFolder's metadata, and img2dataset's Parquet layout."""

import posixpath
from collections.abc import Collection
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.inputs.readers.base import KEY, MEDIA_COLUMNS, python_values
from shardgen.media.modalities import media_kind
from shardgen.types.cells import media_values

FILE_NAME_COLUMNS = ("file_name", "file_names")
IMG2DATASET_COLUMNS = {"url", "key", "status"}
IMG2DATASET_FORMATS = ("jpg", "png", "webp", "mp4")  # video2dataset writes the last


class ImageFolder(NamedTuple):
    """Each row names a media file beside the table. Its id is that file's path, as in a media folder."""

    column: str
    folder: str  # of the table's source

    @property
    def added(self) -> dict[str, pa.DataType]:
        return {KEY: pa.string()} | dict.fromkeys(MEDIA_COLUMNS.values(), pa.list_(pa.string()))

    def columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        rows = [list(map(str, media_values(cell))) for cell in python_values(batch[self.column])]
        values: dict[str, Any] = {KEY: [posixpath.join(self.folder, one[0]) if len(one) == 1 else None for one in rows]}
        for modality, name in MEDIA_COLUMNS.items():
            values[name] = [[path for path in paths if (media_kind(path) or "image") == modality] for paths in rows]
        return {name: pa.array(values[name], kind) for name, kind in self.added.items()}


class Img2DatasetTable(NamedTuple):
    """As in its tars, a row's id is its key, and its caption is also called txt."""

    column: str
    has_txt: bool

    @property
    def added(self) -> dict[str, pa.DataType]:
        return {KEY: pa.string()} | ({"txt": pa.string()} if self.has_txt else {})

    def columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        return {name: pc.cast(batch["key" if name == KEY else "caption"], kind) for name, kind in self.added.items()}


KnownLayout = ImageFolder | Img2DatasetTable


def is_metadata(name: str) -> bool:
    return name.lower().startswith("metadata.")


def known_layout(name: str, source: str, schema: pa.Schema, named: Collection[str]) -> KnownLayout | None:
    names = set(schema.names)
    if names & {"image", "images", "video", "videos"}:
        return None
    if is_metadata(name) and (column := next(filter(names.__contains__, FILE_NAME_COLUMNS), None)):
        return ImageFolder(column, posixpath.dirname(source))
    if names >= IMG2DATASET_COLUMNS and (column := next(filter(names.__contains__, IMG2DATASET_FORMATS), None)):
        return Img2DatasetTable(column, "txt" in named and "txt" not in names and "caption" in names)
    return None
