"""One pass over a job's results, for its totals and for the draw of rows to show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.causes import Cause, CauseCounts
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.results import read_causes
from shardgen.tools.published import PublishedResults
from shardgen.tools.report import patterns, sample
from shardgen.tools.report.asks import Ask, asks_of, columns_of
from shardgen.tools.report.places import Spans, mask_of
from shardgen.types.answer import DONE

LENGTHS = ("prompt_tokens", "completion_tokens")
COLUMNS = (*LENGTHS, "samples", *patterns.COLUMNS, *sample.COLUMNS)


class Overview:
    def __init__(self, asks: Sequence[Ask]) -> None:
        self.asks, self.counts, self.causes = asks, Counter[str](), CauseCounts()
        self.lengths = {name: Counter[int]() for name in LENGTHS}
        self.patterns, self.sample = list(map(patterns.Patterns, asks)), sample.Sample()

    @property
    def rows(self) -> int:
        return self.counts.total()

    def tokens(self, name: str) -> int:
        return sum(length * rows for length, rows in self.lengths[name].items())

    def add(self, batch: pa.RecordBatch, causes: Mapping[int, Cause], rows: Sequence[int]) -> None:
        """`rows` has each row's key in `causes`."""
        self.counts.update(statuses := batch["status"].to_pylist())
        for name, counts in self.lengths.items():
            lengths = np.sum([_tokens(batch, name, ask) for ask in self.asks], 0)
            counts.update(lengths[lengths > 0].tolist())
        for row, status, error in zip(rows, statuses, batch["error"].to_pylist(), strict=True):
            if error and status not in DONE:
                self.causes.add(causes.get(row), error)
        for of_ask in self.patterns:
            of_ask.add(batch)
        self.sample.add(batch, self.asks)


def read_overview(published: PublishedResults, spans: Spans | None) -> Overview:
    """Of the rows among `spans`, or with None, of all."""
    overview = Overview(asks_of(published))
    names = columns_of(overview.asks, COLUMNS, published.schema, ("source", "row", "status", "error"))
    for saved in published.saved:
        if (mask := mask_of(published, saved, spans)).any():
            causes = read_causes(saved)
            for first, batch in read_batches(*saved.file, names):
                if len(kept := np.flatnonzero(mask[first : first + len(batch)])):
                    overview.add(
                        batch if len(kept) == len(batch) else batch.take(kept), causes, (first + kept).tolist()
                    )
    return overview


def _tokens(batch: pa.RecordBatch, column: str, ask: Ask) -> Any:
    """Of one ask, with all of its samples."""
    counts = np.array([count or 0 for count in ask.values(batch, column)])
    if column == "completion_tokens" and ask.column("samples", batch.schema.names):
        return counts + [sum(one[column] for one in (row or [])[1:]) for row in ask.values(batch, "samples")]
    return counts
