"""`--prompt-template`: text with {column} in it. Nothing in it, or in a row's values, is ever evaluated."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.operations import Label
from shardgen.inputs.readers.base import LABELS
from shardgen.types.conversation import AnswerText, FilledTemplate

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
            value = as_slot(as_meant(row.get(name), schema, name))
            if name == slot and not value.strip():
                raise InvalidRowError(
                    "missing_value", f"the row has no {name} for the template; write {{{name}?}} to allow that"
                )
            pieces += [value, text]
        filled = FilledTemplate("".join(pieces))
        filled.pieces = pieces
        return filled


def as_meant(value: Any, schema: pa.Schema, name: str) -> Any:
    """A cell as its writer meant it: a class by its name, and a float32 with the digits that it was given."""
    if not isinstance(value, int | float) or (index := schema.get_field_index(name)) < 0:
        return value
    field = schema.field(index)
    if isinstance(value, float):
        return None if value != value else float(str(np.float32(value))) if field.type == pa.float32() else value
    if not (field.metadata and LABELS in field.metadata):
        return value
    if not 0 <= value < len(names := _labels(field.metadata[LABELS])):
        return None
    label = Label(names[value])
    label.number = value
    return label


_labels = lru_cache(maxsize=8)(json.loads)


def as_slot(value: Any) -> str:
    if value is None or value != value:  # pandas writes a missing number as NaN
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_slot)
    if isinstance(value, float):  # pandas turns whole numbers with a gap into floats
        return str(value).removesuffix(".0")
    return value if isinstance(value, AnswerText) else value.decode() if isinstance(value, bytes) else str(value)
