"""Counting the values of each field of JSON answers."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardgen.tools.report.tally import LONGEST_VALUE, Tally

# A schema may leave the keys to the model.
MAX_FIELDS = 40
CAPACITY = 2000
LARGEST_NUMBER = 1e200


@dataclass
class Field:
    rows: int = 0  # in which it has a value
    values: Tally = field(default_factory=lambda: Tally(CAPACITY))
    numbers: int = 0
    total: float = 0
    least: float = math.inf
    most: float = -math.inf


class FieldCounts:
    """It reads the answers' text, as that has one form for every schema and in the results of every release."""

    def __init__(self) -> None:
        self.answers = 0
        self.fields: dict[str, Field] = {}  # by a path such as `people[].age`
        self.has_more = False

    def add(self, texts: Iterable[str]) -> None:
        found = defaultdict[str, list[str]](list)
        for text in texts:
            try:
                leaves = list(_leaves(json.loads(text), ""))
            except (ValueError, RecursionError):
                continue
            self.answers += 1
            own = defaultdict[str, dict[str, None]](dict)  # a value that a list repeats counts once
            for path, value in leaves:
                if counted := self._field(path):
                    own[path][value if isinstance(value, str) else str(value).lower()] = None
                    if type(value) in (int, float) and abs(value) < LARGEST_NUMBER:
                        counted.numbers, counted.total = counted.numbers + 1, counted.total + value
                        counted.least, counted.most = min(counted.least, value), max(counted.most, value)
            for path, values in own.items():
                self.fields[path].rows += 1
                found[path] += values
        for path, shown in found.items():
            self.fields[path].values.update(shown)

    def _field(self, path: str) -> Field | None:
        if path not in self.fields:
            if len(self.fields) < MAX_FIELDS:
                self.fields[path] = Field()
            else:
                self.has_more = True
        return self.fields.get(path)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, f"{path}[]")
    elif value is not None:
        yield path[:LONGEST_VALUE], value
