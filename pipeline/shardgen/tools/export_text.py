"""The text that an export writes for a row, as a sidecar or a tar's member."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError, suggestion
from shardgen.inputs.sources import media_kind
from shardgen.inputs.template import Template
from shardgen.values import parse_extension

NO_TEXT = "rows were left out, as they have no text, or lack a value for --text-template"


class ExportText:
    def __init__(self, schema: pa.Schema, extension: str | None, template: str | None, remove: Sequence[str]) -> None:
        self.options = [extension or "txt", template or "{generated_text}", *remove]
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
            self._patterns = list(map(re.compile, remove))
        except re.error as error:
            raise BadJobError(f"--remove {error.pattern!s} is not a regular expression: {error}") from None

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
