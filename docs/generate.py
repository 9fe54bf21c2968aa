"""Writes the reference pages on settings and events from the code. `make docs` runs it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

from shardgen.cli.options import settings_in
from shardgen.monitoring.event_types import TYPES, Event
from shardgen.outputs.fingerprint import ANSWER_SETTINGS
from shardgen.settings import GROUPS, JobSpec
from shardgen.types.fields import flag
from shardgen.types.params import MAX_TOKENS, GenerationParams
from shardgen.values import Range

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->"
# A job's record keeps these beside its ANSWER_SETTINGS.
OF_THE_MODEL = ("model", "revision", "dtype")

SETTINGS_INTRODUCTION = """\
# Settings

These are the flags of `shardgen run` and `shardgen plan`. Each is also a
[job-file key and an environment variable](../operating.md#job-files), and each switch has a `--no-` form.
The last column uses three words:

- **ask**: an [`[ask.NAME]` table](../generation.md#several-prompts) may set it. An ask may also set `prompt_template`.
- **request**: an [OpenAI line or a `Request`](../generation.md#settings-for-one-request) may set it. Those also have
  their own prompt, system text and token limit.
- **fixed**: a rerun [must keep it](../resume.md#changing-a-job).
"""

EVENTS_INTRODUCTION = """\
# Events

A run [logs](../operating.md#following-a-run) one JSON object for each event. Every event has `event`, `utc`, `level`,
`run_id` and `worker`. [events.schema.json](../../pipeline/shardgen/events.schema.json) gives each field's type. Later
releases may add events and fields.

An event is cut to stay under 16 KiB, and then has `shortened`. After 100 `row_failed`, `store_retry` or `error_split`
events, a worker logs one each second. If the log's reader falls 50,000 events behind, further ones are dropped.
"""


def settings_page() -> str:
    parts = [NOTICE, SETTINGS_INTRODUCTION]
    for group in GROUPS:
        rows = map(_setting_row, settings_in(group))
        parts += [f"## {group}\n", _table(["flag", "default", "meaning", "scope"], rows)]
    return "\n".join(parts)


def events_page() -> str:
    plain, warnings, notes = [], [], {}
    for name, kind in TYPES.items():
        fields = [field for field in kind.model_fields if field not in (*Event.model_fields, "message")]
        row = [f"`{name}`", str(kind.__doc__), ", ".join(f"`{field}`" for field in fields)]
        (warnings if "message" in kind.model_fields else plain).append(row)
        for field in fields:
            if meaning := kind.model_fields[field].description:
                notes.setdefault((field, meaning), []).append(f"`{name}`")
    header = ["event", "meaning", "fields"]
    note_rows = ([f"`{field}`", ", ".join(names), meaning] for (field, meaning), names in notes.items())
    parts = [NOTICE, EVENTS_INTRODUCTION, _table(header, plain)]
    parts += ["## Warnings\n\nEach of these also has a `message` for a person to read.\n", _table(header, warnings)]
    parts += ["## Notes on fields\n", _table(["field", "in", "meaning"], note_rows)]
    return "\n".join(parts)


PAGES = {"settings.md": settings_page, "events.md": events_page}


def _setting_row(name: str) -> list[str]:
    field, about = JobSpec.model_fields[name], JobSpec.about(name)
    kinds = (field.annotation, *get_args(field.annotation))  # the latter are those of an optional setting
    values = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    usage = f"{flag(name)} {'|'.join(values) or about['metavar']}".strip()

    meaning, _, default = str(field.description).partition(" Default: ")
    if field.is_required():
        default = "required"
    elif not default and field.default not in (None, "", (), {}):
        default = "off" if field.default is False else str(field.default)
    for limits in field.metadata:
        if isinstance(limits, Range) and limits.high and limits.high < MAX_TOKENS:  # higher ones bind nobody
            start = f"Above {limits.low}, up" if limits.above else f"From {limits.low}"
            meaning += f" {start} to {limits.high}."

    scopes = {
        "ask": name in GenerationParams.model_fields,
        "request": "option" in about["tags"],
        "fixed": name in ANSWER_SETTINGS or name in OF_THE_MODEL,
    }
    scope = ", ".join(word for word, applies in scopes.items() if applies)
    return [f"`{usage}`", _as_markdown(default.removesuffix(".")), _as_markdown(meaning), scope]


def _as_markdown(text: str) -> str:
    """Puts flags, tags and wildcards in code spans, so that they are shown as they are."""
    return re.sub(r"--[a-z-]+|<\w+>|\*", r"`\g<0>`", text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


if __name__ == "__main__":
    for file_name, page in PAGES.items():
        (FOLDER / file_name).write_text(page())
