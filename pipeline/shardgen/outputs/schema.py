"""The one schema of a job's result files, and fitting each file's own columns to it."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.errors import BadJobError, InvalidRowError, one_line
from shardgen.inputs.columns import CONVERSATIONS, Columns
from shardgen.inputs.files import InputFile, partitions_in
from shardgen.inputs.media_shards import MediaShard
from shardgen.inputs.readers.base import ENDPOINT, KEY, READS, SOURCE, is_reserved, python_values
from shardgen.media.modalities import MEDIA_FIELDS
from shardgen.migration import garbled

PREFIX = "input_"
INLINE_BASE64 = r'(;base64,|"bytes": ?")[A-Za-z0-9+/\\]+=*'
BARE_BASE64 = r'(^|["\'])[A-Za-z0-9+/_\\\r\n-]{256,}=*'  # longer than any file's name
CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def answer_fields_in(schema: pa.Schema) -> list[pa.Field]:
    return [
        field for field in schema if field.name not in ("id", "source", "row") and not field.name.startswith(PREFIX)
    ]


def unify_schema(files: Sequence[InputFile], columns: Columns, answers: Sequence[pa.Field] = ()) -> pa.Schema:
    ids: list[pa.DataType] = []
    carried: dict[str, list[pa.DataType]] = {}
    filled = [file for file in files if file.rows] or files
    for file in {(file.schema, file.layout.is_table): file for file in filled}.values():
        schema, own = file.schema, columns.for_file(file)
        ids.append(_plain(schema.field(own.id).type) if own.id in schema.names else pa.string())
        for name, column in _carried(_no_rows(schema), own).items():
            carried.setdefault(name, []).append(_plain(column.type))
    sources = (file.members.examples if isinstance(file, MediaShard) else [file.source] for file in filled)
    for source in (source for own in sources for source in own if "=" in source):
        carried |= {name: [pa.string()] for name in partitions_in(source) if name not in carried}
    for types in (carried.get(columns.fields.get(field, ""), []) for field in ("messages", *MEDIA_FIELDS)):
        if pa.string() in types:  # a text file's JSON beside another file's structs
            types[:] = [pa.string()]
    if len(set(ids) - {pa.null()}) > 1 and any(map(pa.types.is_floating, ids)):
        ids.append(pa.string())  # a float would round large ids
    places = [("id", _common(columns.id, ids or [pa.string()])), ("source", pa.string()), ("row", pa.int64())]
    fixed = [*places, *answers]
    return pa.schema(fixed + [(PREFIX + name, _common(name, types)) for name, types in carried.items()])


def columns_left_out(own: pa.Schema, columns: Columns, schema: pa.Schema) -> list[str]:
    """The columns of a file's `own` schema that the job's frozen one has no place for."""
    carried = _carried(_no_rows(own), columns)
    return [name for name in carried if PREFIX + name not in schema.names]


def check_ids(file: InputFile, columns: Columns, schema: pa.Schema) -> None:
    """Finds an id that cannot be cast now, rather than hours into the run."""
    kind, columns = schema.field("id").type, columns.for_file(file)
    if not file.is_counted and columns.id != KEY:  # that would take reading the whole tar
        return
    if columns.id not in file.schema.names:
        if file.rows and kind != pa.string():
            raise BadJobError(f"{file.location} has no column {columns.id}, and this job's ids are {kind}")
    elif _plain(file.schema.field(columns.id).type) != kind:
        for first, batch in file.batches([columns.id]):
            ids_of(batch, first, file, columns, kind)


def input_columns(
    batch: pa.RecordBatch, first: int, file: InputFile, columns: Columns, schema: pa.Schema
) -> tuple[dict[str, pa.Array], dict[int, InvalidRowError]]:
    """The result columns that come from the input, and by index, the rows with a value that those cannot hold."""
    columns = columns.for_file(file)
    input_values = {
        "id": ids_of(batch, first, file, columns, schema.field("id").type),
        "source": pa.repeat(file.source, batch.num_rows),
        "row": pa.array(range(first, first + batch.num_rows), pa.int64()),
    }
    if SOURCE in batch.schema.names:
        input_values |= {"source": batch[SOURCE], "row": pa.repeat(0, batch.num_rows)}
    input_values |= {name: batch[name] for name in (ENDPOINT, READS) if name in batch.schema.names}  # no columns
    carried, unfit = _carried(batch, columns), dict[int, InvalidRowError]()
    if not columns.rules.detects_code_pages and (
        code_page := file.layout.dialect.get("encoding", "").rpartition(":")[0]
    ):
        carried |= {garbled(name, code_page): carried[name] for name in carried}
    sources = batch[SOURCE].to_pylist() if SOURCE in batch.schema.names else [file.source] * batch.num_rows
    partitions = {source: partitions_in(source) for source in set(sources) if "=" in source}
    for name in {name for found in partitions.values() for name in found} - carried.keys():
        carried[name] = pa.array([partitions.get(source, {}).get(name) for source in sources], pa.string())
    for field in schema:
        if field.name.startswith(PREFIX):
            name = field.name.removeprefix(PREFIX)
            values = carried.get(name, pa.nulls(batch.num_rows))
            if (cast := _cast_exactly(values, field.type)) is None:
                cells = [_cast_exactly(values.slice(row, 1), field.type) for row in range(batch.num_rows)]
                cast = pa.concat_arrays([pa.nulls(1, field.type) if cell is None else cell for cell in cells])
                for row in (row for row, cell in enumerate(cells) if cell is None and name not in columns.ignored):
                    problem = f"its {name}, {python_values(values.slice(row, 1))[0]!r:.60}, does not fit the job's"
                    advice = f"choose another --output, or add --ignore-column {name} to have it null"
                    unfit[row] = InvalidRowError("bad_value", f"{problem} column of {field.type}; {advice}")
            input_values[field.name] = cast
    return input_values, unfit


def ids_of(batch: pa.RecordBatch, first: int, file: InputFile, columns: Columns, kind: pa.DataType) -> pa.Array:
    column = batch.column(columns.id) if columns.id in batch.schema.names else pa.nulls(batch.num_rows)
    try:
        ids = _cast(column, kind)
        if kind != pa.string() and _plain(column.type) not in (kind, pa.null()):
            original = column.cast(_plain(column.type))
            if not ids.cast(original.type).equals(original):  # "007" would become 7
                raise pa.ArrowInvalid("some would change")
    except CAST_ERRORS as error:
        problem = f"the ids in {file.location} are {column.type}, and cannot be cast to this job's {kind}"
        raise BadJobError(f"{problem}: {one_line(str(error))}") from error
    if ids.null_count and kind == pa.string():
        return pc.coalesce(ids, pa.array(f"{file.source}:{row}" for row in range(first, first + len(ids))))
    return ids


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], names=schema.names)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if kind == pa.string() and pa.types.is_nested(array.type):
        values = (value and json.dumps(value, ensure_ascii=False, default=str) for value in python_values(array))
        return pa.array([value or None for value in values], kind)
    array = array.cast(kind)
    if kind == pa.string():
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # one such value would make the result file unreadable to DuckDB and Polars
            values = array.view(pa.binary()).to_pylist()
            return pa.array([None if value is None else value.decode(errors="replace") for value in values], kind)
    return array


def _cast_exactly(array: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if a value would change, as "01067" would to a number."""
    try:
        cast = _cast(array, kind)
    except CAST_ERRORS:
        return None
    if kind == pa.string() or _plain(array.type) == kind or pa.types.is_nested(kind):
        return cast

    def is_same(old: Any, new: Any) -> bool:
        if isinstance(old, str) and not isinstance(new, str):
            return old in (str(new), str(new).removesuffix(".0"), str(new).lower()) or old.encode() == new
        return bool(old == new or old != old) and isinstance(old, bool) == isinstance(new, bool)

    return cast if all(map(is_same, python_values(array), python_values(cast))) else None


