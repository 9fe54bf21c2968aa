"""Which input columns make a request."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, one_line, suggestion, two_readings
from shardgen.inputs.files import InputFile, JobInputs, LayoutCache, ReadOptions
from shardgen.inputs.layouts import IMG2DATASET_FORMATS, ImageFolder
from shardgen.inputs.readers.base import FRAMES, KEY, MEDIA_COLUMNS, ScanOptions, is_reserved
from shardgen.inputs.steps import MEDIA, PART, StepGraph, check_keys
from shardgen.inputs.template import BRACES_HINT
from shardgen.media.modalities import MEDIA_FIELDS, MODALITIES
from shardgen.migration import Rules
from shardgen.types.fields import flag

# A Request's field, and the setting that gives it another column.
RENAMING = {
    "prompt": "prompt_column",
    **{name: f"{name}_column" for name in MODALITIES},
    "video_start": "start_column",
    "video_end": "end_column",
    "segment": "segment_column",  # which stands for the two above
}
USUAL = ("prompt", "messages", "system", "max_new_tokens", *MEDIA_FIELDS, "video_start", "video_end")
CONVERSATIONS = ("conversations", "conversation")  # what LLaVA's and ShareGPT's data call `messages`


@dataclass(frozen=True)
class Columns:
    """Which columns of the input make a request. Jobs, plans and reports all read rows through this."""

    id: str
    fields: dict[str, str]  # a Request's field -> the column that fills it
    named: dict[str, str]  # a column that the user asked for -> the setting that did
    graph: StepGraph
    has_default_prompt: bool
    renamed: dict[str, str]  # those of `fields` that a flag has set
    skip_existing: str | None = None
    encoding: str | None = None
    ignored: Collection[str] = ()
    has_default_system: bool = False
    samples: bool = False  # whether equal requests get different answers
    rules: Rules = Rules()
    roots: tuple[str, ...] | None = None  # as `InputFolder` has them
    earlier_jobs: JobInputs | None = None
    with_bytes: Collection[str] = ()  # that are only carried, and may hold media that the results go without
    # Of OpenAI requests.
    ignored_options: Collection[str] = ()
    options_without_column: Collection[str] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any], rules: Rules = Rules()) -> "Columns":
        """A flag such as --prompt-column replaces the default column, and frees its own from any other use.

        `settings` are a job's, or those that an output folder has stored.
        """
        renamed = {field: name for field, setting in RENAMING.items() if (name := settings.get(setting))}
        graph = StepGraph(settings, rules.has_steps)
        given = json.loads(stored) if isinstance(stored := settings.get("ask"), str) else stored or {}
        others = dict(modality.columns for modality in MODALITIES.values()) | {"prompt": "messages"}
        ignored = settings.get("ignore_column") or ()
        taken = {*renamed.values(), *map(others.get, renamed), *ignored, *(["prompt"] if graph.has_templates else [])}
        taken |= {"video_start", "video_end"} if "segment" in renamed else set()
        # A template's {document} is an article's text.
        taken |= set(MODALITIES["document"].columns) & graph.named.keys()
        taken |= set() if rules.has_parts else {*MODALITIES["audio"].columns, *MODALITIES["document"].columns}
        named = dict(graph.named)
        named |= {settings[setting]: setting for setting in ("id_column", *RENAMING.values()) if settings.get(setting)}
        fields = {field: field for field in USUAL if field not in taken} | renamed
        id, has_prompt = settings["id_column"] or "id", bool(settings["prompt"])
        return cls(
            *(id, fields, named, graph, has_prompt, renamed),
            skip_existing=settings.get("skip_existing"),
            encoding=settings.get("encoding"),
            ignored=ignored,
            has_default_system=bool(settings.get("system")),
            samples=bool(settings.get("prompt_pool"))
            or any(one.get("temperature") for one in (settings, *given.values())),
            rules=rules,
            ignored_options=settings.get("ignore_option") or (),
        )

    @property
    def in_templates(self) -> list[str]:
        return list(self.graph.in_templates)

    @property
    def has_templates(self) -> bool:
        """Whether templates make every prompt."""
        return self.graph.has_templates

    @property
    def optional(self) -> list[str]:
        """The columns of templates and expressions that a row may lack."""
        return [name for name in self.graph.named if not self.graph.in_templates.get(name)]

    @property
    def media_members(self) -> dict[str, str]:
        return {kind: self.renamed[kind] for kind in MODALITIES if kind in self.renamed}

    def read_options(self, cache: LayoutCache | None) -> ReadOptions:
        # The names that the user has spelt come last, and so win.
        names = [*sorted({self.id, *self.fields.values()} - self.named.keys()), *self.named]
        scan = ScanOptions(
            names,
            self.encoding,
            list(self.named),
            self.optional,
            self.media_members,
            self.id,
            self.skip_existing,
            self.rules,
        )
        finds_media = not self.media_members and set(self.ignored).isdisjoint(IMG2DATASET_FORMATS)
        return ReadOptions(scan, list(self.graph.named), cache, finds_media, self.earlier_jobs)

    def for_schema(self, schema: pa.Schema, has_documents: Callable[[], bool]) -> "Columns":
        """Where a table has nothing else to ask, its conversations are its messages. Templates keep their media."""
        documents = MODALITIES["document"].columns
        if "document" not in self.renamed and self.present(schema, *documents) and not has_documents():
            fields = {field: name for field, name in self.fields.items() if field not in documents}
            return replace(self, fields=fields).for_schema(schema, has_documents)
        wants_media = (
            self.has_templates and self.rules.finds_more_media and not self.present(schema, "messages", *MEDIA_FIELDS)
        )
        if (has_prompts(self, schema) and not wants_media) or "messages" not in self.fields:
            return self
        found = (name for name in CONVERSATIONS if name in schema.names and name not in self.ignored)
        return replace(self, fields=self.fields | {"messages": name}) if (name := next(found, None)) else self

    def for_file(self, file: InputFile) -> "Columns":
        """Where a file's layout says which its id and its media are."""
        if own := file.own_columns(self):
            return own
        if file.layout.is_table and not file.known:
            return self.for_schema(file.schema, lambda: file.has_documents)
        has_own_id = self.named.get(self.id) == "id_column" or (file.layout.is_table and self.id in file.schema.names)
        media, fields = {f"{kind}s": name for kind, name in MEDIA_COLUMNS.items()}, self.fields
        if not self.rules.has_parts or not set(self.ignored).isdisjoint(file.media_columns):
            media = {field: media[field] for field in ("images", "videos")}
        if isinstance(file.known, ImageFolder):  # its other columns only describe the files
            fields = {
                field: name for field, name in fields.items() if field not in MEDIA_FIELDS or field in self.renamed
            }
        if not file.layout.is_table:
            # Metadata describes the media, and instructs no one: many tars hold the prompt that made each picture.
            fields = {field: name for field, name in self.renamed.items() if field not in MEDIA_FIELDS}
            media["video"] = FRAMES
        elif not isinstance(file.known, ImageFolder):
            column = file.media_columns[0]
            is_text_job = "prompt" in self.renamed and not self.rules.finds_more_media
            media = {} if is_text_job else {"video" if column == "mp4" else "image": column}
        elif self.has_default_prompt:
            fields = {field: name for field, name in fields.items() if field != "prompt" or field in self.renamed}
        return replace(self, id=self.id if has_own_id or not media else KEY, fields=fields | media)

    def present(self, schema: pa.Schema, *fields: str) -> list[str]:
        names = [self.fields[field] for field in fields if self.fields.get(field) in schema.names]
        # Statistics on channels and users have a count of that name.
        return [name for name in names if name != "videos" or not pa.types.is_primitive(schema.field(name).type)]

    def used(self, schema: pa.Schema) -> list[str]:
        """The columns that go into a request, or decide about it."""
        in_templates = [name for name in self.graph.named if name in schema.names]
        return list(dict.fromkeys([*self.present(schema, *self.fields), *in_templates]))


