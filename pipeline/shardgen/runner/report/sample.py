"""One pass over the results: totals from every row, and a sample of rows to show."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.records import FAILED, STATUSES
from shardgen.runner.tally import Causes
from shardgen.storage.export import Published
from shardgen.storage.readers.parquet import read_batches

MOST_CARDS = 1200
# Of each status but ok, so that one kind of failure hides neither the others nor the good answers.
MOST_OF_A_FAILURE = 200
# Neighbours are drawn together, as reaching a row's picture may mean reading its row group.
NEIGHBOURS = 8
LONGEST_TEXT = 3000
ORDER = (*FAILED, "empty", "truncated", "ok")
TEXTS = ("id", "source", "generated_text", "reasoning", "error", "input_prompt")


@dataclass
class Card:
    shard_source: str
    position: int  # among that source's rows
    values: dict[str, Any]
    prompt: str = ""
    thumbnails: list[str] = field(default_factory=list)  # data URLs


@dataclass
class Sample:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: dict[str, Counter[int]] = field(
        default_factory=lambda: {"prompt_tokens": Counter(), "completion_tokens": Counter()}
    )
    causes: Causes = field(default_factory=Causes)
    cards: list[Card] = field(default_factory=list)  # failures first


def take_sample(published: Published) -> Sample:
    sample, names = Sample(), [name for name in TEXTS if name in published.schema.names]
    drawn: dict[str, list[tuple[int, int, int, Card]]] = {status: [] for status in STATUSES}  # heaps, by lot
    for number, saved in enumerate(published.saved):
        for first, batch in read_batches(*saved.file, [*names, "row", "status", *sample.lengths]):
            statuses = batch["status"].to_pylist()
            sample.counts.update(statuses)
            for name, counts in sample.lengths.items():
                lengths = np.asarray(batch[name])
                counts.update(lengths[lengths > 0].tolist())
            for error, count in Counter(batch["error"].drop_null().to_pylist()).items():
                sample.causes.add(error, count)
            for index, status in enumerate(statuses):
                heap, most = drawn[status], MOST_CARDS if status == "ok" else MOST_OF_A_FAILURE
                lot = hash((number, (first + index) // NEIGHBOURS))
                if len(heap) < most or lot > heap[0][0] or published.rows <= MOST_CARDS:
                    card = Card(saved.receipt.source, saved.receipt.start + first + index, _values(batch, index))
                    is_full = len(heap) >= most and published.rows > MOST_CARDS
                    (heapq.heappushpop if is_full else heapq.heappush)(heap, (lot, number, card.position, card))
    for status in ORDER:
        kept = heapq.nlargest(MOST_CARDS - len(sample.cards), drawn[status], key=lambda entry: entry[:3])
        sample.cards += [entry[3] for entry in sorted(kept, key=lambda entry: entry[1:3])]
    return sample


def clipped(value: Any) -> str:
    text = "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return (
        text
        if len(text) <= LONGEST_TEXT
        else f"{text[:LONGEST_TEXT]} [and {len(text) - LONGEST_TEXT:,} more characters]"
    )


def _values(batch: pa.RecordBatch, index: int) -> dict[str, Any]:
    values: dict[str, Any] = batch.slice(index, 1).to_pylist()[0]
    return values | {name: clipped(values.get(name)) for name in TEXTS}
