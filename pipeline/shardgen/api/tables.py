"""Reading the rows of a table in memory, and adding result columns to it. The libraries are the caller's own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError
from shardgen.inputs.files import with_labels
from shardgen.inputs.readers.base import BATCH_ROWS, python_values
from shardgen.outputs.schema import PREFIX


class Table:
    """An Arrow table. The subclasses are for the other kinds."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    @property
    def schema(self) -> pa.Schema:
        return with_labels(self._table.schema)

    def rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), BATCH_ROWS):
            stop = min(len(self), start + BATCH_ROWS)
            columns = {name: self._values(name, start, stop) for name in names}
            yield from ({name: values[n] for name, values in columns.items()} for n in range(stop - start))

    def with_columns(self, columns: Mapping[str, pa.Array]) -> Any:
        """Returns a new table. An own column with a result's name gets `input_` before it, as in a job."""
        renamed = {name: name for name in self.schema.names if name in columns}
        for name in renamed:
            while renamed[name] in self.schema.names:
                renamed[name] = PREFIX + renamed[name]
        return self._joined(renamed, columns)

    def _values(self, name: str, start: int, stop: int) -> list[Any]:
        return python_values(self._table[name].slice(start, stop - start))

    def _joined(self, renamed: Mapping[str, str], columns: Mapping[str, pa.Array]) -> Any:
        table = self._table.rename_columns(renamed) if renamed else self._table
        for name, values in columns.items():
            table = table.append_column(name, values)
        return table


class PandasTable(Table):
    @property
    def schema(self) -> pa.Schema:
        """Its columns may hold any object, so only numbers are given a type."""
        kinds = {"float32": pa.float32(), "float64": pa.float64(), "int64": pa.int64()}
        return pa.schema(
            (str(name), kinds.get(str(getattr(kind, "numpy_dtype", kind)), pa.string()))
            for name, kind in self._table.dtypes.items()
        )

    def _values(self, name: str, start: int, stop: int) -> list[Any]:
        column = self._table.iloc[start:stop, list(map(str, self._table.columns)).index(name)]
        return [None if is_na else _plain(value) for value, is_na in zip(column.tolist(), column.isna(), strict=True)]

    def _joined(self, renamed: Mapping[str, str], columns: Mapping[str, pa.Array]) -> Any:
        added = {name: values.to_pandas().set_axis(self._table.index).array for name, values in columns.items()}
        return self._table.rename(columns=renamed).assign(**added)


class PolarsTable(Table):
    @property
    def schema(self) -> pa.Schema:
        return self._table.head(0).to_arrow().schema

    def _values(self, name: str, start: int, stop: int) -> list[Any]:
        return list(self._table.get_column(name).slice(start, stop - start).to_list())

    def _joined(self, renamed: Mapping[str, str], columns: Mapping[str, pa.Array]) -> Any:
        return self._table.rename(renamed).with_columns(type(self._table)(pa.table(columns)).get_columns())


class DatasetTable(Table):
    @property
    def schema(self) -> pa.Schema:
        return with_labels(self._table.features.arrow_schema)

    def _values(self, name: str, start: int, stop: int) -> list[Any]:
        """As they are stored, so that pictures are decoded on our threads, and a broken one costs only its row."""
        return python_values(self._table.with_format("arrow", columns=[name])[start:stop][name])

    def _joined(self, renamed: Mapping[str, str], columns: Mapping[str, pa.Array]) -> Any:
        dataset = self._table.rename_columns(renamed) if renamed else self._table
        for name, values in columns.items():
            dataset = dataset.add_column(name, values)
        return dataset


KINDS = {
    ("pyarrow", "Table"): Table,
    ("pandas", "DataFrame"): PandasTable,
    ("polars", "DataFrame"): PolarsTable,
    ("datasets", "Dataset"): DatasetTable,
}


def table_kind(value: Any) -> type[Table] | None:
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__)
    return next(filter(None, map(KINDS.get, names)), None)


def as_table(value: Any) -> Table:
    if not (kind := table_kind(value)):
        raise TypeError(
            f"generate_table takes a pandas or Polars DataFrame, an Arrow Table or a datasets.Dataset, "
            f"not {type(value).__name__}"
        )
    if len(set(names := (table := kind(value)).schema.names)) < len(names):
        raise BadJobError(f"the table has two columns of one name: {', '.join(names)}")
    return table


def _plain(value: Any) -> Any:
    """pandas reads Parquet's lists as arrays."""
    if getattr(value, "dtype", None) == "O" or isinstance(value, list):
        return [_plain(inner) for inner in value]
    return {key: _plain(inner) for key, inner in value.items()} if isinstance(value, dict) else value