def check_columns(columns: Columns, files: Sequence[InputFile], all_files: bool) -> None:
    if all_files and files:
        _require_named(
            columns, dict.fromkeys(name for file in files for name in (*file.schema.names, *file.members_met))
        )
    _check_expressions(columns, [file.schema for file in files])
    for file in files:
        if columns.has_default_prompt and file.layout.dialect.get("is_list"):
            raise BadJobError(
                f"each line of {file.location} is a prompt, so --prompt would have no effect. If they are pictures' "
                "paths or URLs, add a first line that says image; to put each in a prompt, use --prompt-template "
                "'... {prompt}'"
            )
        if file.rows and not has_prompts(own := columns.for_file(file), file.schema) and not _has_sound(own, file):
            if file.entry.is_folder or not file.layout.is_table:
                kind = "media files" if file.entry.is_folder else "samples"
                raise BadJobError(f"the {kind} in {file.location} need a prompt; give --prompt")
            raise _no_prompts(str(file.location), columns, file.schema)


def check_table_columns(columns: Columns, schema: pa.Schema) -> None:
    _require_named(columns, schema.names)
    _check_expressions(columns, [schema])
    if not (has_prompts(columns, schema) or columns.present(schema, "audio", "audios")):
        raise _no_prompts("the table", columns, schema)


