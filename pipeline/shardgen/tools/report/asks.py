"""A job's asks as the report sees them, and their columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardgen.outputs.answers import column_of
from shardgen.tools.published import PublishedResults

# Without a name, these describe a row's worst ask, and not its first.
OF_THE_WORST = ("status", "error", "cause")


@dataclass(frozen=True)
class Ask:
    name: str
    is_first: bool = True
    choices: Sequence[str] = ()  # as answers have them
    is_json: bool = False
    pool: Sequence[str] = ()
    role: str = ""  # in words: how it hangs together with the other steps

    def column(self, column: str, present: Collection[str]) -> str | None:
        """Earlier releases had some columns only without a name, for the first ask."""
        if (own := column_of(column, self.name)) in present:
            return own
        return column if self.is_first and column in present and column not in OF_THE_WORST else None

    def values(self, batch: pa.RecordBatch, column: str) -> list[Any]:
        """All None if the job has no such column."""
        name = self.column(column, batch.schema.names)
        return list(batch[name].to_pylist()) if name else [None] * batch.num_rows


def asks_of(published: PublishedResults) -> list[Ask]:
    """Each comes after those that it needs."""
    job, order = published.job, [step.name for step in published.columns.graph.in_order]
    asks, pool = list[Ask](), job.settings.get("prompt_pool") or ()
    for name, own in job.asks.items():
        # An ask's choice or schema replaces both of the job's.
        form = own if own.get("choice") is not None or own.get("json_schema") is not None else {**job.settings, **own}
        prefix = own.get("answer_prefix", job.settings.get("answer_prefix")) or ""
        choices = [(prefix + choice).strip() for choice in form.get("choice") or ()]
        asks.append(Ask(name, not asks, choices, form.get("json_schema") is not None, pool, _role(own)))
    return sorted(asks, key=lambda ask: order.index(ask.name))


def columns_of(asks: Sequence[Ask], columns: Sequence[str], schema: pa.Schema, plain: Sequence[str]) -> list[str]:
    """Those that the job has, of each ask's `columns` and of the `plain` ones."""
    wanted = [*plain, *(ask.column(column, schema.names) for ask in asks for column in columns)]
    return [name for name in schema.names if name in wanted]


def _role(own: Mapping[str, Any]) -> str:
    words = {"follows": "follows {}", "when": "only when {}", "redo": "a failed check redoes {}"}
    parts = [text.format(own[key]) for key, text in words.items() if own.get(key)]
    return "; ".join(parts + ["without the media"] * (own.get("media") is False))
