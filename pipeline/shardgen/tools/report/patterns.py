"""What one ask's answers have in common, over all rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shardgen.tools.report.asks import Ask
from shardgen.tools.report.fields import FieldCounts
from shardgen.tools.report.tally import Count, Tally

COLUMNS = ("generated_text", "status", "attempts", "earlier_attempts", "prompt_index")
OPENING_WORDS = 3
# A longer first word is taken for a script without spaces, whose opening is so many characters.
LONGEST_WORD, OPENING_CHARACTERS = 24, 6
MAX_REASONS = 1000


class Patterns:
    def __init__(self, ask: Ask) -> None:
        self.ask, self.statuses, self.attempts = ask, Counter[str](), Counter[int]()
        self.answers = self.words = 0  # of those that have text
        self.redone = 0  # attempts
        self.openings, self.repeats, self.reasons = Tally(), Tally(), Tally(MAX_REASONS)
        self.json = FieldCounts()
        self.by_prompt = defaultdict[int, Counter[str]](Counter)  # statuses, by the index into the pool
        self._labels = dict.fromkeys(ask.choices, 0)

    @property
    def labels(self) -> list[Count]:
        """In the order of the flags, with those that no row has."""
        return [Count(label, rows) for label, rows in self._labels.items()]

    @property
    def attempt_counts(self) -> list[Count]:
        return [Count(str(number), rows) for number, rows in sorted(self.attempts.items())]

    def add(self, batch: pa.RecordBatch) -> None:
        texts, statuses, attempts, earlier, indices = (self.ask.values(batch, column) for column in COLUMNS)
        self.statuses.update(statuses)
        self.attempts.update(filter(None, attempts))
        self.reasons.update(reasons := [reason_for(one) for row in earlier if row for one in row])
        self.redone += len(reasons)
        for index, status in zip(indices, statuses, strict=True):
            if index is not None and 0 <= index < len(self.ask.pool):
                self.by_prompt[index][status] += 1
        # An empty answer may have text: its prefix, or the likeliest of choices that the model would not give.
        written = [text for text, status in zip(texts, statuses, strict=True) if text and status != "empty"]
        self.answers += len(written)
        if self.ask.choices:
            for label, rows in Counter(written).items():
                self._labels[label] = self._labels.get(label, 0) + rows
            return
        self.repeats.update(written)
        if self.ask.is_json:
            self.json.add(text for text, status in zip(texts, statuses, strict=True) if text and status == "ok")
        else:
            split = [text.split() for text in written]
            self.words += sum(map(len, split))
            self.openings.update(_opening(words) for words in split if words)


def reason_for(attempt: Mapping[str, Any]) -> str:
    """Why an earlier attempt was not the last."""
    return str(attempt["error"] or ("another step was not ok" if attempt["status"] == "ok" else attempt["status"]))


def _opening(words: list[str]) -> str:
    return words[0][:OPENING_CHARACTERS] if len(words[0]) > LONGEST_WORD else " ".join(words[:OPENING_WORDS])