def _require_named(columns: Columns, existing: Collection[str]) -> None:
    for name in columns.graph.answer_names.intersection(existing).difference(columns.ignored):
        raise two_readings(
            f"{name} is both a column of the input and an answer of this job",
            ("To use the answer", f"add --ignore-column {name}"),
            ("To use the column", "give the ask another name"),
        )
    for name, setting in columns.named.items():
        if name not in existing:
            answers = [f"generated_{ask}" for ask in columns.graph.steps if ask]
            if name in answers:
                raise BadJobError(f"an ask uses its own answer, {name}, which is a cycle")
            hint = suggestion(name, [*existing, *answers]) or (
                f"; {BRACES_HINT}" if name in columns.in_templates else ""
            )
            raise BadJobError(f"the input has no column {name:.80} ({flag(setting)}); it has {_listed(existing)}{hint}")


def _check_expressions(columns: Columns, schemas: Sequence[pa.Schema]) -> None:
    for name, *keys in sorted(columns.graph.column_paths):
        # Where files differ, an expression may well test for a key that some of them lack.
        if len(kinds := {schema.field(name).type for schema in schemas if name in schema.names}) == 1:
            check_keys(f"the column {name}", kinds.pop(), keys)
    if columns.graph.of_part and PART in columns.graph.named:
        raise BadJobError(f"{PART} names both a column of the input and a page or a scene; rename the column")
    is_in_doubt = columns.graph.measures_media and MEDIA not in (*columns.ignored, *columns.fields.values())
    if is_in_doubt and any(MEDIA in schema.names for schema in schemas):
        raise two_readings(
            f"{MEDIA} is both a column of the input and an expression's name for the row's pictures and clips",
            ("To use the pictures and clips", f"add --ignore-column {MEDIA}"),
            ("To use the column", "rename it"),
        )


def has_prompts(columns: Columns, schema: pa.Schema) -> bool:
    return bool(columns.has_default_prompt or columns.has_templates or columns.present(schema, "prompt", "messages"))


def _has_sound(columns: Columns, file: InputFile) -> bool:
    """Sound needs no prompt, and a transcriber takes none."""
    if isinstance(file.known, ImageFolder):
        return any(len(batch[MEDIA_COLUMNS["audio"]].flatten()) for _, batch in islice(file.batches(), 1))
    return file.has_parts is not False and bool(columns.present(file.schema, "audio", "audios"))


def _no_prompts(subject: str, columns: Columns, schema: pa.Schema) -> BadJobError:
    missing = "prompt or messages" if "messages" in columns.fields else columns.fields.get("prompt", "prompt")
    return BadJobError(
        f"{subject} has no column {missing}; it has {_listed(schema.names)}. "
        "Name one with --prompt-column, or give --prompt"
    )


def _listed(names: Collection[str]) -> str:
    return one_line(", ".join(name for name in names if not is_reserved(name)))
