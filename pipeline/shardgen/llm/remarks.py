"""Warnings about settings and rows that a model cannot honour. `run` and `plan` give the same ones."""

from collections.abc import Iterable

from shardgen.errors import one_line
from shardgen.records import Emit, PreparedRequest
from shardgen.settings import GeneratorSettings, flag

MAX_ROW_REMARKS = 100


def warn_of_settings(settings: GeneratorSettings, has_chat_template: bool, emit: Emit) -> None:
    samples = any(one.temperature for one in (settings, *settings.asks.values()))
    needs = dict.fromkeys(() if samples else ("top_k", "top_p", "min_p", "seed"), "a --temperature above 0")
    needs |= {"draft_tokens": "a --drafter"} if settings.drafter == "none" else {}
    defaults, every = GeneratorSettings.model_fields, (settings, *settings.asks.values())
    changed = (name for name in needs if any(getattr(one, name) != defaults[name].default for one in every))
    if message := "; ".join(f"{flag(name)} has no effect without {needs[name]}" for name in changed):
        emit("settings_without_effect", level="warning", message=message)
    if not has_chat_template and not settings.raw:
        emit("no_chat_template", level="warning", message="the model has no chat template; prompts go as they are")


class RowRemarks:
    """Gives each remark once, however many rows have it."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._given = emit, set[str]()

    def note(self, requests: Iterable[PreparedRequest]) -> None:
        for remark in (remark for request in requests for remark in request.remarks):
            if remark not in self._given and len(self._given) < MAX_ROW_REMARKS:
                self._given.add(remark)
                self._emit("row_remark", level="warning", message=one_line(remark))
