"""One pass over the results: totals from every row, and a sample of rows to show."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.causes import CauseCounts
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.answers import column_of
from shardgen.outputs.results import read_causes, read_reads
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import FAILED, STATUSES
from shardgen.types.media import FileRead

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
READ_COLUMNS = ("generated_text", "status", "choice_probs", "samples", "logprob", "prompt_tokens", "completion_tokens")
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
class Overview:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: dict[str, Counter[int]] = field(
        default_factory=lambda: {"prompt_tokens": Counter(), "completion_tokens": Counter()}
    )
    causes: CauseCounts = field(default_factory=CauseCounts)
    cards: list[Card] = field(default_factory=list)  # failures first


def read_overview(published: PublishedResults) -> Overview:
    job, overview, doubtful = published.job, Overview(), list[tuple[float, int, int, Card]]()
    choices = {name: ask.get("choice") or job.settings.get("choice") or () for name, ask in job.asks.items()}
    wanted = [*TEXTS, "row", *(column_of(column, name) for name in ("", *choices) for column in READ_COLUMNS)]
    names = [name for name in dict.fromkeys(wanted) if name in published.schema.names]
    drawn: dict[str, list[tuple[int, int, int, Card]]] = {status: [] for status in STATUSES}  # heaps, by random key
    for number, saved in enumerate(published.saved):
        causes, reads = read_causes(saved), dict(read_reads(saved))
        for first, batch in read_batches(*saved.file, names):
            statuses = batch["status"].to_pylist()
            overview.counts.update(statuses)
            for name, counts in overview.lengths.items():
                lengths = np.sum([_tokens(batch, name, ask, not at) for at, ask in enumerate(choices)], 0)
                counts.update(lengths[lengths > 0].tolist())
            for row, error in enumerate(batch["error"].to_pylist(), first):
                if error:
                    overview.causes.add(causes.get(row), error)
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
        kept = heapq.nlargest(MAX_CARDS - len(overview.cards), drawn[status], key=lambda entry: entry[:3])
        overview.cards += [entry[3] for entry in sorted(kept, key=lambda entry: entry[1:3])]
    return overview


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


def _tokens(batch: pa.RecordBatch, column: str, ask: str, is_first: bool) -> Any:
    """Of one ask, with all of its samples. Earlier releases counted only the first ask's."""
    names = batch.schema.names
    if column_of(column, ask) not in names and not is_first:
        return np.zeros(len(batch), int)
    counts = np.asarray(batch[column_of(column, ask) if column_of(column, ask) in names else column])
    if column == "completion_tokens" and (samples := column_of("samples", ask)) in names:
        return counts + np.array([sum(one[column] for one in (row or [])[1:]) for row in batch[samples].to_pylist()])
    return counts


def _values(batch: pa.RecordBatch, index: int, choices: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`choices` are by ask."""
    values: dict[str, Any] = batch.slice(index, 1).to_pylist()[0]
    answers = []
    for name, texts in choices.items():
        shares = zip(values.get(column_of("choice_probs", name)) or (), texts, strict=False)
        others = (values.get(column_of("samples", name)) or [])[1:SHOWN_SAMPLES]
        answers.append(
            {
                "name": name,
                "text": clipped(values[column_of("generated_text", name)]),
                "status": values[column_of("status", name)],
                "choices": heapq.nlargest(SHOWN_CHOICES, shares),
                "other_samples": [(sample["status"], clipped(sample["text"])) for sample in others],
            }
        )
    kept = {name: values[name] for name in ("row", "status")}
    return kept | {name: clipped(values.get(name)) for name in TEXTS} | {"answers": answers}
