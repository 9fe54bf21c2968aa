"""The text that an export writes for a row, as a sidecar or a tar's member."""

import re
from collections.abc import Mapping
from typing import Any

from shardgen.errors import BadJobError, InvalidRowError, suggestion
from shardgen.inputs.steps import StepGraph
from shardgen.inputs.template import Template
from shardgen.media.modalities import media_kind
from shardgen.outputs.answers import column_of
from shardgen.tools.export.base import ExportOptions
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import WORST_FIRST
from shardgen.values import parse_extension

NO_TEXT = "rows were left out, as they have no text, or lack a value for --text-template"


class ExportText:
    def __init__(self, published: PublishedResults, options: ExportOptions) -> None:
        schema, self._statuses = published.schema, options.statuses
        self.options = [options.extension or "txt", options.text_template or "{generated_text}", *options.remove]
        try:
            self.extension = parse_extension(self.options[0])
        except ValueError as error:
            raise BadJobError(f"--extension {error}") from None
        if media_kind(f"a.{self.extension}"):
            raise BadJobError(f"--extension {self.extension} would overwrite media")
        self._schema, self._template = schema, Template(self.options[1], "--text-template")
        self.columns = self._template.columns
        for name in set(self.columns) - set(schema.names):
            hint = suggestion(name, schema.names) or f"; they have {', '.join(schema.names)}"
            raise BadJobError(f"the results have no column {name:.80} (--text-template){hint}")
        try:
            self._patterns = list(map(re.compile, options.remove))
        except re.error as error:
            raise BadJobError(f"--remove {error.pattern!s} is not a regular expression: {error}") from None
        # A row's own status is its worst answer's, or its worst sample's. The text of a column is only one of those.
        names = list(published.job.asks)
        used = [name for name in names if name and any(column.endswith(f"_{name}") for column in self.columns)]
        is_first_used = not used or {"generated_text", "reasoning"} & set(self.columns)
        judged = dict.fromkeys([names[0], *used] if is_first_used else used)
        self._verdicts = [column_of("status", name) for name in _judges_and_their_needs(published)]
        self._judged = [(column_of("status", name), column_of("samples", name)) for name in judged]
        self.needed = list(
            dict.fromkeys(
                [*self.columns, *self._verdicts, *(n for pair in self._judged for n in pair if n in schema.names)]
            )
        )

    def is_wanted(self, row: Mapping[str, Any]) -> bool:
        """By the answers that the template uses. `row` has the `needed` columns."""
        own = (row[samples][0]["status"] if row.get(samples) else row[status] for status, samples in self._judged)
        # What a judge has turned down, or never got to see, is not ok whatever its own status.
        verdicts = (row[name] for name in self._verdicts)
        return min([*own, *verdicts], key=WORST_FIRST.index) in self._statuses

    def of(self, row: Mapping[str, Any]) -> str | None:
        values = {name: self._cut(row[name]) if name.startswith("generated_") else row[name] for name in self.columns}
        # An answer that is empty, and was asked for by its status, is written as it is.
        if self.options[1:] == ["{generated_text}"]:
            return values["generated_text"]
        try:
            return self._template.fill(values, self._schema)
        except (InvalidRowError, UnicodeError):
            return None

    def _cut(self, answer: str | None) -> str | None:
        for pattern in self._patterns:
            answer = answer and pattern.sub("", answer).strip()
        return answer


def _judges_and_their_needs(published: PublishedResults) -> list[str]:
    """A judge that lacked an answer is only skipped, so the statuses of all that it needs count too."""
    found = {name for name, ask in published.job.asks.items() if ask.keys() & {"redo", "require"}}
    for step in reversed(StepGraph(published.job.settings).in_order) if found else ():
        found |= step.needs if step.name in found else set()
    return sorted(found)