def _common(name: str, types: list[pa.DataType]) -> pa.DataType:
    """A type that holds all of `types`: the widest, or else text, which also serves an all-null column."""
    if pa.uint64() in types and any(map(pa.types.is_signed_integer, types)):
        return pa.string()
    try:
        schemas = [pa.schema({name: kind}) for kind in types]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except CAST_ERRORS as error:
        if any(map(pa.types.is_nested, types)):
            listed = " and ".join(dict.fromkeys(map(str, types)))
            raise BadJobError(f"column {name} has types that cannot share a result column: {listed}") from error
        return pa.string()
    return pa.string() if pa.types.is_null(kind) else kind


def _plain(kind: pa.DataType) -> pa.DataType:
    """One type for the several encodings that writers choose for the same values."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def columns_with_bytes(schema: pa.Schema, columns: Columns) -> list[str]:
    """Those that may hold media, and so are not whole in the results."""
    media = [*columns.present(schema, *MEDIA_FIELDS), *columns.with_bytes]
    messages = columns.present(schema, "messages")
    messages += [name for name in columns.present(schema, "prompt") if name in ("messages", *CONVERSATIONS)]
    return [
        name
        for name, kind in zip(schema.names, schema.types, strict=True)
        if not is_reserved(name)
        and (name in media or (name in messages and _plain(kind) != pa.binary()) or "struct<bytes: " in str(kind))
    ]


def _carried(batch: pa.RecordBatch, columns: Columns) -> dict[str, pa.Array]:
    media, with_bytes = columns.present(batch.schema, *MEDIA_FIELDS), columns_with_bytes(batch.schema, columns)
    media += [name for name in columns.with_bytes if name not in ("messages", *CONVERSATIONS)]
    carried = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if is_reserved(name) or (name in media and pa.types.is_null(column.type)):
            column = None
        elif name in with_bytes:
            column = _without_bytes(column, name in media)
        if name != columns.id and column is not None:
            carried[name] = column
    return carried


def _without_bytes(array: pa.Array, is_media: bool = False) -> pa.Array | None:
    """The array less every binary value in it, or None if that is all. `{bytes, path}` becomes the path."""
    kind = _plain(array.type)
    if kind == pa.binary() or pa.types.is_fixed_size_binary(kind):
        return None
    if isinstance(kind, pa.JsonType):
        return _without_bytes(array.storage)
    if kind == pa.string():
        text = pc.replace_substring_regex(array.cast(pa.large_string()), INLINE_BASE64, r"\1")
        if is_media:
            is_bare = pc.match_substring_regex(text, BARE_BASE64 + "($|[\"'])")
            text = pc.if_else(is_bare, pc.replace_substring_regex(text, BARE_BASE64, r"\1"), text)
        return text if array.type == pa.large_string() else text.cast(pa.string())
    if pa.types.is_struct(kind):
        children = dict(zip(kind.names, array.flatten(), strict=True))
        if children.keys() == {"bytes", "path"}:
            return children["path"]
        kept = {name: rest for name, child in children.items() if (rest := _without_bytes(child)) is not None}
        return pa.StructArray.from_arrays(list(kept.values()), list(kept), mask=array.is_null()) if kept else None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        if (values := _without_bytes(array.flatten(), is_media)) is None:
            return None
        ends = pc.cumulative_sum(pc.list_value_length(array).fill_null(0))
        return pa.ListArray.from_arrays([0, *ends.to_pylist()], values, mask=array.is_null())
    return array
