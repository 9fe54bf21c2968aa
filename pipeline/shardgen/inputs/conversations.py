"""Conversations as training data has them: in any column, and with the answer that is wanted at their end."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardgen.records import ANSWER_ROLES, from_json, is_missing


def parsed(cell: Any) -> Any:
    """Text files hold a list as JSON. Any other cell is returned as it is."""
    if isinstance(cell, str | bytes) and cell.lstrip()[:1] in ("[", b"["):
        with suppress(ValueError):
            return from_json(cell)
    return cell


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
