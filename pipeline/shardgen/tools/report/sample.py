"""Choosing the rows to show. A row's draw depends only on its place, so jobs on the same rows draw the same ones."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import pyarrow as pa
import xxhash

from shardgen.tools.report.asks import Ask
from shardgen.tools.report.places import Place

MAX_CARDS = 1200
# Of each status but ok, and of the rows that took several attempts, so that one kind hides no other.
MAX_CARDS_PER_KIND = 200
# Of the rows that are ok, so many with the lowest mean log probability are always shown.
MAX_DOUBTFUL_CARDS = 200
MAX_SKIPPED_CARDS = 40
# Neighbours are drawn together, as reaching a row's picture may mean reading its row group.
NEIGHBOURS = 8
COLUMNS = ("attempts", "choice_probs", "logprob", "completion_tokens")


class Sample:
    def __init__(self) -> None:
        # By kind of row. Each keeps the highest keys. "any" has every row of a job that is small enough.
        self._heaps = defaultdict[str, list[tuple[float, Place]]](list)
        self._limits = {"any": MAX_CARDS + 1, "ok": MAX_CARDS, "doubtful": MAX_DOUBTFUL_CARDS}
        self._limits["skipped"] = MAX_SKIPPED_CARDS

    def add(self, batch: pa.RecordBatch, asks: Sequence[Ask]) -> None:
        places = zip(batch["source"].to_pylist(), batch["row"].to_pylist(), strict=True)
        attempts = zip(*(ask.values(batch, "attempts") for ask in asks), strict=True)
        rows = zip(places, batch["status"].to_pylist(), mean_logprobs(batch, asks), attempts, strict=True)
        for place, status, score, tries in rows:
            key = xxhash.xxh3_64_intdigest(place[0].encode(), place[1] // NEIGHBOURS)
            self._offer("any", key, place)
            self._offer(status, key, place)
            if status == "ok" and score is not None:
                self._offer("doubtful", -score, place)
            if status == "ok" and max(filter(None, tries), default=1) > 1:
                self._offer("retried", key, place)

    def drawn(self, kind: str) -> list[Place]:
        return [place for _, place in sorted(self._heaps.get(kind, ()), reverse=True)]

    @property
    def special_kinds(self) -> list[str]:
        return sorted(self._heaps.keys() - {"any", "ok", "doubtful"})

    def _offer(self, kind: str, key: float, place: Place) -> None:
        heap = self._heaps[kind]
        if len(heap) < self._limits.get(kind, MAX_CARDS_PER_KIND):
            heapq.heappush(heap, (key, place))
        elif key > heap[0][0]:
            heapq.heapreplace(heap, (key, place))


def chosen(samples: Sequence[Sample]) -> set[Place]:
    """`samples` are of the same rows, one for each job. Good answers get at least half of the room."""
    if len(every := samples[0].drawn("any")) <= MAX_CARDS:
        return set(every)
    doubtful = _in_turns([sample.drawn("doubtful") for sample in samples])[:MAX_DOUBTFUL_CARDS]
    good = doubtful + _in_turns([sample.drawn("ok") for sample in samples])
    special = _in_turns([sample.drawn(kind) for sample in samples for kind in sample.special_kinds])
    ranked = dict.fromkeys(chain(special[: MAX_CARDS // 2], good, special))
    return set(islice(ranked, MAX_CARDS))


def mean_logprobs(batch: pa.RecordBatch, asks: Sequence[Ask]) -> list[Any]:
    """Of the first answer, or else of the first that is a choice, which has only its share among the choices."""
    if asks[0].column("logprob", batch.schema.names) and not asks[0].choices:
        pairs = zip(asks[0].values(batch, "logprob"), asks[0].values(batch, "completion_tokens"), strict=True)
        return [logprob / tokens if logprob is not None and tokens else None for logprob, tokens in pairs]
    for ask in asks:
        if ask.choices:
            return [math.log(max(shares)) if shares else None for shares in ask.values(batch, "choice_probs")]
    return [None] * batch.num_rows


def _in_turns(lists: Sequence[Sequence[Place]]) -> list[Place]:
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*lists)))))
