"""The rows that are shown, as each job answered them."""

import heapq
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.errors import shown
from shardgen.inputs.readers.parquet import read_batches
from shardgen.outputs.answers import PART_TYPES, PARTS
from shardgen.outputs.results import SavedFile, read_causes, read_reads
from shardgen.tools.published import PublishedResults
from shardgen.tools.report.asks import Ask, asks_of, columns_of
from shardgen.tools.report.media import ShownMedia, link_to
from shardgen.tools.report.patterns import reason_for
from shardgen.tools.report.places import Place, different_input, mask_of
from shardgen.tools.report.sample import mean_logprobs
from shardgen.types.answer import DONE, WORST_FIRST, Status
from shardgen.types.media import FileRead
from shardgen.types.parts import Part

SHOWN_CHOICES, SHOWN_SAMPLES, SHOWN_ATTEMPTS = 5, 8, 8
LONGEST_TEXT = 3000
# Of each status that is a failure, so many rows lead the page. More would push the answers off the first screen.
LEADING_FAILURES = 1
COLUMNS = ("generated_text", "status", "error", "reasoning", "choice_probs", "samples", "logprob", "completion_tokens")
STEP_COLUMNS = ("cause", "attempts", "earlier_attempts", "prompt_index")
PLAIN_COLUMNS = ("id", "source", "row", "status", "error", "input_prompt")
# These causes come with no error.
SKIPS = {
    "when": "its condition is false",
    "needs_answer": "it needs a skipped answer",
    "blank": "it is blank or silent",
    "no_pages": "it has none of the pages of --pages",
}
# The page shows about so many parts in all, and of each row at least and at most the other two.
SHOWN_PARTS, LEAST_PARTS, MOST_PARTS = 400, 3, 100


@dataclass
class ShownPart:
    part: Part
    status: Status
    answers: list[dict[str, Any]]
    thumbnail: str = ""


@dataclass
class Card:
    """One job's result for a row."""

    shard_source: str
    position: int  # among that source's rows
    values: dict[str, Any]
    source: str
    reads: Sequence[FileRead]
    prompt: str = ""
    prompts: dict[str, str] = field(default_factory=dict)  # of its named answers
    media: dict[Hashable, ShownMedia] = field(default_factory=dict)  # shared by the row's cards
    parts: list[ShownPart] = field(default_factory=list)
    part_counts: Counter[str] = field(default_factory=Counter)  # of all its parts, by status


@dataclass
class ShownRow:
    number: int  # in the first job's order
    cards: Sequence[Card]  # one for each job

    @property
    def statuses(self) -> list[Status]:
        """The worst comes first."""
        return sorted({card.values["status"] for card in self.cards}, key=WORST_FIRST.index)

    @property
    def mean_logprob(self) -> float | None:
        scores = (card.values["mean_logprob"] for card in self.cards)
        return min((score for score in scores if score is not None), default=None)

    @property
    def marks(self) -> list[str]:
        """What the page can filter by, beside the status."""
        answers = [answer for card in self.cards for answer in card.values["answers"]]
        texts = {tuple(answer["text"] for answer in card.values["answers"]) for card in self.cards}
        marks = ["answers differ"] * (len(texts) > 1)
        marks += ["asked again" for answer in answers if answer["attempts"] > 1 or answer["earlier_attempts"]]
        marks += [f"{one['name'] or 'label'}: {one['text']}" for one in answers if one["choices"] and one["text"]]
        return list(dict.fromkeys(marks))


def read_rows(jobs: Sequence[PublishedResults], places: Collection[Place]) -> list[ShownRow]:
    """In the page's order: an example of each failure, then the input's order, and skipped rows last."""
    by_job = [_read_cards(published, places) for published in jobs]
    rows = [ShownRow(number, [cards[place] for cards in by_job]) for number, place in enumerate(by_job[0])]
    for row in rows:
        for published, card in zip(jobs[1:], row.cards[1:], strict=True):
            _require_same(jobs[0], row.cards[0], published, card)
            card.media = row.cards[0].media
    seen, ranks = Counter[str](), {}
    for row in rows:
        seen[status := row.statuses[0]] += 1
        is_ranked = status == "skipped" or (status not in DONE and seen[status] <= LEADING_FAILURES)
        ranks[row.number] = WORST_FIRST.index(status if is_ranked else "ok")
    return sorted(rows, key=lambda row: ranks[row.number])


def clipped(value: Any) -> str:
    text = "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return (
        text
        if len(text) <= LONGEST_TEXT
        else f"{text[:LONGEST_TEXT]} [and {len(text) - LONGEST_TEXT:,} more characters]"
    )


