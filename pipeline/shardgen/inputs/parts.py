"""Whether a job's rows may have parts. A job's columns are fixed when it begins, so a sample of rows decides."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile
from shardgen.inputs.media_cells import has_parts
from shardgen.inputs.media_shards import MediaShard
from shardgen.inputs.readers.base import MEDIA_COLUMNS
from shardgen.inputs.readings import Cells, rows_at
from shardgen.media.modalities import MEDIA_FIELDS, MODALITIES, is_tiff, media_kind
from shardgen.settings import GeneratorSettings
from shardgen.types.fields import flag

SAMPLED_FILES = 16
# By setting: the modalities that it acts on.
ACTS_ON = {"pages": ("document", "image"), "split": ("video", "audio"), "sound": ("video",)}


def files_have_parts(files: Sequence[InputFile], columns: Columns, settings: GeneratorSettings) -> bool:
    """Raises BadJobError for a setting that could act on none of them."""
    names = [name for file in files if isinstance(file, MediaShard) for name in file.members.examples]
    tables = [(columns.for_file(file), file) for file in files if file.rows and not isinstance(file, MediaShard)]
    kinds = {kind for own, file in tables for kind in _kinds(own, file.schema)} | set(map(media_kind, names))
    if _is_asked_for(columns, settings, kinds if names or tables else set(MODALITIES)):
        return True
    if any(media_kind(name) in ("audio", "document") or is_tiff(name) for name in names):
        return True
    if any(file.has_parts or _has_own_column(own, file.schema) for own, file in tables):
        return True
    unknown = [(own, file) for own, file in tables if file.has_parts is None and _kinds(own, file.schema)]
    sampled = unknown[:: len(unknown) // SAMPLED_FILES + 1]
    return any(_in_rows(own, file.schema, rows_at(file, 0)) for own, file in sampled)


def table_has_parts(columns: Columns, schema: pa.Schema, rows: Sequence[Cells], settings: GeneratorSettings) -> bool:
    is_asked_for = _is_asked_for(columns, settings, _kinds(columns, schema))
    return is_asked_for or _has_own_column(columns, schema) or _in_rows(columns, schema, rows)


def _is_asked_for(columns: Columns, settings: GeneratorSettings, kinds: Iterable[str | None]) -> bool:
    given = [name for name in ACTS_ON if getattr(settings, name)]
    for name in given:
        if set(kinds).isdisjoint(ACTS_ON[name]):
            wanted = MODALITIES[ACTS_ON[name][0]].plural
            raise BadJobError(f"{name} ({flag(name)}) cannot apply: the input has no {wanted}")
    return bool(given or columns.graph.of_part)


def _kinds(columns: Columns, schema: pa.Schema) -> set[str]:
    """Those that a table could have."""
    if columns.present(schema, "messages"):
        return set(MODALITIES)
    return {kind for kind, modality in MODALITIES.items() if columns.present(schema, *modality.columns)}


def _has_own_column(columns: Columns, schema: pa.Schema) -> bool:
    """Some layouts have a reserved column for every modality, which may well be empty."""
    names = columns.present(schema, *MODALITIES["audio"].columns, *MODALITIES["document"].columns)
    return bool(set(names) - set(MEDIA_COLUMNS.values()))


def _in_rows(columns: Columns, schema: pa.Schema, rows: Sequence[Cells]) -> bool:
    names = columns.present(schema, "messages", *MEDIA_FIELDS)
    return any(has_parts(row.get(name)) for row in rows for name in names)
