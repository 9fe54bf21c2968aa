"""The engines for Python callers: requests in, results out, and no files."""

import logging
import os
import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import pyarrow as pa
from tqdm.auto import tqdm

from shardgen.api.tables import as_table, table_kind
from shardgen.errors import BadJobError, JobError, suggestion
from shardgen.inputs.columns import Columns, check_table_columns
from shardgen.inputs.content import Content
from shardgen.inputs.media_cells import are_documents
from shardgen.inputs.parts import table_has_parts
from shardgen.inputs.readings import SAMPLED_ROWS, check_reading
from shardgen.inputs.rows import Row, RowMaker, row_of
from shardgen.inputs.steps import StepGraph
from shardgen.kernels import gate
from shardgen.kernels.process import tune_process
from shardgen.llm.config import check_drafter, load, needs_delta_kernels
from shardgen.llm.llm import LLM, RuntimeHooks
from shardgen.llm.remarks import warn_of_settings
from shardgen.media.document import DOCUMENT
from shardgen.models.loading import LoadedModel
from shardgen.outputs.answers import (
    FOR_EACH_SAMPLE,
    OPTIONAL_TYPES,
    PART_TYPES,
    PARTS,
    RowResult,
    answer_fields,
    answer_values,
    result_columns,
)
from shardgen.programs.driver import Finished, Pause, Program, drive
from shardgen.programs.ordering import by_media
from shardgen.programs.parts import PartsProgram
from shardgen.programs.precedence import Precedence
from shardgen.programs.steps import StepProgram
from shardgen.settings import GeneratorSettings, TableSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Answer, Result, Sample
from shardgen.types.fields import as_keyword, validate
from shardgen.types.params import GenerationParams
from shardgen.types.parsed import parsed_answer
from shardgen.types.parts import Part
from shardgen.types.request import Request

S = TypeVar("S", bound=GeneratorSettings)


class Generator:
    """Answers requests with one model, which is loaded and warmed up once.

    `model` is a hub name or a folder, or a loaded transformers model with its `processor` or tokenizer.
    `settings` are those of a job's prompt, model, batching and generation groups, by their job-file names.
    """

    def __init__(self, model: Any, processor: Any = None, **settings: Any) -> None:
        valid = validate(GeneratorSettings, settings)
        by_name = isinstance(model, str | os.PathLike)
        if by_name != (processor is None):
            raise BadJobError("give a model's name alone, or a loaded model together with its processor")
        if not by_name and (
            fixed := sorted(
                settings.keys() & {"device", "dtype", "revision", "trust_remote_code", "adapter", "quantize"}
            )
        ):
            raise BadJobError(f"{', '.join(fixed)} cannot be set for a model that is already loaded")
        stores = Stores(emit=_log)
        if valid.require_fast_kernels:
            device = valid.device if by_name else str(model.device)
            is_needed = partial(needs_delta_kernels, model, valid, stores)
            gate.refuse_unless_ready(gate.inspect_machine(device, valid.engine, is_needed))
        if by_name:
            loaded = load(os.fspath(model), valid, stores)
        else:
            loaded = LoadedModel(model.eval(), processor)
            check_drafter(valid, loaded, stores)
        self._settings = valid
        self._llm = LLM(loaded, valid, Precedence(valid).expected, _log, RuntimeHooks(stores))
        warn_of_settings(valid, bool(self._llm.preparation.preparer.template), self.engine, _log)
        self._lock = threading.Lock()

    @property
    def engine(self) -> str:
        """The engine in use: `continuous` or `padded`."""
        return str(self._llm.built.facts["engine"])

    def generate(self, requests: Iterable[Request | str | Mapping[str, Any]], **settings: Any) -> list[Result]:
        """One result a request, in order. A request that fails has a result that says why.

        A string is a prompt, and a dictionary has the fields of a `Request`. `settings` are for this call alone.
        """
        if table_kind(requests):
            raise TypeError("generate takes a list of requests; give a table to generate_table")
        listed = list(map(_as_request, [requests] if isinstance(requests, str | Mapping) else requests))
        call = self._for_one_call(GeneratorSettings, settings)
        if unknown := list(StepGraph(dict(call)).named):
            raise BadJobError(f"require names {unknown[0]}, and requests have no columns; use generate_table")
        rows = (row_of(key, vars(request), call.ignore_option) for key, request in enumerate(listed))
        done = {finished.key: finished for finished in self._answer(rows, call)}
        return [
            as_result(
                done[key].answers[""],
                one.id,
                call.json_schema is not None or bool(one.response_format),
                done[key].parts,
            )
            for key, one in enumerate(listed)
        ]

    def generate_table(
        self, table: Any, *, folder: str | os.PathLike[str] = ".", progress: bool = True, **settings: Any
    ) -> Any:
        """Returns a pandas or Polars frame, an Arrow table or a `datasets.Dataset`, with the result columns added.

        `settings` are for this call alone, and may also name columns, a `prompt_template` or `ask`. Relative media
        paths start at `folder`.
        """
        source, call = as_table(table), self._for_one_call(TableSettings, settings)
        first = list(islice(source.rows((schema := source.schema).names), SAMPLED_ROWS))
        documents = (row.get(name) for row in first for name in DOCUMENT.columns)
        columns = Columns.of(dict(call)).for_schema(schema, lambda: are_documents(documents))
        check_table_columns(columns, schema)
        has_parts = table_has_parts(columns, schema, first, call)
        check_reading("the table", schema, columns, first, Stores().at(os.fspath(folder)), as_keyword)

        def rows() -> Iterator[Row]:
            make = RowMaker(columns, schema, os.fspath(folder))
            names = [name for name in schema.names if name == columns.id or name in columns.used(schema)]
            for key, values in enumerate(source.rows(names)):
                yield replace(make(key, values.copy), id=values.get(columns.id))

        with closing(self._answer(by_media(rows()), call)) as finished_rows:
            shown = tqdm(finished_rows, total=len(source), unit="row", disable=not progress)
            results = {one.key: RowResult.of(one.answers, token_ids=call.token_ids, parts=one.parts) for one in shown}
        has_parts |= any(PARTS in result.values for result in results.values())
        wanted = [field for field in answer_fields(call, (), has_parts) if call.token_ids or field.name != "token_ids"]
        return source.with_columns(result_columns([results[key] for key in range(len(source))], wanted))

    def _for_one_call(self, kind: type[S], changes: Mapping[str, Any]) -> S:
        for_the_model = GeneratorSettings.model_fields.keys() - GenerationParams.model_fields.keys()
        if fixed := sorted(changes.keys() & for_the_model):
            raise BadJobError(f"{', '.join(fixed)} cannot be set for one call; give it to Generator")
        if changes.keys() & {"prompt_template", "prompt_pool", "ask"}:
            changes = {"prompt": None, **changes}
        return validate(kind, dict(self._settings) | self._settings.merged(changes))

    def _answer(self, rows: Iterable[Row | Pause], call: GeneratorSettings) -> abc.Generator[Finished, None, None]:
        if call != self._settings:
            warn_of_settings(call, bool(self._llm.preparation.preparer.template), self.engine, _log)
        with self._lock:
            program = self._program(call)
            yield from drive(self._llm.open(), program, _with_distinct_ids(rows))

    def _program(self, call: GeneratorSettings) -> Program:
        """Raises BadJobError for settings that the model cannot follow."""
        precedence = Precedence(call)
        for params in precedence.defaults.values():
            self._llm.preparation.sampling(params)
        return PartsProgram(StepProgram(StepGraph(dict(call)), precedence, self._llm.takes_media), call)


