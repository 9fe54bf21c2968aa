"""One pass over the results: totals from every row, and a sample of rows to show."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.answers import answer_columns, names_in
from shardgen.causes import CauseCounts
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.results import read_causes
from shardgen.records import FAILED, STATUSES
from shardgen.tools.export import PublishedResults

MAX_CARDS = 1200
# Of each status but ok, so that one kind of failure hides neither the others nor the good answers.
MAX_CARDS_PER_FAILURE = 200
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
    prompts: dict[str, str] = field(default_factory=dict)  # of its named answers
    thumbnails: list[str] = field(default_factory=list)  # data URLs


@dataclass
class Sample:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: dict[str, Counter[int]] = field(
        default_factory=lambda: {"prompt_tokens": Counter(), "completion_tokens": Counter()}
    )
    causes: CauseCounts = field(default_factory=CauseCounts)
    cards: list[Card] = field(default_factory=list)  # failures first


def take_sample(published: PublishedResults) -> Sample:
    sample, names = Sample(), [name for name in TEXTS if name in published.schema.names]
    names += [column for name in names_in(published.schema.names) for column in answer_columns(name)]
    drawn: dict[str, list[tuple[int, int, int, Card]]] = {status: [] for status in STATUSES}  # heaps, by random key
    for number, saved in enumerate(published.saved):
        causes = read_causes(saved)
        for first, batch in read_batches(*saved.file, [*names, "row", "status", *sample.lengths]):
            statuses = batch["status"].to_pylist()
            sample.counts.update(statuses)
            for name, counts in sample.lengths.items():
                lengths = np.asarray(batch[name])
                counts.update(lengths[lengths > 0].tolist())
            for row, error in enumerate(batch["error"].to_pylist(), first):
                if error:
                    sample.causes.add(causes.get(row), error)
            for index, status in enumerate(statuses):
                heap, limit = drawn[status], MAX_CARDS if status == "ok" else MAX_CARDS_PER_FAILURE
                key = hash((number, (first + index) // NEIGHBOURS))
                if len(heap) < limit or key > heap[0][0] or published.rows <= MAX_CARDS:
                    card = Card(
                        saved.metadata.source,
                        saved.metadata.start + first + index,
                        _values(batch, index) | {"cause": causes.get(first + index)},
                    )
                    is_full = len(heap) >= limit and published.rows > MAX_CARDS
                    (heapq.heappushpop if is_full else heapq.heappush)(heap, (key, number, card.position, card))
    for status in ORDER:
        kept = heapq.nlargest(MAX_CARDS - len(sample.cards), drawn[status], key=lambda entry: entry[:3])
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
    named = {name: [values[column] for column in answer_columns(name)] for name in names_in(batch.schema.names)}
    answers = [{"name": name, "text": clipped(text), "status": status} for name, (text, status) in named.items()]
    return values | {name: clipped(values.get(name)) for name in TEXTS} | {"answers": answers}
