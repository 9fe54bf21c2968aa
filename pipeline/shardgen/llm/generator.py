"""The engines for Python callers: requests in, results out, and no files."""

import logging
import os
import threading
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import pyarrow as pa
from tqdm.auto import tqdm

from shardgen.answers import updated
from shardgen.errors import BadJobError, suggestion
from shardgen.inputs.columns import Columns, check_table_columns
from shardgen.inputs.readings import SAMPLED_ROWS, check_reading
from shardgen.inputs.requests import RequestMaker
from shardgen.kernels import gate
from shardgen.kernels.process import tune_process
from shardgen.llm.config import check_drafter, load, needs_delta_kernels
from shardgen.llm.llm import LLM, RequestOutput, RuntimeHooks
from shardgen.llm.ordering import by_media
from shardgen.llm.remarks import warn_of_settings
from shardgen.llm.tables import as_table, table_kind
from shardgen.models.loading import LoadedModel
from shardgen.outputs.results import result_columns
from shardgen.outputs.schema import answer_fields
from shardgen.records import DetailedResult, Item, Request, Result, RowResult, options_of
from shardgen.settings import ASK_SETTINGS, GeneratorSettings, TableSettings, as_keyword, merged, validate
from shardgen.stores.location import Stores

S = TypeVar("S", bound=GeneratorSettings)
CALL_SETTINGS = ("prompt", "raw", "thinking", "template_option", "media_placeholders", *ASK_SETTINGS)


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
        self._llm = LLM(loaded, valid, _log, RuntimeHooks(stores))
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
        own = self._for_one_call(GeneratorSettings, settings) if settings else None
        results = dict(self._answer([Item(*pair) for pair in enumerate(listed)], own))
        return [as_result(results[key], request.id) for key, request in enumerate(listed)]

    def generate_table(
        self, table: Any, *, folder: str | os.PathLike[str] = ".", progress: bool = True, **settings: Any
    ) -> Any:
        """Returns a pandas or Polars frame, an Arrow table or a `datasets.Dataset`, with the result columns added.

        `settings` are for this call alone, and may also name columns, a `prompt_template` or `ask`. Relative media
        paths start at `folder`.
        """
        rows, own = as_table(table), self._for_one_call(TableSettings, settings)
        columns = Columns.of(dict(own)).for_schema(schema := rows.schema)
        check_table_columns(columns, schema)
        first = list(islice(rows.rows(schema.names), SAMPLED_ROWS))
        check_reading("the table", schema, columns, first, Stores().at(os.fspath(folder)), as_keyword)

        def items() -> Iterator[Item]:
            names = columns.used(schema) + [columns.id] * (columns.id in schema.names)
            make = RequestMaker(columns, schema, os.fspath(folder))
            for number, row in enumerate(rows.rows(names)):
                request = make(row.copy)
                yield Item(
                    number, replace(request, id=row.get(columns.id)) if isinstance(request, Request) else request
                )

        with closing(self._answer(by_media(items()), own)) as answers:
            results = dict(iter(tqdm(answers, total=len(rows), unit="row", disable=not progress)))
        names = list(own.ask)
        values = result_columns([updated(names, None, results[key]) for key in range(len(rows))], answer_fields(own))
        return rows.with_columns(
            {name: array for name, array in values.items() if own.token_ids or name != "token_ids"}
        )

    def _for_one_call(self, kind: type[S], changes: Mapping[str, Any]) -> S:
        if fixed := sorted(changes.keys() & GeneratorSettings.model_fields.keys() - set(CALL_SETTINGS)):
            raise BadJobError(f"{', '.join(fixed)} cannot be set for one call; give it to Generator")
        replaces_prompt = changes.keys() & {"prompt_template", "ask"}
        return validate(kind, merged(dict(self._settings) | ({"prompt": None} if replaces_prompt else {}), changes))

    def _answer(
        self, items: Iterable[Item], settings: GeneratorSettings | None
    ) -> abc.Generator[tuple[int, RowResult], None, None]:
        with self._lock, ExitStack() as stack:
            if settings:
                stack.callback(self._llm.update_settings, self._settings)
                self._llm.update_settings(settings)
                warn_of_settings(settings, True, _log)
            for output in stack.enter_context(closing(self._llm.generate(_with_distinct_ids(items)))):
                yield output.key, output.result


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
        return validate(GeneratorSettings, dict(self._settings) | dict(changes))

    def outputs(
        self,
        request: Request,
        settings: GeneratorSettings | None = None,
        stream: bool = False,
        is_abandoned: Callable[[], bool] = bool,
    ) -> Iterator[RequestOutput]:
        """The last output is the result. `settings` change how to prompt and sample from now on."""
        with self._lock:
            if settings:
                self._llm.update_settings(settings)
            yield from self._llm.generate([Item(0, request)], stream, is_abandoned)


def _with_distinct_ids(items: Iterable[Item]) -> Iterator[Item]:
    """An id seeds its request's draws, so a request that repeats an id and its text gets its index too."""
    seen = set[int]()
    for item in items:
        if isinstance(request := item.request, Request) and request.id is not None:
            asked = request.prompt, request.messages, getattr(request, "prompts", None), options_of(request)
            if (key := hash(repr((str(request.id), asked)))) in seen:
                item = item._replace(request=replace(request, id=f"{request.id} {item.key}"))
            seen.add(key)
        yield item


def as_result(result: RowResult, id: Any) -> Result:
    """With only what is public, in plain Python values."""

    def plain(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value.as_py() if isinstance(value, pa.Scalar) else value for name, value in values.items()}

    kind = DetailedResult if result.tokens or result.choice_probs or result.samples else Result
    values = plain({field.name: getattr(result, field.name) for field in fields(kind)}) | {"id": id}
    if result.samples:
        values["samples"] = list(map(plain, result.samples))
    return kind(**values)


def _as_request(value: Any) -> Request:
    if isinstance(value, Request | str):
        return Request(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise TypeError(f"generate takes strings, dictionaries or Request objects, not {type(value).__name__}")
    known = [field.name for field in fields(Request)]
    for key in value.keys() - set(known):
        raise BadJobError(f"a request has the unknown key {key}{suggestion(str(key), known) or f'; it takes {known}'}")
    return Request(**value)


def _log(event: str, level: str = "info", **details: Any) -> None:
    logging.getLogger("shardgen").log(logging.getLevelNamesMapping()[level.upper()], "%s %s", event, details)