def _read_cards(published: PublishedResults, places: Collection[Place]) -> dict[Place, Card]:
    asks, cards, spans = asks_of(published), {}, defaultdict[str, list[range]](list)
    names = columns_of(asks, (*COLUMNS, *STEP_COLUMNS), published.schema, (*PLAIN_COLUMNS, PARTS))
    most_parts = min(MOST_PARTS, max(LEAST_PARTS, SHOWN_PARTS // max(1, len(places))))
    for source, row in sorted(places):
        spans[source].append(range(row, row + 1))
    for saved in published.saved:
        if not (indices := set(np.flatnonzero(mask_of(published, saved, spans)).tolist())):
            continue
        causes, reads = read_causes(saved), {index: own for index, own in read_reads(saved) if index in indices}
        for index, one in _rows_at(saved, indices, names):
            values, source = _values(one, asks) | {"cause": causes.get(index)}, one["source"][0].as_py()
            card = Card(saved.metadata.source, saved.metadata.start + index, values, source, reads.get(index, ()))
            if PARTS in names and one[PARTS][0].is_valid:
                _add_parts(card, one[PARTS][0].values, asks, most_parts)
            cards[source, one["row"][0].as_py()] = card
    return cards


def _add_parts(card: Card, parts: pa.StructArray, asks: Sequence[Ask], most: int) -> None:
    """Up to half are those that are not ok, and the others are the first."""
    table = pa.RecordBatch.from_struct_array(parts).rename_columns({"text": "generated_text"})
    card.part_counts = Counter(statuses := table["status"].to_pylist())
    not_ok = [index for index, status in enumerate(statuses) if status not in DONE][: (most + 1) // 2]
    for index in sorted(list(dict.fromkeys([*not_ok, *range(len(table))]))[:most]):
        one = table.slice(index, 1)
        part = Part(*(one[name][0].as_py() for name in PART_TYPES))
        card.parts.append(ShownPart(part, statuses[index], [_answer(one, ask, "") for ask in asks]))


def _rows_at(saved: SavedFile, indices: Collection[int], names: list[str]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The cursor lets the reader pass over the row groups that have none of them."""
    wanted = deque([*sorted(indices), saved.metadata.rows])
    for first, batch in read_batches(*saved.file, names, lambda: wanted[0]):
        while wanted[0] < first + len(batch):
            index = wanted.popleft()
            yield index, batch.slice(index - first, 1)


def _require_same(first_job: PublishedResults, first: Card, job: PublishedResults, card: Card) -> None:
    """Equal tables may name pictures that differ, and a tar that was read in part is known only by its size."""
    has_same_ids = first_job.job.settings.get("id_column") == job.job.settings.get("id_column")
    if has_same_ids and first.values["id"] != card.values["id"]:
        raise different_input(first_job, job, card.source)
    digests = {(read.path, tuple(read.blocks)): read.digest for read in first.reads if read.kind != "sidecar"}
    for read in card.reads:
        if digests.get((read.path, tuple(read.blocks)), read.digest) != read.digest:
            raise different_input(first_job, job, read.path)


def _values(row: pa.RecordBatch, asks: Sequence[Ask]) -> dict[str, Any]:
    plain = {name: row[name][0].as_py() for name in PLAIN_COLUMNS if name in row.schema.names}
    values: dict[str, Any] = {name: clipped(plain.get(name)) for name in ("status", "error", "input_prompt")}
    values |= {name: _name(clipped(plain[name])) for name in ("id", "source")}
    values["prompt_index"] = asks[0].values(row, "prompt_index")[0]
    answers = [_answer(row, ask, values["error"]) for ask in asks]
    return values | {"row": plain["row"], "mean_logprob": mean_logprobs(row, asks)[0], "answers": answers}


def _name(text: str) -> str:
    """An id is often its picture's URL."""
    return link_to(text) or shown(text) if re.match(r"\s*https?://", text, re.IGNORECASE) else text


def _answer(row: pa.RecordBatch, ask: Ask, row_error: str) -> dict[str, Any]:
    own = {column: ask.values(row, column)[0] for column in (*COLUMNS, *STEP_COLUMNS)}
    earlier, error = list(enumerate(own["earlier_attempts"] or (), 1)), clipped(own["error"])
    return {
        "name": ask.name,
        "text": clipped(own["generated_text"]),
        "status": own["status"],
        "error": ("" if row_error.endswith(error) else error) if error else SKIPS.get(own["cause"], ""),
        "reasoning": clipped(own["reasoning"]),
        "choices": heapq.nlargest(SHOWN_CHOICES, zip(own["choice_probs"] or (), ask.choices, strict=False)),
        "other_samples": [(one["status"], clipped(one["text"])) for one in (own["samples"] or [])[1:SHOWN_SAMPLES]],
        "attempts": own["attempts"] or 0,
        "earlier_attempts": [
            (number, one["status"], clipped(one["text"]), clipped(reason_for(one)))
            for number, one in earlier[-SHOWN_ATTEMPTS:]
        ],
    }