class StreamingGenerator(Generator):
    """Answers one request at a time, for `shardgen generate` and the endpoint handler."""

    def __init__(self, model: str, **settings: Any) -> None:
        tune_process()
        super().__init__(model, **{"batch_size": 1} | settings)

    @property
    def can_draft(self) -> bool:
        return bool(self._llm.built.facts["draft_tokens"])

    @property
    def savings(self) -> dict[str, int]:
        return self._llm.savings

    def settings_with(self, changes: Mapping[str, Any]) -> GeneratorSettings:
        return self._for_one_call(GeneratorSettings, changes)

    def answer(
        self,
        request: Request,
        settings: GeneratorSettings | None = None,
        drafts: bool = True,
        on_text: Callable[[Sample], None] | None = None,
        is_abandoned: Callable[[], bool] = bool,
    ) -> Answer:
        """`on_text` gets the text so far after each step. Once `is_abandoned` is true, this raises JobError."""

        def before_poll() -> None:
            if is_abandoned():
                raise JobError("nobody is waiting for the answer")
            if on_text:
                for sample in session.partial_samples():
                    on_text(sample)

        with self._lock:
            program, row = self._program(settings or self._settings), row_of(0, vars(request))
            session = self._llm.open(drafts)
            (finished,) = drive(session, program, [row], before_poll)
        return finished.answers[""]


def _with_distinct_ids(rows: Iterable[Row | Pause]) -> Iterator[Row | Pause]:
    """An id seeds its row's draws, so a row that repeats an id, its text and its options gets its index too."""
    seen = set[int]()
    for row in rows:
        if isinstance(row, Row) and isinstance(content := row.content, Content) and row.id is not None:
            options = {name: value for name, value in row.options.items() if name != "max_new_tokens"}
            asked = content.prompt, [turn.texts for turn in content.turns], row.values, options
            if (key := hash(repr((str(row.id), asked)))) in seen:
                row.id = f"{row.id} {row.key}"
            seen.add(key)
        yield row


def as_result(answer: Answer, id: Any, is_json: bool = False, parts: Sequence[Part] = ()) -> Result:
    """In plain Python values, none of which it shares with the result of a duplicate."""

    def plain(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value.as_py() if isinstance(value, pa.Scalar) else copy(value) for name, value in values.items()}

    values = plain(answer_values(answer))
    del values["prompt_index"]
    values["parsed"] = parsed_answer(values["generated_text"]) if is_json and values["status"] == "ok" else None
    if samples := values["samples"]:
        extras = [name for name in ("reasoning", *OPTIONAL_TYPES) if any(sample.get(name) for sample in samples)]
        values["samples"] = [plain({name: sample[name] for name in (*FOR_EACH_SAMPLE, *extras)}) for sample in samples]
    for part in parts:
        own = vars(as_result(part.answers[""], None, is_json))
        place = {name: getattr(part, name) for name in PART_TYPES} | {"text": own["generated_text"]}
        values.setdefault(PARTS, []).append(
            place | {name: own[name] for name in own if name not in ("id", "generated_text", PARTS)}
        )
    return Result(id=id, **values)


def _as_request(value: Any) -> Request:
    if isinstance(value, Request | str):
        return Request(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise TypeError(f"generate takes strings, dictionaries or Request objects, not {type(value).__name__}")
    known = [field.name for field in fields(Request)]
    if key := min(map(str, value.keys() - set(known)), default=None):
        raise BadJobError(f"a request has the unknown key {key}{suggestion(str(key), known) or f'; it takes {known}'}")
    return Request(**value)


def _log(event: str, level: str = "info", **details: Any) -> None:
    logging.getLogger("shardgen").log(logging.getLevelNamesMapping()[level.upper()], "%s %s", event, details)
