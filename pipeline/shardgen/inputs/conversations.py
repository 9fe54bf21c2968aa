"""Conversations as training data has them: in any column, and with the answer that is wanted at their end."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardgen.types.cells import from_json, is_missing
from shardgen.types.conversation import ANSWER_ROLES


def parsed(cell: Any) -> Any:
    """A conversation as a list of turns, however its file holds it. Any other cell is returned as it is."""
    value = cell
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(cell, str) and re.match(r"\[\{'(role|from|content|value)':", cell):  # as pandas writes to CSV
            value = ast.literal_eval(re.sub(r"\}\n *\{", "}, {", cell))  # NumPy writes no commas
        elif isinstance(cell, str | bytes) and cell.lstrip()[:1] in ("[", b"[", "{"):
            value = from_json(cell)
        # `datasets` stores a sequence of structs as a struct of lists.
        if isinstance(value, Mapping) and all(isinstance(one, list) for one in value.values()):
            turns = [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=True)]
            return turns if is_conversation(turns) else cell
    return value if isinstance(value, list) else cell


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(one, Mapping) and _role(one) and one.keys() & {"content", "value"} for one in value)
    )


def as_question(cells: dict[str, Any]) -> dict[str, Any]:
    """A request's fields, less a final answer. That is the reference, which the model must not see."""
    if is_missing(cells.get("messages")) and is_conversation(messages := parsed(cells.get("prompt"))):
        cells = cells | {"prompt": None, "messages": messages}
    if not isinstance(messages := parsed(cells.get("messages")), list | tuple):
        return cells
    end = len(messages)
    while end > 1 and isinstance(messages[end - 1], Mapping) and _role(messages[end - 1]) in ANSWER_ROLES:
        end -= 1
    return cells | {"messages": messages[:end]}


def _role(message: Mapping[str, Any]) -> str:
    return str(message.get("role") or message.get("from") or "").strip().lower()
