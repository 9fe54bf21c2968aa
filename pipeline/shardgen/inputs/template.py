"""`--prompt-template`: text with {column} in it. Nothing in it, or in a row's values, is ever evaluated."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.readers.base import LABELS
from shardgen.types.conversation import FilledTemplate

BRACES_HINT = "write {{ and }} for braces that are text"


class Template:
    def __init__(self, text: str, setting: str = "prompt_template (--prompt-template)") -> None:
        self._texts, self._slots = [""], list[str]()  # a text before, between and after the slots
        for index, piece in enumerate(re.split(r"(\{\{|\}\}|\{[^{}]+\}|[{}])", text)):
            if index % 2 == 0 or piece in ("{{", "}}"):
                self._texts[-1] += piece[0] if index % 2 else piece
            elif len(piece) == 1:
                raise BadJobError(f"{setting} has a lone {piece}; {BRACES_HINT}")
            else:
                self._slots.append(piece[1:-1].strip())
                self._texts.append("")
        self.columns = list(dict.fromkeys(slot.removesuffix("?") for slot in self._slots))
        self.required = {slot for slot in self._slots if not slot.endswith("?")}

    @classmethod
    def literal(cls, text: str) -> "Template":
        return cls(text.replace("{", "{{").replace("}", "}}"))

    def fill(self, row: Mapping[str, Any], schema: pa.Schema) -> FilledTemplate:
        pieces = self._texts[:1]
        for slot, text in zip(self._slots, self._texts[1:], strict=True):
            name = slot.removesuffix("?")
            value = _as_text(_as_meant(row[name], schema.field(name))) if name in row else ""
            if name == slot and not value.strip():
                raise InvalidRowError(
                    "missing_value", f"the row has no {name} for the template; write {{{name}?}} to allow that"
                )
            pieces += [value, text]
        filled = FilledTemplate("".join(pieces))
        filled.pieces = pieces
        return filled


def _as_meant(value: Any, field: pa.Field) -> Any:
    if isinstance(value, int) and field.metadata and LABELS in field.metadata:
        names = _labels(field.metadata[LABELS])
        return names[value] if 0 <= value < len(names) else None
    if isinstance(value, float) and value == value:  # pandas turns whole numbers with a gap into floats
        return str(np.float32(value) if field.type == pa.float32() else value).removesuffix(".0")
    return value


_labels = lru_cache(maxsize=8)(json.loads)


def _as_text(value: Any) -> str:
    if value is None or value != value:  # pandas writes a missing number as NaN
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_as_text)
    return value.decode() if isinstance(value, bytes) else str(value)
