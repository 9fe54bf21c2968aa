"""The engines for Python callers: requests in, results out, and no files."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import fields
from typing import Any

from shardgen.errors import BadJobError
from shardgen.kernels import gate
from shardgen.kernels.tuning import tune_process
from shardgen.llm.config import check_drafter, load
from shardgen.llm.llm import LLM, RequestOutput, RuntimeHooks
from shardgen.models.loading import LoadedModel
from shardgen.records import Item, Request, Result
from shardgen.settings import GeneratorSettings, validate
from shardgen.stores.location import Stores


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
            fixed := sorted(settings.keys() & {"device", "dtype", "revision", "trust_remote_code", "adapter"})
        ):
            raise BadJobError(f"{', '.join(fixed)} cannot be set for a model that is already loaded")
        if valid.require_fast_kernels:
            gate.refuse_unless_ready(gate.inspect_machine(valid.device if by_name else str(model.device)))
        stores = Stores(emit=_log)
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

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result a request, in order. A request that fails has a result that says why."""
        listed = list(requests)
        for request in listed:
            if not isinstance(request, Request):
                raise TypeError(f"generate takes Request objects, not {type(request).__name__}")
        with self._lock, closing(self._llm.generate([Item(*pair) for pair in enumerate(listed)])) as outputs:
            results = {output.key: vars(output.result) for output in outputs}
        names = [field.name for field in fields(Result) if field.name != "id"]
        return [
            Result(id=request.id, **{name: results[key][name] for name in names}) for key, request in enumerate(listed)
        ]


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
        self, request: Request, settings: GeneratorSettings | None = None, stream: bool = False
    ) -> Iterator[RequestOutput]:
        """The last output is the result. `settings` change how to prompt and sample from now on."""
        with self._lock:
            if settings:
                self._llm.update_settings(settings)
            yield from self._llm.generate([Item(0, request)], stream)


def _log(event: str, level: str = "info", **details: Any) -> None:
    logging.getLogger("shardgen").log(logging.getLevelNamesMapping()[level.upper()], "%s %s", event, details)
