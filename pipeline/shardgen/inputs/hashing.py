"""A digest of rows' values, taken as they are read.

It does not depend on batch borders, row groups, compression, encodings or column order, so a file that is written
again with the same rows has not changed. Output folders store it: what it covers must stay as it is.
"""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardgen.inputs.readers.base import BODY, CONTENT, DIGESTED, OPTIONS, is_reserved

TEXT = (pa.string(), pa.large_string(), pa.string_view())
BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class RowHash:
    def __init__(self) -> None:
        # Each column's nulls, lengths and values are streams of their own, which batches only cut into pieces.
        self._streams: defaultdict[tuple[str, ...], Any] = defaultdict(hashlib.sha256)
        self._requests: defaultdict[str, Any] = defaultdict(hashlib.sha256)  # OpenAI's, by reserved column

    def add(self, batch: pa.RecordBatch) -> None:
        if CONTENT in batch.schema.names:
            self._add((CONTENT,), batch[CONTENT])
            return
        for name in (OPTIONS, BODY):
            for text in filter(None, batch[name].to_pylist()) if name in batch.schema.names else ():
                self._requests[name].update(text.encode())
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if DIGESTED + name in batch.schema.names:
                column = pc.coalesce(batch[DIGESTED + name], column)
            if not is_reserved(name):
                self._add((name,), column)

    def digest(self) -> str:
        whole = hashlib.sha256()
        for path, stream in sorted(self._streams.items()):
            whole.update("\0".join(path).encode() + stream.digest())
        return "+".join([whole.hexdigest()[:32], *(part.hexdigest()[:16] for part in self._requests.values())])

    def matches(self, stored: str) -> bool:
        """Earlier releases stored fewer of its parts."""
        return f"{self.digest()}+".startswith(f"{stored}+")

    def _add(self, path: tuple[str, ...], array: pa.Array) -> None:
        if isinstance(array.type, pa.BaseExtensionType):
            return self._add(path, array.storage)
        if pa.types.is_dictionary(array.type):
            return self._add(path, array.dictionary_decode())
        self._feed((*path, "nulls"), array.is_null().to_numpy(zero_copy_only=False))
        if array.null_count == len(array):
            return None
        kind = array.type
        if pa.types.is_struct(kind):  # a null struct's children come out null
            for field, child in zip(kind, array.flatten(), strict=True):
                self._add((*path, field.name), _without_null_rows(child, array))
        elif pa.types.is_nested(kind):
            if pa.types.is_map(kind):
                array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
            self._feed((*path, "lengths"), pc.list_value_length(array).drop_null().to_numpy().astype("<i8"))
            self._add((*path, "items"), array.flatten())
        elif kind in TEXT or kind in BYTES:
            values = array.cast(pa.large_string() if kind in TEXT else pa.large_binary()).drop_null()
            _, offsets, data = values.buffers()
            ends = np.frombuffer(offsets, "<i8", len(values) + 1, 8 * values.offset)
            self._feed((*path, "lengths"), np.diff(ends))
            self._feed((*path, "values"), memoryview(data or b"")[ends[0] : ends[-1]])
        else:
            values = (array.cast(pa.uint8()) if kind == pa.bool_() else array).drop_null()
            start, width = values.offset, values.type.byte_width
            self._feed(
                (*path, "values"), memoryview(values.buffers()[1])[start * width : (start + len(values)) * width]
            )
        return None

    def _feed(self, path: tuple[str, ...], data: Any) -> None:
        if len(data):
            self._streams[path].update(data)


def _without_null_rows(child: pa.Array, parent: pa.StructArray) -> pa.Array:
    """Joined from slices, as `filter` does not take every type."""
    if not parent.null_count:
        return child
    valid = np.concatenate([[False], parent.is_valid().to_numpy(zero_copy_only=False), [False]])
    borders = np.flatnonzero(valid[1:] != valid[:-1]).reshape(-1, 2)
    return pa.concat_arrays([child[start:stop] for start, stop in borders.tolist()])
