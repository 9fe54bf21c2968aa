"""Finding ids that several rows share, in eight bytes a row."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardgen.inputs.readers.base import python_values

# The ids themselves are kept only up to this much, to name an example.
KEPT_BYTES = 4 << 20


class Repeats(NamedTuple):
    rows: int  # whose id an earlier row has
    message: str


class RepeatedIds:
    def __init__(self) -> None:
        self._hashes: list[NDArray[np.int64]] = []
        self._starts, self._kept_bytes = [0], 0
        self._batches: list[tuple[str, int, Any]] = []  # source, first row, ids

    def add(self, columns: Mapping[str, pa.Array]) -> None:
        """Consecutive rows, by the result columns `id`, `source` and `row`."""
        ids = columns["id"]
        # A missing id repeats nothing. As text, since Python gives -1 and -2 one hash.
        values = (self._starts[-1] + n if id is None else hash(str(id)) for n, id in enumerate(python_values(ids)))
        self._hashes.append(np.fromiter(values, np.int64, len(ids)))
        self._starts.append(self._starts[-1] + len(ids))
        self._kept_bytes += ids.nbytes
        kept = ids if self._kept_bytes < KEPT_BYTES else None
        self._batches.append((columns["source"][0].as_py(), columns["row"][0].as_py(), kept))

    def find(self) -> Repeats | None:
        ordered = np.concatenate([np.empty(0, np.int64), *self._hashes])
        ordered.sort()
        if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            return None
        hashes = np.concatenate(self._hashes)
        example = hashes[np.isin(hashes, repeated).argmax()]
        (first, name), (second, _) = map(self._describe, np.flatnonzero(hashes == example)[:2].tolist())
        return Repeats(
            len(repeated),
            f"{len(repeated)} rows repeat an earlier row's id, as {second} does {name}of {first}. "
            "Each row has its own result; tell them apart by source and row",
        )

    def _describe(self, position: int) -> tuple[str, str]:
        number = bisect_right(self._starts, position) - 1
        (source, first, ids), index = self._batches[number], position - self._starts[number]
        return (
            f"{source} row {first + index}",
            "that " if ids is None else f"the id {python_values(ids.slice(index, 1))[0]!r:.80} ",
        )
