"""Refusing a table that can be read in two ways, as when a column that is only carried looks like part of the request.

Columns are judged by the values in a sample of rows. Each refusal names both readings, and the setting for each.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, two_readings
from shardgen.inputs.columns import CONVERSATIONS, RENAMING, Columns
from shardgen.inputs.conversations import parsed
from shardgen.inputs.files import InputFile, RowReader
from shardgen.inputs.layouts import IMG2DATASET_COLUMNS, Img2DatasetTable
from shardgen.inputs.media_cells import Media, media_in
from shardgen.inputs.media_shards import MediaShard
from shardgen.inputs.readers.base import VIDEOS, folded, is_reserved, python_values
from shardgen.inputs.segments import are_seconds, time_columns
from shardgen.inputs.sidecars import read_sidecars
from shardgen.media.modalities import MEDIA_FIELDS, MODALITIES, media_kind
from shardgen.stores.location import Location
from shardgen.types.cells import has_value

Cells = Mapping[str, Any]
Say = Callable[[str, str], str]  # a setting and its value, as the user would write them

SAMPLED_ROWS, SAMPLED_SIDECARS = 256, 16
HOLDS = {name: modality.plural for name, modality in MODALITIES.items()} | {"array": "arrays"}
# A URL often has no suffix. Then its column's name is all that there is to go by.
MEDIA_WORD = re.compile("image|img|photo|picture|thumb|video|clip|^documents?$", re.IGNORECASE)
NUMBERED = re.compile(r"(image|img|video)_?(\d+|[a-d])")
# What other tools read as part of a request, and the column that we read in its place, if there is one.
REQUEST_NAMES = {
    **dict.fromkeys(("system_prompt", "system_message"), "system"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    **dict.fromkeys(("tools", "functions", "response_format", "chat_template_kwargs", "continue_final_message"), ""),
    **dict.fromkeys(("max_pixels", "nframes"), ""),
}
TEXT_NAMES = {**dict.fromkeys((*CONVERSATIONS, "history"), "messages"), "instructions": "system"}


def rows_at(file: InputFile, start: int) -> list[Cells]:
    """Up to one batch of them."""
    with suppress(BadJobError, StopIteration), closing(RowReader().read(file, start, file.rows)) as batches:
        batch = next(batches)[1].slice(0, SAMPLED_ROWS)
        values = {name: python_values(batch[name]) for name in batch.schema.names}
        return [{name: column[row] for name, column in values.items()} for row in range(len(batch))]
    return []


def sampled_rows(file: InputFile) -> list[Cells]:
    """The first rows, and for each column that those leave empty, the first that have a value."""
    rows = rows_at(file, 0)
    if not file.layout.is_table or file.known or len(rows) == file.rows:
        return rows
    fields = (field for field in file.layout.schema if not (pa.types.is_null(field.type) or _cells(rows, field.name)))
    if empty := [field.name for field in fields]:
        with suppress(BadJobError), closing(file.batches(list(empty))) as batches:
            for first, batch in batches:
                for name in [name for name in empty if batch[name].null_count < len(batch)]:
                    if filled := [n for n, cell in enumerate(python_values(batch[name])) if has_value(cell)]:
                        rows += rows_at(file, first + filled[0])
                        empty.remove(name)
                if not empty:
                    break
    return rows


def check_file(file: InputFile, columns: Columns, say: Say) -> None:
    if file.own_columns(columns):  # an earlier job has settled how these rows are read
        return
    own, subject = columns.for_file(file), str(file.location)
    if isinstance(file, MediaShard):
        _check_sidecars(file, columns, say)
    elif file.layout.is_table:
        is_known = isinstance(file.known, Img2DatasetTable)
        check_reading(subject, file.schema, own, sampled_rows(file), file.location.parent, say, is_known)
    else:
        _check_tar(file, own, say)


def _check_tar(file: InputFile, columns: Columns, say: Say) -> None:
    subject, has_media = str(file.location), columns.present(file.schema, *MEDIA_FIELDS)
    met = file.layout.dialect.get("unused", ()) if has_media else file.members_met
    for name in (name for name in met if name not in columns.ignored):
        unused = "If it is no part of the request", f"add {say('ignore_column', name)}"
        if not has_media:
            raise two_readings(
                f"the samples of {subject} have no picture or clip, and the model would not see their {name}",
                ("If that is a picture or a clip", f"add {say('image_column', name)} or {say('video_column', name)}"),
                unused,
            )
        if media_kind(f"a.{name}") == "audio" and VIDEOS not in has_media:
            used = "If the model is to hear it", f"add {say('audio_column', name)}, and name the other media likewise"
            raise two_readings(f"the samples of {subject} have sound, in their {name}", used, unused)
    # video2dataset has cut its clips already.
    if VIDEOS in has_media and not set(file.schema.names) >= IMG2DATASET_COLUMNS:
        _Table(subject, file.schema, columns, rows_at(file, 0), file.location.parent, say).check_times()


def _check_sidecars(file: MediaShard, columns: Columns, say: Say) -> None:
    clips = filter(None, (file.location_of(name) for name in file.members if media_kind(name) == "video"))
    for clip in islice(clips, SAMPLED_SIDECARS):
        values = read_sidecars(clip, [""]).values  # a name that only the JSON could have
        if not values.keys() >= IMG2DATASET_COLUMNS:
            schema = pa.schema(dict.fromkeys(values, pa.string()))
            named = replace(columns, fields=columns.renamed)  # a sidecar gives only what a flag names
            _Table(f"the JSON of {clip}", schema, named, [values], clip.parent, say).check_times()


def check_reading(
    subject: str,
    schema: pa.Schema,
    columns: Columns,
    rows: Sequence[Cells],
    folder: Location,
    say: Say,
    is_known: bool = False,
) -> None:
    """With `is_known`, a known tool wrote the table, and none of its other columns is part of a request."""
    table = _Table(subject, schema, columns, rows, folder, say)
    table.check_prompts()
    if not is_known:
        table.check_media()
        if table.has_clips:
            table.check_times()
    table.check_names()
    table.check_rows_differ()


@dataclass(frozen=True)
class _Table:
    subject: str
    schema: pa.Schema
    columns: Columns
    rows: Sequence[Cells]
    folder: Location
    say: Say

    def check_prompts(self) -> None:
        columns, say = self.columns, self.say
        if columns.has_templates:
            return
        asked = [name for name in columns.present(self.schema, "prompt", "messages") if _cells(self.rows, name)]
        for name in asked if columns.has_default_prompt and "prompt" not in columns.renamed else ():
            own = "To ask each row's own, and the job's only where that is blank", f"add {say('prompt_column', name)}"
            if name == columns.fields.get("messages") and any(map(media_in, _cells(self.rows, name))):
                raise two_readings(
                    f"the column {name} of {self.subject} holds prompts and media, and the job has a prompt too",
                    own,
                    ("To ask the job's about that media", f"give it as {say('prompt_template', 'TEXT')}"),
                )
            raise self._either(
                name, "holds prompts, and the job has a prompt too", own, "To ask every row the job's prompt"
            )
        if len(asked) == 2 and any(_differ(*map(row.get, asked)) for row in self.rows):
            raise self._either(
                asked[1],
                f"has other text than the column {asked[0]}",
                ("To ask the messages", f"add {say('ignore_column', asked[0])}"),
                "To ask the prompt",
            )
        for name in columns.present(self.schema, "system") if columns.has_default_system else ():
            if self.rows and len(_cells(self.rows, name)) == len(self.rows):
                own = "To use each row's own", "leave the job's out"
                raise self._either(name, "holds a system text, and the job has one too", own, "To use the job's")

    def check_media(self) -> None:
        for name in self._unused(with_text=True):
            cells = [(row, cell) for row in self.rows if has_value(cell := row.get(name))]
            is_named = bool(MEDIA_WORD.search(name)) or self._is_one_request
            found = [(row, media) for row, cell in cells if (media := media_in(cell)) and (media.kind or is_named)]
            # Any text may happen to look like a path, and any list of links has some pictures.
            if 4 * len(found) < len(cells):
                found = [(row, media) for row, media in found if not (media.path or media.is_url)]
            # Beside a text, the name of a PDF only says where that came from.
            if not self._is_one_request:
                found = [(row, one) for row, one in found if one.kind != "document" or not (one.path or one.is_url)]
            for kind in (media.kind for row, media in found if self._is_left_out(name, row, media)):
                flags = [self.say(f"{one}_column", name) for one in MODALITIES if kind in (one, "")]
                if not flags:
                    action = "convert it, as only pictures, clips, sound and documents are supported"
                elif self.columns.present(self.schema, *(field for field in MEDIA_FIELDS if field.startswith(kind))):
                    action = f"add {' or '.join(flags)}, or for several put them in one list"
                else:
                    action = f"add {' or '.join(flags)}"
                problem = f"has {HOLDS.get(kind, 'URLs')}, which the model would not get"
                raise self._either(name, problem, ("If the model is to get that", action))

    @property
    def has_clips(self) -> bool:
        names = self.columns.present(self.schema, "video", "videos", "audio", "audios", "messages")
        cells = (cell for name in names for cell in _cells(self.rows, name))
        return any((media := media_in(cell)) and media.kind in ("video", "audio", "") for cell in cells)

    def check_times(self) -> None:
        say, unused = self.say, self._unused()
        fields = ("video_start", "video_end", "segment")
        given = [RENAMING[field] for field in fields if self.columns.present(self.schema, field)]
        settings = time_columns({name: _cells(self.rows, name) for name in unused}, given)
        if "segment_column" in given or not settings:
            return
        names = sorted(settings.values(), key=self.schema.names.index)
        settings = {"segment_column": settings["segment_column"]} if "segment_column" in settings else settings
        if are_seconds(list(settings.values()), unused if [*given, *settings] == ["start_column"] else ()):
            action = "add " + " ".join(say(*pair) for pair in settings.items())
        else:
            action = "write its start and its end in seconds, as the columns video_start and video_end"
        raise two_readings(
            f"{self.subject} has times beside its clips, in {' and '.join(names)}",
            ("If they give the stretch to show", action),
            ("To show each clip whole", "add " + " ".join(say("ignore_column", name) for name in names)),
        )

    def check_names(self) -> None:
        # A template or a prompt column says what the text of a request is.
        known = (
            REQUEST_NAMES
            if self.columns.has_templates or "prompt" in self.columns.renamed
            else REQUEST_NAMES | TEXT_NAMES
        )
        for name in self._unused():
            if (ours := known.get(folded(name))) is not None and _cells(self.rows, name):
                action = f"rename it to {ours}" if ours else "it cannot be run, as no such column is supported"
                action = f"add {self.say('prompt_column', name)}" if name in CONVERSATIONS else action
                raise self._either(name, "would not reach the model", ("If it is part of the request", action))

    def check_rows_differ(self) -> None:
        names = [name for name in self._unused() if _cells(self.rows, name)]
        if self._is_one_request and not self.columns.samples and names and len(self.rows) > 1:
            say, first = self.say, names[0]
            flags = f"{say('prompt_template', f'... {{{first}}}')} or {say('image_column', first)}"
            raise two_readings(
                f"every row of {self.subject} would get the same prompt, no media, and so the same answer",
                ("To ask about a column", f"name it, as in {flags}"),
                ("If that is meant", "add " + " ".join(say("ignore_column", name) for name in names)),
            )

    @property
    def _is_one_request(self) -> bool:
        return not self.columns.in_templates and not self.columns.present(
            self.schema, "prompt", "messages", *MEDIA_FIELDS
        )

    def _unused(self, with_text: bool = False) -> list[str]:
        """`with_text` adds the id and the templates' columns, which the model gets only as text, if at all."""
        columns = self.columns
        used = [*columns.present(self.schema, *columns.fields), *columns.ignored]
        used += [] if with_text else [columns.id, *columns.graph.named]
        return [name for name in self.schema.names if name not in used and not is_reserved(name)]

    def _is_left_out(self, name: str, row: Cells, media: Media) -> bool:
        """Beside a row's media, a URL or the name of a file that is not here only says where that came from."""
        columns, media_columns = self.columns, self.columns.present(self.schema, *MEDIA_FIELDS)
        shown = [one for column in columns.present(self.schema, "messages") if (one := media_in(row.get(column)))]
        shown += [media_in(row[column]) or Media("") for column in media_columns if has_value(row.get(column))]
        is_text = name == columns.id or name in columns.graph.named
        if not shown:
            is_asked = not media_columns or any(map(row.get, columns.present(self.schema, "prompt", "messages")))
            return is_asked and (not is_text or (bool(media.kind) and self._is_here(media)))
        if NUMBERED.fullmatch(folded(name)):
            return True
        if (
            is_text
            or media.is_url
            or media.kind == "array"
            or (media.path and media.path in [one.path for one in shown])
        ):
            return False
        if any(one.kind in (media.kind, "") for one in shown):
            is_copy = media.path and not all(one.path for one in shown)
            return not (columns.media_members or is_copy) and self._is_here(media)
        return self._is_here(media)

    def _is_here(self, media: Media) -> bool:
        with suppress(OSError, ValueError):
            return not media.is_url and (media.path is None or bool((self.folder / media.path).stat()))
        return False

    def _either(
        self, name: str, problem: str, used: tuple[str, str], unused: str = "If it is only to be carried"
    ) -> BadJobError:
        subject = f"the column {name} of {self.subject} {problem}"
        return two_readings(subject, used, (unused, f"add {self.say('ignore_column', name)}"))


def _cells(rows: Sequence[Cells], name: str) -> list[Any]:
    return [row[name] for row in rows if has_value(row.get(name))]


def _differ(prompt: Any, messages: Any) -> bool:
    """Some data sets repeat a conversation's question as its prompt."""
    if not (isinstance(prompt, str) and prompt.strip() and has_value(messages)):
        return False
    return json.dumps(prompt.strip())[1:-1] not in json.dumps(parsed(messages), default=str)
