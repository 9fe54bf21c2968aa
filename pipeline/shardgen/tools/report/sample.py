"""One pass over the results: totals from every row, and a sample of rows to show."""

import heapq
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.answers import answer_columns, names_in
from shardgen.causes import CauseCounts
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.results import read_causes, read_reads
from shardgen.records import FAILED, STATUSES, FileRead
from shardgen.tools.export import PublishedResults

MAX_CARDS = 1200
# Of each status but ok, so that one kind of failure hides neither the others nor the good answers.
MAX_CARDS_PER_FAILURE = 200
# Of the rows that are ok, so many with the lowest mean log probability are always shown.
MAX_DOUBTFUL_CARDS = 200
SHOWN_CHOICES, SHOWN_SAMPLES = 5, 8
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
    source: str
    reads: Sequence[FileRead]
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
    extras = [f"{field}{suffix}" for field in ("choice_probs", "samples") for suffix in _suffixes(published.schema)]
    names += [name for name in (*extras, "logprob") if name in published.schema.names]
    choices, doubtful = _choices(published.job.settings), list[tuple[float, int, int, Card]]()
    drawn: dict[str, list[tuple[int, int, int, Card]]] = {status: [] for status in STATUSES}  # heaps, by random key
    for number, saved in enumerate(published.saved):
        causes, reads = read_causes(saved), dict(read_reads(saved))
        for first, batch in read_batches(*saved.file, [*names, "row", "status", *sample.lengths]):
            statuses = batch["status"].to_pylist()
            sample.counts.update(statuses)
            for name, counts in sample.lengths.items():
                lengths = np.asarray(batch[name])
                counts.update(lengths[lengths > 0].tolist())
            for row, error in enumerate(batch["error"].to_pylist(), first):
                if error:
                    sample.causes.add(causes.get(row), error)
            for index, (status, score) in enumerate(zip(statuses, _mean_logprobs(batch), strict=True)):
                heap, limit = drawn[status], MAX_CARDS if status == "ok" else MAX_CARDS_PER_FAILURE
                key = hash((number, (first + index) // NEIGHBOURS))
                is_drawn = len(heap) < limit or key > heap[0][0] or published.rows <= MAX_CARDS
                is_doubtful = status == "ok" and score is not None
                is_doubtful = is_doubtful and (len(doubtful) < MAX_DOUBTFUL_CARDS or -score > doubtful[0][0])
                if is_drawn or is_doubtful:
                    card = Card(
                        saved.metadata.source,
                        saved.metadata.start + first + index,
                        _values(batch, index, choices) | {"cause": causes.get(first + index), "mean_logprob": score},
                        batch["source"][index].as_py(),
                        reads.get(first + index, ()),
                    )
                if is_doubtful:
                    is_full = len(doubtful) >= MAX_DOUBTFUL_CARDS
                    (heapq.heappushpop if is_full else heapq.heappush)(doubtful, (-score, number, card.position, card))
                if is_drawn:
                    is_full = len(heap) >= limit and published.rows > MAX_CARDS
                    (heapq.heappushpop if is_full else heapq.heappush)(heap, (key, number, card.position, card))
    always = {entry[1:3]: (2**63, *entry[1:]) for entry in doubtful}
    drawn["ok"] = [entry for entry in drawn["ok"] if entry[1:3] not in always] + list(always.values())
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


def _mean_logprobs(batch: pa.RecordBatch) -> list[Any]:
    """Of the first answer, or else of the first that is a choice, which has only its share among the choices."""
    if "logprob" in batch.schema.names and "choice_probs" not in batch.schema.names:
        pairs = zip(batch["logprob"].to_pylist(), batch["completion_tokens"].to_pylist(), strict=True)
        return [None if logprob is None else logprob / tokens for logprob, tokens in pairs]
    for name in batch.schema.names:
        if name.startswith("choice_probs"):
            return [shares and math.log(max(shares)) for shares in batch[name].to_pylist()]
    return [None] * batch.num_rows


def _suffixes(schema: pa.Schema) -> list[str]:
    """What each answer's columns end in."""
    return ["", *(f"_{name}" for name in names_in(schema.names))]


def _choices(settings: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """By suffix."""
    asks, default = json.loads(settings.get("ask") or "{}"), settings.get("choice") or ()
    return {"": default} | {f"_{name}": ask.get("choice") or default for name, ask in asks.items()}


def _values(batch: pa.RecordBatch, index: int, choices: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    values: dict[str, Any] = batch.slice(index, 1).to_pylist()[0]
    answers = []
    for suffix in _suffixes(batch.schema)[1:] or [""]:
        shares = zip(values.get(f"choice_probs{suffix}") or (), choices[suffix], strict=False)
        others = (values.get(f"samples{suffix}") or [])[1:SHOWN_SAMPLES]
        answers.append(
            {
                "name": suffix[1:],
                "text": clipped(values[f"generated{suffix or '_text'}"]),
                "status": values[f"status{suffix}"],
                "choices": heapq.nlargest(SHOWN_CHOICES, shares),
                "other_samples": [(sample["status"], clipped(sample["text"])) for sample in others],
            }
        )
    kept = {name: values[name] for name in ("row", "status")}
    return kept | {name: clipped(values.get(name)) for name in TEXTS} | {"answers": answers}
