"""What seeds each row's random draws: its id, and its place too where another row may have that id and text."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.inputs.conversations import parsed
from shardgen.inputs.files import InputFile
from shardgen.inputs.readers.base import python_values
from shardgen.job.tasks import Work

MAX_CACHED_ROWS = 10_000


class Seeds:
    """Reads the ids of the whole job, so that every worker and every resume finds the same rows to be repeats."""

    def __init__(self, work: Work) -> None:
        self._work, tables = work, work.resumed.tables
        sources = [source for source in tables if work.manifest.files[source].is_counted]
        sources.sort(key=lambda source: work.manifest.files[source].shards[0].number)
        stamps = ascii(
            [work.columns.id, work.columns.fields, *((source, tables[source].entry.stamp) for source in sources)]
        )
        fact = f"repeated ids {hashlib.sha256(stamps.encode()).hexdigest()[:32]}"
        if not (found := work.cache.get(fact)):
            found = self._repeats(sources)
            if sum(map(len, found.values())) <= MAX_CACHED_ROWS:
                work.cache.add(fact, found)
        self._rows = {source: set(rows) for source, rows in found.items() if rows}

    def of(self, values: Mapping[str, pa.Array], index: int, file: InputFile) -> str:
        """`values` are the result columns of a batch."""
        id, source, row = (python_values(values[name].slice(index, 1))[0] for name in ("id", "source", "row"))
        # To know a tar's keys, it would have to be read.
        may_repeat = row in self._rows.get(source, ()) or (
            not file.is_counted and self._work.columns.rules.seeds_by_place
        )
        return f"{source}:{row}" if id is None else f"{id} {source}:{row}" if may_repeat else str(id)

    def _repeats(self, sources: list[str]) -> dict[str, list[int]]:
        """By source: the rows whose id and text an earlier row has."""
        hashes = [np.fromiter(self._hashes(self._work.open(source)), np.int64) for source in sources]
        is_repeat = np.ones(sum(map(len, hashes)), bool)
        is_repeat[np.unique(np.concatenate([np.empty(0, np.int64), *hashes]), return_index=True)[1]] = False
        parts = np.split(is_repeat, np.cumsum(list(map(len, hashes)), dtype=int))
        found = {source: np.flatnonzero(part).tolist() for source, part in zip(sources, parts, strict=False)}
        return {"": []} | {source: rows for source, rows in found.items() if rows}  # never empty, for the cache

    def _hashes(self, file: InputFile) -> Iterator[int]:
        columns = self._work.columns.for_file(file)
        if columns.id not in file.schema.names or not file.rows:
            return
        in_templates = [name for name in columns.in_templates if name in file.schema.names]
        texts = in_templates if columns.has_templates else columns.present(file.schema, "prompt", "messages")
        names = list(dict.fromkeys([columns.id, *texts]))
        for first, batch in file.batches([name for name in names if name not in file.partition]):
            for row, (id, *asked) in enumerate(
                zip(*(python_values(batch[name]) for name in names), strict=True), first
            ):
                yield hash((f"{file.source}:{row}" if id is None else str(id), _words(asked)))


def _words(value: Any) -> str:
    """A prompt is the same text whether a column has it plain, in messages, or in those as JSON."""
    if isinstance(value := parsed(value), dict):
        return _words([value.get(key) for key in ("content", "value", "text")])
    return "".join(map(_words, value)) if isinstance(value, list) else value.strip() if isinstance(value, str) else ""
